"""Put kernels in the dispatcher, each with the one that it replaces below it, and take them out."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from . import gate
from .native import native
from .router import Below, Override, Redirect

BACKENDS = {"cuda": "CUDA", "cpu": "CPU"}


class Registry:
    """A registry is one `Library` of kernels for one type of device. C++ takes over what it can."""

    def __init__(self, namespace: str, device: str) -> None:
        self.device, self._backend = device, BACKENDS.get(device, "PrivateUse1")
        self._library = torch.library.Library(namespace, "IMPL")
        self._ops: list[Any] = []
        self._replaced: set[str] = set()  # other libraries' Python kernels
        self._closed = False

    def leaf(self, kernel: Override) -> None:
        """Register below autograd, so that the op keeps stock's derivative."""
        self._add(kernel, [self._backend])

    def composite(self, kernel: Override | Redirect) -> None:
        """Register in autograd's place, and at the backend key for inference mode."""
        key = f"Autograd{self._backend}"
        if isinstance(kernel, Override) or not _compat.python_registration(kernel.op, key):
            self._add(kernel, [self._backend, key])

    def autocast(self, kernel: Override) -> None:
        """Register in place of autocast's rule for the op, on devices that have such a rule."""
        key = f"Autocast{self._backend}"
        if _compat.has_kernel(kernel.op, key) and not _compat.python_registration(kernel.op, key):
            self._add(kernel, [key])

    def wrap(self, op: Any, kernel: Callable[..., Any]) -> None:
        """Put a Python function around the backend's kernel, if there is one."""
        if _compat.has_kernel(op, self._backend):
            self._register(op, kernel, [self._backend])

    def close(self) -> None:
        native.withdraw(self)
        self._closed = True
        _compat.destroy(self._library, self._replaced)
        for op in self._ops:
            _compat.forget_dispatch(op)

    def _add(self, kernel: Override | Redirect, keys: list[str]) -> None:
        is_above_stock = not any(_compat.has_kernel(kernel.op, key) for key in keys)
        self._register(kernel.op, kernel, keys)
        for key in keys:
            native.offer(self, self.device, kernel.op, key, kernel.as_data(is_above_stock))

    def _register(self, op: Any, kernel: Callable[..., Any], keys: list[str]) -> None:
        self._ops.append(op)
        # Capture all before registering any: a backend kernel changes what the autograd key holds.
        bound = [self._bind(op, kernel, key) for key in keys]
        for key, function in zip(keys, bound, strict=True):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                self._library.impl(op, function, key, with_keyset=True, allow_override=True)
        _compat.forget_dispatch(op)

    def _bind(self, op: Any, kernel: Callable[..., Any], key: str) -> Below:
        below, theirs = _current_kernel(op, key), _compat.python_registration(op, key)
        if not theirs:
            return functools.partial(kernel, below)
        self._replaced |= theirs
        below = functools.partial(_call_python_kernel, op, below)
        return lambda *args: below(*args) if self._closed else kernel(below, *args)


def _call_python_kernel(op: Any, kernel: Below, keyset: Any, *args: Any) -> Any:
    """Under a dispatch mode or on a subclass, PyTorch swaps any Python kernel for the last one that
    was registered at its key. That is ours, even once removed, so those calls must go around it.

    Only a composite can, so other kernels of another library above autograd are left in charge.
    """
    keys = keyset.raw_repr()
    if not keys & gate.PYTHON:
        return kernel(keyset, *args)
    if gate.obstacle(keys, [arg for arg in args if isinstance(arg, torch.Tensor)]) is not gate.MODE:
        return op.decompose(*args)
    with _compat.no_dispatch_modes():
        return kernel(keyset.remove(_compat.DispatchKey.Python), *args)


def _current_kernel(op: Any, key: str) -> Below:
    if _compat.is_callable_at(op, key):
        return torch.library.get_kernel(op, key).call_boxed

    def missing(*args: Any) -> None:
        raise NotImplementedError(
            f"normops does not take these arguments to {op.name()}, "
            f"and the {key} backend has no kernel of its own to fall back on"
        )

    return missing
