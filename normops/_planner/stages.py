"""Spell a plan out as launches of the kernel, and lay out the scratch that they share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .._kernels.arguments import Config, Sizes
from .plan import Plan
from .problem import Hardware
from .tiling import WARP, Tiling, ceil_div, is_ragged, power_of_two, straddles


class Stage(NamedTuple):
    """One launch."""

    grid: int
    warps: int
    sizes: Sizes
    config: Config
    cluster: int = 1  # adjacent programs that must run together


@dataclass(frozen=True)
class Stages:
    launches: tuple[Stage, ...]
    scratch: int  # values of the accumulation type
    lodges: bool  # scratch is the packed statistics' tensor, and starts after them
    counters: int  # int32 zeros


def stage(
    plan: Plan, hardware: Hardware, task: Config, finishes: bool, ranks: int = 0, packed: int = 0
) -> Stages:
    """`task` says what to compute, `finishes` whether it has sums over samples.

    `packed` is the length of the packed statistics, if the call makes those.
    """
    problem, tiling = plan.problem, plan.tiling
    sets = problem.samples * problem.groups
    parts = tiling.parts * (problem.width if plan.columns else 1)
    whole = plan.schedule == "single"
    shifted = task.correct_mean and not whole  # finish corrects the terms
    terms = tiling.chunks if problem.backward else 1
    factors = 1 if plan.schedule == "three_stage" else 0
    terms_at = 0 if whole or not problem.reduces else 4 * sets * (parts + factors)
    errors_at = terms_at + (2 * problem.samples * terms * problem.channels if finishes else 0)
    scratch = errors_at + (sets if finishes and shifted else 0)
    # Sharing a tensor saves an allocation, but keeps the scratch until backward.
    lodges = packed > 0 and 0 < scratch <= problem.samples * problem.sample_bytes // 1024 + 1024
    start = 4 * ceil_div(packed, 4) if lodges else 0

    def sweep(stage: str, tiling: Tiling, merges: bool = False) -> Stage:
        programs = problem.samples * tiling.jobs
        sizes = Sizes(
            problem.samples, problem.rows, problem.channels, problem.span, problem.width,
            problem.groups, tiling.block_groups, tiling.blocks, tiling.pieces, tiling.row_chunks,
            tiling.row_steps, tiling.span_chunks, tiling.span_steps, programs,
            ranks or parts, plan.lag, 0, terms, start, start + terms_at, start + errors_at,
        )  # fmt: skip
        config = _tiled(replace(task, stage=stage, nvidia=hardware.nvidia), plan, tiling)
        if config.loops:
            config = replace(config, prefetch=plan.prefetch)
        if stage == "cluster":
            config = replace(config, tile_parts=power_of_two(hardware.cluster))
            return Stage(programs, tiling.warps, sizes, config, parts)
        if merges:
            at_once = min(max(8 * WARP * tiling.warps // config.tile_groups, 1), 256)
            config = replace(config, tile_parts=at_once)
        return Stage(programs + plan.lag, tiling.warps, sizes, config)

    if not problem.reduces:
        launches = [sweep("apply", plan.apply_tiling)]
        if not problem.applies:  # all that is left is to merge the partials of other ranks
            launches = [_merge(launches[0].sizes, task)]
    elif plan.schedule in ("single", "cluster", "pipelined"):
        launches = [sweep(plan.schedule, tiling, merges=not whole)]
    elif plan.schedule == "two_stage":
        launches = [sweep("reduce", tiling), sweep("apply", tiling, merges=True)]
    else:
        launches = [sweep("reduce", tiling)]
        launches.append(_merge(launches[0].sizes, task))
        if problem.applies:
            launches.append(sweep("apply", plan.apply_tiling))

    if finishes:
        last = launches[-1]
        # Finish shares a launch with apply unless it needs what that launch settles.
        needs_settled = task.correct_mean or not problem.backward
        if last.config.stage == "apply" and not (last.config.tile_parts and needs_settled):
            launches[-1] = _with_finish(last)
        else:
            alone = replace(task, stage="batch_sum", correct_mean=shifted, activation=None)
            launches.append(_with_finish(Stage(0, 4, last.sizes, alone)))
    if hardware.overlaps:
        launches = _overlapped(launches)
    counters = 1 + problem.samples * tiling.blocks if plan.schedule == "pipelined" else 0
    launches = [each._replace(sizes=each.sizes.with_reciprocals()) for each in launches]
    return Stages(tuple(launches), start + scratch, lodges, counters)


def _tiled(config: Config, plan: Plan, tiling: Tiling) -> Config:
    problem, groups = plan.problem, power_of_two(tiling.block_groups)
    even = groups == 1 or problem.width == power_of_two(problem.width)
    grouping = "columns" if plan.columns else "even" if even else "uneven"
    # Triton deals a vector to each thread, along the contiguous axis and then along the rows.
    dealt = tiling.warps * WARP * tiling.vector
    contiguous = tiling.channels if problem.channels_last else tiling.span
    # Programs go in memory order, unless a set's must be adjacent.
    across = problem.channels_last or (problem.rows > 1 and config.stage in ("reduce", "apply"))
    return replace(
        config,
        channels_last=problem.channels_last,
        across=across and config.stage != "cluster",
        tile_rows=tiling.rows,
        tile_channels=tiling.channels,
        tile_span=tiling.span,
        tile_groups=groups,
        lane_rows=min(max(dealt // contiguous, 1), tiling.rows),
        lane_span=min(dealt, tiling.span),
        vector=tiling.vector,
        ragged=is_ragged(problem, tiling.vector),
        straddles=straddles(problem, tiling),
        row_loops=tiling.steps > 1 and problem.rows > 1,
        span_loops=tiling.steps > 1 and problem.span > 1,
        grouping="channel" if problem.width == 1 else grouping,
    )


def _merge(sizes: Sizes, task: Config) -> Stage:
    """A program for each set. One warp needs no barriers, so it is quickest on few partials."""
    warps = 1 if sizes.parts <= 256 else 4
    sizes = sizes._replace(block_groups=1, blocks=sizes.groups)
    config = replace(task, stage="merge", tile_parts=8 * WARP * warps, activation=None)
    return Stage(sizes.samples * sizes.groups, warps, sizes, config)


def _with_finish(host: Stage) -> Stage:
    sizes, config = host.sizes, host.config
    batches = sizes.samples if config.per_sample else 1
    terms, values = sizes.samples * sizes.terms // batches, 4 * WARP * host.warps
    # Many terms want a tall tile, and eight channels are still a whole sector of memory.
    rows, channels = (4, 32) if terms <= 4 and not host.grid else (values // 8, 8)
    summers = batches * ceil_div(sizes.channels, channels)
    return host._replace(
        grid=host.grid + summers,
        sizes=sizes._replace(summers=summers),
        config=replace(config, sum_rows=rows, sum_channels=channels),
    )


def _overlapped(launches: list[Stage]) -> list[Stage]:
    """Start each launch while the one before it drains."""
    return [
        launch._replace(
            config=replace(
                launch.config, pdl=True, pdl_early=index > 0, pdl_trigger=index < len(launches) - 1
            )
        )
        for index, launch in enumerate(launches)
    ]
