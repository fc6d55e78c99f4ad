"""Tile geometry: fit a tile of a chosen size to a problem, and cut the problem into jobs."""

import math
from dataclasses import dataclass

from .problem import Hardware, Problem
from .tuning import VECTOR_BYTES, WARP, Tile, Tuning

MAX_OFFSET = 2**30  # Offsets inside a tile or a chunk have 32 bits.
MAX_GROUP_CHANNELS = 128  # A wider channels-last group is cut into pieces.
MAX_UNEVEN_GROUPS = 16  # Each sum over uneven groups gathers a (groups, channels) tile.
MAX_STRADDLING_VECTORS = 64  # A longer span gains too little to be worth another kernel.


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


@dataclass(frozen=True)
class Tiling:
    """A tile's shape and a job's extent. `_kernels.arguments.Sizes` explains the terms."""

    warps: int
    vector: int
    rows: int
    channels: int
    span: int
    block_groups: int
    blocks: int
    pieces: int
    row_chunks: int
    row_steps: int
    span_chunks: int
    span_steps: int

    @property
    def chunks(self) -> int:
        return self.row_chunks * self.span_chunks

    @property
    def parts(self) -> int:
        return self.pieces * self.chunks

    @property
    def jobs(self) -> int:
        """This counts the jobs of one sample."""
        return self.blocks * self.parts

    @property
    def steps(self) -> int:
        return self.row_steps * self.span_steps


def fit(
    problem: Problem, hardware: Hardware, tile: Tile, steps: int = 1, programs_per_set: int = 0
) -> Tiling:
    """Cut the problem into jobs of about `steps` tiles, or at most `programs_per_set` a set."""
    vector, rows, channels, span, block_groups = (
        _channels_last(problem, tile, programs_per_set)
        if problem.channels_last
        else _channels_first(problem, hardware.tuning, tile, programs_per_set)
    )
    while rows > 1 and rows * problem.channels * problem.span > MAX_OFFSET:
        rows //= 2

    row_tiles = ceil_div(problem.rows, rows)
    span_tiles = ceil_div(_reach(problem, vector), span)
    pieces = ceil_div(problem.width, channels)
    if programs_per_set:
        row_chunks = ceil_div(row_tiles, ceil_div(row_tiles, programs_per_set // pieces))
        span_chunks = ceil_div(
            span_tiles, ceil_div(span_tiles, programs_per_set // pieces // row_chunks)
        )
    else:
        span_chunks = ceil_div(span_tiles, steps)
        row_chunks = ceil_div(row_tiles, max(steps // span_tiles, 1))
    warps = max(min(tile.warps, rows * channels * span // (WARP * vector)), 1)
    blocks = ceil_div(problem.groups, block_groups)
    along_rows = row_chunks, ceil_div(row_tiles, row_chunks)
    along_span = span_chunks, ceil_div(span_tiles, span_chunks)
    shape = rows, channels, span
    return Tiling(warps, vector, *shape, block_groups, blocks, pieces, *along_rows, *along_span)


def rows_to_join(problem: Problem, line: int) -> int:
    """Return how many of BatchNorm's rows, side by side, come closest to whole cache lines."""
    row = problem.channels * problem.itemsize
    if not (problem.pooled and problem.channels_last) or problem.masked or line % row == 0:
        return 1
    return math.gcd(problem.rows, line // math.gcd(line, row))


def is_ragged(problem: Problem, vector: int) -> bool:
    return not problem.channels_last and problem.span % vector != 0


def straddles(problem: Problem, tiling: Tiling) -> bool:
    """Return whether spans are short, and every vector lies in one set and in at most two spans."""
    return (
        is_ragged(problem, tiling.vector)
        # Only weight and bias follow a vector across.
        and not (problem.shift or problem.prelu or problem.masked)
        and problem.width * problem.span % tiling.vector == 0
        and tiling.vector < problem.span < MAX_STRADDLING_VECTORS * tiling.vector
    )


def _reach(problem: Problem, vector: int) -> int:
    """Count the lanes that a span needs. A ragged span may start anywhere in its first vector."""
    return problem.span + vector - 1 if is_ragged(problem, vector) else problem.span


def _widest_vector(problem: Problem, tile: Tile) -> int:
    return max(tile.access // problem.itemsize, problem.sign_bits) if problem.aligned else 1


def _values(problem: Problem, tile: Tile, vector: int) -> int:
    # A narrow access still fills a register, and needs an address and a mask of its own.
    return tile.bytes // VECTOR_BYTES * min(VECTOR_BYTES // problem.itemsize, 4 * vector)


def _groups_within(problem: Problem, channels: int, vector: int) -> int:
    """Return the most whole groups that fit in `channels` and end on a vector boundary."""
    groups = min(channels // problem.width, problem.groups)
    if problem.uneven:
        groups = min(groups, MAX_UNEVEN_GROUPS)
    return groups - groups % (vector // math.gcd(vector, problem.width))


def _channels_last(
    problem: Problem, tile: Tile, programs_per_set: int
) -> tuple[int, int, int, int, int]:
    vector = math.gcd(problem.channels, _widest_vector(problem, tile))
    channels = tile.line // problem.itemsize
    # With few rows, a wider tile is the only way to give every thread a vector.
    channels = max(channels, tile.warps * WARP * vector // power_of_two(problem.rows))
    channels = min(channels, power_of_two(problem.channels))
    if problem.width > MAX_GROUP_CHANNELS and not programs_per_set:
        vector, block_groups = math.gcd(vector, problem.width), 1
        channels = min(channels, power_of_two(problem.width))
    else:
        while math.lcm(vector, problem.width) > max(2 * MAX_GROUP_CHANNELS, problem.width):
            vector //= 2
        channels = max(channels, math.lcm(vector, problem.width))
        block_groups = _groups_within(problem, power_of_two(channels), vector)
        channels = power_of_two(block_groups * problem.width)
    rows = min(max(_values(problem, tile, vector) // channels, 1), power_of_two(problem.rows))
    return vector, rows, channels, 1, block_groups


def _channels_first(
    problem: Problem, tuning: Tuning, tile: Tile, programs_per_set: int
) -> tuple[int, int, int, int, int]:
    vector = _widest_vector(problem, tile)
    # A window needs each row and sample to start aligned, or sums would vary with their place.
    windows = problem.span * problem.itemsize >= tile.window
    vector = math.gcd(vector, problem.span * (problem.channels if windows else 1))
    values, reach = _values(problem, tile, vector), _reach(problem, vector)

    channels = power_of_two(ceil_div(problem.width, programs_per_set)) if programs_per_set else 1
    span = max(min(power_of_two(reach), values // channels, tile.max_span), vector)
    if problem.rows > 1:
        # Rows fill the tile instead of lanes past the span's end.
        loops = power_of_two(problem.rows) * power_of_two(reach) * channels > values
        short, long = tuning.short_span, tuning.long_span
        if loops and problem.rows >= tuning.rows_to_fill and short < reach < 3 * long:
            # The long tile serves wherever it pads the span little.
            length = long if reach >= 1.5 * long or 0.75 * long <= reach <= long else short
            span = min(length, tile.max_span, max(values // channels, vector))
        channels = max(channels, tile.line // (span * problem.itemsize))
    rows = min(max(values // (channels * span), 1), power_of_two(problem.rows))
    channels = min(max(channels, values // (rows * span)), power_of_two(problem.channels))
    if channels < problem.width:
        return vector, rows, channels, span, 1
    block_groups = _groups_within(problem, channels, 1)
    return vector, rows, power_of_two(block_groups * problem.width), span, block_groups
