"""Rules for sets that stay in shared memory, and so are read only once: one program's, or a
cluster's. Sizes are in bytes, and count x and dy with their padding.
"""

import math
from dataclasses import replace

from .choice import (
    HALF_VECTOR,
    KIB,
    MAX_GROUP_ROW,
    MAX_WIDTH,
    MIB,
    MIN_LINE,
    MIN_LINE_CHANNELS,
    STREAMING,
    TINY_MAX,
    Choice,
)
from .problem import VECTOR_BYTES, Hardware, Problem
from .tiling import (
    LONG_TILE_SPAN,
    SHORT_TILE_SPAN,
    WARP,
    Tile,
    Tiling,
    ceil_div,
    fit,
    is_ragged,
    rows_to_join,
)

IN_FLIGHT = 48 * KIB  # of one tensor: enough for a lone program to keep its multiprocessor fed
MIN_COPY = 8  # of an asynchronous copy
RESERVED = 19 * KIB  # for Triton's sums across warps, and for partials
REGISTERS_MAX = 16 * KIB  # less than this is quicker in registers
SMALL_JOB = 32 * KIB  # enough of these run together to hide each other's barriers
MEDIUM_JOB = 64 * KIB  # three of these still do
BUSY_SHARE = 0.48  # of the multiprocessors: with fewer programs, larger jobs are too slow
# A cluster's programs must share a GPC, of 16 or 18 multiprocessors. Clusters of up to six pack
# well, and so do two of eight. A wider one has a GPC to itself.
WELL_PACKED, HALF_GPC, GPC_MULTIPROCESSORS = 6, 8, 18


def held_bytes(problem: Problem, tiling: Tiling) -> int:
    """Of one job."""
    values = tiling.steps * tiling.rows * tiling.channels * tiling.span
    return values * problem.itemsize * (2 if problem.backward else 1)


def room(problem: Problem, tiling: Tiling, hardware: Hardware) -> int:
    """How much a job can keep."""
    copies = tiling.vector * problem.itemsize >= MIN_COPY and not problem.mixed
    return hardware.shared_bytes - RESERVED if copies and is_possible(problem, hardware) else 0


def is_possible(problem: Problem, hardware: Hardware) -> bool:
    """Only our own launch has clusters and this memory. Partials in it are fp32."""
    return hardware.cluster > 1 and problem.applies and problem.itemsize <= 4


def most_programs(problem: Problem, hardware: Hardware) -> int:
    """How many can share a set within one launch."""
    return hardware.cluster if is_possible(problem, hardware) else 1


def can_span_batch(problem: Problem, tiling: Tiling, hardware: Hardware) -> bool:
    """Whether one cluster can add up the terms of the parameters' gradients."""
    has_terms = problem.backward and not (problem.pooled or problem.channel_rows)
    fits = problem.samples * tiling.parts <= hardware.cluster and tiling.channels <= MAX_WIDTH
    return has_terms and fits and is_possible(problem, hardware)


def choice(tile: Tile, programs: int) -> Choice:
    ahead = IN_FLIGHT // tile.bytes
    return Choice("cluster", tile, prefetch=ahead, cluster=programs, resident=True)


# Channels first

CLUSTER_JOB = 24 * KIB  # unless there are programs to spare, more of them cost little
SPARE_PROGRAMS_PER_SM = 4
LONE_JOB = 40 * KIB  # up to this, a cluster's barrier costs more than it saves
# A wide cluster waits as long for its place as if its jobs were this much larger. Jobs of one tile
# take no shared memory, and so more of them find a place.
WIDE_CLUSTER_COST, WIDE_IN_REGISTERS = 1.5, 12
WIDE_GROUP = 16  # backward keeps sums for each of its channels, which compete with the tile
WORTH_SHORTER_SPANS = 0.85  # of a job's bytes: shorter runs read a little more slowly


def channels_first(problem: Problem, hardware: Hardware, tile: Tile) -> Choice | None:
    """The fewest programs whose jobs are small."""
    if problem.width > MAX_WIDTH or not is_possible(problem, hardware):
        return None
    if problem.backward and problem.width > WIDE_GROUP:
        tile = replace(tile, vectors=2)
    if problem.pooled:
        tile = _with_less_padding(problem, hardware, tile)
    whole = fit(problem, tile, 1, 1)
    if _suits_registers(problem, whole):
        return None
    held = held_bytes(problem, whole)
    if held <= LONE_JOB:
        return choice(tile, 1)
    small_jobs = problem.known_samples * whole.blocks * held // SMALL_JOB
    spare = (
        problem.batch_is_known and small_jobs >= SPARE_PROGRAMS_PER_SM * hardware.multiprocessors
    )

    def fits(tiling: Tiling) -> bool:
        # Two jobs must fit a multiprocessor, so that one loads while the other stores.
        limit = max(room(problem, tiling, hardware) // 2, MEDIUM_JOB)
        busy = problem.known_samples * tiling.jobs >= BUSY_SHARE * hardware.multiprocessors
        return held_bytes(problem, tiling) <= (limit if busy else SMALL_JOB)

    def cost(tiling: Tiling) -> float:
        size = max(held_bytes(problem, tiling), SMALL_JOB if spare else CLUSTER_JOB)
        wide = tiling.parts > (HALF_GPC if tiling.steps > 1 else WIDE_IN_REGISTERS)
        return size * (WIDE_CLUSTER_COST if wide else 1)

    tilings = [whole, *(fit(problem, tile, 1, count) for count in range(2, hardware.cluster + 1))]
    best = min(filter(fits, tilings), key=cost, default=None)
    return choice(tile, tilings.index(best) + 1) if best else None


def _suits_registers(problem: Problem, whole: Tiling) -> bool:
    """A small group's padding and dy can crowd them, but windows and short spans copy slowly."""
    crowded = problem.width > 1 and held_bytes(problem, whole) > REGISTERS_MAX
    slow = is_ragged(problem, whole.vector) or whole.span * problem.itemsize < MIN_LINE
    return problem.set_bytes <= REGISTERS_MAX and (slow or not crowded)


def _with_less_padding(problem: Problem, hardware: Hardware, tile: Tile) -> Tile:
    """Rows fill the tile of a large set, in place of lanes past the span's end."""
    padded = held_bytes(problem, fit(problem, tile, 1, hardware.cluster))
    for span in (LONG_TILE_SPAN, SHORT_TILE_SPAN) if padded > SMALL_JOB else ():
        shorter = replace(tile, max_span=span)
        held = held_bytes(problem, fit(problem, shorter, 1, hardware.cluster))
        if held <= WORTH_SHORTER_SPANS * padded:
            return shorter
    return tile


# Channels last. A job ends in costly sums across threads, so jobs are as few as fill the GPU once.

NARROW_MAX = 4 * MIB  # where each channel is a set, a smaller tensor is cut into narrower blocks
FILL_SHARE = 0.8  # of the multiprocessors, which clusters cannot all reach
MIN_JOB_ANY_BATCH = 24 * KIB
# Short rows that end inside a sector make few blocks, which share sectors. Joined rows do better.
SECTOR, SHORT_ROW, SPLIT_SECTORS_MAX = 32, 256, 3 * MIB
# Uneven groups waste lanes, which columns do not. With several in a tile, their sums are slow too.
MAX_UNEVEN_PROGRAMS, MAX_UNEVEN_JOB, FULL_LINE = 3, 96 * KIB, 0.9
MAX_LONE_GROUP_JOB = 40 * KIB
# Narrow accesses lose once the GPU is full, the sooner the narrower they are.
MIN_ACCESS, NARROWED_ROWS = 4, 256  # rows for each byte of an access
SEVERAL_WAVES = 32 * MIB  # of jobs, which then must be small enough to overlap each other
MAX_LONG_LINE_PROGRAMS = 4


def channels_last(problem: Problem, hardware: Hardware) -> Choice | None:
    if problem.width * problem.itemsize > MAX_GROUP_ROW or not is_possible(problem, hardware):
        return None
    splits = problem.channels * problem.itemsize < SHORT_ROW and rows_to_join(problem, SECTOR) > 1
    if splits and problem.known_bytes > SPLIT_SECTORS_MAX:
        return None
    tile = _tile_last(problem)
    whole = fit(problem, tile, 1, 1)
    if whole.block_groups > 1 and (narrowed := _narrowed(problem, hardware)):
        return narrowed
    held, clusters = held_bytes(problem, whole), problem.known_samples * whole.blocks
    padded = problem.uneven and problem.width * whole.block_groups < FULL_LINE * whole.channels
    if held <= REGISTERS_MAX or (padded and problem.backward and problem.known_bytes > NARROW_MAX):
        return None

    largest, most = room(problem, whole, hardware), hardware.cluster
    if problem.residual or not largest:  # each step waits for a load
        largest, most = SMALL_JOB, min(most, HALF_GPC)
    elif problem.fused and problem.backward:  # its arithmetic needs more warps at work
        largest = MEDIUM_JOB
    elif overlapping := _overlapping(problem, hardware, tile):
        return overlapping
    elif lone := _lone_group(problem, hardware, tile, whole):
        return lone
    if problem.uneven:
        long_jobs = whole.block_groups == 1 and tile.access == VECTOR_BYTES
        largest = min(largest, MAX_UNEVEN_JOB if long_jobs else SMALL_JOB)
        most = min(most, MAX_UNEVEN_PROGRAMS)

    wanted = int(FILL_SHARE * hardware.multiprocessors) // clusters
    wanted = min(wanted, whole.steps if problem.batch_is_known else held // MIN_JOB_ANY_BATCH)
    if wanted < hardware.cluster - 1 or not problem.batch_is_known:
        wanted = min(wanted, WELL_PACKED)
    programs = max(min(wanted, most), _programs(problem, whole, largest))
    if programs > most:
        return None
    programs = most if programs > HALF_GPC else programs
    if held > programs * MEDIUM_JOB and not _fills(problem, hardware, clusters, programs):
        return None
    return choice(tile, programs)


def _tile_last(problem: Problem) -> Tile:
    """Half vectors are slower to copy to shared memory, so each use of them needs a reason."""
    tile, group = replace(STREAMING, line=MIN_LINE), problem.width * problem.itemsize
    if problem.width == 1 and problem.known_bytes <= NARROW_MAX and not problem.residual:
        tile = replace(tile, vectors=2, line=MIN_LINE_CHANNELS * problem.itemsize)
        halves = problem.batch_is_known and problem.known_bytes <= TINY_MAX
    elif group % VECTOR_BYTES:  # whole vectors can need too many groups in a tile
        halves = math.lcm(group, VECTOR_BYTES) > STREAMING.line
    else:  # where the threads then cover one row, a channel's sums need no exchange
        halves = problem.backward and group == tile.warps * WARP * HALF_VECTOR
    return replace(tile, access=HALF_VECTOR) if halves else tile


def _programs(problem: Problem, whole: Tiling, largest: int) -> int:
    """How many must share a set for no job to be larger."""
    return ceil_div(whole.steps, max(largest * whole.steps // held_bytes(problem, whole), 1))


def _lone_group(problem: Problem, hardware: Hardware, tile: Tile, whole: Tiling) -> Choice | None:
    """Forward sums one padded group as cheaply as in channels first, so its jobs are as small."""
    if problem.backward or not problem.uneven or whole.block_groups > 1:
        return None
    held, wanted, largest = held_bytes(problem, whole), CLUSTER_JOB, MAX_LONE_GROUP_JOB
    if whole.vector * problem.itemsize < VECTOR_BYTES:
        wanted = largest = REGISTERS_MAX
    elif held <= SMALL_JOB:
        wanted = SMALL_JOB
    if _programs(problem, whole, largest) > hardware.cluster:
        return None
    return choice(tile, min(_programs(problem, whole, wanted), hardware.cluster))


def _narrowed(problem: Problem, hardware: Hardware) -> Choice | None:
    """With accesses on which it ends, an uneven group has a tile to itself, and sums cheaply."""
    group = problem.width * problem.itemsize
    access = math.gcd(group, VECTOR_BYTES)
    if not MIN_ACCESS <= access < VECTOR_BYTES < group or problem.residual:
        return None
    tile = replace(STREAMING, line=group, access=access)
    whole = fit(problem, tile, 1, 1)
    programs = ceil_div(whole.steps, 2 if access >= MIN_COPY else 1)
    jobs = problem.known_samples * whole.blocks * programs
    small = problem.rows <= NARROWED_ROWS * access and jobs <= 2 * hardware.multiprocessors
    # In fp32 the gain is too small to pay for a cluster as well.
    shares = small and problem.itemsize == 2 and programs <= hardware.cluster
    return choice(tile, programs) if whole.block_groups == 1 and (programs == 1 or shares) else None


def _overlapping(problem: Problem, hardware: Hardware, tile: Tile) -> Choice | None:
    """Medium jobs, in whole cache lines if few programs then hold a set."""
    if problem.uneven or not problem.batch_is_known or problem.known_bytes < SEVERAL_WAVES:
        return None
    in_lines = problem.channels * problem.itemsize % STREAMING.line == 0
    for each, most in [(STREAMING, MAX_LONG_LINE_PROGRAMS * in_lines), (tile, hardware.cluster)]:
        programs = _programs(problem, fit(problem, each, 1, 1), MEDIUM_JOB)
        if programs <= min(most, hardware.cluster):
            return choice(each, programs)
    return None


def _fills(problem: Problem, hardware: Hardware, clusters: int, programs: int) -> bool:
    """Whether jobs that each take a whole multiprocessor keep the GPU busy."""
    share = clusters * programs / hardware.multiprocessors
    if programs <= WELL_PACKED:
        return share >= BUSY_SHARE / (1 if problem.batch_is_known else 2)
    at_once = hardware.multiprocessors // GPC_MULTIPROCESSORS * (2 if programs <= HALF_GPC else 1)
    return problem.batch_is_known and share >= BUSY_SHARE and clusters <= at_once
