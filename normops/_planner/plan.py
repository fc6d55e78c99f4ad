"""The planner: a pure function from a problem and a device to a schedule and its tiles."""

from dataclasses import dataclass, replace

from .problem import Hardware, Problem
from .rules import choose
from .tiling import Tiling, ceil_div, fit


@dataclass(frozen=True)
class Plan:
    problem: Problem  # as the kernel sees it
    schedule: str
    tiling: Tiling
    apply_tiling: Tiling
    lag: int
    prefetch: int
    columns: bool


def plan(problem: Problem, hardware: Hardware) -> Plan:
    choice = choose(problem, hardware)
    schedule = choice.schedule
    if not problem.reduces or (not problem.applies and schedule != "single"):
        schedule = "three_stage"
    columns = (
        choice.columns and schedule == "three_stage" and (problem.channels_last or problem.pooled)
    )
    if columns:
        # A set with one weight has no need of channels: its span can be laid along them.
        span = problem.span
        problem = replace(
            problem, channels=problem.channels * span, width=problem.width * span, span=1
        )
    tiled = replace(problem, width=1) if columns else problem
    owners = {"single": 1, "cluster": choice.owners}.get(schedule, 0)
    tiling = apply_tiling = fit(tiled, choice.tile, choice.steps, owners)
    if schedule == "cluster" and tiling.parts == 1:
        schedule = "single"
    elif schedule == "cluster" and tiling.parts > hardware.cluster:
        schedule = "two_stage"  # the same steps, with the end of a launch for the barrier
    if schedule == "three_stage" and choice.apply_tile:
        apply_tiling = fit(tiled, choice.apply_tile, choice.apply_steps)
    lag = _lag(problem, tiling, choice.lag_bytes) if schedule == "pipelined" else 0
    prefetch = choice.prefetch if hardware.nvidia else 0
    return Plan(problem, schedule, tiling, apply_tiling, lag, prefetch, columns)


def _lag(problem: Problem, tiling: Tiling, slack_bytes: int) -> int:
    """No shorter than the run of tickets that holds a set's parts, or the kernel could hang."""
    run = tiling.jobs if problem.channels_last else tiling.parts
    slack = ceil_div(slack_bytes * tiling.jobs, problem.sample_bytes)
    return min(run + slack, problem.samples * tiling.jobs)
