"""Spell a schedule out as launches of the kernel, and lay out the scratch that they share."""

from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple

from .._kernels.arguments import Config, LaunchConfig, MathConfig, Sizes, TileConfig
from . import limits, short_sets
from .problem import Hardware
from .schedule import Schedule
from .tiling import Tiling, ceil_div, is_ragged, power_of_two, straddles
from .tuning import VECTOR_BYTES, WARP, Tuning

SECTOR_CHANNELS = 8  # A 32-byte sector, the least that memory delivers, has this many fp32 terms.
MASK_STEPS = 8  # More steps of a mask at once would not fit the registers.
CLEARED = 1024  # counters for each program
PARTIAL_BYTES, BANKS_BYTES = 16, 128  # The tiles below the partials start at the first bank.


class Launch(NamedTuple):
    config: Any  # a Config with its Sizes, or a GatherConfig with its words
    grid: int
    sizes: Any
    cluster: int = 1
    shared: int = 0  # bytes of shared memory beyond Triton's
    pointers: Any = ()  # For a norm these are `Tensors`. Each is a Signature with a slot, or None.


class Launches(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: int  # values of the accumulation type
    counters: int  # int32 values


def launches_for(
    schedule: Schedule,
    hardware: Hardware,
    norm: str,
    math: MathConfig,
    sums_batch: bool,
    ranks: int = 0,
) -> Launches:
    """`ranks` is the number of partials, where other ranks or tiles have made them."""
    problem, tiling, choice, tuning = (
        schedule.problem,
        schedule.tiling,
        schedule.choice,
        hardware.tuning,
    )
    if choice.schedule == "short_sets":
        return _short_sets(schedule, hardware, norm, math, sums_batch)
    spans_batch = choice.spans_batch and limits.has_terms(problem)
    spans_batch = spans_batch and sums_batch and not math.per_sample
    sums_batch = sums_batch and not spans_batch
    sets = problem.samples * problem.groups
    parts = tiling.parts * (problem.width if choice.columns else 1)
    single = choice.schedule == "single"
    leaves_errors = math.correct_mean and not single  # `batch_sum` corrects the terms with them.
    terms, term_channels = tiling.chunks if problem.backward else 1, problem.channels
    if problem.channel_rows:
        terms, term_channels = tiling.blocks, problem.rows
    coefficients = 1 if choice.schedule == "three_stage" else 0
    has_partials = problem.reduces and choice.schedule not in ("single", "cluster")
    terms_at = 4 * sets * (parts + coefficients) if has_partials else 0
    planes = 3 if problem.prelu else 2
    if math.source == "moments" and not problem.reduces:  # Only the coefficients need room.
        terms_at = 4 * sets * (ranks + 1)
    errors_at = terms_at + (planes * problem.samples * terms * term_channels if sums_batch else 0)
    scratch = errors_at + (sets if sums_batch and leaves_errors else 0)

    def tiled(stage: Any, tiling: Tiling, merges: bool = False) -> Launch:
        programs = problem.samples * tiling.jobs
        sizes = Sizes(
            problem.samples, problem.rows, problem.channels, problem.span, problem.width,
            problem.groups, tiling.block_groups, tiling.blocks, tiling.pieces, tiling.row_chunks,
            tiling.row_steps, tiling.span_chunks, tiling.span_steps, programs,
            ranks or parts, schedule.lag, 0, terms, terms_at, errors_at,
        )  # fmt: skip
        tile = _tile_config(stage, schedule, tiling, hardware)
        cluster = (parts if stage == "cluster" else 1) * (problem.samples if spans_batch else 1)
        if stage == "cluster" or spans_batch:
            shown = PARTIAL_BYTES * (tile.groups + spans_batch * tile.channels)
            tile = replace(
                tile,
                parts=power_of_two(hardware.cluster),
                spans_batch=spans_batch,
                partial_bytes=ceil_div(shown, BANKS_BYTES) * BANKS_BYTES,
            )
        elif merges:
            at_once = max(tuning.partials_per_warp * tiling.warps // tile.groups, 1)
            tile = replace(tile, parts=min(at_once, tuning.partials_per_warp))
        held = limits.resident_bytes(problem, tiling) * choice.resident
        # ptxas takes registers freely, because it cannot see how many programs are to run together.
        registers = limits.registers(hardware, tiling, held) if stage == "team" and held else None
        config = Config(
            replace(math, reuse_dz=stage == "apply" and math.dresidual and problem.reduces),
            tile,
            LaunchConfig(norm, stage, tiling.warps, hardware.nvidia, registers),
        )
        return Launch(config, programs + schedule.lag, sizes, cluster, tile.partial_bytes + held)

    if not problem.reduces:
        launches = [tiled("apply", schedule.apply_tiling)]
        if math.source == "moments" or not problem.applies:
            launches = [_merge(tuning, norm, math, launches[0]), *launches * problem.applies]
    elif choice.schedule == "two_stage":
        launches = [tiled("reduce", tiling), tiled("apply", tiling, merges=True)]
    elif choice.schedule == "three_stage":
        launches = [tiled("reduce", tiling)]
        launches.append(_merge(tuning, norm, math, launches[0]))
        if problem.applies:
            launches.append(tiled("apply", schedule.apply_tiling))
    else:
        launches = [tiled(choice.schedule, tiling, merges=not single)]

    if sums_batch:
        last = launches[-1]
        # It shares a launch with apply, unless it needs the result of a merge inside that launch.
        needs_merge = math.correct_mean or not problem.backward
        shares = last.config.launch.stage == "apply" and not problem.channel_rows
        if shares and not (last.config.tile.parts and needs_merge):
            launches[-1] = _with_batch_sum(last, tuning.terms_per_thread)
        else:
            sizes = last.sizes._replace(channels=term_channels)
            launches.append(
                _batch_sum(tuning, norm, replace(math, correct_mean=leaves_errors), sizes)
            )
    blocks, jobs = problem.samples * tiling.blocks, problem.samples * tiling.jobs
    counters = {"pipelined": 1 + blocks, "team": 1 + 2 * blocks + jobs}.get(choice.schedule, 0)
    if counters:
        launches.insert(0, _clear(counters))
    return Launches(_finished(launches, hardware), scratch, counters)


def _short_sets(
    schedule: Schedule, hardware: Hardware, norm: str, math: MathConfig, sums_batch: bool
) -> Launches:
    tile, warps = short_sets.tile_of(schedule.problem, hardware, schedule.choice.tile)
    if sums_batch:
        fits = short_sets.can_prefetch(schedule.problem, tile, schedule.choice.prefetch)
        tile = replace(tile, loops=True, prefetch=schedule.choice.prefetch if fits else 0)
    sizes = short_sets.sizes_of(schedule.problem, hardware, tile, warps)
    config = Config(math, tile, LaunchConfig(norm, "short_sets", warps, hardware.nvidia))
    launches = [Launch(config, sizes.programs, sizes)]
    if sums_batch:  # The terms are already corrected, and divided by the samples.
        terms = sizes._replace(samples=1)
        launches.append(_batch_sum(hardware.tuning, norm, replace(math, correct_mean=False), terms))
    scratch = 2 * sizes.terms * sizes.channels if sums_batch else 0
    return Launches(_finished(launches, hardware), scratch, 0)


def _finished(launches: list[Launch], hardware: Hardware) -> tuple[Launch, ...]:
    return chained(
        [each._replace(sizes=each.sizes.with_reciprocals()) for each in launches], hardware
    )


def chained(launches: list[Launch], hardware: Hardware) -> tuple[Launch, ...]:
    # The planner counts in warps of 32 threads. Wider warps hold the same threads.
    launches = [
        with_launch(each, warps=ceil_div(each.config.launch.warps * WARP, hardware.lanes))
        for each in launches
    ]
    if hardware.pdl:
        launches = [
            with_launch(
                each, pdl=True, pdl_follows=index > 0, pdl_trigger=index < len(launches) - 1
            )
            for index, each in enumerate(launches)
        ]
    return tuple(launches)


def _tile_config(stage: str, schedule: Schedule, tiling: Tiling, hardware: Hardware) -> TileConfig:
    problem, groups = schedule.problem, power_of_two(tiling.block_groups)
    if problem.width == 1:
        grouping = "channel"
    elif schedule.choice.columns:
        grouping = "columns"
    else:
        even = groups == 1 or not problem.uneven
        grouping = "even" if even else "uneven"
    # Triton gives a vector to each thread, along the contiguous axis and then along the rows.
    covered = max(tiling.warps * WARP, hardware.lanes) * tiling.vector
    contiguous = tiling.channels if problem.channels_last else tiling.span
    # Programs go in memory order, unless a set's must be adjacent.
    inner = problem.channels_last or (problem.rows > 1 and stage in ("reduce", "apply"))
    row_loops = tiling.steps > 1 and problem.rows > 1
    span_loops = tiling.steps > 1 and problem.span > 1
    ragged = is_ragged(problem, tiling.vector)
    keeps_mask = problem.masked and schedule.choice.resident
    lane_rows, row_vector = min(max(covered // contiguous, 1), tiling.rows), 1
    if problem.transposed:
        row_vector = gcd(problem.rows, tiling.rows, VECTOR_BYTES // problem.itemsize)
    if rows_inner := "x" in problem.transposed:
        lane_rows = tiling.rows // row_vector
    return TileConfig(
        channels_last=problem.channels_last,
        channel_rows=problem.channel_rows,
        channels_inner=inner and stage not in ("cluster", "team"),
        rows=tiling.rows,
        channels=tiling.channels,
        span=tiling.span,
        groups=groups,
        lane_rows=lane_rows,
        lane_span=min(covered, tiling.span),
        vector=tiling.vector,
        ragged=ragged,
        straddles=straddles(problem, tiling),
        row_loops=row_loops,
        span_loops=span_loops,
        loops=row_loops or span_loops,
        grouping=grouping,
        joined_rows=schedule.joined_rows,
        weighted=grouping != "channel" and not problem.pooled,
        prefetch=schedule.choice.prefetch if row_loops or span_loops else 0,
        resident=schedule.choice.resident,
        mask_steps=min(power_of_two(tiling.steps), MASK_STEPS // (1 + ragged)) * keeps_mask,
        transposed=problem.transposed,
        row_vector=row_vector,
        rows_inner=rows_inner,
    )


def _merge(tuning: Tuning, norm: str, math: MathConfig, tiled: Launch) -> Launch:
    """Give each set a program. One warp needs no barriers, so it is quickest on few partials."""
    sizes, weighted = tiled.sizes, tiled.config.tile.weighted and math.source == "moments"
    warps = 1 if sizes.parts <= tuning.partials_per_warp else 4
    config = Config(
        replace(math, activation=None),
        TileConfig(parts=tuning.partials_per_warp * warps, weighted=weighted),
        LaunchConfig(norm, "merge", warps),
    )
    sizes = sizes._replace(block_groups=1, blocks=sizes.groups)
    return Launch(config, sizes.samples * sizes.groups, sizes)


def _clear(counters: int) -> Launch:
    """One kernel serves every norm, in both directions."""
    config = Config(
        MathConfig(False, False), TileConfig(span=CLEARED), LaunchConfig("", "clear", 4)
    )
    return Launch(config, ceil_div(counters, CLEARED), Sizes(1, 1, 1, 1, 1, 1, tiles=counters))


def _batch_sum(tuning: Tuning, norm: str, math: MathConfig, sizes: Sizes) -> Launch:
    terms = 0 if math.per_sample else sizes.samples * sizes.terms
    tall = terms > tuning.many_terms
    launch = LaunchConfig(norm, "batch_sum", 16 if tall else 4)
    config = Config(replace(math, activation=None), TileConfig(), launch)
    few = tall and sizes.channels <= tuning.few_term_channels
    per_thread = tuning.terms_per_thread * (2 if terms else 1)
    return _with_batch_sum(Launch(config, 0, sizes), per_thread, 2 if few else SECTOR_CHANNELS)


def _with_batch_sum(launch: Launch, per_thread: int, channels: int = SECTOR_CHANNELS) -> Launch:
    sizes, config = launch.sizes, launch.config
    sums = sizes.samples if config.math.per_sample and config.math.backward else 1
    if sizes.samples * sizes.terms // sums <= per_thread and not launch.grid:
        rows, channels = per_thread, WARP
    else:  # Many terms want a tall tile.
        rows = per_thread * WARP * config.launch.warps // channels
    programs = sums * ceil_div(sizes.channels, channels)
    return launch._replace(
        config=replace(config, tile=replace(config.tile, sum_rows=rows, sum_channels=channels)),
        grid=launch.grid + programs,
        sizes=sizes._replace(sum_programs=programs),
    )


def with_launch(launch: Launch, **changes: Any) -> Launch:
    config = launch.config
    return launch._replace(config=replace(config, launch=replace(config.launch, **changes)))
