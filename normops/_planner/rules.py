"""Which schedule and tile suit a problem. `tools/sweep.py` measures what these rules rest on.

The rules for sets that stay in shared memory are in `resident.py`, and those for a channel
norm of channels-first input in `channel_rows.py`.
Sizes are in bytes, unless a name says otherwise.
"""

from dataclasses import replace

from . import channel_rows, resident, short_sets
from .choice import (
    HALF_VECTOR,
    KIB,
    LONG_ROWS,
    MAX_GROUP_ROW,
    MAX_WIDTH,
    MIB,
    MIN_LINE,
    MIN_LINE_CHANNELS,
    PREFETCH,
    STREAMING,
    TINY_MAX,
    Choice,
)
from .problem import VECTOR_BYTES, Hardware, Problem
from .tiling import SHORT_TILE_SPAN, Tile, ceil_div, fit, power_of_two, rows_to_join

WARP_BYTES = 2 * KIB  # what a warp holds with four vectors a thread
# Up to this size, larger clusters cost less than a launch for `batch_sum`. One sample's stay as
# they are.
SPANS_BATCH_MAX, SPANS_BATCH_MAX_ALONE = 3 * MIB, 8 * MIB


def choose(problem: Problem, hardware: Hardware) -> Choice:
    limit = SPANS_BATCH_MAX_ALONE if problem.samples == 1 else SPANS_BATCH_MAX
    return replace(_first_rule(problem, hardware), spans_batch=problem.known_bytes <= limit)


def _first_rule(problem: Problem, hardware: Hardware) -> Choice:
    """Of those that apply, from the fewest launches to the most."""
    if problem.channel_rows:
        return channel_rows.choose(problem, hardware)
    if choice := _short_sets(problem):
        return choice
    if problem.channels_last:
        joins = rows_to_join(problem, STREAMING.line) > 1
        if not problem.reduces:
            return Choice("three_stage", STREAMING if joins else LONG_ROWS, columns=joins)
        return (
            resident.channels_last(problem, hardware)
            or _single_last(problem, hardware)
            or _two_stage_last(problem)
            or _three_stage_last(problem, hardware, columns=problem.uneven or joins)
        )
    tile = replace(STREAMING, window=_window(problem))
    if choice := _few_short_planes(problem, hardware, tile):
        return choice
    if _needs_columns(problem):
        return _three_stage_last(problem, hardware, columns=True)
    if not problem.reduces:
        return Choice("three_stage", tile)
    return (
        resident.channels_first(problem, hardware, tile)
        or _single_first(problem, hardware)
        or _twice_read_first(problem, hardware, tile)
    )


# Short sets

SMALL_SAMPLE = KIB  # with a program for each sample, starting them takes longer than their work
FEW_POSITIONS = 4  # of a channel in a sample: its terms would be as large as its values
MANY_SAMPLES = 256  # fewer leave few terms, and little for a program to add up
# `batch_sum` goes through the samples in series, which then takes longer than reading them.
SERIAL_SAMPLES, SERIAL_SAMPLE_MAX = 4096, 16 * KIB
# Such a set is best left to one warp, which needs no barriers. Smaller ones need none anyway.
ONE_WARP_MIN, ONE_WARP_MAX_BACKWARD, TWO_WARPS_MAX_BACKWARD = 128, 512, KIB


def _short_sets(problem: Problem) -> Choice | None:
    short = problem.sample_bytes <= SMALL_SAMPLE or problem.rows * problem.span <= FEW_POSITIONS
    if problem.backward:
        serial = problem.samples >= SERIAL_SAMPLES and problem.sample_bytes <= SERIAL_SAMPLE_MAX
        short = serial or (short and problem.samples >= MANY_SAMPLES)
    tile = _short_sets_tile(problem)
    if short and short_sets.fits(problem, tile):
        return Choice("short_sets", tile, prefetch=2 * PREFETCH)
    return None


def _short_sets_tile(problem: Problem) -> Tile:
    """Backward holds x, dy and two sums for each value, and forward only x."""
    if problem.set_bytes < ONE_WARP_MIN or problem.rows > 1:
        return Tile(warps=4, vectors=min(problem.itemsize, 4), line=MIN_LINE)
    if problem.backward and problem.set_bytes > ONE_WARP_MAX_BACKWARD:
        warps = 4 if problem.set_bytes > TWO_WARPS_MAX_BACKWARD else 2
        return Tile(warps, vectors=4, line=MIN_LINE)
    return Tile(warps=1, vectors=2 if problem.backward else 4, line=MIN_LINE)


# Channels last

SINGLE_LAST_MAX = 64 * KIB  # with more to do, one program takes longer than three launches
SINGLE_LAST_MAX_UNEVEN = 24 * KIB  # uneven groups waste lanes
FOUR_WARPS_MAX = 32 * KIB  # more work than this is quicker on eight warps
FOUR_WARPS_MAX_PER_CHANNEL = 8 * KIB  # sooner where each channel has sums of its own
SPARE_PROGRAMS_PER_SM = 12  # with this many, small programs win, because they have fewer barriers
SPARE_WARP_BYTES = 8 * KIB
TWO_STAGE_LAST_MAX_ROWS = 8192  # these two keep the partials few enough for every program to merge
TWO_STAGE_LAST_MAX = 4 * MIB
SMALL_APPLY_MAX = 16 * MIB  # it has few waves of programs
MAX_STEPS = 128  # longer jobs leave the GPU idle at the end
# On 16-bit values the rounding of forward's sums has a bias, which grows with a job's steps and
# cancels between jobs. So only a set with the rows for many jobs gets long ones.
UNBIASED_STEPS, ROWS_PER_STEP = 32, 4096


def _single_last(problem: Problem, hardware: Hardware) -> Choice | None:
    uneven, per_channel = problem.uneven, problem.width == 1
    line = MIN_LINE_CHANNELS * problem.itemsize if per_channel else MIN_LINE
    group_bytes = problem.width * problem.itemsize
    work = problem.rows * max(group_bytes, line)  # of one program
    limit = SINGLE_LAST_MAX_UNEVEN if uneven else SINGLE_LAST_MAX
    if work > limit or group_bytes > MAX_GROUP_ROW:
        return None
    if work > FOUR_WARPS_MAX and problem.itemsize == 4:
        return Choice("single", Tile(warps=16, vectors=8, line=line))  # still fits in registers
    warps = 8 if work > (FOUR_WARPS_MAX_PER_CHANNEL if per_channel else FOUR_WARPS_MAX) else 4
    if not uneven:  # a few rows are not worth a barrier
        warps = min(warps, ceil_div(power_of_two(work), WARP_BYTES))
    if problem.known_bytes > SPARE_PROGRAMS_PER_SM * hardware.multiprocessors * work:
        warps = min(warps, ceil_div(power_of_two(work), SPARE_WARP_BYTES))
    access = HALF_VECTOR if per_channel else VECTOR_BYTES
    return Choice("single", Tile(warps, vectors=4, line=line, access=access), prefetch=PREFETCH)


def _two_stage_last(problem: Problem) -> Choice | None:
    small = problem.rows <= TWO_STAGE_LAST_MAX_ROWS and problem.sample_bytes <= TWO_STAGE_LAST_MAX
    if small and problem.pooled and not problem.uneven:
        return Choice("two_stage", Tile(warps=4, vectors=8, line=MIN_LINE))
    return None


def _three_stage_last(problem: Problem, hardware: Hardware, columns: bool) -> Choice:
    # A job ends in costly sums across threads, so jobs are as long as still fills the GPU once.
    programs_per_sm = 4 if problem.pooled and not problem.backward else 3
    tiles = ceil_div(problem.known_bytes, STREAMING.bytes)
    steps = ceil_div(tiles, programs_per_sm * hardware.multiprocessors)
    if problem.batch_is_known:  # a few steps, once each multiprocessor has a job
        min_steps = min(max(ceil_div(tiles, hardware.multiprocessors), 2), 4)
    else:  # it is likely to be larger than the one sample that this may count on
        min_steps = 6 if columns or problem.width == 1 else 2  # groups' sums cost less
    steps = min(max(steps, min_steps), MAX_STEPS)
    if not problem.backward:
        steps = min(steps, max(UNBIASED_STEPS, problem.rows // ROWS_PER_STEP))
    tile, apply = STREAMING, LONG_ROWS
    if columns:  # each channel looks its group up, so a thread had better have few
        apply = replace(STREAMING, access=HALF_VECTOR)
        tile = apply if problem.backward else tile
    elif problem.channels * problem.itemsize % HALF_VECTOR or problem.known_bytes < SMALL_APPLY_MAX:
        apply = replace(LONG_ROWS, vectors=4)  # or too little would be in flight
    return Choice("three_stage", tile, steps, apply, prefetch=PREFETCH, columns=columns)


# Channels first

HALF_VECTORS_MAX_SPAN = 512  # on a shorter span, 8-byte accesses beat a window's slow ends
WINDOW_MIN_SPAN = 64  # a shorter span is mostly ends
WINDOW_MIN_SPAN_POOLED = 128
NEVER = 2**30
# BatchNorm's planes below these sizes waste most of a tile, so they are reduced as columns.
SHORT_PLANE, SHORT_ODD_PLANE, SHORT_PLANE_MIN_ROWS = 64, KIB, 128
FEW_PARTIALS_PER_SM = 8  # each costs a sum across threads
FEW_PLANES_PER_SM = 1024  # where a tile's rows are shorter than a vector, each wastes a sector
# A set for one program: small enough to be quick, or larger if there are sets to keep the GPU busy.
SINGLE_MAX_FEW_SETS = 32 * KIB
SINGLE_MAX = 128 * KIB
BUSY_SETS_PER_SM_FORWARD = 0.2  # low, because the batch will multiply it
BUSY_SETS_PER_SM_BACKWARD = 0.75
FULL_SETS_PER_SM = 0.9  # with a full GPU, sets may be twice as large
CACHED_SHARE_OF_L2 = 0.8  # a larger tensor comes from memory again in a second launch
PIPELINED_SETS_IN_L2 = 3.5  # a set must stay cached while the next one and the output pass through
LAG_SHARES_OF_L2 = 24  # apply runs one such share behind, split between the tensors that it reads
TWO_STAGE_MAX = 4 * MIB  # few enough partials for every program to merge
SHORT_JOBS_MAX = 8 * MIB  # longer sets get longer jobs, or their partials would be too many
SET_BYTES_PER_STEP = 64 * MIB
MANY_CHANNELS = 32  # of a group: they fill a tile, in place of lanes past the end of a short span
# The tile of a program that has a set to itself.
SIXTEEN_WARPS_MIN = 96 * KIB
REGISTERS_MAX, REGISTERS_MAX_POOLED = 16 * KIB, 8 * KIB  # a smaller set stays in registers
REGISTERS_MAX_BACKWARD = 8 * KIB  # it holds two tensors, so these get twice the threads
NARROW_GROUP_WIDTH = 8  # backward keeps sums for each channel, which compete with the tile
TWO_WARPS_MAX = 512  # a lone warp would be slow to sum so many sets
ODD_MAX_SPAN, ODD_MIN_ROWS, ODD_LONG_SPAN, ODD_FILL = 256, 16, 2048, 0.75


def _takes_half_vectors(problem: Problem) -> bool:
    span_bytes = problem.span * problem.itemsize
    return span_bytes % VECTOR_BYTES == HALF_VECTOR and span_bytes < HALF_VECTORS_MAX_SPAN


def _is_odd(problem: Problem) -> bool:
    """Whether spans end in the middle of an access."""
    return problem.span * problem.itemsize % VECTOR_BYTES != 0 and not _takes_half_vectors(problem)


def _window(problem: Problem) -> int:
    if _takes_half_vectors(problem):
        return NEVER
    return WINDOW_MIN_SPAN_POOLED if problem.pooled else WINDOW_MIN_SPAN


def _needs_columns(problem: Problem) -> bool:
    short = problem.span * problem.itemsize < (SHORT_ODD_PLANE if _is_odd(problem) else SHORT_PLANE)
    return short and problem.pooled and problem.rows >= SHORT_PLANE_MIN_ROWS


def _few_short_planes(problem: Problem, hardware: Hardware, tile: Tile) -> Choice | None:
    """A small BatchNorm takes as long as one program does, so each gets one tile, of few channels.
    That loses less to padding than columns would to their three launches.
    """
    span_bytes = problem.span * problem.itemsize
    short = span_bytes < STREAMING.line or _needs_columns(problem)
    if not (short and problem.pooled and problem.reduces):
        return None
    sizes = [replace(tile, vectors=vectors, line=span_bytes) for vectors in (1, 2, tile.vectors)]
    tile = min(sizes, key=lambda each: fit(problem, each, 1, 1).steps)
    whole, multiprocessors = fit(problem, tile, 1, 1), hardware.multiprocessors
    few = problem.groups * whole.steps <= FEW_PARTIALS_PER_SM * multiprocessors
    if whole.channels * span_bytes < VECTOR_BYTES:
        few &= problem.groups * problem.rows <= FEW_PLANES_PER_SM * multiprocessors
    most = resident.most_programs(problem, hardware)
    return resident.choice(tile, whole.steps) if few and whole.steps <= most else None


def _exceeds_l2(problem: Problem, hardware: Hardware) -> bool:
    return problem.known_bytes >= CACHED_SHARE_OF_L2 * hardware.l2_bytes > 0


def _single_first(problem: Problem, hardware: Hardware) -> Choice | None:
    sets = problem.known_samples * problem.groups
    busy = BUSY_SETS_PER_SM_BACKWARD if problem.backward else BUSY_SETS_PER_SM_FORWARD
    limit = SINGLE_MAX_FEW_SETS if sets < busy * hardware.multiprocessors else SINGLE_MAX
    if sets >= FULL_SETS_PER_SM * hardware.multiprocessors:
        limit *= 2
    if problem.set_bytes > limit or problem.width > MAX_WIDTH:
        return None
    tile = replace(_single_tile(problem, hardware), window=_window(problem))
    return Choice("single", tile, prefetch=PREFETCH * (2 if tile.warps > 8 else 1))


def _single_tile(problem: Problem, hardware: Hardware) -> Tile:
    work = problem.rows * power_of_two(problem.width) * problem.span * problem.itemsize
    if problem.rows > 1:
        work = max(work, problem.rows * STREAMING.line)  # short spans share a tile
    if work > SIXTEEN_WARPS_MIN:
        return Tile(warps=16, vectors=4 if problem.pooled and problem.backward else 2)
    if _is_odd(problem) and (work <= REGISTERS_MAX or problem.rows >= ODD_MIN_ROWS):
        return _odd_tile(problem, hardware, work)
    if work > (REGISTERS_MAX_POOLED if problem.pooled else REGISTERS_MAX):
        crowded = problem.backward and problem.width > NARROW_GROUP_WIDTH
        return Tile(warps=8, vectors=2 if crowded else 4)
    if problem.backward and work <= REGISTERS_MAX_BACKWARD:
        fewest = 1 if problem.known_bytes <= TINY_MAX else 4
        return Tile(warps=max(2 * power_of_two(work) // WARP_BYTES, fewest), vectors=2)
    if work <= TWO_WARPS_MAX:
        return Tile(warps=2, vectors=2)
    warps = max(power_of_two(work) // WARP_BYTES, 1)
    return Tile(warps=4, vectors=8) if warps == 8 else Tile(warps, vectors=4)


def _odd_tile(problem: Problem, hardware: Hardware, work: int) -> Tile:
    """Windows are costly in registers. A short tile pads them least, and suits all sizes.

    But it has several narrow sets, in many steps. Those get a long one that they can fill, and so
    do sets too few to keep the GPU busy.
    """
    short = Tile(warps=4, vectors=2, max_span=ODD_MAX_SPAN)
    if work > REGISTERS_MAX or problem.span <= ODD_MAX_SPAN:
        return replace(short, warps=8, vectors=4) if work > FOUR_WARPS_MAX else short
    spans, length = power_of_two(problem.rows * problem.width), power_of_two(problem.span)
    narrow = spans < NARROW_GROUP_WIDTH
    fills = problem.span >= ODD_FILL * min(length, ODD_LONG_SPAN)
    at_once = hardware.multiprocessors * (1 if problem.backward else 2)  # as registers allow
    few = problem.batch_is_known and problem.known_samples * problem.groups <= at_once
    if not ((narrow and (fills or few)) or (few and problem.pooled)):
        return short
    warps = 8 if few and work > REGISTERS_MAX_POOLED else 4
    return Tile(warps, vectors=4 if spans * length * problem.itemsize > short.bytes else 2)


def _twice_read_first(problem: Problem, hardware: Hardware, tile: Tile) -> Choice:
    if problem.width >= MANY_CHANNELS and problem.span * problem.itemsize < STREAMING.bytes:
        tile = replace(tile, max_span=SHORT_TILE_SPAN)
    return (
        _pipelined_first(problem, hardware, tile)
        or _two_stage_first(problem, tile)
        or Choice("three_stage", tile, _steps_first(problem), tile)
    )


def _steps_first(problem: Problem) -> int:
    if problem.set_bytes <= SHORT_JOBS_MAX:
        return 2
    return min(max(4, problem.set_bytes // SET_BYTES_PER_STEP), MAX_STEPS)


def _pipelined_first(problem: Problem, hardware: Hardware, tile: Tile) -> Choice | None:
    stays_cached = problem.set_bytes <= hardware.l2_bytes / PIPELINED_SETS_IN_L2
    if not (hardware.nvidia and _exceeds_l2(problem, hardware) and stays_cached):
        return None
    lag = hardware.l2_bytes // (LAG_SHARES_OF_L2 * (2 if problem.backward else 1))
    return Choice("pipelined", tile, 2 if problem.pooled else _steps_first(problem), lag_bytes=lag)


def _two_stage_first(problem: Problem, tile: Tile) -> Choice | None:
    # Backward of wider groups has a `batch_sum`, which can share apply's launch only after a merge.
    if problem.set_bytes > TWO_STAGE_MAX or (problem.backward and problem.width > 1):
        return None
    if problem.backward:
        return Choice("two_stage", tile, steps=2)
    return Choice("two_stage", replace(tile, vectors=8))
