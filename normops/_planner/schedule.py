"""Turn the rules' choice into a schedule that the problem and the device allow, with its tiles."""

from dataclasses import dataclass, replace

from . import short_sets
from .choice import PREFETCH, Choice
from .problem import Hardware, Problem
from .resident import can_span_batch, held_bytes, most_programs, room
from .rules import choose
from .tiling import Tile, Tiling, ceil_div, fit, rows_to_join


@dataclass(frozen=True)
class Schedule:
    name: str
    problem: Problem  # as the kernel sees it
    tile: Tile
    tiling: Tiling
    apply_tiling: Tiling
    lag: int
    prefetch: int
    columns: bool
    joined_rows: bool
    resident: int  # bytes of a job's tiles that stay in shared memory
    spans_batch: bool


def schedule(problem: Problem, hardware: Hardware, choice: Choice | None = None) -> Schedule:
    choice = choice or choose(problem, hardware)
    name = choice.schedule
    if name == "short_sets" and not short_sets.fits(problem, choice.tile):
        name = "three_stage"
    if not problem.reduces or (not problem.applies and name not in ("single", "short_sets")):
        name = "three_stage"
    columns = choice.columns and name == "three_stage" and (problem.channels_last or problem.pooled)
    joined = rows_to_join(problem, choice.tile.line) if columns else 1
    if columns:
        problem = _in_columns(problem, joined)
    tiled = replace(problem, width=1) if columns else problem
    programs_per_set = {"single": 1, "cluster": choice.cluster}.get(name, 0)
    tiling = apply_tiling = fit(tiled, choice.tile, choice.steps, programs_per_set)
    if name == "cluster" and tiling.parts == 1:
        name = "single"
    elif name == "cluster" and tiling.parts > most_programs(problem, hardware):
        name = "two_stage"  # the same steps, with the end of a launch for the barrier
    if name == "three_stage" and choice.apply_tile:
        apply_tiling = fit(tiled, choice.apply_tile)
    lag = _lag(problem, tiling, choice.lag_bytes) if name == "pipelined" else 0
    prefetch, resident = choice.prefetch if hardware.nvidia else 0, 0
    if name in ("single", "cluster") and choice.resident:
        if tiling.steps > 1 and held_bytes(problem, tiling) <= room(problem, tiling, hardware):
            resident = held_bytes(problem, tiling)
        else:  # a lone tile stays in registers, and more come from L2 again
            prefetch = min(prefetch, PREFETCH)
    spans = choice.spans_batch and name in ("single", "cluster")
    spans = spans and can_span_batch(problem, tiling, hardware)
    return Schedule(
        name, problem, choice.tile, tiling, apply_tiling, lag, prefetch, columns, joined > 1,
        resident, spans,
    )  # fmt: skip


def _in_columns(problem: Problem, joined: int) -> Problem:
    """A set with one weight has no need of channels: its span or its rows can lie along them."""
    more = problem.span * joined
    return replace(
        problem,
        rows=problem.rows // joined,
        channels=problem.channels * more,
        width=problem.width * more,
        span=1,
    )


def _lag(problem: Problem, tiling: Tiling, slack_bytes: int) -> int:
    """No shorter than the run of tickets that holds a set's parts, or the kernel could hang."""
    run = tiling.jobs if problem.channels_last else tiling.parts
    slack = ceil_div(slack_bytes * tiling.jobs, problem.sample_bytes)
    return min(run + slack, problem.samples * tiling.jobs)
