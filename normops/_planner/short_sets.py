"""Tiles and sizes of the schedule for very many short sets."""

import math

from .._kernels.arguments import Sizes, TileConfig
from .problem import VECTOR_BYTES, Hardware, Problem
from .tiling import MAX_OFFSET, WARP, ceil_div, power_of_two

# Backward holds x, dy and two sums for each value, and forward only x.
VECTORS_PER_THREAD_BACKWARD, VECTORS_PER_THREAD = 2, 4
MIN_VALUES_PER_THREAD = 8
MIN_WARPS, MAX_WARPS = 4, 16
MAX_SET = 8192  # values with their padding, of which the registers hold no more
MIN_LINE = 64  # bytes of a row: two sectors are the least that uses memory well
WARPS_PER_SM = 16  # of resident programs; more would only add terms
MAX_STEPS = 64  # the rounding error of a program's sums grows with its tiles
SCRATCH_SHARE, FREE_SCRATCH = 10, 2**20  # terms stay under a tenth of the input and these bytes


def fits(problem: Problem) -> bool:
    """Whether a set stays in registers, and the samples share their parameters."""
    values = power_of_two(problem.rows) * power_of_two(problem.width * problem.span)
    return values <= MAX_SET and not (problem.pooled or problem.per_sample)


def tile_of(problem: Problem, hardware: Hardware, sums_batch: bool) -> tuple[TileConfig, int]:
    """And its warps. Neither depends on the number of samples."""
    length = problem.width * problem.span
    rows, span = power_of_two(problem.rows), power_of_two(length)
    # Groups without padding are adjacent in the tile too, so that a vector may hold several.
    even, widest = span == length, VECTOR_BYTES // problem.itemsize if problem.aligned else 1
    vector = math.gcd(problem.groups * length if even else length, widest)
    vectors = VECTORS_PER_THREAD_BACKWARD if problem.backward else VECTORS_PER_THREAD
    if length * rows < MIN_VALUES_PER_THREAD:  # the statistics take as many registers as the values
        vectors //= 2
    per_warp = WARP * max(vectors * vector, MIN_VALUES_PER_THREAD)
    line = min(power_of_two(problem.groups) * span, max(MIN_LINE // problem.itemsize, span))
    warps = min(max(rows * line // per_warp, MIN_WARPS), MAX_WARPS)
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
        loops=sums_batch,
        prefetch=int(sums_batch and hardware.nvidia and vector > 1),
        wide_offsets=sets // groups * rows * problem.groups * length > MAX_OFFSET,
    )
    return tile, warps


def sizes_of(problem: Problem, hardware: Hardware, sums_batch: bool) -> Sizes:
    tile, warps = tile_of(problem, hardware, sums_batch)
    blocks = ceil_div(problem.groups, tile.groups)
    tiles = blocks * ceil_div(problem.samples, tile.samples)
    channels = problem.rows if problem.channel_rows else problem.channels
    # A chunk is the programs that together have each channel once.
    chunk = 1 if problem.channel_rows else blocks
    terms = problem.span if problem.backward else 1  # of a chunk, for each channel
    chunks = ceil_div(hardware.multiprocessors * WARPS_PER_SM // warps, chunk)
    allowed = problem.samples * problem.sample_bytes // SCRATCH_SHARE + FREE_SCRATCH
    chunks = min(chunks, allowed // (2 * terms * channels * max(problem.itemsize, 4)))
    steps = min(ceil_div(tiles, chunk * max(chunks, 1)), MAX_STEPS if sums_batch else 1)
    chunks = ceil_div(tiles, chunk * steps)
    return Sizes(
        problem.samples, problem.rows, channels, problem.span, problem.width, problem.groups,
        blocks=blocks, programs=chunks * chunk, terms=chunks * terms, tiles=tiles,
    )  # fmt: skip
