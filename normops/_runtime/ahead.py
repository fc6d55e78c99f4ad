"""Compile the kernels that are about to be needed, side by side in helper processes.

Half of Triton's compiler is Python, so threads would gain little. A helper that fails costs only
time, because every kernel is still compiled, or found in the cache, when a plan needs it.
"""

import functools
import importlib
import logging
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

from .. import _progress
from .._planner.gather import launches as gathers
from .._planner.gather.passes import Gather
from .._planner.launches import Launch
from .._planner.plan import plan
from .device import is_interpreted, made_current
from .validation import Declined

log = logging.getLogger("normops")

COLD = 0.2  # A kernel that takes more seconds than this was not in Triton's cache.
MAX_HELPERS = 16
# Importing torch would take a helper longer than its kernels do. So it leaves out our `__init__`,
# and gives Triton the one name that it looks up in torch.
HELPER = """
import pickle, sys, types
sys.path[:], package = pickle.load(sys.stdin.buffer)
sys.modules["normops"] = types.ModuleType("normops")
sys.modules["normops"].__path__ = [package]
sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}))
from normops._runtime.compilation import fill_cache
fill_cache(*pickle.load(sys.stdin.buffer))
"""

_seen: set[Any] = set()


def _helpers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), MAX_HELPERS)


@functools.cache
def _pool(process: int) -> futures.Executor:
    """A forked child has none of its parent's threads, so each process has its own."""
    return futures.ThreadPoolExecutor(_helpers(), "normops-compile")


def can_help(device: torch.device) -> bool:
    return device.type == "cuda" and not is_interpreted() and _helpers() > 1


def compile_all(specs: Sequence[Any], device: torch.device) -> None:
    """Return once the kernels of these calls are in the cache."""
    launcher = importlib.import_module("normops._runtime.launcher")  # It imports Triton.
    launches = _unseen(specs, device)
    while launches:
        start = time.perf_counter()
        launcher.compile_launches([launches.pop()], device)
        if time.perf_counter() - start > COLD:
            break
    with _progress.waiting("compiling kernels"):
        futures.wait(_submit(launches, device, min(_helpers(), len(launches))))


def start_backward(spec: Any, device: torch.device) -> None:
    """Start on the kernels of this call's backward, while the rest of forward runs."""
    if launches := _unseen(backward_of([spec]), device):
        _submit(launches, device, 1)


def backward_of(specs: Iterable[Any]) -> list[Any]:
    """Foresee the backward calls, for the usual case in which every input needs its gradient."""
    foreseen = []
    for spec in (each for each in specs if not isinstance(each, Gather) and each.backward):
        try:
            foreseen.append(spec.backward(spec))
        except Declined:
            continue
    return foreseen


def _unseen(specs: Sequence[Any], device: torch.device) -> list[Launch]:
    hardware = importlib.import_module("normops._runtime.launcher").hardware_here(device)
    found = []
    for spec in specs:
        made = gathers.plan(spec, hardware) if isinstance(spec, Gather) else plan(spec, hardware, 0)
        for launch in made.launches:
            key = device, launch.config, *(p and (p.dtype, p.aligned) for p in launch.pointers)
            if key not in _seen:
                _seen.add(key)
                found.append(launch)
    return found


def _submit(launches: list[Launch], device: torch.device, helpers: int) -> list[Any]:
    with made_current(device):
        target = importlib.import_module("triton").runtime.driver.active.get_current_target()
    # A helper could not unpickle a `torch.device`.
    filled = importlib.import_module("normops._runtime.compilation").filled
    plain = [
        each._replace(
            pointers=filled(each.pointers, (p._replace(device=None) for p in each.pointers if p))
        )
        for each in launches
    ]
    shares = (plain[first::helpers] for first in range(helpers))
    return [_pool(os.getpid()).submit(_run_helper, target, share) for share in shares]


def _run_helper(target: Any, launches: list[Launch]) -> None:
    paths = pickle.dumps((sys.path, str(Path(__file__).parents[1])))
    message = paths + pickle.dumps((target, launches))
    done = subprocess.run([sys.executable, "-c", HELPER], input=message, capture_output=True)
    if done.returncode:
        log.info("a helper could not compile: %s", done.stderr.decode(errors="replace")[-500:])
