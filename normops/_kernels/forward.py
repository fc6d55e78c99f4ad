"""The forward steps.

A partial or a total is (count, mean, low, M2) per group, where `low` is what rounding took from the
mean. Without it, fp32 data near 10,000 would be centred only to within 0.0005.
"""

import triton
import triton.language as tl

from .activations import activate
from .numeric import blend, inverse_root, pin, read, sum_pair, unpack, write
from .scratch import load_partials, store_terms
from .sums import (
    against_tile,
    count_within,
    pair_to_sets,
    set_size,
    spread,
    thin,
    thin_zeros,
    to_sets,
    to_tile,
)
from .sweeps import sweep_down, sweep_up
from .tiles import by_lane, deviate, store_tile, trim


@triton.jit
def load_affine(t, size, job, ahead: tl.constexpr, V: tl.constexpr):
    """The weight and bias of each channel, or of the one `ahead` of it."""
    index, mask = job.group if V.pooled else job.channel, job.has_channel
    if ahead:
        index, mask = index + ahead, index + ahead < size.channels
    if V.per_sample:
        index += job.sample * size.channels
    return read(t.weight, index, mask, 1.0, V), read(t.bias, index, mask, 0.0, V)


@triton.jit
def fold_affine(affine, rstd, low, t, V: tl.constexpr):
    """What takes a centred value to its output: a scale and a bias, against a tile."""
    weight, bias = affine
    # 16-bit output would not show `low`, but sums of an activation's derivative do.
    precise: tl.constexpr = t.x.dtype.element_ty.primitive_bitwidth > 16
    if V.source == "input" and (precise or (V.keeps_low and V.activation is not None)):
        bias -= low * rstd * weight
    return against_tile(rstd * weight, V), against_tile(bias, V)


@triton.jit
def rstds(t, job):
    return t.mean + 2 * job.sets if t.rstd is None else t.rstd


@triton.jit
def load_statistics(t, size, job, scalars, V: tl.constexpr):
    """The mean and rstd of each group, where this call does not compute them."""
    if V.source == "running" and t.running_var is not None:
        mean = read(t.running_mean, job.group, job.has_group, 0.0, V)
        rstd = inverse_root(
            read(t.running_var, job.group, job.has_group, 1.0, V) + scalars.eps, t.x
        )
    else:
        mean = read(t.mean, job.set, job.has_group, 0.0, V)
        rstd = read(rstds(t, job), job.set, job.has_group, 0.0, V)
    return mean, rstd


@triton.jit
def prepare(t, size, job, scalars, V: tl.constexpr):
    """Each channel's parameters, and those for the lanes that overhang its span."""
    own = load_affine(t, size, job, 0, V)
    return own, load_affine(t, size, job, 1, V) if V.overhangs else own


@triton.jit
def accumulate(sums, pivot, tiles, t, size, job, step, V: tl.constexpr):
    deviation = trim(deviate(tiles[0], pivot, size, job, step, V), size, job, step, V)
    return sums[0] + thin(deviation, V), sums[1] + thin(deviation * deviation, V)


@triton.jit
def moments(count, pivot, linear, square):
    """A partial, from the sums of deviations from a pivot near the mean."""
    shift = linear / tl.maximum(count, 1.0)
    mean, m2 = pivot + shift, square - shift * linear
    return count, mean, shift - (mean - pivot), tl.where(m2 < 0, 0.0, m2)


@triton.jit
def reduce(known, tiles, t, size, job, scalars, V: tl.constexpr):
    # The pivot is the first tile's mean: unlike a single value, no outlier takes it far away.
    total = to_sets(thin(trim(unpack(tiles[0], V), size, job, 0, V), V), size, V)
    pivot = pin(total / tl.maximum(count_within(V.tile_rows, V.tile_span, size, job, V), 1.0))

    sums = thin_zeros(V), thin_zeros(V)
    centre = to_tile(pivot, size, V)
    sums = sweep_up(accumulate, sums, centre, tiles, t, size, job, V)
    linear, square = pair_to_sets(sums[0], sums[1], size, V)
    if V.role == "whole":
        count = set_size(size, V).broadcast_to(V.tile_groups)
    else:
        count = count_within(job.rows, job.length + V.vector, size, job, V)
    return moments(count, pivot, linear, square)


@triton.jit
def pool(count, mean, low, m2):
    """Merge [groups, parts] partials along the parts."""
    total, weighted = sum_pair(count, count * (mean + low), 1)
    pivot = pin(weighted / tl.maximum(total, 1.0))
    deviation = tl.where(count > 0, (mean - pivot[:, None]) + low, 0.0)
    linear, square = sum_pair(count * deviation, m2 + count * deviation * deviation, 1)
    return moments(total, pivot, linear, square)


@triton.jit
def load_moments(t, size, job, first, scalars, V: tl.constexpr):
    """Partials from reduce, or else from SyncBatchNorm's ranks."""
    if V.source == "input":
        count, mean, low, m2 = load_partials(t, size, job, first, V)
    else:
        rank = first + tl.arange(0, V.tile_parts)[None, :]
        count = read(t.counts, rank, rank < size.parts, 0.0, V)
        index = rank * size.groups + job.group[:, None]
        mean = read(t.rank_mean, index, count > 0, 0.0, V)
        rstd = read(t.rank_rstd, index, count > 0, 1.0, V)
        low, m2 = tl.zeros_like(mean), count * (1 / (rstd * rstd) - scalars.eps)
    return count, mean, low, m2


@triton.jit
def merge(t, size, job, scalars, V: tl.constexpr):
    count, mean, low, m2 = load_moments(t, size, job, 0, scalars, V)
    if V.merge_loops:
        first = V.tile_parts
        while first < size.parts:
            # Chan's update in each lane. Its first mean stays, and `low` takes what it moves by.
            more, next_mean, next_low, next_m2 = load_moments(t, size, job, first, scalars, V)
            mean = tl.where(count > 0, mean, next_mean)
            delta = (next_mean - mean) + (next_low - low)
            shift = delta * (more / tl.maximum(count + more, 1.0))
            low += shift
            m2 += next_m2 + count * shift * delta
            count += more
            first += V.tile_parts
    return pool(count, mean, low, m2)


@triton.jit
def factor(totals, known, t, size, job, scalars, V: tl.constexpr):
    """What apply needs of each group: its mean, its rstd and `low`."""
    if V.source == "input" or V.role == "merge":
        count, mean, low, m2 = totals
        rstd = inverse_root(m2 / tl.maximum(count, 1.0) + scalars.eps, t.x)
        # So far below the last place it is only noise, and would spoil constant input's bias.
        noise = tl.abs(low) < tl.abs(mean) * (2.0**-63 if V.double else 2.0**-34)
        low = tl.where(noise, 0.0, low)
    else:
        mean, rstd = load_statistics(t, size, job, scalars, V)
        low = tl.zeros_like(mean)
    return mean, rstd, low


@triton.jit
def save_statistics(factors, mask, t, job):
    write(t.mean, job.set, factors[0], mask)
    write(rstds(t, job), job.set, factors[1], mask)


@triton.jit
def settle(totals, factors, known, t, size, job, scalars, V: tl.constexpr):
    """Write what is due once per set."""
    mean = totals[1]
    save_statistics(factors, job.has_group, t, job)
    if V.keeps_low:
        write(t.mean, job.sets + job.set, factors[2], job.has_group)
    if t.running_mean is not None:
        unbiased = totals[3] / (totals[0] - 1)
        if V.pooled:
            blend(t.running_mean, job.group, mean, job.has_group, scalars.momentum, V)
            blend(t.running_var, job.group, unbiased, job.has_group, scalars.momentum, V)
        else:
            store_terms(t, size, job.sample, job.group, mean, unbiased, job.has_group)


@triton.jit
def normalize(known, tiles, t, size, job, step, V: tl.constexpr):
    mean, own, following, negative_slope = known
    scale, bias = by_lane(own, following, size, job, step, V)
    # Centring first makes constant input give exactly the bias.
    z = (unpack(tiles[0], V) - mean) * scale + bias
    if t.residual is not None:
        z += unpack(tiles[2], V)
    coarse: tl.constexpr = t.out.dtype.element_ty.primitive_bitwidth == 16
    store_tile(t.out, activate(z, negative_slope, coarse, V), size, job, step, V)


@triton.jit
def apply(factors, known, tiles, t, size, job, scalars, V: tl.constexpr):
    if V.source == "running":
        save_statistics(factors, tl.where(job.has_group, job.part, 1) == 0, t, job)
    mean = to_tile(factors[0], size, V)
    rstd, low = spread(factors[1], size, V), spread(factors[2], size, V)
    own, following = fold_affine(known[0], rstd, low, t, V), fold_affine(known[1], rstd, low, t, V)
    sweep_down(normalize, (mean, own, following, scalars.negative_slope), tiles, t, size, job, V)
