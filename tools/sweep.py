"""Time the plans that could serve each case, to tune `normops/_planner/tuning.py` for a GPU.

Those are the planner's own plan, the plans that a change of any one number leads to, and a plain
form of each schedule. Without `--json`, it writes the card's timings and fits its tuning record.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from triton.runtime.errors import OutOfResources, PTXASError

from normops._operands import present
from normops._planner import limits, records
from normops._planner.choice import Choice
from normops._planner.plan import plan, problem_of
from normops._planner.problem import Hardware, Problem
from normops._planner.spec import Signature, Spec
from normops._planner.tuning import MIB, Tile
from normops._runtime.executor import CompiledPlan
from normops._runtime.launcher import hardware_here

from . import stand_in
from .cases import Case, add_filters, select
from .timing import Work, collect, graph_time, warm_then_measure
from .tuning import CASE_FILES, TIMINGS, fitted, neighbours, planned, rows_of, summary

EPS, MOMENTUM = 1e-5, 0.1
MAX_STEPS = 256  # A plan with longer jobs has no chance, and would take long to time.

Item = tuple[Case, bool, Hardware, bool]  # and whether it is backward, and whether to sweep widely


def forced_choices(problem: Problem, wide: bool) -> Iterator[Choice]:
    """Yield each schedule with the plain tile, or with many tiles."""
    tiles = [Tile(4, 4, window=64)]
    if wide:
        sizes = [(1, 4), (2, 4), (4, 2), (4, 4), (4, 8), (8, 2), (8, 4), (16, 2)]
        tiles = [Tile(*size, line, 64) for size in sizes for line in (32, 64, 128)]
    for tile in tiles:
        if not problem.reduces:
            yield Choice("elementwise", tile)
            continue
        for programs in range(1, 17) if wide else (2, 4, 8, 16):
            yield Choice("cluster", tile, prefetch=6, cluster=programs, resident=True)
        for steps in (1, 2, 8, 32):
            yield Choice("three_stage", tile, steps, tile, prefetch=1)
            if wide:
                yield Choice("two_stage", tile, steps)
                yield Choice("pipelined", tile, steps, lag_bytes=2 * MIB)
        if wide:
            yield Choice("short_sets", tile, prefetch=2)


def candidates(spec: Spec, hardware: Hardware, wide: bool) -> dict[str, tuple[Any, Hardware]]:
    """Return what makes each distinct plan. The planner's own plan comes first."""
    found: dict[Any, Any] = {}
    for tuning in [hardware.tuning, *(each for *_, each in neighbours(spec, hardware))]:
        changed = dataclasses.replace(hardware, tuning=tuning)
        found.setdefault(planned(spec, hardware, tuning), (None, changed))
    found.pop(None, None)
    problem = problem_of(spec)
    for choice in forced_choices(problem, wide):
        legal = limits.nearest(problem, hardware, choice)
        if (legal.schedule, legal.resident) == (choice.schedule, choice.resident):
            found.setdefault(summary(plan(spec, hardware, 0, legal)), (legal, hardware))

    def has_a_chance(choice: Choice | None, hardware: Hardware) -> bool:
        return all(
            sizes.row_steps * sizes.span_steps <= MAX_STEPS
            and config.launch.warps <= 16
            and config.tile.rows * config.tile.channels * config.tile.span <= 2**15
            for config, _, sizes, *_ in plan(spec, hardware, 0, choice).launches
        )

    return {name: how for name, how in found.items() if has_a_chance(*how)}


def arguments(case: Case, spec: Spec) -> list[Any]:
    def vector(like: Signature) -> torch.Tensor:
        return torch.rand(like.shape, dtype=getattr(torch, like.dtype), device="cuda")

    def full(like: Signature) -> torch.Tensor:
        return case.tensor().as_strided(like.shape, like.strides)

    inputs = present(spec.inputs).items()
    return [*(full(t) if n in ("x", "dy") else vector(t) for n, t in inputs), EPS, MOMENTUM]


def warm(item: Item) -> Work:
    case, backward, hardware, wide = item
    spec, device = case.spec(backward), torch.device("cuda", torch.cuda.current_device())
    count = len(present(spec.inputs)) + 2
    calls = []
    for how in candidates(spec, hardware, wide).values():
        # A tile that is far from the planner's may need more than the GPU has.
        with contextlib.suppress(OutOfResources, PTXASError):
            calls.append(CompiledPlan(spec, device, count, *how))
    return functools.partial(measure, case, backward, calls)


def measure(case: Case, backward: bool, calls: list[CompiledPlan]) -> dict[str, Any]:
    batches = [arguments(case, calls[0].spec) for _ in range(case.copies)]

    def time(call: CompiledPlan) -> float:
        return round(graph_time(lambda: list(map(call, batches)), 5) / case.copies, 2)

    expected, times, wrong = calls[0](batches[0]), {}, []
    limit = 8 * torch.finfo(case.dtype).eps ** 0.5 * expected.abs().max()
    # The first timing after memory was freed can be slow, so the planner's plan is timed twice.
    for call in [*calls, calls[0]]:
        if not (call(batches[0]) - expected).abs().max() <= limit:
            wrong.append(summary(call.plan))
        times[summary(call.plan)] = time(call)
    return {"case": case.label, "backward": backward, "us": times} | (
        {"wrong": wrong} if wrong else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_filters(parser, CASE_FILES)
    parser.add_argument("--json", type=Path, help="write only timings, here; other cases' stay")
    parser.add_argument("--like", choices=stand_in.SHARED_BYTES, help="plan as for this chip")
    parser.add_argument("--wide", action="store_true", help="try each schedule with many tiles")
    parser.add_argument("--jobs", type=int, default=15, help="processes that compile side by side")
    args = parser.parse_args()
    hardware = hardware_here(torch.device("cuda", torch.cuda.current_device()))
    hardware = stand_in.like(hardware, args.like)
    if args.like and not args.json:
        parser.error("a stand-in is no card, so --like needs --json")
    path = args.json or TIMINGS / f"{hardware.card}.json"
    pairs = itertools.product([False, True], select(args))
    items = [(case, backward, hardware, args.wide) for backward, case in pairs]
    facts = {name: value for name, value in vars(hardware).items() if name != "tuning"}
    before = json.loads(path.read_text())["rows"] if path.exists() else []
    rows = collect(warm_then_measure(warm, items, args.jobs), path, hardware=facts)
    merged = {(row["case"], row["backward"]): row for row in [*before, *rows]}
    report = json.loads(path.read_text()) | {"rows": list(merged.values())}
    path.write_text(json.dumps(report, indent=0) + "\n")
    if wrong := [(row["case"], row["wrong"]) for row in rows if "wrong" in row]:
        raise SystemExit(f"these plans give other values than the planner's: {wrong}")
    if not args.json:
        record = records.write(hardware.card, hardware.cluster > 1, fitted(rows_of(path)))
        print(f"check in {path} and {record}")


if __name__ == "__main__":
    main()
