"""Which calls are plain eager ones. All others must go through ops that PyTorch can see into."""

import functools
import operator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.autograd import forward_ad

_ORDINARY_KEYS = [DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView] + [
    getattr(DispatchKey, layer + backend)
    for layer in ("", "Autograd", "Autocast")
    for backend in ("CPU", "CUDA", "PrivateUse1")
]
# Dispatch modes, wrapper subclasses, torch.func, sparse and lazily negated tensors each add a key.
_UNUSUAL = ~functools.reduce(operator.or_, map(DispatchKeySet, _ORDINARY_KEYS)).raw_repr()
_PLAIN = torch.Tensor, torch.nn.Parameter


def admits(keyset: DispatchKeySet, x: torch.Tensor) -> bool:
    """For a kernel, to which the dispatcher gives the keys of all arguments and modes."""
    return not keyset.raw_repr() & _UNUSUAL and forward_ad._current_level < 0 and type(x) in _PLAIN


def admits_tensors(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    keyset = torch._C._dispatch_tls_local_include_set() | torch._C._dispatch_keys(x)
    for tensor in others:
        if tensor is not None:
            keyset = keyset | torch._C._dispatch_keys(tensor)
    return admits(keyset, x)


def hide_from_dynamo(function: Any) -> None:
    """Dynamo would trace a kernel that runs eagerly inside a compiled region.

    Unlike `torch.compiler.disable`, marking its code costs a call nothing.
    """
    code = getattr(function, "func", function).__code__
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
