"""Look a prepared call up by its tensors. Every call pays for this, so it is kept short."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards

from .._planner.problem import VECTOR_BYTES
from .layout import Signature, Signatures

T = TypeVar("T")
Arguments = Sequence[Any]  # tensors, and None for each absent one

MOST_ENTRIES = 1024
MOST_ALIKE = 32  # entries that only their guards tell apart

_caches: list[Any] = []


def cached(prepare: Callable[..., T]) -> Callable[..., T]:
    """Turn `prepare(signatures, *options)` into a look-up that takes `(tensors, *options)`.

    Reading the signatures takes longer than a launch. So a repeated call is recognised by its first
    tensor's shape and then by Dynamo's guards, which compare all the rest in C++.
    """
    by_signatures = functools.lru_cache(MOST_ENTRIES)(prepare)
    alike: Any = functools.lru_cache(MOST_ENTRIES)(lambda *key: [])

    def look_up(tensors: Arguments, *options: Any) -> T:
        # A tensor without memory has the address 0, which must not pass for an aligned one.
        offsets = [None if t is None else (t.data_ptr() or 1) % VECTOR_BYTES for t in tensors]
        present = [t for t in tensors if t is not None]
        entries = alike(tensors[0].shape, options, *offsets)
        for matches, found in entries:
            if matches(*present):
                return found
        found, matches = by_signatures(_signatures(tensors), *options), _guards(present)
        if matches(*present):  # they never pass a tensor that is given twice
            entries[:] = (matches, found), *entries[: MOST_ALIKE - 1]
        return found

    _caches.extend((by_signatures, alike))
    return look_up


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()


def _signatures(tensors: Arguments) -> Signatures:
    def of(tensor: torch.Tensor) -> Signature:
        aligned = tensor.data_ptr() % VECTOR_BYTES == 0 if tensor.data_ptr() else None
        return Signature(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, aligned)

    return tuple([None if tensor is None else of(tensor) for tensor in tensors])


def _guards(tensors: Arguments) -> Callable[..., bool]:
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
