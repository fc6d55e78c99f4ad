"""The stage for very many short sets: a tile holds many sets whole, and needs no merge.

The tensor is dense (samples, rows, groups, length), and a set spans the rows and the length:

    GroupNorm, InstanceNorm           as in `tiles.py`, with length = width · span
    channel norm, channels last       a sample for each position, which is one group
    channel norm, channels first      a row for each channel, and a group for each position

Where `batch_sum` follows, programs take many tiles in turn and add up their terms, which keeps the
scratch small. If weights follow the groups, a program's tiles all have the same groups.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import backward, forward
from .epilogue import epilogue, epilogue_gradient, total_of, with_scale
from .moments import store_moments
from .numeric import (
    INTERPRETED,
    downcast,
    fast_divmod,
    load_vector,
    prevent_fma,
    upcast,
    upcast_tile,
)
from .scratch import store_terms
from .signs import load_signs
from .sums import set_size
from .tiles import clip, round_down


def _count(start: Any, stop: Any, step: Any, num_stages: int) -> Iterator[Any]:
    """Triton 3.6's interpreter cannot make a `range` of run-time values."""
    while start < stop:
        yield start
        start += step


tile_range = _count if INTERPRETED else tl.range


class Sets(NamedTuple):
    """This is the place of a tile. The steps read its last three fields as they read a `Job`'s."""

    origin: Any
    offsets: Any  # [samples, rows, groups · length]: groups and length merge for wide accesses
    mask: Any
    set: Any  # [samples, 1, groups]
    has_group: Any
    sets: Any


class Parameters(NamedTuple):
    weight: Any
    bias: Any
    shift: Any  # With a total, this is its `sum_shift`.
    factor: Any


@triton.jit
def lanes_of(block, size, cfg: tl.constexpr):
    """Return where a block of groups starts in a row, each lane's offset, and its mask."""
    LENGTH: tl.constexpr = cfg.tile.span
    lane, first = tl.arange(0, cfg.tile.groups * LENGTH), block.to(tl.int64) * cfg.tile.groups
    groups = clip(size.groups - first, cfg.tile.groups)
    if cfg.tile.grouping == "even":
        start, offset, mask = first * LENGTH, lane, lane < round_down(groups * LENGTH, cfg)
    else:
        length = round_down(size.width * size.span, cfg)
        start, offset = first * length, lane // LENGTH * length + lane % LENGTH
        mask = (lane % LENGTH < length) & (lane // LENGTH < groups)
    return round_down(start, cfg), offset, mask


@triton.jit
def locate(tile, size, cfg: tl.constexpr):
    batch, block = fast_divmod(tile, size.blocks, size.inv_blocks)
    first = batch.to(tl.int64) * cfg.tile.samples
    sample, row = tl.arange(0, cfg.tile.samples), tl.arange(0, cfg.tile.rows)
    has_sample = sample < clip(size.samples - first, cfg.tile.samples)
    start, lane, has_lane = lanes_of(block, size, cfg)
    stride = round_down(size.groups.to(tl.int64) * size.width * size.span, cfg)
    step = stride if cfg.tile.wide_offsets else stride.to(tl.int32)
    offsets = (sample[:, None, None] * size.rows + row[None, :, None]) * step
    offsets += lane[None, None, :]
    mask = has_sample[:, None, None] & (row < size.rows)[None, :, None] & has_lane[None, None, :]
    group = block.to(tl.int64) * cfg.tile.groups + tl.arange(0, cfg.tile.groups)
    return Sets(
        first * size.rows * stride + start,
        offsets,
        mask,
        (first + sample)[:, None, None] * size.groups + group[None, None, :],
        has_sample[:, None, None] & (group < size.groups)[None, None, :],
        size.samples.to(tl.int64) * size.groups,
    )


@triton.jit
def load_tile(pointer, sets, cfg: tl.constexpr):
    """A tensor that is absent is all zeros."""
    if pointer is None:
        tile = tl.zeros((1, 1, 1), tl.float32)
    else:
        tile = tl.load(pointer + sets.origin + sets.offsets, sets.mask, other=0.0)
    return upcast_tile(tile, cfg)


@triton.jit
def load_x(params, ptr, sets, cfg: tl.constexpr):
    """Return the total, or x + shift and by how much that sum was rounded up."""
    x, excess = load_tile(ptr.x, sets, cfg), 0.0
    if ptr.total is not None:
        x = total_of(x, load_tile(ptr.skip, sets, cfg), params.shift, params.factor, ptr, cfg)
        store_tile(ptr.total, x, sets)
        x = tl.where(sets.mask, upcast(x, cfg), 0.0)
    elif ptr.shift is not None:
        total = x + params.shift
        if cfg.math.exact_shift:
            # This is cheaper than `two_sum`, but leaves some rounding if the shift exceeds x.
            excess = (total - x) - params.shift
        x = tl.where(sets.mask, total, 0.0)
    return x, excess


@triton.jit
def store_tile(pointer, tile, sets):
    tl.store(pointer + sets.origin + sets.offsets, downcast(tile, pointer), sets.mask)


@triton.jit
def sum_by_set(tile, cfg: tl.constexpr):
    """Sum each set. After a needless reshape, Triton 3.6 may give each thread the whole tile."""
    if cfg.tile.groups == 1:
        tile = tl.sum(tile, 2, keep_dims=True)
    elif cfg.tile.span > 1:
        tile = tl.sum(
            tile.reshape(cfg.tile.samples, cfg.tile.rows, cfg.tile.groups, cfg.tile.span), 3
        )
    return tl.sum(tile, 1, keep_dims=True) if cfg.tile.rows > 1 else tile


@triton.jit
def per_lane(value, cfg: tl.constexpr):
    """Shape the sets' values to broadcast against a tile."""
    if cfg.tile.groups > 1 and cfg.tile.span > 1:
        # The broadcast covers the rows too, or Triton 3.6 may give each thread all of them.
        SAMPLES: tl.constexpr = cfg.tile.samples
        ROWS: tl.constexpr = cfg.tile.rows
        value = value[:, :, :, None].broadcast_to(SAMPLES, ROWS, cfg.tile.groups, cfg.tile.span)
        value = value.reshape(SAMPLES, ROWS, cfg.tile.groups * cfg.tile.span)
    return value


@triton.jit
def channels_of(block, size, cfg: tl.constexpr):
    """Return the channel of each row or lane, its place in that channel's span, and its mask."""
    if cfg.tile.channel_rows:
        channel = tl.arange(0, cfg.tile.rows)
        place, mask = 0, channel < size.rows
    else:
        start, offset, mask = lanes_of(block, size, cfg)
        channel, place = start + offset, 0
        if not cfg.tile.channels_last:
            channel, place = channel // size.span, channel % size.span
    return channel, place, mask


@triton.jit
def load_operand(pointer, channel, mask, default: tl.constexpr, cfg: tl.constexpr):
    """Load a value for each channel, shaped to broadcast against a tile."""
    value = load_vector(pointer, channel, mask, default, cfg)
    return value[None, :, None] if cfg.tile.channel_rows else value[None, None, :]


@triton.jit
def load_saved(like, ptr, sets, cfg: tl.constexpr):
    """Load a tile of the residual, or of backward's bit mask. Without either, return `like`."""
    if ptr.residual is not None:
        like = tl.load(ptr.residual + sets.origin + sets.offsets, sets.mask, other=0.0)
    elif cfg.math.backward and ptr.signs is not None:
        like = load_signs(ptr, sets.origin, sets.offsets, sets.mask, cfg)
    return like


@triton.jit
def normalize(params, ptr, size, sets, scalars, cfg: tl.constexpr):
    """Run forward on one tile, and return its sets' terms for the running statistics."""
    x, excess = load_x(params, ptr, sets, cfg)
    count = set_size(size, cfg)
    if cfg.math.form == "centred":
        pivot = prevent_fma(sum_by_set(x, cfg) / count)
        deviation = tl.where(sets.mask, x - per_lane(pivot, cfg) - excess, 0.0)
        linear, square = sum_by_set(deviation, cfg), sum_by_set(deviation * deviation, cfg)
    else:
        square = sum_by_set(x * x, cfg)
        pivot, linear = tl.zeros_like(square), tl.zeros_like(square)
    totals = forward.moments(count, pivot, linear, square, cfg)
    coeffs = forward.coefficients(totals, None, ptr, size, sets, scalars, cfg)
    forward.save_statistics(coeffs, sets.has_group, ptr, sets, cfg)
    store_moments(totals, ptr, sets)
    mean, rstd, mean_lo = coeffs
    if cfg.math.form == "centred":
        x = deviation - per_lane(mean - pivot + mean_lo, cfg)
    z = x * per_lane(forward.magnitude(rstd, cfg), cfg) * params.weight + params.bias
    if ptr.out is not None:
        z = with_scale(z, load_tile(ptr.scale, sets, cfg), ptr, cfg)
        residual, slope = load_saved(z, ptr, sets, cfg), scalars.negative_slope
        y = epilogue(z, residual, slope, ptr, sets.origin, sets.offsets, sets.mask, cfg)
        store_tile(ptr.out, y, sets)
    unbiased = totals[3] / (count - 1)
    return tl.where(sets.has_group, mean, 0.0), tl.where(sets.has_group, unbiased, 0.0)


@triton.jit
def differentiate(params, ptr, size, sets, scalars, cfg: tl.constexpr):
    """Run backward on one tile, and return each value's terms for dbias and dweight."""
    centred, excess = load_x(params, ptr, sets, cfg)
    dz = load_tile(ptr.dy, sets, cfg)
    mean, rstd, mean_lo = backward.load_statistics(ptr, size, sets, scalars, cfg)
    if cfg.math.form == "centred":
        centred = tl.where(sets.mask, centred - per_lane(mean, cfg) - excess, 0.0)
        if cfg.math.correct_mean:
            mean_lo = backward.mean_error(sum_by_set(centred, cfg), mean, rstd, ptr, size, cfg)
        centred -= per_lane(mean_lo, cfg)
    scale = per_lane(forward.magnitude(rstd, cfg), cfg)
    standard = centred * scale
    unscaled, scales = standard * params.weight + params.bias, load_tile(ptr.scale, sets, cfg)
    if cfg.math.activation is not None:
        z, saved = with_scale(unscaled, scales, ptr, cfg), load_saved(dz, ptr, sets, cfg)
        dz, _ = epilogue_gradient(dz, z, saved, scalars.negative_slope, ptr, cfg)
    if cfg.math.dresidual:
        store_tile(ptr.dresidual, dz, sets)
    if ptr.dscale is not None:
        store_tile(ptr.dscale, dz * unscaled, sets)
    dz = with_scale(dz, scales, ptr, cfg)
    if ptr.out is not None:
        weighted = dz * params.weight
        sum_dz, sum_dz_xc = sum_by_set(weighted, cfg), sum_by_set(weighted * centred, cfg)
        slope, offset = backward.line(sum_dz, sum_dz_xc, rstd, set_size(size, cfg), cfg)
        dx = weighted * scale - (centred * per_lane(slope, cfg) + per_lane(offset, cfg))
        store_tile(ptr.out, backward.zero_if_lone(dx, cfg), sets)
    return thread_sum(dz, cfg), thread_sum(dz * standard, cfg)


@triton.jit
def thread_sum(tile, cfg: tl.constexpr):
    """Where a thread's vector lies in one channel, its sum takes fewer registers."""
    if cfg.tile.channel_rows:
        VECTOR: tl.constexpr = cfg.tile.vector
        tile = tile.reshape(cfg.tile.samples, cfg.tile.rows, cfg.tile.groups // VECTOR, VECTOR)
        tile = tl.sum(tile, 3)
    return tile


@triton.jit
def run_tile(tile, params, ptr, size, scalars, cfg: tl.constexpr):
    if cfg.math.backward:
        terms = differentiate(params, ptr, size, locate(tile, size, cfg), scalars, cfg)
    else:
        terms = normalize(params, ptr, size, locate(tile, size, cfg), scalars, cfg)
    return terms


@triton.jit
def zero_terms(cfg: tl.constexpr):
    ROWS: tl.constexpr = cfg.tile.rows if cfg.math.backward else 1
    LANES: tl.constexpr = cfg.tile.groups * (cfg.tile.span if cfg.math.backward else 1)
    return thread_sum(upcast(tl.full((cfg.tile.samples, ROWS, LANES), 0, tl.float32), cfg), cfg)


@triton.jit
def leave_terms(first, second, index, ptr, size, cfg: tl.constexpr):
    AXIS: tl.constexpr = 1 if cfg.tile.channel_rows else 0
    first, second = tl.sum(tl.sum(first, 0), AXIS), tl.sum(tl.sum(second, 0), AXIS)
    chunk, block = fast_divmod(index, size.blocks, size.inv_blocks)
    if cfg.math.backward:
        channel, place, mask = channels_of(block, size, cfg)
        term = index if cfg.tile.channel_rows else chunk * size.span + place
    else:
        term, channel = chunk, block * cfg.tile.groups + tl.arange(0, cfg.tile.groups)
        first, second, mask = first / size.samples, second / size.samples, channel < size.groups
    store_terms(ptr, size, term.to(tl.int64), channel, (first, second), mask)


@triton.jit
def short_sets(index, ptr, size, scalars, cfg: tl.constexpr):
    _, block = fast_divmod(index, size.blocks, size.inv_blocks)
    channel, _, has_channel = channels_of(block, size, cfg)
    params = Parameters(
        load_operand(ptr.weight, channel, has_channel, 1.0, cfg),
        load_operand(ptr.bias, channel, has_channel, 0.0, cfg),
        load_operand(
            ptr.shift if ptr.total is None else ptr.sum_shift, channel, has_channel, 0.0, cfg
        ),
        scalars.factor,
    )
    if cfg.tile.loops:
        first, second = zero_terms(cfg), zero_terms(cfg)
        # Tiles wait in shared memory. A prefetch to L2 would double the requests, which limit us.
        for tile in tile_range(index, size.tiles, size.programs, num_stages=cfg.tile.prefetch + 1):
            terms = run_tile(tile, params, ptr, size, scalars, cfg)
            first, second = first + terms[0], second + terms[1]
        leave_terms(first, second, index, ptr, size, cfg)
    else:
        run_tile(index, params, ptr, size, scalars, cfg)
