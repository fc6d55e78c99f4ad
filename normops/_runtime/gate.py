"""Which calls are plain eager ones. All others must go through ops that PyTorch can see into."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _compat


def _bits(*keys: str) -> int:
    sets = (_compat.DispatchKeySet(getattr(_compat.DispatchKey, key)) for key in keys)
    return functools.reduce(operator.or_, sets).raw_repr()


_BACKENDS = "CPU", "CUDA", "PrivateUse1"
_LAYERS = "", "Autograd", "Autocast"
# Dispatch modes, wrapper subclasses, torch.func, sparse and lazily negated tensors each add a key.
UNUSUAL = ~_bits("BackendSelect", "ADInplaceOrView", *(a + b for a in _LAYERS for b in _BACKENDS))
AUTOGRAD = _bits("AutogradCPU") & ~_bits("CPU")
PYTHON = _bits("Python", "PythonTLSSnapshot")

MODE = "a dispatch mode is active"


def obstacle(keys: int, tensors: Sequence[Tensor | None]) -> str | None:
    """Return why a call is not plain.

    `keys` are the dispatch keys of all its arguments and modes.
    """
    if keys & AUTOGRAD and _compat.has_tangent(tensors):
        return "an input has a forward-mode tangent"
    if not keys & UNUSUAL:
        return None
    present = [t for t in tensors if t is not None]
    if _compat.tracing_mode_is_active() or any(map(_compat.is_traced, present)):
        return "the call is being traced"
    if keys & UNUSUAL & ~PYTHON:
        return "a torch.func transform or a special kind of tensor is involved"
    if any(_compat.keys_of(t) & PYTHON for t in present):
        return "an input is a subclass with __torch_dispatch__"
    return MODE


def can_hold_op(values: Sequence[Any]) -> bool:
    """Return whether an op of ours may stand for the call, because nothing must see into it."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    ordinary = all(not _compat.keys_of(t) & UNUSUAL or _compat.is_traced(t) for t in tensors)
    return ordinary and not _compat.has_tangent(tensors)
