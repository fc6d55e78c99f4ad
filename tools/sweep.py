"""Time many schedules and tiles on each case, to tune `normops.engine.rules` for a GPU."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from normops._planner import plan
from normops._planner.problem import Problem
from normops._planner.rules import Choice
from normops._planner.tiling import Tile
from normops._runtime import layout
from normops._runtime.layout import Signature
from normops._runtime.run import Call, Norm

from .cases import Case, add_filters, select
from .timing import Work, collect, graph_time, warm_then_measure

SCALARS = 1e-5, 0.1, 0.0

Signatures = dict[str, Signature | None]


def choices(problem: Problem) -> Iterator[Choice]:
    """Those that have a chance on a problem of this size. Each costs a compilation or three."""
    last, total = problem.channels_last, problem.samples * problem.sample_bytes
    odd = not last and problem.span * problem.itemsize % 16 and problem.span < 1024
    window = 2**20 if odd and problem.span > 64 else 16

    def tiles(sizes: list[tuple[int, int]], lines: list[int]) -> list[Tile]:
        return [Tile(*size, line, window) for size in sizes for line in (lines if last else [128])]

    if not problem.reduces:
        for tile, steps in itertools.product(tiles([(4, 2), (4, 4)], [512]), [1, 2]):
            yield Choice("three_stage", tile, steps)
        return
    held = problem.rows * max(problem.width * problem.itemsize, 32) if last else problem.set_bytes
    if held <= 2**17 or (held <= 2**19 and total >= 64 * held):
        sizes = [(4, 4), (8, 2), (8, 4), (16, 2), (16, 4)]
        if held <= 2**15:
            sizes = [(1, 4), (2, 4), (4, 2), (4, 4), (4, 8), (8, 2), (8, 4)]
        for tile, ahead in itertools.product(tiles(sizes, [32, 64]), [1, 2]):
            yield Choice("single", tile, prefetch=ahead)
    if 2**14 <= held <= 2**20:
        for tile, owners in itertools.product(tiles([(4, 4), (8, 4)], [64, 128]), [2, 4, 8]):
            yield Choice("cluster", tile, prefetch=1, owners=owners)
    if held < 2**14:
        return
    all_steps = [1, 2, 4] if total < 2**24 else [1, 2, 4, 8] if total < 2**26 else [2, 8, 32, 128]
    uneven = last and problem.width & (problem.width - 1) > 0
    for steps, ahead in itertools.product(all_steps, [0, 1]):
        for tile in tiles([(4, 4)], [64, 128]) + ([] if ahead else tiles([(4, 8)], [64])):
            yield Choice("two_stage", tile, steps, prefetch=ahead)
        for tile, apply_steps in itertools.product(tiles([(4, 4)], [128]), [1, 2, 4]):
            yield Choice(
                "three_stage", tile, steps, tile, apply_steps, prefetch=ahead, columns=uneven
            )
            if odd and problem.pooled:
                yield Choice(
                    "three_stage", tile, steps, tile, apply_steps, prefetch=ahead, columns=True
                )
        if last and not uneven:
            yield Choice("three_stage", Tile(4, 4), steps, Tile(4, 2, 512), 1, prefetch=ahead)
    if total >= 2**25 and (problem.sample_bytes if last else problem.set_bytes) <= 2**24:
        for steps, ahead, lag in itertools.product([1, 2, 4], [0, 2], [2**21, 2**22 + 2**21]):
            for tile in tiles([(4, 4)] if ahead or last else [(4, 4), (4, 8)], [128]):
                yield Choice("pipelined", tile, steps, lag_bytes=lag, prefetch=ahead)


def describe(
    case: Case, backward: bool, device: torch.device
) -> tuple[Norm, Signatures, Signatures]:
    """The engine call that the overrides make for `case`."""
    norm = Norm(case.groups, case.op == "batch", "input" if case.training else "running")
    x = Signature(case.shape, case.strides, case.dtype, device)
    vector = Signature(case.shape[1:2], (1,), case.parameter_dtype, device)
    sets = case.shape[1:2] if norm.pooled else (case.shape[0], case.groups or case.shape[1])
    saved = case.dtype if case.op == "group" and not case.channels_last else torch.float32
    statistics = dict.fromkeys(
        ["mean", "rstd"], Signature(sets, layout.contiguous(sets), saved, device)
    )
    running = dict.fromkeys(["running_mean", "running_var"], vector) if norm.pooled else {}
    if not backward:
        return norm, {"x": x, "weight": vector, "bias": vector, **running}, {"out": x, **statistics}
    inputs = {"x": x, "dy": x, "weight": vector, **(statistics if case.training else running)}
    return norm, dict(inputs), {"out": x, "dweight": vector, "dbias": vector}


def candidates(
    case: Case, backward: bool, device: torch.device
) -> list[tuple[Choice | None, Call]]:
    """The planner's own call first, then one for each choice that differs in effect."""
    description = describe(case, backward, device)
    planned = Call(*description)
    calls: dict[Any, tuple[Choice | None, Call]] = {None: (None, planned)}
    for choice in choices(planned.problem):
        with mock.patch.object(plan, "choose", return_value=choice):
            call = Call(*description)
        calls.setdefault(call.stages, (choice, call))
    return list(calls.values())


def arguments(case: Case, backward: bool) -> list[torch.Tensor]:
    return [
        case.tensor() if name in ("x", "dy") else torch.rand(t.shape, dtype=t.dtype, device="cuda")
        for name, t in describe(case, backward, torch.device("cuda", 0))[1].items()
        if t
    ]


def warm(item: tuple[Case, bool]) -> Work:
    tensors = arguments(*item)
    calls = candidates(*item, tensors[0].device)
    for _, call in calls:
        call(tensors, SCALARS)
    return functools.partial(measure, *item, calls)


def measure(case: Case, backward: bool, calls: list[tuple[Choice | None, Call]]) -> dict[str, Any]:
    batches = [arguments(case, backward) for _ in range(case.copies)]

    def time(function: Any) -> float:
        return graph_time(lambda: [function(*batch) for batch in batches], 3) / case.copies

    floor = time((lambda x, dy, *_: x + dy) if backward else (lambda x, *_: -x))
    rows, expected = [], None
    for choice, call in calls:
        result = call(batches[0], SCALARS)[0]
        expected = result if expected is None else expected
        rows.append(
            {
                "choice": choice and dataclasses.asdict(choice),
                "plan": dataclasses.asdict(call.plan),
                "us": time(lambda *batch, call=call: call(batch, SCALARS)),
                "difference": ((result - expected).abs().max() / expected.abs().max()).item(),
            }
        )
    best = min(rows, key=lambda row: row["us"])
    print(
        f"{case.label:28} {'backward' if backward else 'forward':8} "
        f"planned {rows[0]['us'] / floor:.2f}  best {best['us'] / floor:.2f}",
        flush=True,
    )
    return {"case": case.label, "backward": backward, "floor": floor, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_filters(parser)
    parser.add_argument("--json", type=Path, required=True, help="where every timing goes")
    parser.add_argument("--jobs", type=int, default=12, help="processes that compile side by side")
    args = parser.parse_args()
    items = list(itertools.product(select(args), [False, True]))
    collect(warm_then_measure(warm, items, args.jobs), args.json)


if __name__ == "__main__":
    main()
