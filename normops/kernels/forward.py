"""The forward steps. A partial or a total is (count, mean, M2) per group."""

import triton
import triton.language as tl

from .activations import activate
from .numeric import blend, inverse_root, read, sum_pair, widen, write
from .scratch import load_partials, load_totals, set_index, store_terms
from .sums import count_within, spread, thin, thin_zeros, to_sets
from .sweeps import sweep_down, sweep_up
from .tiles import only_owned, store_tile, trim


@triton.jit
def load_affine(t, size, job, V: tl.constexpr):
    index = job.sample * size.channels + job.channel if V.per_sample else job.channel
    weight = read(t.weight, index, job.has_channel, 1.0, V)
    return weight, read(t.bias, index, job.has_channel, 0.0, V)


@triton.jit
def load_statistics(t, size, job, scalars, V: tl.constexpr):
    """The mean and rstd of each group, where this call does not compute them."""
    if V.source == "running":
        mean = read(t.running_mean, job.group, job.has_group, 0.0, V)
        rstd = inverse_root(read(t.running_var, job.group, job.has_group, 1.0, V) + scalars.eps)
    else:
        mean = read(t.mean, set_index(size, job), job.has_group, 0.0, V)
        rstd = read(t.rstd, set_index(size, job), job.has_group, 0.0, V)
    return mean, rstd


@triton.jit
def prepare(t, size, job, scalars, V: tl.constexpr):
    return load_affine(t, size, job, V)


@triton.jit
def accumulate(sums, pivot, tiles, t, size, job, step, V: tl.constexpr):
    deviation = only_owned(widen(tiles[0], V) - pivot, size, job, step, V)
    return sums[0] + thin(deviation, V), sums[1] + thin(deviation * deviation, V)


@triton.jit
def moments(count, pivot, linear, square):
    """(count, mean, M2) from the sums of deviations from a pivot near the mean."""
    shift = linear / tl.maximum(count, 1.0)
    m2 = square - shift * linear
    return count, pivot + shift, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def reduce(known, tiles, t, size, job, scalars, V: tl.constexpr):
    # The pivot is the first tile's mean: unlike a single value, no outlier takes it far away.
    lanes = thin(trim(widen(tiles[0], V), size, job, 0, V), V)
    total, _ = to_sets(lanes, lanes, size, V)
    pivot = total / tl.maximum(count_within(V.tile_rows, V.tile_span, size, job, V), 1.0)

    sums = thin_zeros(V), thin_zeros(V)
    centre = spread(pivot, size, V)[None, :, None]
    sums = sweep_up(accumulate, sums, centre, tiles, t, size, job, V)
    linear, square = to_sets(sums[0], sums[1], size, V)
    count = count_within(size.chunk_rows, size.chunk_span, size, job, V)
    return moments(count, pivot, linear, square)


@triton.jit
def pool(count, mean, m2):
    """Merge [groups, parts] partials along the parts."""
    total, weighted = sum_pair(count, count * mean, 1)
    pivot = weighted / tl.maximum(total, 1.0)
    deviation = tl.where(count > 0, mean - pivot[:, None], 0.0)
    linear, square = sum_pair(count * deviation, m2 + count * deviation * deviation, 1)
    return moments(total, pivot, linear, square)


@triton.jit
def merge(t, size, job, V: tl.constexpr):
    count, mean, m2 = load_partials(t, size, job, 0, V)
    first = V.tile_parts
    while first < size.parts:
        more, other_mean, other_m2 = load_partials(t, size, job, first, V)
        delta = other_mean - mean
        shift = delta * (more / tl.maximum(count + more, 1.0))
        mean = tl.where(count > 0, mean + shift, other_mean)
        m2 += other_m2 + count * shift * delta
        count += more
        first += V.tile_parts
    return pool(count, mean, m2)


@triton.jit
def coefficients(totals, scalars):
    count, mean, m2 = totals
    return mean, inverse_root(m2 / tl.maximum(count, 1.0) + scalars.eps)


@triton.jit
def save_statistics(mean, rstd, t, size, job):
    write(t.mean, set_index(size, job), mean, job.has_group)
    write(t.rstd, set_index(size, job), rstd, job.has_group)


@triton.jit
def settle(totals, known, t, size, job, scalars, V: tl.constexpr):
    """Write what is due once per set."""
    mean, rstd = coefficients(totals, scalars)
    save_statistics(mean, rstd, t, size, job)
    if t.running_mean is not None:
        unbiased = totals[2] / (totals[0] - 1)
        if V.pooled:
            blend(t.running_mean, job.group, mean, job.has_group, scalars.momentum, V)
            blend(t.running_var, job.group, unbiased, job.has_group, scalars.momentum, V)
        else:
            store_terms(t, size, job.sample, job.group, mean, unbiased, job.has_group)


@triton.jit
def normalize(known, tiles, t, size, job, step, V: tl.constexpr):
    mean, scale, bias, negative_slope = known
    # Centring first makes constant input give exactly the bias.
    z = (widen(tiles[0], V) - mean) * scale + bias
    if t.residual is not None:
        z += widen(tiles[2], V)
    coarse: tl.constexpr = tiles[0].dtype.primitive_bitwidth == 16
    store_tile(t.out, activate(z, negative_slope, coarse, V), size, job, step, V)


@triton.jit
def apply(totals, known, tiles, t, size, job, scalars, V: tl.constexpr):
    """`totals` is None where an earlier launch, or the caller, has the statistics."""
    if totals is not None:
        mean, rstd = coefficients(totals, scalars)
    elif V.source == "input":
        mean, rstd = coefficients(load_totals(t, size, job), scalars)
    else:
        mean, rstd = load_statistics(t, size, job, scalars, V)
        if V.source == "running" and job.part == 0:
            save_statistics(mean, rstd, t, size, job)
    weight, bias = known
    per_channel = (
        spread(mean, size, V)[None, :, None],
        (spread(rstd, size, V) * weight)[None, :, None],
        bias[None, :, None],
        scalars.negative_slope,
    )
    sweep_down(normalize, per_channel, tiles, t, size, job, V)
