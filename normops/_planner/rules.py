"""Which schedule and tile suit a problem. `tools/sweep.py` measures what these rules rest on.

Forward rules never read `samples`, so that a sample's sums run in the same order in any batch.
"""

from dataclasses import dataclass, replace

from .problem import VECTOR_BYTES, Hardware, Problem
from .tiling import Tile, ceil_div, power_of_two

KIB, MIB = 2**10, 2**20
SCHEDULES = ("single", "cluster", "two_stage", "three_stage", "pipelined")

STREAM = Tile(4, 4)  # 8 KiB: enough programs fit on a multiprocessor to hide each other's barriers
AHEAD = 1  # tiles to prefetch: registers alone keep too few bytes in flight, and more crowd L2


@dataclass(frozen=True)
class Choice:
    """What tuning decides. The sweep and the tests put their own in place of `choose`'s."""

    schedule: str
    tile: Tile
    steps: int = 1  # tiles per job, unless jobs own whole sets
    apply_tile: Tile | None = None  # split: apply may cut the tensor its own way
    apply_steps: int = 1
    lag_bytes: int = 0
    prefetch: int = 0
    columns: bool = False  # split: tile as if each channel, or each place in a span, stood alone
    owners: int = 1  # cluster: the most programs that share a set


def choose(problem: Problem, hardware: Hardware) -> Choice:
    if problem.channels_last:
        return _channels_last(problem, hardware)
    return _channels_first(problem, hardware)


def _samples(problem: Problem) -> int:
    """As many as a rule may count on."""
    return problem.samples if problem.backward else 1


def _clusters(problem: Problem, hardware: Hardware) -> bool:
    return hardware.cluster > 1 and problem.applies  # a lone reduce has nothing to meet for


def _channels_last(problem: Problem, hardware: Hardware) -> Choice:
    if not problem.reduces:
        return Choice("three_stage", Tile(4, 2, line=512))
    uneven = problem.width != power_of_two(problem.width)
    # Two sectors a row is the least that uses memory well. Lone channels settle for 16 of them,
    # because a channel's sums cost as much as a group's.
    line = 16 * problem.itemsize if problem.width == 1 else 64
    group_bytes = problem.width * problem.itemsize
    held = problem.rows * max(group_bytes, line)
    # Longer than this, one program takes longer than three launches. Uneven groups waste lanes.
    if held <= (24 if uneven else 64) * KIB and group_bytes <= 4 * KIB:
        if held > 32 * KIB and problem.itemsize == 4:
            return Choice("single", Tile(16, 8, line))  # still fits in registers
        warps = 8 if held > 32 * KIB or (problem.width == 1 and held > 8 * KIB) else 4
        if not uneven:  # a few rows are not worth a barrier
            warps = min(warps, ceil_div(power_of_two(held), 2 * KIB))
        if _samples(problem) * problem.sample_bytes > 12 * hardware.multiprocessors * held:
            # With programs to spare, small ones win: they have fewer barriers.
            warps = min(warps, ceil_div(power_of_two(held), 8 * KIB))
        return Choice("single", Tile(warps, 4, line), prefetch=AHEAD)
    # Beyond 4096 rows a lone sample would leave too much to each of too few programs.
    if _clusters(problem, hardware) and not uneven and problem.rows <= 4096 and group_bytes <= 256:
        if problem.pooled or not problem.backward:
            line = 32 * min(problem.itemsize, 4)
            held = problem.rows * max(group_bytes, line)
            owners = min(ceil_div(held, 2 * STREAM.bytes), hardware.cluster)
            return Choice("cluster", Tile(4, 4, line), prefetch=2 * AHEAD, owners=owners)
        # Split has finish inside its last launch. To beat that, a cluster must save a read.
        if problem.samples * problem.sample_bytes >= hardware.l2_bytes and not problem.fused:
            return Choice("cluster", Tile(8, 4), prefetch=2 * AHEAD, owners=hardware.cluster)
    if not uneven and problem.rows <= 8192 and problem.sample_bytes <= 4 * MIB and problem.pooled:
        return Choice(
            "two_stage", Tile(4, 8, line=64)
        )  # few enough partials for every program to merge
    return _split_rows(problem, hardware, columns=uneven)


def _split_rows(problem: Problem, hardware: Hardware, columns: bool) -> Choice:
    size = _samples(problem) * problem.sample_bytes
    # A job ends in costly sums across threads, so jobs are as long as still fills the GPU once.
    resident = 4 if problem.pooled and not problem.backward else 3
    steps = ceil_div(size, STREAM.bytes * resident * hardware.multiprocessors)
    fewest = 4 if columns or problem.pooled else 2
    if not (problem.pooled or problem.backward):
        fewest = 6  # the batch is likely to be larger than the one sample that this may count on
    steps = min(max(steps, fewest), 128)
    # A set's partials are merged by one program, so their number must not grow without end.
    steps = max(steps, problem.rows // 2**18)
    # Apply streams best in long rows, unless each channel must look its group up.
    apply = (STREAM, 1 if problem.backward else 2) if columns else (Tile(4, 2, line=512), 1)
    return Choice("three_stage", STREAM, steps, *apply, prefetch=AHEAD, columns=columns)


def _channels_first(problem: Problem, hardware: Hardware) -> Choice:
    span_bytes = problem.span * problem.itemsize
    # On a short span, 8-byte accesses beat a window, whose ends are stored value by value.
    halved = span_bytes % VECTOR_BYTES == 8 and span_bytes < 512
    window = 2**30 if halved else 128 if problem.pooled else 64
    odd = span_bytes % VECTOR_BYTES != 0 and not halved
    if problem.pooled and problem.rows >= 128 and span_bytes < (KIB if odd else 64):
        return _split_rows(problem, hardware, columns=True)
    stream = replace(STREAM, window=window)
    if not problem.reduces:
        return Choice("three_stage", stream)

    # A program can own a set if that is quick, or if there are sets enough to fill the GPU.
    sets = _samples(problem) * problem.groups
    many = sets >= 0.9 * hardware.multiprocessors
    some = sets >= hardware.multiprocessors * (0.75 if problem.backward else 0.2)
    clusters = _clusters(problem, hardware)
    most = 32 * KIB if not some else 64 * KIB if clusters else 128 * KIB
    if many and not (clusters and problem.backward and not problem.pooled):
        most *= 2
    if problem.set_bytes <= most and problem.width <= 512:
        tile = replace(_owning_tile(problem, odd), window=window)
        return Choice("single", tile, prefetch=AHEAD * (2 if tile.warps > 8 else 1))

    # Past L2's size a second launch would read memory again.
    uncached = _samples(problem) * problem.sample_bytes >= 0.8 * hardware.l2_bytes > 0
    # A cluster's programs should have no more than about four tiles each to go through in turn.
    most = 128 * KIB if odd else 256 * KIB if uncached and problem.backward else 448 * KIB
    if clusters and problem.set_bytes <= most and problem.width <= 512:
        tile = replace(stream, warps=4 if problem.set_bytes <= 128 * KIB else 8)
        owners = min(ceil_div(problem.set_bytes, tile.bytes), hardware.cluster)
        return Choice("cluster", tile, prefetch=AHEAD, owners=owners)
    # Longer jobs on long sets, whose partials would be too many to merge.
    steps = 2 if problem.set_bytes <= 8 * MIB else max(4, problem.set_bytes // (64 * MIB))
    if uncached and hardware.nvidia and problem.set_bytes <= hardware.l2_bytes / 3.5:
        slack = hardware.l2_bytes // (48 if problem.backward else 24)
        return Choice("pipelined", stream, 2 if problem.pooled else steps, lag_bytes=slack)
    # Wider groups' backward has a finish, which can share the apply launch only after a merge.
    if problem.set_bytes <= 4 * MIB and (problem.width == 1 or not problem.backward):
        vectors, steps = (4, 2) if problem.backward else (8, 1)
        return Choice("two_stage", replace(stream, vectors=vectors), steps)
    return Choice("three_stage", stream, steps, stream)


def _owning_tile(problem: Problem, odd: bool) -> Tile:
    held = problem.rows * power_of_two(problem.width) * problem.span * problem.itemsize
    if problem.rows > 1:
        held = max(held, problem.rows * STREAM.line)  # short spans share a tile
    if held > 96 * KIB:
        return Tile(16, 4) if problem.pooled and problem.backward else Tile(16, 2)
    if odd and problem.rows >= 16:
        return Tile(8, 4, stretch=256) if held > 32 * KIB else Tile(4, 2, stretch=256)
    if held > (8 if problem.pooled and not odd else 16) * KIB:
        # Backward keeps sums for each channel, which leaves fewer registers for the tile.
        return Tile(8, 2 if problem.backward and problem.width > 8 else 4)
    if odd:
        # Windows are costly in registers. One tile for all sizes also spares compilations.
        return Tile(4, 2, stretch=256)
    # The set stays in registers. Backward holds two tensors, so small sets get twice the threads.
    if problem.backward and held <= 8 * KIB:
        return Tile(max(power_of_two(held) // KIB, 4), 2)
    warps = max(power_of_two(held) // (2 * KIB), 1)
    return Tile(4, 8) if warps == 8 else Tile(warps, 4)
