"""The planner: a pure function from a problem and a device to a schedule and its tiles."""

from dataclasses import dataclass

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
    overlaps: bool = True


@dataclass(frozen=True)
class Plan:
    schedule: str
    tiling: Tiling
    apply_tiling: Tiling
    lag: int
    eviction: str
    overlaps: bool


def choose(problem: Problem, hardware: Hardware) -> Choice:
    if problem.reduces and problem.set_bytes <= 2**15:
        return Choice("whole", Tile(8, 4))
    return Choice("split", Tile(4, 4), 4)


def plan(problem: Problem, hardware: Hardware) -> Plan:
    choice = choose(problem, hardware)
    schedule = choice.schedule
    if not problem.reduces or (not problem.applies and schedule != "whole"):
        schedule = "split"
    tiling = fit(problem, choice.tile, None if schedule == "whole" else choice.steps)
    apply_tiling = tiling
    if schedule == "split" and choice.apply_tile:
        apply_tiling = fit(problem, choice.apply_tile, choice.apply_steps)
    lag = _lag(problem, tiling, choice.lag_bytes) if schedule == "lagged" else 0
    return Plan(schedule, tiling, apply_tiling, lag, choice.eviction, choice.overlaps)


def _lag(problem: Problem, tiling: Tiling, slack_bytes: int) -> int:
    """No shorter than the run of tickets that holds a set's parts, or the kernel could hang."""
    run = tiling.jobs if problem.channels_last else tiling.parts
    slack = ceil_div(slack_bytes * tiling.jobs, problem.sample_bytes)
    return min(run + slack, problem.samples * tiling.jobs)
