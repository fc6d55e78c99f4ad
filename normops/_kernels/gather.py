"""The gather kernel: it runs over the output's positions, and reads each input through a map.

Its config lists the steps of a formula, which Triton unrolls as it compiles. A value is a tuple of
[rows, lanes] tiles. A tile has one row, or one lane, if the value does not vary that way.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import gather_arguments
from .activations import activate, sigmoid
from .arguments import kernel_name
from .gather_arguments import GatherConfig
from .numeric import downcast, fast_divmod, round_to, widen_pairs
from .stages import wait_for_previous_launch

WORD_SHIFT = tl.constexpr(gather_arguments.WORD_SHIFT)
WORD_BIAS = tl.constexpr(gather_arguments.WORD_BIAS)


class Tile(NamedTuple):
    row: Any  # [rows], counted across the row axes
    first_lane: Any
    coordinates: Any  # on each axis after the lanes': [rows] on a row axis, and else a scalar


@triton.jit
def integer(word):
    return (word >> WORD_SHIFT).to(tl.int32)


@triton.jit
def long(word):
    return (word - WORD_BIAS) >> WORD_SHIFT


@triton.jit
def multiple(value, VECTOR: tl.constexpr):
    """The value is a multiple already. This only tells the compiler so."""
    return value >> (VECTOR.bit_length() - 1) << (VECTOR.bit_length() - 1)


@triton.jit
def locate(words, cfg: tl.constexpr):
    outer, lane_tile = fast_divmod(tl.program_id(0), integer(words[1]), words[2])
    outer, row_tile = fast_divmod(outer, integer(words[3]), words[4])
    row = row_tile * cfg.rows + tl.arange(0, cfg.rows)
    rest, coordinates = row, ()  # type: Any, Any
    for axis in tl.static_range(1, len(cfg.axes)):
        if axis == cfg.row_axes or axis == len(cfg.axes) - 1:
            coordinate, rest = rest, outer
        else:
            size = integer(words[cfg.axes[axis].words])
            rest, coordinate = fast_divmod(rest, size, words[cfg.axes[axis].words + 1])
        coordinates += (coordinate,)
    return Tile(row, lane_tile * (cfg.blocks * cfg.lanes), coordinates)


@triton.jit
def fold(index, words, AT: tl.constexpr):
    """Send an index in a pad to the one that it copies. The result counts from the first inside."""
    first, last, mirrors = integer(words[AT]), integer(words[AT + 1]), integer(words[AT + 2])
    edge = tl.minimum(tl.maximum(index, first), last)
    return edge - mirrors * (index - edge) - first


@triton.jit
def offset_along(AXIS: tl.constexpr, index, access: tl.constexpr, words, cfg: tl.constexpr):
    """See `Line` in `_planner/gather/axes.py`."""
    AT: tl.constexpr = access.words[AXIS]
    TYPE: tl.constexpr = tl.int64 if access.wide or AXIS > cfg.row_axes else tl.int32
    if access.folded and cfg.axes[AXIS].folded:
        index = fold(index, words, cfg.axes[AXIS].words + 2)
    offset = index.to(TYPE)
    if access.kinds[AXIS] != "unit":
        offset *= long(words[AT]).to(TYPE)
    if access.kinds[AXIS] == "stairs":
        stair = (index.to(tl.int64) * long(words[AT + 2]) + long(words[AT + 3])) >> 32
        offset += stair.to(TYPE) * long(words[AT + 1]).to(TYPE)
    return offset


@triton.jit
def address(access: tl.constexpr, block: tl.constexpr, ptr, words, tile, cfg: tl.constexpr):
    """Return pointers and their mask, as [lanes, rows] if the access is transposed.

    Where Triton cannot see which values are neighbours in memory, it takes the last axis's to be.
    """
    VECTOR: tl.constexpr = access.vector
    origin = long(words[access.origin])
    by_row, has_row = tl.zeros((1,), tl.int32), tl.full((1,), 1, tl.int1)
    by_lane, has_lane = by_row, has_row
    for axis in tl.static_range(1, len(cfg.axes)):
        if access.kinds[axis] != "none":
            offset = offset_along(axis, tile.coordinates[axis - 1], access, words, cfg)
            if axis > cfg.row_axes:
                origin += offset
            else:
                by_row += offset
                has_row = tile.row < multiple(integer(words[0]), VECTOR if access.transposed else 1)
    if access.kinds[0] != "none":
        first = (tile.first_lane + block * cfg.lanes) // access.repeats
        lane = first + tl.arange(0, cfg.lanes // access.repeats)
        by_lane = offset_along(0, lane, access, words, cfg)
        if cfg.masks_lanes:
            lanes = integer(words[cfg.axes[0].words]) // access.repeats
            has_lane = lane < multiple(lanes, 1 if access.transposed else VECTOR)
    start = ptr[access.pointer] + multiple(origin, VECTOR)
    if by_row.numel == 1:  # As a [1, lanes] load, this would force its layout on whole tiles.
        pointers, mask = start + multiple(by_row, VECTOR) + by_lane, has_lane
    elif access.transposed:
        pointers = start + (multiple(by_lane, VECTOR)[:, None] + by_row[None, :])
        mask = has_lane[:, None] & has_row[None, :]
    else:
        pointers = start + (multiple(by_row, VECTOR)[:, None] + by_lane[None, :])
        mask = has_row[:, None] & has_lane[None, :]
    return pointers, mask


@triton.jit
def load(access: tl.constexpr, block: tl.constexpr, ptr, words, tile, cfg: tl.constexpr):
    """Masked lanes may hold anything."""
    pointers, mask = address(access, block, ptr, words, tile, cfg)
    value = tl.load(pointers, mask)
    if len(value.shape) == 1:
        value = value[None, :]
    elif access.transposed:
        value = tl.trans(value)
    DOUBLINGS: tl.constexpr = access.repeats.bit_length() - 1
    for _ in tl.static_range(DOUBLINGS):
        value = tl.interleave(value, value)
    if cfg.launch.nvidia and access.vector > 1 and not access.transposed and len(cfg.steps) > 3:
        value = widen_pairs(value)
    return value.to(tl.float64 if cfg.fp64 else tl.float32)


@triton.jit
def store(value, access: tl.constexpr, block: tl.constexpr, ptr, words, tile, cfg: tl.constexpr):
    pointers, mask = address(access, block, ptr, words, tile, cfg)
    value = downcast(value, pointers)
    if len(pointers.shape) == 1:
        pointers, mask = pointers[None, :], mask[None, :]
    elif access.transposed:
        value = tl.trans(value)
    tl.store(pointers, value, mask)


@triton.jit
def number(value: tl.constexpr, cfg: tl.constexpr):
    return tl.full((1, 1), value, tl.float64 if cfg.fp64 else tl.float32)


@triton.jit
def rsqrt(value, cfg: tl.constexpr):
    """The hardware's is off by up to 2 ulp, which is only good enough for 16 bits."""
    if cfg.fp64:
        root = 1 / tl.sqrt(value)
    elif cfg.coarse:
        root = tl.rsqrt(value)
    else:
        root = tl.div_rn(1.0, tl.sqrt_rn(value))
    return root


@triton.jit
def pointwise(step: tl.constexpr, x, y, cfg: tl.constexpr):
    if step.op == "add":
        x += y
    elif step.op == "sub":
        x -= y
    elif step.op == "mul":
        x *= y
    elif step.op == "rsqrt":
        x = rsqrt(x, cfg)
    elif step.op == "round":
        x = round_to(x, tl.dtype(step.option)).to(x.dtype)
    elif step.op == "sigmoid":
        x = sigmoid(x, cfg.coarse and cfg.launch.nvidia)
    else:
        slope = number(step.option.negative_slope, cfg)
        NAME: tl.constexpr = step.option.name
        x = activate(x, NAME, slope, cfg.coarse and cfg.launch.nvidia)
    return x


@triton.jit
def row_mean(value, POWER: tl.constexpr, norm: tl.constexpr, cfg: tl.constexpr):
    BLOCKS: tl.constexpr = cfg.blocks
    total = number(0.0, cfg).broadcast_to(1, cfg.lanes)
    for block in tl.static_range(BLOCKS):
        x = value[block]
        if (block + 1) * cfg.lanes > norm.channels:
            x = tl.where(block * cfg.lanes + tl.arange(0, cfg.lanes)[None, :] < norm.channels, x, 0)
        total += x * x if POWER == 2 else x
    return tl.sum(total, 1, keep_dims=True) * number(1 / norm.channels, cfg)


@triton.jit
def normalize(value, norm: tl.constexpr, cfg: tl.constexpr):
    """Normalize each row, which holds all the channels of one position."""
    if norm.form == "centred":
        for _ in tl.static_range(2):  # The second round removes the mean's rounding error.
            mean = row_mean(value, 1, norm, cfg)
            value = [x - mean for x in value]
    square = row_mean(value, 2, norm, cfg)
    if norm.form == "clamped":
        rstd = rsqrt(square, cfg)
        rstd = tl.where(rstd > number(1 / norm.eps, cfg), number(1 / norm.eps, cfg), rstd)
    else:
        rstd = rsqrt(square + number(norm.eps, cfg), cfg)
    return [x * rstd for x in value]


@triton.jit
def run(index: tl.constexpr, values, ptr, words, tile, cfg: tl.constexpr):
    """Return the value of a step, given those of the steps before it."""
    BLOCKS: tl.constexpr = cfg.blocks
    step: tl.constexpr = cfg.steps[index]
    option: tl.constexpr = step.option
    result = ()  # type: Any
    if step.op == "norm":
        result = normalize(values[step.first], option, cfg)
    else:
        for block in tl.static_range(BLOCKS):
            if step.op == "load":
                result += (load(option, block, ptr, words, tile, cfg),)
            elif step.op == "constant":
                result += (number(option, cfg),)
            elif step.op == "store":
                store(values[step.first][block], option, block, ptr, words, tile, cfg)
            else:
                x, y = values[step.first][block], values[step.second][block]
                result += (pointwise(step, x, y, cfg),)
    return result


def _name(specialization: Any) -> str:
    (config,) = (c for c in specialization.constants.values() if isinstance(c, GatherConfig))
    return kernel_name(config)


@triton.jit(repr=_name)
def gather_kernel(ptr, words, cfg: tl.constexpr):
    tile = locate(words, cfg)
    wait_for_previous_launch(cfg)
    values = ()  # type: Any
    for index in tl.static_range(len(cfg.steps)):
        if cfg.steps[index].op == "store":
            run(index, values, ptr, words, tile, cfg)
        else:
            values += (run(index, values, ptr, words, tile, cfg),)
