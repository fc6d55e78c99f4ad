"""The backward steps.

With xc = x - mean, and dz the gradient before the activation and the scale, the reduction yields
(Σ w·dz, Σ w·dz·xc, Σ xc) per group. Where a set has one weight, w is left out until
apply. The third sum measures the rounding error of the saved mean. PReLU's gradient takes its
place, or the count of a mask's valid values, since a fused norm has saved that error. Over a set of
M values:

    dx = rstd · (w·dz - Σ w·dz / M - xc · rstd² · Σ w·dz·xc / M)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import forward, moments
from .epilogue import epilogue_gradient, with_scale
from .loops import apply_loop, reduce_loop
from .masks import count_valid, only_valid, without_padding
from .numeric import add_compensated, load_vector, store_vector, upcast, upcast_tile
from .scratch import load_partials, store_row_terms, store_terms
from .shared import share_terms
from .sums import (
    broadcast_to_tile,
    per_channel,
    set_size,
    sum_by_channel,
    sum_by_group,
    sum_by_set,
    sum_parts,
    thread_sum,
    thread_sum_zeros,
)
from .tiles import (
    centre_tile,
    deviations,
    load_by_row,
    rows_of,
    select_affine,
    shift_tile,
    store_tile,
    zero_edges,
)
from .transposed import store_in_layout


class Parameters(NamedTuple):
    """A job loads these before its first tile arrives."""

    mean: Any  # [tile_groups]
    mean_lo: Any
    rstd: Any
    channel_mean_lo: Any  # [tile_channels]
    channel_rstd: Any
    weight: Any
    tile_params: Any  # what `recompute` needs


@triton.jit
def load_statistics(ptr, size, job, scalars, cfg: tl.constexpr):
    mean, rstd = forward.load_statistics(ptr, size, job, scalars, cfg)
    mean_lo = tl.zeros_like(mean)
    if cfg.math.split_mean:
        mean_lo = load_vector(ptr.mean, job.sets + job.set, job.has_group, 0.0, cfg)
    return mean, rstd, mean_lo


@triton.jit
def load_parameters(ptr, size, job, scalars, cfg: tl.constexpr):
    params = forward.load_parameters(ptr, size, job, scalars, cfg)
    mean, rstd, mean_lo = load_statistics(ptr, size, job, scalars, cfg)
    channel_rstd, channel_mean_lo = per_channel(rstd, size, cfg), per_channel(mean_lo, size, cfg)
    tile_params = (
        broadcast_to_tile(mean, size, cfg),
        forward.folded(params, channel_rstd, channel_mean_lo, ptr, cfg),
    )
    weight = params.affine[0]
    return Parameters(mean, mean_lo, rstd, channel_mean_lo, channel_rstd, weight, tile_params)


@triton.jit
def recompute(tile_params, tiles, STORES: tl.constexpr, ptr, size, job, step, cfg: tl.constexpr):
    """Return a tile each of xc, dz and the third sum's terms, and the slope from xc to z.

    With STORES, also store the gradients of the residual and the scale.
    """
    x, dy, saved = tiles.x, tiles.dy, tiles.residual
    if STORES:  # Otherwise only dx comes of them. With these at zero, dz is zero too.
        x, dy = only_valid(x, tiles, ptr, cfg), only_valid(dy, tiles, ptr, cfg)
        saved = saved if ptr.residual is None else only_valid(saved, tiles, ptr, cfg)
    mean, params = tile_params
    scale, bias = select_affine(params.affine, params.next_affine, ptr, size, job, step, cfg)
    if cfg.math.correct_mean:  # It is summed by itself, so lanes not loaded must stay zero.
        x, rest = shift_tile(x, params.shift, mean, ptr, size, job, step, cfg)
        centred = centre_tile(x, rest, size, job, step, cfg)
    else:
        centred = deviations(x, mean, params.shift, ptr, size, job, step, cfg)
    dz, third, unscaled = upcast_tile(dy, cfg), centred, centred * scale + bias
    if cfg.math.activation is not None and not cfg.math.reuse_dz:
        dy, z = dz, with_scale(unscaled, tiles.scale, ptr, cfg)
        dz, z = epilogue_gradient(dy, z, saved, params.negative_slope, ptr, cfg)
        if ptr.dprelu is not None:
            third = zero_edges(tl.where(z > 0, 0.0, dy * z), size, job, step, cfg)
    if STORES and cfg.math.dresidual:
        store_tile(ptr.dresidual, dz, size, job, step, cfg)
    if STORES and ptr.dscale is not None:
        store_tile(ptr.dscale, dz * unscaled, size, job, step, cfg)
    return centred, with_scale(dz, tiles.scale, ptr, cfg), third, scale


@triton.jit
def accumulate(sums, tile_params, tiles, ptr, size, job, step, cfg: tl.constexpr):
    centred, dz, third, scale = recompute(tile_params, tiles, True, ptr, size, job, step, cfg)
    if cfg.math.source != "input" and ptr.out is not None:
        # Statistics from elsewhere make dx independent of the sums, so one pass does it all.
        store_in_layout(
            "out", ptr.out, without_padding(dz * scale, tiles, ptr, cfg), size, job, step, cfg
        )
    if ptr.mask is None:
        centred = zero_edges(centred, size, job, step, cfg)
        dz = zero_edges(dz, size, job, step, cfg)
    if cfg.tile.channel_rows:
        if ptr.dweight is not None or ptr.dbias is not None:
            rstd, error = tile_params[1].affine
            terms = tl.sum(tl.sum(tl.join(dz, dz * (centred * rstd + error)), 2), 1)
            store_row_terms(ptr, size, job.block, rows_of(size, job, step, cfg), terms)
        dz *= load_by_row(ptr.weight, 1.0, size, job, step, cfg)
    total = sums[2]
    if cfg.math.correct_mean or ptr.dprelu is not None:
        total += thread_sum(centred if cfg.math.correct_mean else third, cfg)
    elif ptr.mask is not None:
        total += thread_sum(count_valid(tiles.valid, cfg), cfg)
    return sums[0] + thread_sum(dz, cfg), sums[1] + thread_sum(dz * centred, cfg), total


@triton.jit
def mean_error(error, mean, rstd, ptr, size, cfg: tl.constexpr):
    """Return the saved mean's rounding error.

    A larger difference is a mean of the caller's choice.
    """
    mean_lo = error / set_size(size, cfg)
    LAST_PLACE: tl.constexpr = 2.0**-ptr.mean.dtype.element_ty.fp_mantissa_width
    return tl.where(tl.abs(mean_lo) * rstd <= LAST_PLACE * (tl.abs(mean) * rstd + 1), mean_lo, 0.0)


@triton.jit
def reduce(params, tiles, ptr, size, job, scalars, cfg: tl.constexpr):
    sums = thread_sum_zeros(cfg), thread_sum_zeros(cfg), thread_sum_zeros(cfg)
    sums = reduce_loop(accumulate, sums, params.tile_params, tiles, ptr, size, job, cfg)
    sum_dz, sum_dz_xc = sum_by_channel(sums[0], sums[1])
    if cfg.math.split_mean:
        sum_dz_xc -= params.channel_mean_lo * sum_dz
    third = tl.zeros_like(params.mean)
    COUNTS: tl.constexpr = ptr.mask is not None
    if cfg.math.correct_mean or COUNTS or (cfg.math.pooled and ptr.dprelu is not None):
        third = sum_by_set(sums[2], size, cfg)
    WANTED: tl.constexpr = (
        ptr.dweight is not None or ptr.dbias is not None or ptr.dprelu is not None
    )
    if WANTED and not (cfg.math.pooled or cfg.tile.channel_rows):
        term, dweight = job.sample * size.terms + job.chunk, sum_dz_xc
        if cfg.math.correct_mean and cfg.launch.stage == "single":  # Otherwise `batch_sum` does.
            mean_lo = mean_error(third, params.mean, params.rstd, ptr, size, cfg)
            dweight -= per_channel(mean_lo, size, cfg) * sum_dz
        dweight *= forward.magnitude(params.channel_rstd, cfg)
        dprelu = tl.sum(tl.sum(sums[2], 2), 0)
        terms = (sum_dz, dweight) if ptr.dprelu is None else (sum_dz, dweight, dprelu)
        if cfg.tile.spans_batch:
            share_terms(terms, 0, cfg)
        else:
            store_terms(ptr, size, term, job.channel, terms, job.has_channel)
    if cfg.tile.weighted:
        sum_dz = tl.where(job.has_channel, sum_dz * params.weight, 0.0)
        sum_dz_xc = tl.where(job.has_channel, sum_dz_xc * params.weight, 0.0)
        sum_dz, sum_dz_xc = sum_by_group(sum_dz, sum_dz_xc, size, cfg)
    return sum_dz, sum_dz_xc, third


@triton.jit
def merge(ptr, size, job, scalars, cfg: tl.constexpr):
    if ptr.moments is None:
        totals = merge_partials(ptr, size, job, cfg)
    else:  # Another call has taken the sums.
        totals = load_sums(ptr, size, job, cfg)
    return totals


@triton.jit
def load_sums(ptr, size, job, cfg: tl.constexpr):
    if ptr.message is None:
        first, second = ptr.sum_dy, ptr.sum_dy_xmu
    else:
        first, second = ptr.message, ptr.message + size.groups
    sum_dz = load_vector(first, job.group, job.has_group, 0.0, cfg)
    return sum_dz, load_vector(second, job.group, job.has_group, 0.0, cfg), sum_dz


@triton.jit
def merge_partials(ptr, size, job, cfg: tl.constexpr):
    sum_dz, sum_dz_xc, third, _ = load_partials(ptr, size, job, 0, cfg)
    if cfg.launch.stage != "cluster":  # A cluster's partials fit one tile.
        first = cfg.tile.parts
        zero = tl.zeros_like(sum_dz)
        dz_lost, dz_xc_lost, third_lost = zero, zero, zero
        while first < size.parts:
            more = load_partials(ptr, size, job, first, cfg)
            if cfg.launch.stage == "merge":  # Only it can have hundreds of tiles to add in series.
                sum_dz, dz_lost = add_compensated(sum_dz, dz_lost, more[0])
                sum_dz_xc, dz_xc_lost = add_compensated(sum_dz_xc, dz_xc_lost, more[1])
                third, third_lost = add_compensated(third, third_lost, more[2])
            else:
                sum_dz, sum_dz_xc, third = sum_dz + more[0], sum_dz_xc + more[1], third + more[2]
            first += cfg.tile.parts
    sum_dz, sum_dz_xc = sum_parts(sum_dz, sum_dz_xc, cfg)
    USED: tl.constexpr = cfg.math.correct_mean or ptr.dprelu is not None or ptr.mask is not None
    return sum_dz, sum_dz_xc, tl.sum(third, 1) if USED else tl.zeros_like(sum_dz)


@triton.jit
def line(sum_dz, sum_dz_xc, rstd, count, cfg: tl.constexpr):
    """Return each group's slope and offset in dx = scale · dz - (slope · xc + offset)."""
    if cfg.math.form == "clamped":
        rstd = tl.where(rstd < 0, 0.0, rstd)  # A clamped one does not depend on x.
    share = 1 / count
    offset = sum_dz * share * rstd if cfg.math.form == "centred" else tl.zeros_like(sum_dz)
    return sum_dz_xc * share * rstd * rstd * rstd, offset


@triton.jit
def coefficients(totals, params, ptr, size, job, scalars, cfg: tl.constexpr):
    mean_lo, rstd = params.mean_lo, params.rstd
    sum_dz, sum_dz_xc, error = load_sums(ptr, size, job, cfg) if totals is None else totals
    if cfg.math.source == "given":
        count = upcast(count_ranks(ptr.counts, size.parts), cfg)
    elif ptr.moments is not None:
        count = upcast(moments.load_count(ptr, job), cfg)
    elif ptr.mask is not None:
        count = tl.maximum(totals[2], 1.0)
    else:
        count = set_size(size, cfg)

    if cfg.math.correct_mean:
        mean_lo = mean_error(error, params.mean, rstd, ptr, size, cfg)
        sum_dz_xc -= mean_lo * sum_dz
    slope, offset = line(sum_dz, sum_dz_xc, rstd, count, cfg)
    if cfg.math.correct_mean or cfg.math.split_mean:
        offset -= mean_lo * slope
    if ptr.moments is not None and ptr.dmoments is not None:
        slope, offset = moments.line_of_gradient(params.mean, ptr, job, cfg)
    return slope, offset


@triton.jit
def store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg: tl.constexpr):
    """Store BatchNorm's parameter gradients, or the mean's error for `batch_sum`."""
    sum_dz, sum_dz_xc, third = totals
    if ptr.dmoments is not None and ptr.moments is None:
        weight = 1.0 if cfg.tile.weighted else params.weight
        moments.store_gradient(sum_dz * weight, sum_dz_xc * weight, params.rstd, ptr, job)
    if cfg.math.pooled and ptr.moments is None:
        if cfg.math.correct_mean:
            sum_dz_xc -= mean_error(third, params.mean, params.rstd, ptr, size, cfg) * sum_dz
        store_vector(ptr.dbias, job.group, sum_dz, job.has_group)
        store_vector(ptr.dweight, job.group, sum_dz_xc * params.rstd, job.has_group)
        store_vector(ptr.dprelu, job.group, third, job.has_group)
        store_vector(ptr.sum_dy, job.group, sum_dz, job.has_group)
        store_vector(ptr.sum_dy_xmu, job.group, sum_dz_xc, job.has_group)
        moments.store_message(sum_dz, sum_dz_xc, ptr, size, job)
    elif cfg.math.correct_mean and cfg.launch.stage != "single" and ptr.dweight is not None:
        error = mean_error(third, params.mean, params.rstd, ptr, size, cfg) * params.rstd
        if cfg.tile.spans_batch:
            share_terms((per_channel(error, size, cfg),), 3, cfg)
        else:
            tl.store(ptr.scratch + size.errors_at + job.set, error, job.has_group)


@triton.jit
def zero_if_lone(dx, cfg: tl.constexpr):
    """A set of one value has no gradient. The formula would leave an FMA's rounding, times rstd."""
    return dx * 0 if cfg.math.lone_value else dx


@triton.jit
def store_dx(given, tiles, ptr, size, job, step, cfg: tl.constexpr):
    tile_params, slope, offset = given
    FROZEN: tl.constexpr = cfg.math.source == "running"  # Then no reduce has come before.
    centred, dz, _, scale = recompute(tile_params, tiles, FROZEN, ptr, size, job, step, cfg)
    dx = dz * scale if ptr.dy is not None else tl.zeros_like(centred)
    if not FROZEN:
        dx -= centred * slope + offset
    dx = without_padding(zero_if_lone(dx, cfg), tiles, ptr, cfg)
    store_in_layout("out", ptr.out, dx, size, job, step, cfg)


@triton.jit
def apply(coeffs, params, tiles, ptr, size, job, scalars, cfg: tl.constexpr):
    slope, offset = coeffs[0], coeffs[1]
    if not cfg.tile.weighted and ptr.dmoments is None:
        slope, offset = slope * params.weight, offset * params.weight
    slope, offset = broadcast_to_tile(slope, size, cfg), broadcast_to_tile(offset, size, cfg)
    apply_loop(store_dx, (params.tile_params, slope, offset), tiles, ptr, size, job, cfg)


@triton.jit
def count_ranks(counts, ranks):
    """Count a channel's values on all ranks together."""
    rank = tl.arange(0, 32)
    total = tl.zeros((32,), tl.int64)
    first = 0
    while first < ranks:
        total += tl.load(counts + first + rank, first + rank < ranks, other=0)
        first += 32
    return tl.sum(total, 0)
