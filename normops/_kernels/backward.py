"""The backward steps.

With xc = x - mean, and dz the gradient before the activation, a partial or a total is
(Σ w·dz, Σ w·dz·xc, Σ xc) per group. Where a set has one weight, w is left out until
apply. The third sum is the error of a saved mean that was rounded. Over a set of M:

    dx = rstd · (w·dz - Σ w·dz / M - xc · rstd² · Σ w·dz·xc / M)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import forward
from .activations import backpropagate
from .numeric import read, sum_pair, unpack, widen, write
from .scratch import load_partials, store_terms
from .sums import set_size, spread, thin, thin_zeros, to_channels, to_groups, to_sets, to_tile
from .sweeps import sweep_down, sweep_up
from .tiles import by_lane, deviate, store_tile, trim


class Known(NamedTuple):
    """What a job loads before its first tile arrives."""

    mean: Any  # [tile_groups]
    low: Any
    rstd: Any
    channel_low: Any  # [tile_channels]
    channel_rstd: Any
    weight: Any
    for_tiles: Any  # what `recompute` needs


@triton.jit
def prepare(t, size, job, scalars, V: tl.constexpr):
    own, following = forward.prepare(t, size, job, scalars, V)
    mean, rstd = forward.load_statistics(t, size, job, scalars, V)
    low = tl.zeros_like(mean)
    if V.keeps_low:
        low = read(t.mean, job.sets + job.set, job.has_group, 0.0, V)
    channel_rstd, channel_low = spread(rstd, size, V), spread(low, size, V)
    for_tiles = (
        to_tile(mean, size, V),
        forward.fold_affine(own, channel_rstd, channel_low, t, V),
        forward.fold_affine(following, channel_rstd, channel_low, t, V),
        scalars.negative_slope,
    )
    return Known(mean, low, rstd, channel_low, channel_rstd, own[0], for_tiles)


@triton.jit
def recompute(for_tiles, tiles, t, size, job, step, V: tl.constexpr):
    """A tile each of xc and dz, and the scale from xc to z."""
    mean, own, following, negative_slope = for_tiles
    scale, bias = by_lane(own, following, size, job, step, V)
    if V.recentre:
        centred = deviate(tiles[0], mean, size, job, step, V)  # it is summed by itself
    else:
        centred = unpack(tiles[0], V) - mean
    dz = unpack(tiles[1], V)
    if V.activation is not None and not V.rereads:
        z = centred * scale + bias
        if t.residual is not None:
            z += unpack(tiles[2], V)
        coarse: tl.constexpr = tiles[1].dtype.primitive_bitwidth == 16
        dz = backpropagate(dz, z, negative_slope, coarse, V)
    return centred, dz, scale


@triton.jit
def accumulate(sums, for_tiles, tiles, t, size, job, step, V: tl.constexpr):
    centred, dz, scale = recompute(for_tiles, tiles, t, size, job, step, V)
    if V.dresidual:
        store_tile(t.dresidual, dz, size, job, step, V)
    if V.source == "running" and t.out is not None:
        # Frozen statistics make dx independent of the sums, so one sweep does it all.
        store_tile(t.out, dz * scale, size, job, step, V)
    centred, dz = trim(centred, size, job, step, V), trim(dz, size, job, step, V)
    error = sums[2]
    if V.recentre:
        error += thin(centred, V)
    return sums[0] + thin(dz, V), sums[1] + thin(dz * centred, V), error


@triton.jit
def drift(error, known, t, size, V: tl.constexpr):
    """What rounding took from the saved mean. A mean that is further off is the caller's choice."""
    mean, rstd = known.mean, known.rstd
    low = error / set_size(size, V)
    LAST_PLACE: tl.constexpr = 2.0**-t.mean.dtype.element_ty.fp_mantissa_width
    return tl.where(tl.abs(low) * rstd <= LAST_PLACE * (tl.abs(mean) * rstd + 1), low, 0.0)


@triton.jit
def reduce(known, tiles, t, size, job, scalars, V: tl.constexpr):
    sums = thin_zeros(V), thin_zeros(V), thin_zeros(V)
    sums = sweep_up(accumulate, sums, known.for_tiles, tiles, t, size, job, V)
    plain, product = to_channels(sums[0], sums[1])
    if V.keeps_low:
        product -= known.channel_low * plain
    error = tl.zeros_like(known.mean)
    if V.recentre:
        error = to_sets(sums[2], size, V)
    if not V.pooled and (t.dweight is not None or t.dbias is not None):
        term, dweight = job.sample * size.terms + job.chunk, product
        if V.recentre and V.role == "whole":  # other schedules leave this to finish
            dweight -= spread(drift(error, known, t, size, V), size, V) * plain
        dweight *= known.channel_rstd
        store_terms(t, size, term, job.channel, plain, dweight, job.has_channel)
    if V.weighted:
        plain = tl.where(job.has_channel, plain * known.weight, 0.0)
        product = tl.where(job.has_channel, product * known.weight, 0.0)
        plain, product = to_groups(plain, product, size, V)
    return plain, product, error


@triton.jit
def merge(t, size, job, scalars, V: tl.constexpr):
    plain, product, error, _ = load_partials(t, size, job, 0, V)
    if V.merge_loops:
        first = V.tile_parts
        while first < size.parts:
            more = load_partials(t, size, job, first, V)
            plain, product, error = plain + more[0], product + more[1], error + more[2]
            first += V.tile_parts
    plain, product = sum_pair(plain, product, 1)
    return plain, product, tl.sum(error, 1) if V.recentre else tl.zeros_like(plain)


@triton.jit
def factor(totals, known, t, size, job, scalars, V: tl.constexpr):
    """What apply needs of each group: the slope and the offset of what dx loses, in xc."""
    low, rstd = known.low, known.rstd
    count = set_size(size, V)
    if totals is not None:
        plain, product, error = totals
    else:
        plain = read(t.sum_dy, job.group, job.has_group, 0.0, V)
        product = read(t.sum_dy_xmu, job.group, job.has_group, 0.0, V)
    if V.source == "given":
        count = widen(count_ranks(t.counts, size.parts), V)

    share = 1 / count
    if V.recentre:
        low = drift(error, known, t, size, V)
        product -= low * plain
    slope = product * share * rstd * rstd * rstd
    offset = plain * share * rstd
    if V.recentre or V.keeps_low:
        offset -= low * slope
    return slope, offset


@triton.jit
def settle(totals, factors, known, t, size, job, scalars, V: tl.constexpr):
    """Write what is due once per set."""
    plain, product, error = totals
    if V.pooled:
        if V.recentre:
            product -= drift(error, known, t, size, V) * plain
        write(t.dbias, job.group, plain, job.has_group)
        write(t.dweight, job.group, product * known.rstd, job.has_group)
        write(t.sum_dy, job.group, plain, job.has_group)
        write(t.sum_dy_xmu, job.group, product, job.has_group)
    elif V.recentre and V.role != "whole" and t.dweight is not None:
        shift = drift(error, known, t, size, V) * known.rstd
        tl.store(t.scratch + size.shifts_at + job.set, shift, job.has_group)


@triton.jit
def differentiate(given, tiles, t, size, job, step, V: tl.constexpr):
    for_tiles, slope, offset = given
    centred, dz, scale = recompute(for_tiles, tiles, t, size, job, step, V)
    dx = dz * scale
    if V.source != "running":
        dx -= centred * slope + offset
    store_tile(t.out, dx, size, job, step, V)


@triton.jit
def apply(factors, known, tiles, t, size, job, scalars, V: tl.constexpr):
    slope, offset = factors[0], factors[1]
    if not V.weighted:
        slope, offset = slope * known.weight, offset * known.weight
    slope, offset = to_tile(slope, size, V), to_tile(offset, size, V)
    sweep_down(differentiate, (known.for_tiles, slope, offset), tiles, t, size, job, V)


@triton.jit
def count_ranks(counts, ranks):
    """How many values a channel has on all ranks together."""
    rank = tl.arange(0, 32)
    total = tl.zeros((32,), tl.int64)
    first = 0
    while first < ranks:
        total += tl.load(counts + first + rank, first + rank < ranks, other=0)
        first += 32
    return tl.sum(total, 0)
