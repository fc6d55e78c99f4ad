"""Which calls are plain eager ones. All others must go through ops that PyTorch can see into."""

import functools
import operator

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

_ORDINARY_KEYS = [DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView] + [
    getattr(DispatchKey, layer + backend)
    for layer in ("", "Autograd", "Autocast")
    for backend in ("CPU", "CUDA", "PrivateUse1")
]
# Dispatch modes, wrapper subclasses, torch.func, sparse and lazily negated tensors each add a key.
_UNUSUAL = ~functools.reduce(operator.or_, map(DispatchKeySet, _ORDINARY_KEYS)).raw_repr()


def admits(keyset: DispatchKeySet, x: torch.Tensor) -> bool:
    """For a kernel, to which the dispatcher gives the keys of all arguments and modes."""
    return (
        not keyset.raw_repr() & _UNUSUAL
        and forward_ad._current_level < 0
        and type(x) in (torch.Tensor, torch.nn.Parameter)
    )


def admits_tensors(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    keyset = torch._C._dispatch_tls_local_include_set() | torch._C._dispatch_keys(x)
    for tensor in others:
        if tensor is not None:
            keyset = keyset | torch._C._dispatch_keys(tensor)
    return admits(keyset, x)
