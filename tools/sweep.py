"""Time many schedules and tiles on each case, to tune `normops/_planner/rules.py` for a GPU."""

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from normops._fused.spec import statistics_shape
from normops._kernels.arguments import Scalars, Tensors
from normops._planner import layout, resident, short_sets
from normops._planner.choice import Choice
from normops._planner.plan import problem_of
from normops._planner.problem import Problem
from normops._planner.spec import Norm, Scalar, Signature, Spec
from normops._planner.tiling import Tile
from normops._runtime.executor import CompiledPlan
from normops._runtime.signature import name_of

from .cases import Case, add_filters, select
from .timing import Work, collect, graph_time, warm_then_measure

EPS, MOMENTUM = 1e-5, 0.1


def choices(problem: Problem) -> Iterator[Choice]:
    """Those that have a chance on a problem of this size. Each costs a compilation or three."""
    last, total = problem.channels_last, problem.samples * problem.sample_bytes
    odd = not last and problem.span * problem.itemsize % 16 and problem.span < 1024
    window = 2**20 if odd and problem.span > 64 else 16

    def tiles(sizes: list[tuple[int, int]], lines: list[int]) -> list[Tile]:
        return [Tile(*size, line, window) for size in sizes for line in (lines if last else [128])]

    if short_sets.fits(problem, Tile(4, 4)):
        sizes = list(itertools.product([1, 4, 8], [1, 2, 4] if problem.backward else [2, 4, 8]))
        for tile, ahead in itertools.product(tiles(sizes, [32, 64, 128]), [0, 2]):
            yield Choice("short_sets", tile, prefetch=ahead)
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
            if last:
                yield Choice("single", dataclasses.replace(tile, access=8), prefetch=ahead)
    if 2**13 <= held <= 2**22:
        group = problem.width * problem.itemsize
        narrowed = [Tile(4, 4, group, access=math.gcd(group, 16))] * (last and problem.uneven)
        for tile in tiles([(4, 2), (4, 4), (8, 4)], [32, 64, 128]) + narrowed:
            for programs in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16):
                yield (clustered := resident.choice(tile, programs))
                yield dataclasses.replace(clustered, spans_batch=True)
    if held < 2**14:
        return
    all_steps = [1, 2, 4] if total < 2**24 else [1, 2, 4, 8] if total < 2**26 else [2, 8, 32, 128]
    uneven = last and problem.uneven
    for steps, ahead in itertools.product(all_steps, [0, 1]):
        for tile in tiles([(4, 4)], [64, 128]) + ([] if ahead else tiles([(4, 8)], [64])):
            yield Choice("two_stage", tile, steps, prefetch=ahead)
        tile = tiles([(4, 4)], [128])[0]
        for both in itertools.product([tile, dataclasses.replace(tile, access=8)], repeat=2):
            staged = Choice("three_stage", both[0], steps, both[1], prefetch=ahead, columns=uneven)
            yield staged
            if (odd or last) and problem.pooled:
                yield dataclasses.replace(staged, columns=True)
        if last and not uneven:
            yield Choice("three_stage", Tile(4, 4), steps, Tile(4, 2, 512), prefetch=ahead)
    if total >= 2**25 and (problem.sample_bytes if last else problem.set_bytes) <= 2**24:
        for steps, ahead, lag in itertools.product([1, 2, 4], [0, 2], [2**21, 2**22 + 2**21]):
            for tile in tiles([(4, 4)] if ahead or last else [(4, 4), (4, 8)], [128]):
                yield Choice("pipelined", tile, steps, lag_bytes=lag, prefetch=ahead)


def describe(case: Case, backward: bool) -> Spec:
    """What the overrides ask for on `case`. Its arguments are its inputs, eps and momentum."""
    norm = Norm.of(case.norm, case.groups or 0, case.training)
    x = Signature(case.shape, case.strides, name_of(case.dtype))
    vector = layout.dense(case.shape[1:2], name_of(case.parameter_dtype))
    saved = x.dtype if case.op == "group" and not case.channels_last else "float32"
    statistics = dict.fromkeys(["mean", "rstd"], layout.dense(norm.sets(case.shape), saved))
    if norm.per_position:  # it has no ATen op
        statistics = {"mean": layout.dense(statistics_shape(norm, case.shape), saved)}
    running = dict.fromkeys(["running_mean", "running_var"], vector) if norm.pooled else {}
    if backward:
        inputs = Tensors(x=x, dy=x, weight=vector, **(statistics if case.training else running))
        outputs = Tensors(out=x, dweight=vector, dbias=vector)
    else:
        inputs = Tensors(x=x, weight=vector, bias=vector, **running)
        outputs = Tensors(out=x, **statistics)
    slots = itertools.count()
    return Spec(
        norm,
        "backward" if backward else "forward",
        Tensors(*(t and t._replace(slot=next(slots)) for t in inputs)),
        outputs,
        returns=("out",),
        scalars=Scalars(Scalar(next(slots)), Scalar(next(slots))),
        statistics="packed" if norm.per_position else "rounded",
        running="update" if running and case.training and not backward else None,
    )


def arguments(case: Case, backward: bool) -> list[Any]:
    def vector(like: Signature) -> torch.Tensor:
        return torch.rand(like.shape, dtype=getattr(torch, like.dtype), device="cuda")

    inputs = describe(case, backward).inputs._asdict().items()
    tensors = [case.tensor() if name in ("x", "dy") else vector(t) for name, t in inputs if t]
    return [*tensors, EPS, MOMENTUM]


def warm(item: tuple[Case, bool]) -> Work:
    """The planner's own plan comes first, then one for each choice that differs in effect."""
    spec, args = describe(*item), arguments(*item)
    compile_with = functools.partial(CompiledPlan, spec, args[0].device, len(args))
    calls: dict[Any, tuple[Choice | None, CompiledPlan]] = {None: (None, compile_with())}
    for choice in choices(problem_of(spec)):
        call = compile_with(choice)
        calls.setdefault(call.plan, (choice, call))
    return functools.partial(measure, *item, list(calls.values()))


def measure(
    case: Case, backward: bool, calls: list[tuple[Choice | None, CompiledPlan]]
) -> dict[str, Any]:
    batches = [arguments(case, backward) for _ in range(case.copies)]

    def time(function: Any) -> float:
        return graph_time(lambda: [function(*batch) for batch in batches], 3) / case.copies

    floor = time((lambda x, dy, *_: x + dy) if backward else (lambda x, *_: -x))
    rows, expected = [], None
    for choice, call in calls:
        result = call(batches[0])
        expected = result if expected is None else expected
        rows.append(
            {
                "choice": choice and dataclasses.asdict(choice),
                "schedule": call.plan.schedule,
                "us": time(lambda *batch, call=call: call(batch)),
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
