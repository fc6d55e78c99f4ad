"""Timers, in microseconds, and the processes that fill compile caches before they start."""

import contextlib
import functools
import importlib
import itertools
import json
import multiprocessing
import operator
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from normops._runtime.native import native

Work = Callable[[], Any]
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def executor_name() -> str:
    """Waits for the C++ executor's build, so that a whole run has one executor."""
    native.adopt(wait=True)
    return "Python" if native.status else "C++"


@functools.cache
def timing_stream() -> torch.cuda.Stream:
    """Capture needs a side stream, and autograd needs the warm-up to have run on the same one."""
    return torch.cuda.Stream()


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Graphs share its memory pool, which spares each capture its own trips to the driver."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


def graph_time(work: Work, replays: int = 9) -> float:
    """The median GPU time of `work`, replayed as a CUDA graph so that the host plays no part."""
    graph, pool = torch.cuda.CUDAGraph(), _pool_owner().pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(timing_stream()):
        work()
        graph.capture_begin(pool)
        try:
            work()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def wall_times(works: Mapping[str, tuple[Scope, Work]], seconds: float = 0.0) -> dict[str, float]:
    """Median wall time of each work in its scope, over nine rounds or `seconds` for each.

    They take turns in a changing order, since each evicts the others' code. The host's speed
    drifts, so a time is taken as a share of its round's.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    rng, deadline = random.Random(0), time.monotonic() + seconds * len(works)
    while len(next(iter(times.values()))) < 9 or time.monotonic() < deadline:
        for name, (scope, work) in rng.sample(list(works.items()), len(works)):
            with scope():
                torch.cuda.synchronize()
                start = time.perf_counter()
                work()
                torch.cuda.synchronize()
                times[name].append(1e6 * (time.perf_counter() - start))
    rounds = list(map(statistics.geometric_mean, zip(*times.values(), strict=True)))
    shares = {name: map(operator.truediv, values, rounds) for name, values in times.items()}
    return {name: statistics.median(shares[name]) * statistics.median(rounds) for name in works}


def warm_then_measure(
    warm: Callable[[Any], Work], items: Sequence[Any], jobs: int
) -> Iterator[Any]:
    """Compile in `jobs` processes side by side, then measure with one process at a time.

    `warm(item)` compiles all that the item needs and returns the work that measures it.
    """
    spawn = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, spawn) for _ in range(min(jobs, len(items)))]
    try:
        pinned = list(zip(itertools.cycle(workers), enumerate(items)))
        warming = [worker.submit(_warm, warm, *numbered) for worker, numbered in pinned]
        for done, future in enumerate(warming, 1):
            future.result()
            print(f"compiled {done}/{len(items)}", end="\r", file=sys.stderr, flush=True)
        for worker, (index, _) in pinned:
            yield worker.submit(_measure, index).result()
            print(f"measured {index + 1}/{len(items)}", end="\r", file=sys.stderr, flush=True)
    finally:
        # A process that has run Inductor would take long to end by itself.
        for process in multiprocessing.active_children():
            process.terminate()
    print(file=sys.stderr)


_warmed: dict[int, Work] = {}


def _warm(warm: Callable[[Any], Work], index: int, item: Any) -> None:
    executor_name()
    _warmed[index] = warm(item)
    torch.cuda.empty_cache()


def _measure(index: int) -> Any:
    result = _warmed.pop(index)()
    _pool_owner.cache_clear()
    torch.cuda.empty_cache()
    return result


def collect(rows: Iterable[Any], path: Path | None, **facts: Any) -> list[Any]:
    """With a path, all rows so far are written after each, so that a run may be cut short."""
    done: list[Any] = []
    versions = {"torch": torch.__version__, "triton": importlib.import_module("triton").__version__}
    report = {
        "gpu": torch.cuda.get_device_name(),
        **versions,
        "executor": executor_name(),
        **facts,
        "rows": done,
    }
    for row in rows:
        done.append(row)
        if path:
            path.write_text(json.dumps(report))
    return done
