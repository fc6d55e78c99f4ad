"""The forward steps.

The reduction yields (count, mean, mean_lo, M2) per group, where `mean_lo` is the mean's rounding
error. Without it, fp32 data near 10,000 would be centred only to within 0.0005. A norm that
does not centre has a mean of 0, and saves only rstd, with a minus sign where eps has clamped it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .epilogue import epilogue, total_of, with_scale
from .loops import apply_loop, reduce_loop
from .masks import count_valid, only_valid, select_valid, without_padding
from .moments import load_moments, load_ranks, store_message, store_moments
from .numeric import (
    downcast,
    load_running,
    load_vector,
    prevent_fma,
    rsqrt,
    store_vector,
    upcast,
    upcast_tile,
    update_running,
)
from .scratch import load_partials, store_terms
from .sums import (
    as_tile_operand,
    broadcast_to_tile,
    count_within,
    per_channel,
    set_size,
    spread_by_thread,
    sum_by_set,
    sum_by_thread,
    sum_pair_by_set,
    sum_parts,
    thread_sum,
    thread_sum_zeros,
)
from .tiles import (
    between,
    centre_tile,
    deviations,
    load_by_row,
    load_mask,
    select_affine,
    shift_tile,
    store_tile,
    tile_position,
    zero_edges,
)
from .transposed import store_in_layout


class Parameters(NamedTuple):
    affine: Any  # each channel's weight and bias
    next_affine: Any  # the next channel's, for a vector that straddles both
    shift: Any  # These two broadcast against a tile. With a total, the first is its `sum_shift`.
    negative_slope: Any
    factor: Any
    running: Any  # each group's mean and variance


@triton.jit
def load_affine(ptr, size, job, ahead: tl.constexpr, cfg: tl.constexpr):
    """Load the weight and the bias of each channel, or of the channel `ahead` of it."""
    index, mask = job.group if cfg.math.pooled else job.channel, job.has_channel
    if ahead:
        index, mask = index + ahead, index + ahead < size.channels
    if cfg.math.per_sample:
        index += job.sample * size.channels
    weights = None if cfg.tile.channel_rows else ptr.weight
    biases = None if cfg.tile.channel_rows else ptr.bias
    return load_vector(weights, index, mask, 1.0, cfg), load_vector(biases, index, mask, 0.0, cfg)


@triton.jit
def magnitude(rstd, cfg: tl.constexpr):
    return tl.abs(rstd) if cfg.math.form == "clamped" else rstd


@triton.jit
def fold_affine(affine, rstd, mean_lo, ptr, cfg: tl.constexpr):
    """Return the scale and the bias in z = (x - mean) · scale + bias, shaped for a tile."""
    weight, bias = affine
    # 16-bit output shows `mean_lo` only where an exact shift puts a flat set between two floats.
    # Backward's sums do show it, and must have forward's kinks.
    precise: tl.constexpr = ptr.x.dtype.element_ty.primitive_bitwidth > 16 or cfg.math.exact_shift
    summed: tl.constexpr = cfg.math.activation is not None or cfg.math.backward
    has_lo: tl.constexpr = cfg.math.source == "input" or cfg.math.source == "moments"
    if has_lo and (precise or (cfg.math.split_mean and summed)):
        bias -= mean_lo * rstd * weight
    return as_tile_operand(magnitude(rstd, cfg) * weight, cfg), as_tile_operand(bias, cfg)


@triton.jit
def rstd_pointer(ptr, job, cfg: tl.constexpr):
    BEFORE: tl.constexpr = 1 + cfg.math.split_mean if cfg.math.form == "centred" else 0
    return ptr.mean + BEFORE * job.sets if cfg.math.packed else ptr.rstd


@triton.jit
def load_statistics(ptr, size, job, scalars, cfg: tl.constexpr):
    """Load each group's mean and rstd, for a call that does not compute them."""
    if cfg.math.source == "running" and ptr.running_var is not None:
        mean = load_vector(ptr.running_mean, job.group, job.has_group, 0.0, cfg)
        rstd = rsqrt(
            load_vector(ptr.running_var, job.group, job.has_group, 1.0, cfg) + scalars.eps, ptr.x
        )
    else:
        means = ptr.mean if cfg.math.form == "centred" else None
        mean = load_vector(means, job.set, job.has_group, 0.0, cfg)
        rstd = load_vector(rstd_pointer(ptr, job, cfg), job.set, job.has_group, 0.0, cfg)
    return mean, rstd


@triton.jit
def load_parameters(ptr, size, job, scalars, cfg: tl.constexpr):
    affine = load_affine(ptr, size, job, 0, cfg)
    next_affine = load_affine(ptr, size, job, 1, cfg) if cfg.tile.straddles else affine
    channel = job.group if cfg.math.pooled else job.channel
    index = job.sample * size.channels + channel if cfg.math.shift_per_sample else channel
    shifts = None if cfg.tile.channel_rows else ptr.sum_shift if ptr.shift is None else ptr.shift
    shift = as_tile_operand(load_vector(shifts, index, job.has_channel, 0.0, cfg), cfg)
    slope = scalars.negative_slope
    if ptr.prelu is not None:
        slope = as_tile_operand(load_vector(ptr.prelu, channel, job.has_channel, 0.0, cfg), cfg)
    running = load_running(ptr, job.group, job.has_group, cfg)
    return Parameters(affine, next_affine, shift, slope, scalars.factor, running)


@triton.jit
def load_x(params, tiles, ptr, size, job, step, cfg: tl.constexpr):
    """Return the tile of x, or of the total that stands for it. Masked lanes stay zero."""
    x = tiles.x
    if ptr.total is not None:
        shift = params.shift
        if cfg.tile.channel_rows:
            shift = load_by_row(ptr.sum_shift, 0.0, size, job, step, cfg)
        shift *= upcast(load_mask(size, job, step, cfg), cfg)
        x = total_of(x, tiles.skip, shift, params.factor, ptr, cfg)
    return x


@triton.jit
def accumulate(sums, given, tiles, ptr, size, job, step, cfg: tl.constexpr):
    params, pivot = given
    x = load_x(params, tiles, ptr, size, job, step, cfg)
    if ptr.total is not None:
        store_tile(ptr.total, x, size, job, step, cfg)
    x, rest = shift_tile(x, params.shift, pivot, ptr, size, job, step, cfg)
    deviation = zero_edges(centre_tile(x, rest, size, job, step, cfg), size, job, step, cfg)
    return sums[0] + thread_sum(deviation, cfg), sums[1] + thread_sum(deviation * deviation, cfg)


@triton.jit
def accumulate_valid(sums, params, tiles, ptr, size, job, step, cfg: tl.constexpr):
    """Any tile may be all padding. So each thread has pivots of its own, from its first values."""
    count, pivot, linear, square = sums
    more = sum_by_thread(count_valid(tiles.valid, cfg), cfg)
    total = sum_by_thread(upcast_tile(only_valid(tiles.x, tiles, ptr, cfg), cfg), cfg)
    # A pivot is a value of x's type, so that it can stand in for the padding.
    mean = downcast(prevent_fma(total / tl.maximum(more, 1.0)), ptr.x)
    pivot = tl.where(count > 0, pivot, upcast(mean, cfg))
    pivots = spread_by_thread(pivot, tiles.x, cfg)
    x = select_valid(tiles.x, downcast(pivots, ptr.x), tiles.valid, cfg)
    deviation = upcast_tile(x, cfg) - pivots
    linear += sum_by_thread(deviation, cfg)
    return count + more, pivot, linear, square + sum_by_thread(deviation * deviation, cfg)


@triton.jit
def moments(count, pivot, linear, square, cfg: tl.constexpr):
    """Make a partial from the sums of deviations from a pivot near the mean."""
    if cfg.math.form != "centred":
        linear = tl.zeros_like(linear)
    shift = linear / tl.maximum(count, 1.0)
    mean, m2 = pivot + shift, square - shift * linear
    return count, mean, shift - (mean - pivot), tl.where(m2 < 0, 0.0, m2)


@triton.jit
def reduce_valid(params, tiles, ptr, size, job, cfg: tl.constexpr):
    zeros = thread_sum_zeros(cfg)
    sums = reduce_loop(
        accumulate_valid, (zeros, zeros, zeros, zeros), params, tiles, ptr, size, job, cfg
    )
    counts, pivots, linear, square = sums
    count, total = sum_pair_by_set(counts, prevent_fma(counts * pivots + linear), size, cfg)
    pivot = prevent_fma(total / tl.maximum(count, 1.0))
    step = tl.where(counts > 0, pivots - broadcast_to_tile(pivot, size, cfg), 0.0)
    moved = linear + counts * step
    linear, square = sum_pair_by_set(moved, square + step * (linear + moved), size, cfg)
    return moments(count, pivot, linear, square, cfg)


@triton.jit
def reduce_all(params, tiles, ptr, size, job, cfg: tl.constexpr):
    # The pivot is the first tile's mean: unlike a single value, no outlier takes it far away.
    x = load_x(params, tiles, ptr, size, job, 0, cfg)
    x, _ = shift_tile(x, params.shift, 0.0, ptr, size, job, 0, cfg)
    total = sum_by_set(thread_sum(zero_edges(x, size, job, 0, cfg), cfg), size, cfg)
    count = count_within(cfg.tile.rows, cfg.tile.span, size, job, cfg)
    pivot = prevent_fma(total / tl.maximum(count, 1.0))
    if cfg.math.form != "centred":
        pivot = tl.zeros_like(pivot)

    sums = thread_sum_zeros(cfg), thread_sum_zeros(cfg)
    centre = broadcast_to_tile(pivot, size, cfg)
    sums = reduce_loop(accumulate, sums, (params, centre), tiles, ptr, size, job, cfg)
    linear, square = sum_pair_by_set(sums[0], sums[1], size, cfg)
    if cfg.launch.stage == "single":
        count = set_size(size, cfg).broadcast_to(cfg.tile.groups)
    else:
        count = count_within(job.rows, job.length + cfg.tile.vector, size, job, cfg)
    return moments(count, pivot, linear, square, cfg)


@triton.jit
def reduce(params, tiles, ptr, size, job, scalars, cfg: tl.constexpr):
    if ptr.mask is None:
        partial = reduce_all(params, tiles, ptr, size, job, cfg)
    else:
        partial = reduce_valid(params, tiles, ptr, size, job, cfg)
    return partial


@triton.jit
def merge_moments(count, mean, mean_lo, m2, cfg: tl.constexpr):
    """Merge [groups, parts] partials along the parts."""
    # A lane that fused its own product into the sum would get another pivot than its neighbour.
    total, weighted = sum_parts(count, prevent_fma(count * (mean + mean_lo)), cfg)
    pivot = prevent_fma(weighted / tl.maximum(total, 1.0))
    deviation = tl.where(count > 0, (mean - pivot[:, None]) + mean_lo, 0.0)
    linear, square = sum_parts(count * deviation, m2 + count * deviation * deviation, cfg)
    return moments(total, pivot, linear, square, cfg)


@triton.jit
def load_parts(ptr, size, job, first, scalars, cfg: tl.constexpr):
    """Load the partials that reduce has left, or else those of other tiles or ranks."""
    if cfg.math.source == "input":
        count, mean, mean_lo, m2 = load_partials(ptr, size, job, first, cfg)
    elif ptr.moments is not None:
        count, mean, mean_lo, m2 = load_moments(ptr, size, job, first, scalars, cfg)
    else:
        count, mean, mean_lo, m2 = load_ranks(ptr, size, job, first, scalars, cfg)
    return count, mean, mean_lo, m2


@triton.jit
def merge(ptr, size, job, scalars, cfg: tl.constexpr):
    count, mean, mean_lo, m2 = load_parts(ptr, size, job, 0, scalars, cfg)
    exact = count.to(tl.float64)  # The caller sees the count of `merged`, which fp32 would round.
    if cfg.launch.stage != "cluster":  # A cluster's partials fit one tile.
        first = cfg.tile.parts
        while first < size.parts:
            # Each lane does Chan's update. The first mean stays, and `mean_lo` takes the changes.
            more, next_mean, next_mean_lo, next_m2 = load_parts(ptr, size, job, first, scalars, cfg)
            mean = tl.where(count > 0, mean, next_mean)
            delta = (next_mean - mean) + (next_mean_lo - mean_lo)
            shift = delta * (more / tl.maximum(count + more, 1.0))
            mean_lo += shift
            m2 += next_m2 + count * shift * delta
            count += more
            if ptr.merged is not None:
                exact += more
            first += cfg.tile.parts
    count, mean, mean_lo, m2 = merge_moments(count, mean, mean_lo, m2, cfg)
    if ptr.merged is not None:
        store_moments((tl.sum(exact, 1), mean, mean_lo, m2), ptr, job)
    return count, mean, mean_lo, m2


@triton.jit
def coefficients(totals, params, ptr, size, job, scalars, cfg: tl.constexpr):
    """Return what apply needs of each group: its mean, its rstd and `mean_lo`."""
    if cfg.math.source == "input" or cfg.launch.stage == "merge":
        count, mean, mean_lo, m2 = totals
        if ptr.mask is not None or cfg.math.source == "moments":
            # An empty set's rstd must be finite, also with an eps of 0.
            m2 = tl.where(count > 0, m2, 1.0)
        if cfg.math.form == "clamped":
            rstd = rsqrt(m2 / tl.maximum(count, 1.0), ptr.x)
            rstd = tl.where(rstd * scalars.eps > 1, -1 / scalars.eps, rstd)
        else:
            rstd = rsqrt(m2 / tl.maximum(count, 1.0) + scalars.eps, ptr.x)
        # Far below one ulp it is noise, and constant input would not give exactly the bias.
        noise = tl.abs(mean_lo) < tl.abs(mean) * (2.0**-63 if cfg.math.fp64 else 2.0**-34)
        mean_lo = tl.where(noise, 0.0, mean_lo)
    else:
        mean, rstd = load_statistics(ptr, size, job, scalars, cfg)
        mean_lo = tl.zeros_like(mean)
    return mean, rstd, mean_lo


@triton.jit
def save_statistics(coeffs, mask, ptr, job, cfg: tl.constexpr):
    if cfg.math.form == "centred":
        store_vector(ptr.mean, job.set, coeffs[0], mask)
    store_vector(rstd_pointer(ptr, job, cfg), job.set, coeffs[1], mask)
    if cfg.math.split_mean:
        store_vector(ptr.mean, job.sets + job.set, coeffs[2], mask)


@triton.jit
def store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg: tl.constexpr):
    """Save the statistics, and update the running ones or leave their terms for `batch_sum`."""
    mean = totals[1]
    if ptr.mean is not None:
        save_statistics(coeffs, job.has_group, ptr, job, cfg)
    if cfg.launch.stage == "single":  # It has no merge to do this.
        store_moments(totals, ptr, job)
    if ptr.message is not None and cfg.math.source == "input":
        store_message(mean, coeffs[1], ptr, size, job)
        store_vector(ptr.message + 2 * size.groups, job.group, set_size(size, cfg), job.group == 0)
    if ptr.running_mean is not None:
        unbiased = totals[3] / (totals[0] - 1)
        if cfg.math.pooled:
            updates = job.has_group
            if (ptr.mask is not None or cfg.math.source == "moments") and not cfg.math.overwrite:
                updates &= totals[0] > 1  # A variance takes two values.
            update_running(
                ptr, job.group, params.running, mean, unbiased, updates, scalars.momentum, cfg
            )
        else:
            store_terms(ptr, size, job.sample, job.group, (mean, unbiased), job.has_group)


@triton.jit
def folded(params, rstd, mean_lo, ptr, cfg: tl.constexpr):
    """Return the parameters with `fold_affine` applied."""
    affine = fold_affine(params.affine, rstd, mean_lo, ptr, cfg)
    next_affine = fold_affine(params.next_affine, rstd, mean_lo, ptr, cfg)
    return Parameters(
        affine, next_affine, params.shift, params.negative_slope, params.factor, params.running
    )


@triton.jit
def normalize(given, tiles, ptr, size, job, step, cfg: tl.constexpr):
    mean, params = given
    scale, bias = select_affine(params.affine, params.next_affine, ptr, size, job, step, cfg)
    x = load_x(params, tiles, ptr, size, job, step, cfg)
    if ptr.total is not None and cfg.math.source == "running":  # There was no reduce to store it.
        store_tile(ptr.total, x, size, job, step, cfg)
    # Centring first makes constant input give exactly the bias.
    z = deviations(x, mean, params.shift, ptr, size, job, step, cfg) * scale + bias
    z = with_scale(z, tiles.scale, ptr, cfg)
    origin, mask, lane = tile_position(size, job, step, cfg)
    mask &= between(lane, job.begin, job.end, cfg)
    y = epilogue(z, tiles.residual, params.negative_slope, ptr, origin, job.offsets, mask, cfg)
    store_in_layout("out", ptr.out, without_padding(y, tiles, ptr, cfg), size, job, step, cfg)
    if ptr.x_copy is not None:
        store_in_layout("x_copy", ptr.x_copy, tiles.x, size, job, step, cfg)


@triton.jit
def apply(coeffs, params, tiles, ptr, size, job, scalars, cfg: tl.constexpr):
    if cfg.math.source == "running":
        save_statistics(coeffs, tl.where(job.has_group, job.part, 1) == 0, ptr, job, cfg)
    mean = broadcast_to_tile(coeffs[0], size, cfg)
    rstd, mean_lo = per_channel(coeffs[1], size, cfg), per_channel(coeffs[2], size, cfg)
    given = mean, folded(params, rstd, mean_lo, ptr, cfg)
    apply_loop(normalize, given, tiles, ptr, size, job, cfg)


@triton.jit
def copy_vectors(index, ptr, size, cfg: tl.constexpr):
    """Copy the vectors that backward reads. Doing it here spares each copy a launch."""
    LANES: tl.constexpr = 32 * cfg.launch.warps
    for each in tl.static_range(len(cfg.launch.copies)):
        source, target = ptr[cfg.launch.copies[each][0]], ptr[cfg.launch.copies[each][1]]
        length = size.vector_length.to(tl.int64)
        if cfg.launch.copies[each][2]:
            length *= size.samples
        start = index.to(tl.int64) * LANES
        while start < length:
            place = start + tl.arange(0, LANES)
            tl.store(target + place, tl.load(source + place, place < length), place < length)
            start += size.programs.to(tl.int64) * LANES
