"""Check random norms, shapes, strides, dtypes and options against fp64, within a time limit.

Outputs are poisoned and fenced by guard bytes. A failure prints a line that reproduces it.
"""

import argparse
import dataclasses
import itertools
import math
import multiprocessing
import random
import time
import typing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from normops._activations import ACTIVATIONS
from normops._planner.choice import Choice, Name
from normops._planner.limits import UNBIASED_STEPS
from normops._planner.tiling import power_of_two
from normops._planner.tuning import VECTOR_BYTES, Tile
from normops._runtime.device import hardware_of
from normops._runtime.native import native

from . import interpreter, masks
from .memory import LAYOUTS
from .timing import executor_name
from .trial import Trial

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
OPS = ("group", "batch", "instance") * 2 + ("channel", "rms")
WIDTHS = (1, 2, 3, 4, 5, 8, 10, 16, 30, 60, 136)


def draw(rng: random.Random, most_values: int) -> Trial:
    op, dtype = rng.choice(OPS), rng.choice(FLOATS)
    over_channels = op in ("channel", "rms")
    samples, rank, groups = rng.randint(1, 5), rng.randint(1, 3), rng.choice([1, 2, 3, 4, 8])
    width = rng.choice([w for w in WIDTHS if w == 1 or 16 * samples * groups * w <= most_values])
    positions = max(rng.uniform(0, 1) ** 2 * most_values / (samples * groups * width), 4)
    sides = [rng.randint(2, max(round(1.3 * positions ** (1 / rank)), 4)) for _ in range(rank)]
    sides[-1] += 2 if rng.random() < 0.5 else -sides[-1] % 8
    if rng.random() < 0.25:  # planes that end close to a tile's edge
        sides = [*[1] * (rank - 1), max(2 ** round(math.log2(positions)) + rng.randint(-7, 7), 4)]
    many = rng.random() < 0.1  # very many small samples, which only the planner's choice suits
    if many:
        sides = [2, rng.randint(2, 4)]
        samples = rng.randint(2, max(most_values // (groups * width * math.prod(sides)), 2))
    route = "functional" if over_channels else rng.choice(["default", "keep_layout", "functional"])
    fused = route == "functional"
    layouts = ["first", "last"] * 4 + [layout for layout in LAYOUTS if layout != "expanded"]
    layout, training = rng.choice(layouts), op not in ("batch", "instance") or rng.random() < 0.8
    parameters = (
        ["both"] * 4
        + ["weight", "bias", "none"]
        + ["per_sample"] * (fused and op in ("group", "instance") and training)
    )
    tile = Tile(
        rng.choice([1, 2, 4, 8]),
        rng.choice([1, 2, 4]),
        rng.choice([32, 128]),
        rng.choice([16, 256]),
        access=rng.choice([8, 16, 16]),
    )
    choice = Choice(
        rng.choice(typing.get_args(Name)[:-1]),
        tile,
        rng.randint(1, 4),
        prefetch=rng.choice([0, 2]),
        columns=rng.random() < 0.3,
        cluster=rng.randint(2, rng.choice([4, 16])),
        resident=rng.random() < 0.7,
        spans_batch=rng.random() < 0.7,
    )
    if choice.schedule in ("single", "cluster"):
        # The planner's forward adds up no more tiles in series, where few programs share a set.
        row = power_of_two(max(math.lcm(width * dtype.itemsize, VECTOR_BYTES), tile.line))
        while math.prod(sides) * samples * row > UNBIASED_STEPS * tile.bytes and max(sides) > 8:
            sides[sides.index(max(sides))] //= 2
    trial = Trial(
        op,
        (samples, groups * width, *sides),
        groups if op == "group" else None,
        dtype,
        layout,
        dy_layout=rng.choice([None, None, *LAYOUTS]),
        route=route,
        parameters=rng.choice(parameters),
        parameter_dtype=torch.float32
        if dtype.itemsize == 2 and (fused or op != "group") and rng.random() < 0.5
        else None,
        running=not training or rng.random() < 0.7,
        training=training,
        input_gradient=rng.random() < 0.9,
        activation=rng.choice([None, *ACTIVATIONS]) if fused else None,
        residual=rng.choice([None, None, layout, "first"]) if fused else None,
        mean=rng.choice([0.0, 3.0, 100.0]),
        choice=choice if rng.random() < 0.6 and not many else None,
        seed=rng.getrandbits(31),
    )
    in_a_set = math.prod(sides) * {"group": width, "batch": samples}.get(op, 1)
    if trial.dy_layout == "expanded" and in_a_set == sides[-1] and not over_channels:
        # dy would be constant over each set, and dx zero, which has no last place to judge by.
        trial = dataclasses.replace(trial, dy_layout=None)
    return _with_general_form(trial, rng) if fused else trial


def runnable(trial: Trial, device: str) -> Trial:
    """Drop the drawn choice's wishes that cannot be met, or else leave the call to the planner."""
    if trial.choice is None:
        return trial
    hardware = hardware_of(torch.empty(0, device=device).device)
    drawn = dataclasses.replace(trial.choice, prefetch=trial.choice.prefetch * hardware.nvidia)
    if drawn.schedule != "cluster":
        drawn = dataclasses.replace(drawn, cluster=1)
    names = [name for name in ("columns", "resident", "spans_batch") if getattr(drawn, name)]
    for schedule in (drawn.schedule, "elementwise"):
        for count in range(len(names) + 1):
            for dropped in itertools.combinations(names, count):
                changes: Any = {"schedule": schedule} | dict.fromkeys(dropped, False)
                choice = dataclasses.replace(drawn, **changes)
                if dataclasses.replace(trial, choice=choice).plans(device, hardware):
                    return dataclasses.replace(trial, choice=choice)
    return dataclasses.replace(trial, choice=None)


def _with_general_form(trial: Trial, rng: random.Random) -> Trial:
    """Add tiles, a rank, a mask, what only rewritten graphs ask for, or what saves a bit mask."""
    changes: dict[str, Any] = {}
    has_sets = trial.op not in ("channel", "rms")
    if in_parts := has_sets and trial.training and rng.random() < 0.25:
        cut, tiled = rng.randint(1, trial.shape[-1] - 1), rng.random() < 0.7
        tiles = (cut, trial.shape[-1] - cut) if tiled else ()
        lone_rank = not tiled or rng.random() < 0.2
        trial = dataclasses.replace(trial, tiles=tiles, lone_rank=lone_rank, choice=None)
    if has_sets and rng.random() < 0.3:
        running = trial.running and (trial.op == "batch" or not trial.training)
        dy_layout = None if trial.dy_layout == "expanded" else trial.dy_layout
        mask = rng.choice(masks.KINDS)
        return dataclasses.replace(trial, mask=mask, running=running, dy_layout=dy_layout)
    if rng.random() < 0.2:
        changes = {"activation": rng.choice(["relu", "leaky_relu"]), "residual": trial.layout}
    elif trial.parameters != "per_sample" and not in_parts and rng.random() < 0.4:
        by_sample = trial.op in ("group", "instance") and trial.training
        changes = {"shift": rng.choice([None, "shared", "per_sample" if by_sample else "shared"])}
        changes["input_gradient"] = True  # which the shift's is judged by
        changes |= {"skip": rng.random() < 0.4, "scaled": rng.random() < 0.3}
        if trial.op not in ("channel", "rms") and rng.random() < 0.5:
            changes |= {"activation": "leaky_relu", "prelu": True}
    return dataclasses.replace(trial, **changes)


def trials(rng: random.Random, most_values: int, kin: int) -> Iterator[Trial]:
    """Each draw is followed by kin of other sizes and data, which seldom need another kernel."""
    while True:
        first = draw(rng, most_values)
        yield first
        for _ in range(kin):
            samples = rng.randint(first.shape[0] // 2 + 1, first.shape[0])
            last = first.shape[-1] + 8 * rng.randint(0, first.shape[-1] // 32)
            shape = samples, *first.shape[1:-1], last
            tiles = first.tiles and (first.tiles[0], last - first.tiles[0])
            yield dataclasses.replace(first, shape=shape, tiles=tiles, seed=rng.getrandbits(31))


def reproduction(trial: Trial, device: str) -> str:
    return (
        f'python -c "from tools.stress import *; interpreter.tune(); {trial!r}.check({device!r})"'
    )


def work(args: argparse.Namespace, job: int) -> tuple[int, int]:
    torch.set_num_threads(1)
    native.adopt(wait=True)
    interpreter.tune()
    done = failed = 0
    stream = trials(random.Random(f"{args.seed}/{job}"), args.values, args.kin)
    for trial in itertools.islice(stream, len(range(job, args.cases, args.jobs))):
        if time.time() > args.deadline:
            break
        trial = runnable(trial, args.device)
        try:
            trial.check(args.device)
        except Exception as error:
            failed += 1
            print(f"{reproduction(trial, args.device)}  # {error!r:.200}", flush=True)
            if "CUDA" in str(error):  # the context is lost, and every later call would fail too
                return done + 1, failed
        done += 1
    return done, failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=300, help="stop early after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--values", type=int, default=2**20, help="roughly the largest tensor")
    parser.add_argument("--kin", type=int, default=9, help="variations that follow each fresh draw")
    parser.add_argument("--jobs", type=int, default=12, help="processes; with 1, this one")
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    args = parser.parse_args()
    args.deadline = time.time() + args.seconds  # starting the processes counts too
    if args.jobs == 1:
        results = [work(args, 0)]
    else:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(work, itertools.repeat(args), range(args.jobs)))
    done, failed = map(sum, zip(*results, strict=True))
    print(f"{done} cases, {failed} mismatches, {executor_name()} executor")
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
