"""The planner is pure, so its promises are checked on any size, for devices that are not here."""

import dataclasses
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from normops._kernels.arguments import MathConfig, reciprocal
from normops._planner import limits
from normops._planner.choice import Choice
from normops._planner.launches import launches_for
from normops._planner.problem import Hardware, Problem
from normops._planner.schedule import schedule
from normops._planner.short_sets import MAX_STEPS
from normops._planner.tuning import Tile

from ..chips import CHIPS

H200 = CHIPS["sm_90"]
DEVICES = list(CHIPS.values())
DEVICES += [H200.with_clusters(1), Hardware(4, 2**20, nvidia=True), Hardware()]

seeded = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def describe(op, samples, channels, positions, last, groups=32, itemsize=2, backward=False):
    width = channels // groups if op == "group" else 1
    rows, span = (positions, 1) if last else (1, positions)
    if op == "batch":
        samples, rows = 1, samples * rows
    return Problem(samples, rows, channels, span, width, itemsize, op == "batch", backward)


def launches_of(problem, hardware=H200, choice=None):
    """A choice that cannot run is replaced by the nearest one that can."""
    choice = choice and limits.nearest(problem, hardware, choice)
    math = MathConfig(problem.backward, problem.itemsize == 8, pooled=problem.pooled)
    sums_batch = problem.backward and not problem.pooled
    return launches_for(schedule(problem, hardware, choice), hardware, "norm", math, sums_batch)


@st.composite
def problems(draw, ops=("group", "batch", "instance")):
    def size(bits):
        return draw(st.integers(1, 2 ** draw(st.integers(0, bits))))

    groups, width, positions = size(6), size(9), size(27)
    samples = max(min(size(12), 2**34 // (groups * width * positions)), 1)
    positions = min(positions, 2**34 // (groups * width))
    return describe(
        draw(st.sampled_from(ops)), samples, groups * width, positions, draw(st.booleans()), groups,
        draw(st.sampled_from([2, 4, 8])), draw(st.booleans()),
    )  # fmt: skip


@st.composite
def short_problems(draw):
    """Many small samples, or the positions of a channel norm in either layout."""

    def size(bits):
        return draw(st.integers(1, 2 ** draw(st.integers(0, bits))))

    samples, itemsize, backward = size(24), draw(st.sampled_from([2, 4, 8])), draw(st.booleans())
    if draw(st.booleans()):
        rows, positions = size(13) + 1, size(24)
        samples = max(min(samples, 2**34 // (rows * positions)), 1)
        return Problem(samples, rows, positions, 1, 1, itemsize, False, backward, channel_rows=True)
    groups, width, last = size(3), size(7), draw(st.booleans())
    return describe("group", samples, groups * width, size(2), last, groups, itemsize, backward)


@seeded
@given(problems(), st.sampled_from(DEVICES))
def test_jobs_cover_the_problem_within_32_bits(problem, hardware):
    chosen = schedule(problem, hardware)
    seen = chosen.problem
    for tiling in (chosen.tiling, chosen.apply_tiling):
        assert tiling.rows * tiling.row_steps * tiling.row_chunks >= seen.rows
        assert tiling.span * tiling.span_steps * tiling.span_chunks >= seen.span
        assert tiling.channels * tiling.pieces * tiling.blocks >= seen.channels
        assert (tiling.rows - 1) * seen.channels * seen.span + (
            tiling.channels - 1
        ) * seen.span < 2**31 - 2**20
        assert max(tiling.rows * tiling.row_steps, tiling.span * tiling.span_steps) < 2**30
        assert tiling.rows * tiling.channels * tiling.span <= 128 * 32 * tiling.warps
    assert all(0 < launch.grid < 2**31 for launch in launches_of(problem, hardware).launches)


@seeded
@given(short_problems(), st.sampled_from(DEVICES))
def test_short_sets_are_covered_with_little_scratch(problem, hardware):
    planned = launches_of(problem, hardware, Choice("short_sets", Tile(4, 4)))
    config, grid, size, *_ = planned.launches[0]
    tile, steps = config.tile, -(-size.tiles // grid)
    assert config.launch.stage == "short_sets"
    assert tile.rows >= problem.rows
    assert tile.span >= problem.width * problem.span
    assert tile.groups * size.blocks >= problem.groups
    assert tile.samples * (size.tiles // size.blocks) >= problem.samples
    assert steps <= (MAX_STEPS if tile.loops else 1)
    assert problem.channel_rows or grid % size.blocks == 0  # a program keeps its weights
    assert 0 < grid <= size.tiles + size.blocks < 2**31
    allowed = problem.samples * problem.sample_bytes / 10 + 2**20
    assert planned.scratch * max(problem.itemsize, 4) <= allowed


@seeded
@given(short_problems().filter(lambda problem: problem.channel_rows), st.sampled_from(DEVICES))
@example(Problem(231, 840, 16, 1, 1, 2, backward=True, channel_rows=True), Hardware())
def test_channel_rows_keep_the_bound_on_scratch(problem, hardware):
    allowed = problem.samples * problem.sample_bytes / 10 + 2**20
    assert launches_of(problem, hardware).scratch * max(problem.itemsize, 4) <= allowed


@pytest.mark.parametrize(("channels", "groups"), [(16, 4), (1280, 1)])
def test_no_program_goes_through_all_the_samples(channels, groups):
    for samples in (10**4, 10**5, 10**6, 10**7):
        problem = describe("group", samples, channels, 1, False, groups, 4, backward=True)
        first, batch_sum = launches_of(problem).launches
        assert first.sizes.tiles <= MAX_STEPS * first.grid
        assert batch_sum.sizes.samples * batch_sum.sizes.terms <= max(samples / 32, 1024)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("op", ["batch", "instance"])
def test_few_odd_planes_are_not_left_to_a_few_long_loops(op, backward):
    for side in range(17, 91):
        problem = describe(op, 2, 64, side * side, False, backward=backward)
        assert schedule(problem, H200).tiling.steps <= 6, side


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_small_batch_norm_of_short_planes_is_one_launch(itemsize, backward):
    for side in range(2, 8):
        problem = describe("batch", 128, 64, side * side, False, 1, itemsize, backward)
        assert len(launches_of(problem).launches) == 1, side


@pytest.mark.parametrize("hardware", [H200, CHIPS["sm_80"]])
@pytest.mark.parametrize("backward", [False, True])
def test_a_tiny_batch_norm_is_spread_over_programs_of_one_tile(hardware, backward):
    for positions in range(2, 33):
        problem = describe("batch", 64, 128, positions, False, backward=backward)
        tiling = schedule(problem, hardware).tiling
        assert tiling.steps == 1, positions
        assert tiling.channels <= 8, positions


@seeded
@given(problems(), st.sampled_from(DEVICES))
@example(describe("batch", 1024, 1, 2**20, True), H200)
@example(describe("batch", 8192, 32768, 1, True), H200)
def test_no_job_adds_up_too_many_tiles_in_series(problem, hardware):
    """Rounding errors grow with them. Forward's are biased, and cancel only between many jobs."""
    tiling = schedule(problem, hardware).tiling
    assert tiling.steps <= (128 if problem.backward or tiling.parts >= 8 else 32)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("width", [10, 20, 30])
def test_small_uneven_groups_get_a_tile_each(width, backward):
    for side in (8, 16, 32):
        chosen = schedule(describe("group", 1, 32 * width, side**2, True, 32, 2, backward), H200)
        assert chosen.choice.schedule in ("single", "cluster")
        assert chosen.tiling.block_groups == 1


@pytest.mark.parametrize("backward", [False, True])
def test_a_wide_groups_short_spans_fill_their_tiles(backward):
    for span in range(1028, 2048, 4):
        tiling = schedule(describe("group", 128, 320, span, False, 1, 4, backward), H200).tiling
        assert tiling.span * tiling.span_steps * tiling.span_chunks <= 1.5 * span


@pytest.mark.parametrize("channels", [3, 18, 72, 116])
def test_batch_norm_joins_rows_into_whole_vectors(channels):
    chosen = schedule(describe("batch", 64, channels, 128 * 128, True), H200)
    assert (chosen.tiling.vector, chosen.apply_tiling.vector) == (8, 4)
    assert chosen.problem.channels % chosen.tiling.channels == 0
    assert chosen.problem.groups == channels


@seeded
@given(problems(["group", "instance"]) | short_problems(), st.sampled_from(DEVICES))
def test_forward_kernels_do_not_depend_on_the_batch(problem, hardware):
    """So a sample's sums run in the same order, and give the same bits, in any batch."""
    together = dataclasses.replace(problem, backward=False)
    alone = dataclasses.replace(together, samples=1)
    assert schedule(together, hardware).tiling == schedule(alone, hardware).tiling
    kernels = [[s.config for s in launches_of(p, hardware).launches] for p in (together, alone)]
    assert kernels[0] == kernels[1]


@seeded
@given(
    problems(), st.sampled_from(DEVICES), st.sampled_from([None, Choice("pipelined", Tile(1, 1))])
)
def test_a_pipelined_program_waits_only_for_earlier_tickets(problem, hardware, choice):
    launch = launches_of(problem, hardware, choice).launches[0]
    if launch.config.launch.stage != "pipelined":
        return
    size, chunks = launch.sizes, launch.sizes.row_chunks * launch.sizes.span_chunks
    columns = size.blocks * size.pieces
    # The first part of a set is applied soonest, and its last part is reduced latest.
    if launch.config.tile.channels_inner:
        last_part = (chunks - 1) * columns + size.pieces - 1
    else:
        last_part = size.pieces * chunks - 1
    assert last_part <= size.lag
    assert launch.grid == size.programs + size.lag


@seeded
@given(
    problems(),
    st.sampled_from(DEVICES),
    st.sampled_from([None, Choice("cluster", Tile(4, 4), cluster=8, spans_batch=True)]),
)
def test_a_cluster_is_one_sets_programs_or_those_of_all_samples(problem, hardware, choice):
    planned = launches_of(problem, hardware, choice)
    for config, grid, size, cluster, *_ in planned.launches:
        tile = config.tile
        if config.launch.stage == "cluster" or tile.spans_batch:
            assert cluster == size.parts * (size.samples if tile.spans_batch else 1)
            assert cluster <= min(hardware.cluster, tile.parts)
            assert grid == size.samples * size.blocks * size.parts
            assert size.parts == 1 or not tile.channels_inner
        else:
            assert cluster == 1
        assert not tile.spans_batch or (len(planned.launches), planned.scratch) == (1, 0)


@seeded
@given(problems() | short_problems(), st.sampled_from(DEVICES))
def test_resident_tiles_fit_their_shared_memory(problem, hardware):
    for config, _, size, _, shared, _ in launches_of(problem, hardware).launches:
        tile = config.tile
        tiles = size.row_steps * size.span_steps * (1 + problem.backward) * tile.resident
        values = tiles * tile.rows * tile.channels * tile.span
        assert shared == tile.partial_bytes + values * problem.itemsize
        shown = tile.groups * (config.launch.stage == "cluster") + tile.channels * tile.spans_batch
        assert tile.partial_bytes >= 16 * shown
        assert not shared or (hardware.nvidia and shared <= hardware.shared_bytes - 2**13)
        assert shared % 16 == 0


@seeded
@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1), st.integers(-1, 0))
def test_reciprocals_divide_exactly(value, divisor, nudge):
    for dividend in (value, max(value // divisor * divisor + nudge, 0)):
        assert dividend * reciprocal(divisor) >> 62 == dividend // divisor
    assert 2**31 < reciprocal(divisor) < 2**63


@seeded
@given(problems())
def test_other_devices_get_nothing_that_is_nvidias(problem):
    for launch in launches_of(problem, Hardware()).launches:
        config = launch.config
        assert config.launch.stage != "pipelined"
        assert not any([config.launch.pdl, config.launch.pdl_trigger, config.tile.prefetch])
        assert config.launch.warps <= 16  # 1,024 threads where a warp has 64


@seeded
@given(problems(), st.sampled_from(DEVICES))
def test_scratch_is_small(problem, hardware):
    stages = launches_of(problem, hardware)
    scratch = stages.scratch * max(problem.itemsize, 4) + 4 * stages.counters
    allowed = problem.samples * (problem.sample_bytes / 10 + 16 * problem.channels) + 2**20
    assert scratch < allowed


@seeded
@given(problems(), st.sampled_from(["samples", "rows", "span"]))
def test_scratch_grows_no_faster_than_the_input(problem, size):
    if getattr(problem, size) == 1 and (size != "samples" or problem.pooled):
        return  # growing it would change the layout or the norm
    if schedule(problem, H200).choice.schedule in ("single", "cluster", "short_sets"):
        return  # they need next to none
    larger = dataclasses.replace(problem, **{size: 10 * getattr(problem, size)})
    if schedule(larger, H200).choice.columns != schedule(problem, H200).choice.columns:
        return  # Jobs of columns are far longer. `test_scratch_is_small` holds for both.
    assert launches_of(larger).scratch <= 11 * launches_of(problem).scratch + 2**18


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize(("samples", "channels"), [(1, 128), (2, 320), (16, 64)])
@pytest.mark.parametrize("op", ["group", "batch", "instance"])
def test_many_resolutions_share_few_kernels(op, samples, channels, itemsize, last):
    rng = random.Random(0)
    for sizes in (
        [side * side for side in range(16, 216)],
        [rng.randint(8, 512) * rng.randint(8, 512) for _ in range(200)],
    ):
        kernels = {
            launch.config
            for positions in sizes
            for backward in (False, True)
            for launch in launches_of(
                describe(op, samples, channels, positions, last, 32, itemsize, backward)
            ).launches
        }
        assert len(kernels) <= 40
