"""`python -m normops`: train a small model with and without normops, and compare."""

import contextlib
import copy
import importlib.util
import os
import sys
import time

import torch
from torch import nn

import normops
from normops._runtime import build
from normops._runtime.native import native

STEPS = 3
TOLERANCE = 1e-9  # The comparison is in fp64, where training amplifies only rounding error.


def network(width: int) -> nn.Module:
    norms = nn.GroupNorm(2, width), nn.BatchNorm2d(width), nn.InstanceNorm2d(width, affine=True)
    blocks = [(nn.Conv2d(width, width, 1, bias=False), norm, nn.SiLU()) for norm in norms]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def train(model: nn.Module, batch: torch.Tensor, steps: int) -> torch.Tensor:
    """Return the last loss and the model's state, as one vector."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
    return torch.cat([t.detach().flatten() for t in (loss, *model.state_dict().values())])


def speed_up() -> float:
    """Measure the speed-up of a training step whose tensors keep a GPU busy."""
    model, batch = network(64).cuda(), torch.randn(16, 64, 256, 256, device="cuda")
    seconds = []
    for scope in (contextlib.nullcontext(), normops.enabled()):
        with scope:
            train(model, batch, STEPS).cpu()
            start = time.perf_counter()
            train(model, batch, 10).cpu()
            seconds.append(time.perf_counter() - start)
    return seconds[0] / seconds[1]


def describe_installation(device: str) -> None:
    has_triton = importlib.util.find_spec("triton") is not None
    triton = importlib.import_module("triton").__version__ if has_triton else "missing"
    print(f"normops {normops.__version__}, torch {torch.__version__}, triton {triton}")
    name = torch.cuda.get_device_name() if device == "cuda" else "no GPU, so Triton's interpreter"
    print(f"device: {device} ({name})", flush=True)
    if native.supports(device):
        native.adopt()
        if native.is_building():
            print(f"building the C++ executor as {build.library_path()} ...", flush=True)
            native.adopt(wait=True)
    print(f"executor: Python, because {native.status}" if native.status else "executor: C++")


def describe_launch(device: torch.device) -> None:
    """Print how a layer is launched that the planner gives to clusters, where it can."""
    x = torch.randn(1, 1, 2**15, device=device)
    with normops.enabled(device=device), normops.explain() as report:
        nn.functional.group_norm(x, 1)
    for row in report.rows:
        print(f"launch of a GroupNorm on {tuple(x.shape)}: {row.outcome}")


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    describe_installation(device)
    describe_launch(torch.device(device))
    normops.reset_stats()

    torch.manual_seed(0)
    model = network(4).to(device, torch.float64)
    batch = torch.randn(2, 4, 6, 6, device=device, dtype=torch.float64) + 3
    expected = train(copy.deepcopy(model), batch, STEPS)
    with normops.enabled(device=device):
        difference = (train(model, batch, STEPS) - expected).abs().max().item()
    print(f"largest difference from stock after {STEPS} training steps: {difference:.1e}")
    stats = normops.stats()
    for op, counts in stats.items():
        print(f"  {op}: {counts}")

    if not all(stats[op].backward for op in ("group_norm", "batch_norm", "instance_norm")):
        print("FAILED: normops' kernels did not run", file=sys.stderr)
        return 1
    if not difference < TOLERANCE:
        print("FAILED: normops disagrees with stock", file=sys.stderr)
        return 1
    if device == "cuda":
        print(f"speed-up of a training step on (16, 64, 256, 256): {speed_up():.2f}x")
    print("OK")
    return 0
