"""Put Python kernels in the dispatcher, each with the stock kernel behind it, and take them out."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._runtime import gate

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    ops: frozenset[str]
    device: str
    keep_layout: bool
    keep_dtype: bool


class Registry:
    """A kernel is called as `kernel(stock, keyset, *args)`, and stock as `stock(keyset, *args)`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._backend = {"cuda": "CUDA", "cpu": "CPU"}.get(settings.device, "PrivateUse1")
        self._library = torch.library.Library("aten", "IMPL")
        self._ops: list[Any] = []

    def leaf(self, name: str, kernel: Kernel) -> Kernel:
        """Below autograd, which keeps stock's derivative. Returns the kernel with `stock` bound."""
        return self._add(name, kernel, [self._backend])[0]

    def composite(self, name: str, kernel: Kernel) -> None:
        """In autograd's place, and at the backend key for inference mode, which skips autograd."""
        self._add(name, kernel, [self._backend, f"Autograd{self._backend}"])

    def autocast(self, name: str, kernel: Kernel) -> None:
        """In place of autocast's rule for the op, on devices that have one."""
        key = f"Autocast{self._backend}"
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            self._add(name, kernel, [key])

    def close(self) -> None:
        self._library._destroy()
        for op in self._ops:
            op._dispatch_cache.clear()

    def _add(self, name: str, kernel: Kernel, keys: list[str]) -> list[Kernel]:
        op = getattr(torch.ops.aten, name).default
        self._ops.append(op)
        gate.hide_from_dynamo(kernel)
        # Capture all before registering any: a backend kernel changes what the autograd key holds.
        bound: list[Kernel] = [functools.partial(kernel, _stock_kernel(op, key)) for key in keys]
        for key, function in zip(keys, bound, strict=True):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                self._library.impl(name, function, key, with_keyset=True)
        # Tracing resolves keys through this cache, and a stale entry drops gradients silently.
        op._dispatch_cache.clear()
        return bound


def _stock_kernel(op: Any, key: str) -> Kernel:
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key):
        return torch.library.get_kernel(op, key).call_boxed

    def missing(*args: Any) -> None:
        raise NotImplementedError(
            f"normops does not take these arguments to {op.name()}, "
            f"and the {key} backend has no kernel of its own to fall back on"
        )

    return missing
