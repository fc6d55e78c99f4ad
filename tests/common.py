"""What the tests share. They run on CUDA if there is a GPU, and interpreted on the CPU if not."""

import dataclasses
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import normops
from normops._planner.choice import Choice
from normops._planner.tuning import Tile
from normops._runtime.device import hardware_of

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
NATIVE = os.environ.get("NORMOPS_NATIVE") != "0"
OPS = ["group", "batch", "instance"]

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

AHEAD = 2 * (ON_GPU and not torch.version.hip)

# These tiles have a few hundred values, so small tensors take several steps, chunks and blocks.
TINY = Tile(warps=2, vectors=1, line=32, window=16)
SCHEDULES = {
    "registers": Choice("single", Tile(warps=4, vectors=8, line=32, window=16)),
    "looped": Choice("single", TINY, prefetch=AHEAD),
    "resident": Choice("single", TINY, prefetch=AHEAD, resident=True),
    "cluster": Choice("cluster", TINY, prefetch=AHEAD, cluster=11),
    "resident_cluster": Choice("cluster", TINY, prefetch=AHEAD, cluster=3, resident=True),
    "spans_batch": Choice("cluster", TINY, cluster=3, spans_batch=True),
    "team": Choice("team", TINY, prefetch=AHEAD, cluster=5),
    "resident_team": Choice("team", TINY, prefetch=AHEAD, cluster=21, resident=True),
    "two_stage": Choice("two_stage", TINY, steps=2),
    "three_stage": Choice(
        "three_stage", TINY, steps=2, apply_tile=Tile(warps=2, vectors=2, line=64, window=16)
    ),
    "columns": Choice("three_stage", TINY, steps=2, prefetch=AHEAD, columns=True),
    "pipelined": Choice("pipelined", TINY, steps=2),
    "short_sets": Choice("short_sets", TINY),
    "elementwise": Choice("elementwise", TINY, steps=2),
    "elementwise_columns": Choice("elementwise", TINY, steps=2, prefetch=AHEAD, columns=True),
}


def hardware():
    """This starts CUDA, which the tests that fork must not do on import."""
    return hardware_of(torch.device("cuda", 0) if ON_GPU else torch.device("cpu"))


def on_schedules(trials, names=SCHEDULES, parameter="trial"):
    """Parametrize a test with each of the trials on each schedule that it can run on this device.

    Of two schedules that come to the same launches, only the first is kept.
    """
    cases = {}
    for label, trial in trials.items():
        count = len(cases)
        for name in names:
            case = dataclasses.replace(trial, choice=SCHEDULES[name])
            if plans := case.plans(DEVICE, hardware()):
                key = label, *(plan.launches for plan in plans)
                cases.setdefault(key, pytest.param(case, id=f"{label}-{name}"))
        assert len(cases) > count, label
    return pytest.mark.parametrize(parameter, cases.values())


def crossed(make, *axes):
    """Return `make` of each combination of the axes' values, by a label."""
    return {"-".join(map(str, values)): make(*values) for values in itertools.product(*axes)}


def shared_by(programs, tile, **wishes):
    """Return a cluster of this size, or the two launches that stand in for it."""
    if hardware().cluster < programs:
        return Choice("two_stage", tile, cluster=programs)
    return Choice("cluster", tile, cluster=programs, **wishes)


def import_monai():
    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs TorchScript, which this torch no longer has")
    return pytest.importorskip("monai")


def enabled(**options):
    return normops.enabled(device=DEVICE, **options)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def groups_for(op, groups):
    return groups if op == "group" else None


def layer(op, channels=4, dtype=torch.float32, **kwargs):
    """A stock module for rank-4 input, with random parameters."""
    if op == "group":
        module = nn.GroupNorm(2, channels, **kwargs)
    elif op == "batch":
        module = nn.BatchNorm2d(channels, **kwargs)
    else:
        module = nn.InstanceNorm2d(channels, **{"affine": True} | kwargs)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to(DEVICE, dtype)


def saved_by(function, *args, **kwargs):
    """Its result, and the tensors that it saves for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*args, **kwargs), saved


def usage():
    """`stats()` as {op: (forward, backward, fallbacks)}, without the ops that are untouched."""
    counts = {op: (n.forward, n.backward, n.fallbacks) for op, n in normops.stats().items()}
    return {op.removesuffix("_norm"): row for op, row in counts.items() if any(row)}


def python(*args, **environment):
    """Run a fresh interpreter. An environment variable that is None is removed."""
    merged = {
        name: value for name, value in (os.environ | environment).items() if value is not None
    }
    command = [sys.executable, *args]
    return subprocess.run(
        command, cwd=ROOT, env=merged, capture_output=True, text=True, timeout=600
    )


def output_of(*args, **environment):
    result = python(*args, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
