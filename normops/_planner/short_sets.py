"""Tiles and sizes of the schedule for very many short sets."""

import math

from .._kernels.arguments import Sizes, TileConfig
from .problem import Hardware, Problem
from .tiling import MAX_OFFSET, ceil_div, power_of_two
from .tuning import VECTOR_BYTES, WARP, Tile

MIN_VALUES_PER_THREAD = 8
MAX_WARPS = 8  # More would have too few registers each, unless one set needs them.
MAX_SET = 8192  # The registers hold no more values than this, with their padding.
MAX_SETS_PER_THREAD = 8
MAX_PREFETCHED = 72 * 2**10  # Every chip that prefetches has 99 KiB of shared memory or more.
MAX_STEPS = 64  # The rounding error of a program's sums grows with its tiles.
SCRATCH_SHARE, FREE_SCRATCH = 10, 2**20  # Terms stay under a tenth of the input and these bytes.


def fits(problem: Problem, hardware: Hardware, wanted: Tile) -> bool:
    """Return whether a set stays in registers, and the samples share their parameters."""
    values = power_of_two(problem.rows) * power_of_two(problem.width * problem.span)
    if values > MAX_SET or problem.pooled or problem.per_sample or problem.prelu or problem.masked:
        return False
    if problem.transposed or (problem.backward and problem.given):
        return False
    return tile_of(problem, hardware, wanted)[0].vector >= problem.sign_bits


def tile_of(problem: Problem, hardware: Hardware, wanted: Tile) -> tuple[TileConfig, int]:
    """Return the tile and its warps, which are more than wanted if a line of sets needs them.

    Neither depends on the number of samples.
    """
    length = problem.width * problem.span
    rows, span = power_of_two(problem.rows), power_of_two(length)
    # Groups without padding are adjacent in the tile too, so that a vector may hold several.
    even, widest = span == length, VECTOR_BYTES // problem.itemsize if problem.aligned else 1
    vector = math.gcd(problem.groups * length if even else length, widest)
    per_thread = wanted.vectors * vector
    if problem.channel_rows:
        per_thread = wanted.vectors * VECTOR_BYTES // problem.itemsize
        per_thread = min(per_thread, rows * min(2 * vector, MAX_SETS_PER_THREAD))
        vector = min(vector, 4) if rows > hardware.tuning.tall_set_rows else vector
    per_warp = WARP * max(per_thread, MIN_VALUES_PER_THREAD)
    line = min(power_of_two(problem.groups) * span, max(wanted.line // problem.itemsize, span))
    warps = max(min(rows * line // per_warp, MAX_WARPS), wanted.warps)
    warps = max(warps, min(rows * span // per_warp, 2 * MAX_WARPS))
    sets = max(warps * per_warp // (rows * span), 1)
    groups = min(sets, power_of_two(problem.groups))
    vector = min(vector, groups * span)
    tile = TileConfig(
        channels_last=problem.channels_last,
        channel_rows=problem.channel_rows,
        samples=sets // groups,
        rows=rows,
        groups=groups,
        span=span,
        vector=vector,
        grouping="even" if even else "uneven",
        wide_offsets=sets // groups * rows * problem.groups * length > MAX_OFFSET,
    )
    return tile, warps


def _values(tile: TileConfig) -> int:
    return tile.samples * tile.rows * tile.groups * tile.span


def can_prefetch(problem: Problem, tile: TileConfig, tiles: int) -> bool:
    """Return whether shared memory holds that many tiles, with their statistics."""
    statistics = 3 * max(problem.itemsize, 4) * tile.samples * tile.groups
    return tiles * (_values(tile) * problem.input_itemsizes + statistics) <= MAX_PREFETCHED


def most_terms(problem: Problem) -> int:
    allowed = problem.samples * problem.sample_bytes // SCRATCH_SHARE + FREE_SCRATCH
    return allowed // max(problem.itemsize, 4)


def sizes_of(problem: Problem, hardware: Hardware, tile: TileConfig, warps: int) -> Sizes:
    tuning, blocks = hardware.tuning, ceil_div(problem.groups, tile.groups)
    tiles = blocks * ceil_div(problem.samples, tile.samples)
    channels = problem.rows if problem.channel_rows else problem.channels
    # A chunk is the programs that together have each channel once.
    chunk = 1 if problem.channel_rows else blocks
    terms = problem.span if problem.backward else 1  # of a chunk, for each channel
    resident = min(tuning.short_warps_per_sm // warps, tuning.short_values_per_sm // _values(tile))
    resident = max(resident // 2 if terms > 1 else resident, 1)
    chunks = ceil_div(hardware.multiprocessors * resident, chunk)
    chunks *= ceil_div(tiles, chunk * chunks * MAX_STEPS)  # in whole waves
    chunks = min(chunks, most_terms(problem) // (2 * terms * channels))
    steps = min(ceil_div(tiles, chunk * max(chunks, 1)), MAX_STEPS if tile.loops else 1)
    chunks = ceil_div(tiles, chunk * steps)
    return Sizes(
        problem.samples, problem.rows, channels, problem.span, problem.width, problem.groups,
        blocks=blocks, programs=chunks * chunk, terms=chunks * terms, tiles=tiles,
    )  # fmt: skip
