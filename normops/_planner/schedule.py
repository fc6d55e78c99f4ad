"""Fit the tiles of a legal choice to the problem."""

from dataclasses import dataclass, replace

from . import limits, rules
from .choice import Choice
from .problem import Hardware, Problem
from .tiling import Tiling, ceil_div, fit, rows_to_join


@dataclass(frozen=True)
class Schedule:
    choice: Choice
    problem: Problem  # as the kernel sees it
    tiling: Tiling
    apply_tiling: Tiling
    lag: int  # jobs
    joined_rows: bool


def schedule(problem: Problem, hardware: Hardware, forced: Choice | None = None) -> Schedule:
    """A forced choice governs the calls of its kind: those that reduce, or those that do not."""
    if forced and problem.reduces == (forced.schedule != "elementwise"):
        choice = limits.check(problem, hardware, forced)
    else:
        choice = limits.nearest(problem, hardware, rules.choose(problem, hardware))
    joined = rows_to_join(problem, choice.tile.line) if choice.columns else 1
    if choice.columns:
        problem = _in_columns(problem, joined)
    tiled = replace(problem, width=1) if choice.columns else problem
    if choice.schedule == "two_stage" and choice.cluster > 1:  # It stands in for a cluster.
        tiling = fit(tiled, hardware, choice.tile, choice.steps, choice.cluster)
    else:
        tiling = limits.tiling_of(tiled, hardware, choice)
    apply_tiling = tiling
    if choice.schedule in ("three_stage", "elementwise") and choice.apply_tile:
        apply_tiling = fit(tiled, hardware, choice.apply_tile)
    lag = _lag(problem, tiling, choice.lag_bytes) if choice.schedule == "pipelined" else 0
    return Schedule(choice, problem, tiling, apply_tiling, lag, joined > 1)


def _in_columns(problem: Problem, joined: int) -> Problem:
    """A set with one weight needs no channels, so its span or its rows can lie along them."""
    more = problem.span * joined
    return replace(
        problem, rows=problem.rows // joined, channels=problem.channels * more,
        width=problem.width * more, span=1,
    )  # fmt: skip


def _lag(problem: Problem, tiling: Tiling, slack_bytes: int) -> int:
    """The lag must cover the run of tickets that holds a set's parts, or the kernel could hang."""
    run = tiling.jobs if problem.channels_last else tiling.parts
    slack = ceil_div(slack_bytes * tiling.jobs, problem.sample_bytes)
    return min(run + slack, problem.samples * tiling.jobs)
