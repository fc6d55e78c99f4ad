"""The planner: a pure function from a problem and a device to a schedule and its tiles."""

from dataclasses import dataclass, replace

from .problem import Hardware, Problem
from .tiling import Tile, Tiling, ceil_div, fit

SCHEDULES = ("whole", "pair", "split", "lagged")


@dataclass(frozen=True)
class Choice:
    """What tuning decides. `tools/sweep.py` and the tests put their own in the planner's place."""

    schedule: str  # "whole", "pair", "split" or "lagged"
    tile: Tile
    steps: int = 1  # tiles per job, unless jobs own whole sets
    apply_tile: Tile | None = None  # split: apply may cut the tensor its own way
    apply_steps: int = 1
    lag_bytes: int = 0
    eviction: str = ""
    prefetch: int = 0
    columns: bool = False  # split: tile as if each channel, or each column of a span, stood alone


@dataclass(frozen=True)
class Plan:
    problem: Problem  # as the kernel sees it
    schedule: str
    tiling: Tiling
    apply_tiling: Tiling
    lag: int
    eviction: str
    prefetch: int
    columns: bool


def choose(problem: Problem, hardware: Hardware) -> Choice:
    if not problem.reduces:
        return Choice("split", Tile(4, 4, 512), 1)
    last = problem.channels_last
    held = problem.rows * max(problem.width * problem.itemsize, 32) if last else problem.set_bytes
    if held <= 2**15:
        return Choice("whole", Tile(4, 4, 32))
    uneven = last and problem.width & (problem.width - 1) > 0
    return Choice("split", Tile(4, 4), 4, Tile(4, 4), 2, columns=uneven)


def plan(problem: Problem, hardware: Hardware) -> Plan:
    choice = choose(problem, hardware)
    schedule = choice.schedule
    if not problem.reduces or (not problem.applies and schedule != "whole"):
        schedule = "split"
    columns = choice.columns and schedule == "split" and (problem.channels_last or problem.pooled)
    if columns:
        # A set with one weight has no need of channels: its span can be laid along them.
        span = problem.span
        problem = replace(
            problem, channels=problem.channels * span, width=problem.width * span, span=1
        )
    tiled = replace(problem, width=1) if columns else problem
    tiling = apply_tiling = fit(tiled, choice.tile, None if schedule == "whole" else choice.steps)
    if schedule == "split" and choice.apply_tile:
        apply_tiling = fit(tiled, choice.apply_tile, choice.apply_steps)
    lag = _lag(problem, tiling, choice.lag_bytes) if schedule == "lagged" else 0
    return Plan(
        problem, schedule, tiling, apply_tiling, lag, choice.eviction, choice.prefetch, columns
    )


def _lag(problem: Problem, tiling: Tiling, slack_bytes: int) -> int:
    """No shorter than the run of tickets that holds a set's parts, or the kernel could hang."""
    run = tiling.jobs if problem.channels_last else tiling.parts
    slack = ceil_div(slack_bytes * tiling.jobs, problem.sample_bytes)
    return min(run + slack, problem.samples * tiling.jobs)
