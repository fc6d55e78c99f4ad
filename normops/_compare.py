"""`compare()`: time a model with and without normops, and see whether the results agree."""

import contextlib
import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _compat, _summary
from ._aten import switch
from ._graph.fuse import fuse, unfuse
from ._graph.fuser import fuser_of
from ._runtime.device import is_interpreted

SECONDS, MIN_ROUNDS, MAX_ROUNDS = 1.0, 3, 50  # The modes take turns for about this long.


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    peak_bytes: int | None  # above what was allocated before the call; None without a GPU
    difference: float  # of the outputs from stock's, as a relative L2 error
    gradient_difference: float | None  # None unless backward ran


class Comparison(dict[str, Measurement]):
    """This maps "stock", "enable" and "fuse" to their measurements, and prints as a table."""

    def __str__(self) -> str:
        lines = [("mode", "time, ms", "speed-up", "peak, MiB", "difference", "in gradients")]
        for mode, each in self.items():
            speed_up = self["stock"].milliseconds / each.milliseconds
            peak = "" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:.1f}"
            errors = (
                f"{e:.1e}" for e in (each.difference, each.gradient_difference) if e is not None
            )
            lines.append((mode, f"{each.milliseconds:.3f}", f"{speed_up:.2f}", peak, *errors))  # type: ignore[arg-type]
        return "\n".join(_summary.table([line[: len(lines[1])] for line in lines]))

    __repr__ = __str__


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Run copies of a model on stock, after `enable()` and after `fuse`.

    Backward runs too if the model is in training mode and gradients are enabled.

    Args:
        model: a module, or a module's method, such as `vae.decode`.
    """
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(owner, nn.Module):
        raise TypeError(f"compare takes a module or a module's method, not {type(model).__name__}")
    tensors = *_tensors_in((args, kwargs)), *owner.parameters()
    device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
    if device.type == "cpu" and not is_interpreted():
        raise ValueError("compare needs the model or its inputs on a GPU")
    current = fuser_of(owner)

    with _same_draws(device):
        stock = unfuse(copy.deepcopy(owner))
        # The two copies share their tensors, which each measured call finds as the model has them.
        shared = {id(t): t for t in (*stock.parameters(), *stock.buffers())}
        fused = fuse(copy.deepcopy(stock, shared), keep_dtype=bool(current and current.keep_dtype))
    name = None if model is owner else model.__name__
    scopes: dict[str, Any] = {
        "stock": (stock, switch.disabled),
        "enable": (stock, functools.partial(switch.enabled, device=device)),
        "fuse": (fused, functools.partial(switch.enabled, device=device, ops=[])),
    }
    runs = {
        mode: _Run(owner, module, scope, name, (args, kwargs), device)
        for mode, (module, scope) in scopes.items()
    }
    results = {mode: run.observe() for mode, run in runs.items()}
    with _same_draws(device):
        first = sum(run.time() for run in runs.values())
        rounds = min(max(int(SECONDS / first), MIN_ROUNDS), MAX_ROUNDS)
        times = zip(*[[run.time() for run in runs.values()] for _ in range(rounds)], strict=True)
        peaks = [run.peak() for run in runs.values()]
    comparison = Comparison()
    for mode, seconds, peak in zip(runs, times, peaks, strict=True):
        outputs, gradients = map(_error, results[mode], results["stock"])
        comparison[mode] = Measurement(
            1e3 * statistics.median(seconds), peak, outputs or 0.0, gradients
        )
    return comparison


@dataclass
class _Run:
    original: nn.Module
    module: nn.Module
    scope: Callable[[], Any]
    method: str | None
    inputs: Any
    device: torch.device

    def _prepared(self) -> Callable[[], tuple[list[Tensor], list[Tensor] | None]]:
        """Return one call on copies of the inputs, since the model may write to them."""
        trains = self.module.training and torch.is_grad_enabled()
        copies = {
            id(t): t.detach().clone().requires_grad_(t.requires_grad)
            for t in _tensors_in(self.inputs)
        }
        args, kwargs = copy.deepcopy(self.inputs, dict(copies))
        leaves = [t for t in (*copies.values(), *self.module.parameters()) if t.requires_grad]
        function = getattr(self.module, self.method) if self.method else self.module

        def call() -> tuple[list[Tensor], list[Tensor] | None]:
            with torch.set_grad_enabled(trains):
                outputs = _tensors_in(function(*args, **kwargs))
                losses = [t.float().square().mean() for t in outputs if t.requires_grad]
            if not (trains and losses):
                return outputs, None
            return outputs, _tensors_in(torch.autograd.grad(losses, leaves, allow_unused=True))

        return call

    def observe(self) -> list[list[Tensor] | None]:
        """Return the outputs and the gradients of a call from the model's own state."""
        with torch.no_grad():
            for ours, theirs in zip(_state(self.module), _state(self.original), strict=True):
                ours.copy_(theirs)
        with self.scope(), _same_draws(self.device):
            return [each and [t.detach().cpu() for t in each] for each in self._prepared()()]

    def time(self) -> float:
        with self.scope():
            call = self._prepared()
            self._synchronize()
            start = time.perf_counter()
            call()
            self._synchronize()
            return time.perf_counter() - start

    def peak(self) -> int | None:
        if self.device.type != "cuda":
            return None
        with self.scope():
            call, held = self._prepared(), torch.cuda.memory_allocated(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
            call()
            return torch.cuda.max_memory_allocated(self.device) - held

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _state(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _tensors_in(value: Any) -> list[Tensor]:
    """Libraries return dicts, dataclasses and distributions of their own."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict) or (hasattr(value, "__dict__") and not callable(value)):
        value = list((value if isinstance(value, dict) else vars(value)).values())
    return (
        [t for each in value for t in _tensors_in(each)] if isinstance(value, list | tuple) else []
    )


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Put every global random generator back afterwards."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _error(ours: list[Tensor] | None, stock: list[Tensor] | None) -> float | None:
    if ours is None or stock is None:
        return None
    with _compat.no_torch_function():
        pairs = [(a.double(), b.double()) for a, b in zip(ours, stock, strict=True)]
        # Equal infinities and NaNs are no difference.
        wrong = sum(
            torch.where(a.isclose(b, 0, 0, True), 0, a - b).square().sum() for a, b in pairs
        )
        whole = sum(b.nan_to_num(0, 0, 0).square().sum() for _, b in pairs)
        return float(wrong / whole) ** 0.5 if wrong else 0.0
