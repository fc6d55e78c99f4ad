"""The backward steps.

With xc = x - mean, and dz the gradient before the activation, a partial or a total is
(Σ w·dz, Σ w·dz·xc, Σ xc) per group. Where a set has one weight, w is left out until
apply. The third sum is the error of a saved mean that was rounded to 16 bits. Over a set of M:

    dx = rstd · (w·dz - Σ w·dz / M - xc · rstd² · Σ w·dz·xc / M)
"""

import triton
import triton.language as tl

from .activations import backpropagate
from .forward import load_affine, load_statistics
from .numeric import read, sum_pair, widen, write
from .scratch import count_sets, load_partials, load_totals, set_index, store_terms
from .sums import against_tile, set_size, spread, thin, thin_zeros, to_channels, to_groups, to_sets
from .sweeps import sweep_down, sweep_up
from .tiles import loaded, store_tile, trim


@triton.jit
def prepare(t, size, job, scalars, V: tl.constexpr):
    """Each group's rstd; each channel's rstd and weight; and what the tiles need."""
    weight, bias = load_affine(t, size, job, V)
    mean, rstd = load_statistics(t, size, job, scalars, V)
    low = tl.zeros_like(mean)
    if V.keeps_low:
        low = read(t.mean, count_sets(size) + set_index(size, job), job.has_group, 0.0, V)
    channel_rstd = spread(rstd, size, V)
    for_tiles = (
        against_tile(spread(mean, size, V), V),
        against_tile(channel_rstd * weight, V),
        against_tile(bias, V),
        against_tile(spread(low, size, V), V),
        scalars.negative_slope,
    )
    return rstd, channel_rstd, weight, for_tiles


@triton.jit
def recompute(known, tiles, t, V: tl.constexpr):
    """A tile each of xc and dz."""
    mean, scale, bias, low, negative_slope = known
    centred = widen(tiles[0], V) - mean
    if V.keeps_low:
        centred -= low
    dz = widen(tiles[1], V)
    if V.activation is not None and not V.rereads:
        z = centred * scale + bias
        if t.residual is not None:
            z += widen(tiles[2], V)
        coarse: tl.constexpr = tiles[1].dtype.primitive_bitwidth == 16
        dz = backpropagate(dz, z, negative_slope, coarse, V)
    return centred, dz


@triton.jit
def accumulate(sums, known, tiles, t, size, job, step, V: tl.constexpr):
    centred, dz = recompute(known, tiles, t, V)
    if V.dresidual:
        store_tile(t.dresidual, dz, size, job, step, V)
    if V.source == "running" and t.out is not None:
        # Frozen statistics make dx independent of the sums, so one sweep does it all.
        store_tile(t.out, dz * known[1], size, job, step, V)
    centred, dz = trim(centred, size, job, step, V), trim(dz, size, job, step, V)
    error = sums[2]
    if V.recentre:
        error += thin(tl.where(loaded(size, job, step, V), centred, 0.0), V)
    return sums[0] + thin(dz, V), sums[1] + thin(dz * centred, V), error


@triton.jit
def reduce(known, tiles, t, size, job, scalars, V: tl.constexpr):
    _, rstd, weight, for_tiles = known
    sums = thin_zeros(V), thin_zeros(V), thin_zeros(V)
    sums = sweep_up(accumulate, sums, for_tiles, tiles, t, size, job, V)
    plain, product = to_channels(sums[0], sums[1])
    if not V.pooled and (t.dweight is not None or t.dbias is not None):
        term = job.sample * size.terms + job.chunk
        store_terms(t, size, term, job.channel, plain, product * rstd, job.has_channel)
    if V.weighted:
        plain = tl.where(job.has_channel, plain * weight, 0.0)
        product = tl.where(job.has_channel, product * weight, 0.0)
        plain, product = to_groups(plain, product, size, V)
    error = tl.zeros_like(plain)
    if V.recentre:
        error, _ = to_sets(sums[2], sums[2], size, V)
    return plain, product, error


@triton.jit
def merge(t, size, job, scalars, V: tl.constexpr):
    plain, product, error, _ = load_partials(t, size, job, 0, V)
    first = V.tile_parts
    while first < size.parts:
        more = load_partials(t, size, job, first, V)
        plain, product, error = plain + more[0], product + more[1], error + more[2]
        first += V.tile_parts
    plain, product = sum_pair(plain, product, 1)
    return plain, product, tl.sum(error, 1) if V.recentre else tl.zeros_like(plain)


@triton.jit
def settle(totals, known, t, size, job, scalars, V: tl.constexpr):
    """Write what is due once per set."""
    plain, product, error = totals
    rstd = known[0]
    if V.pooled:
        if V.recentre:
            product -= error / set_size(size, V) * plain
        write(t.dbias, job.group, plain, job.has_group)
        write(t.dweight, job.group, product * rstd, job.has_group)
        write(t.sum_dy, job.group, plain, job.has_group)
        write(t.sum_dy_xmu, job.group, product, job.has_group)
    elif V.recentre and t.dweight is not None:
        shift = error / set_size(size, V) * rstd
        tl.store(t.scratch + size.shifts_at + set_index(size, job), shift, job.has_group)


@triton.jit
def differentiate(known, tiles, t, size, job, step, V: tl.constexpr):
    for_tiles, slope, offset = known
    centred, dz = recompute(for_tiles, tiles, t, V)
    dx = dz * for_tiles[1]
    if V.source != "running":
        dx -= centred * slope + offset
    store_tile(t.out, dx, size, job, step, V)


@triton.jit
def apply(totals, known, tiles, t, size, job, scalars, V: tl.constexpr):
    """`totals` is None where an earlier launch, or the caller, has the sums."""
    rstd, _, weight, for_tiles = known
    count = set_size(size, V)
    if totals is not None:
        plain, product, error = totals
    elif V.source == "input":
        plain, product, error, _ = load_totals(t, size, job, V)
    else:
        plain = read(t.sum_dy, job.group, job.has_group, 0.0, V)
        product = read(t.sum_dy_xmu, job.group, job.has_group, 0.0, V)
    if V.source == "given":
        count = widen(count_ranks(t.counts, size.parts), V)

    if V.recentre:
        product -= error / count * plain
    slope = product / count * rstd * rstd * rstd
    offset = plain / count * rstd
    if V.recentre:
        offset -= error / count * slope
    if not V.weighted:
        slope, offset = slope * weight, offset * weight
    slope = against_tile(spread(slope, size, V), V)
    offset = against_tile(spread(offset, size, V), V)
    sweep_down(differentiate, (for_tiles, slope, offset), tiles, t, size, job, V)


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
