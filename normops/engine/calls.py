"""The forward and backward calls that all three norms make, and the arguments that they accept."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from . import layout
from .layout import Signature, Strides
from .problem import VECTOR_BYTES
from .run import Call, Norm, accumulation_type

T = TypeVar("T")
Signatures = Sequence[Any]  # a Signature for each tensor, and None for each absent one

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SAVED = ("dy", "x", "weight", "bias", "residual", "mean", "rstd")  # what a fused backward reads

_caches: list[Any] = []


def cached(prepare: Callable[..., T]) -> Callable[..., T]:
    """Turn `prepare(signatures, *options)` into one look-up that takes `(tensors, *options)`."""

    @functools.lru_cache(maxsize=1024)
    def by_key(keys: tuple[Any, ...], *options: Any) -> T:
        return prepare([key and Signature(*key) for key in keys], *options)

    def look_up(tensors: Iterable[torch.Tensor | None], *options: Any) -> T:
        # Plain tuples of Signature's fields: this runs on every call, and they are quicker to make.
        keys = [
            None if t is None else (
                t.shape, t.stride(), t.dtype, t.device,
                address % VECTOR_BYTES == 0 if (address := t.data_ptr()) else None,
            )
            for t in tensors
        ]  # fmt: skip
        return by_key(tuple(keys), *options)

    _caches.append(by_key)
    return look_up


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()


def dense(shape: Sequence[int], dtype: torch.dtype, like: Signature) -> Signature:
    return Signature(tuple(shape), layout.contiguous(shape), dtype, like.device)


def are_vectors(x: Any, tensors: Iterable[Any]) -> bool:
    """Whether each tensor that is there has one value per channel of `x`."""
    return all(tensor is None or tensor.shape == x.shape[1:2] for tensor in tensors)


def share_type(x: Signature, tensors: Iterable[Signature | None], mixed: bool = True) -> bool:
    """Whether all that are there have x's dtype or, if `mixed`, all its accumulation type."""
    dtypes = {tensor.dtype for tensor in tensors if tensor}
    return dtypes <= {x.dtype} or (mixed and dtypes == {accumulation_type(x.dtype)})


def refusal(x: Signature, *others: Signature | None) -> str | None:
    """The reason to fall back that holds for any op, if there is one."""
    tensors = [x, *filter(None, others)]
    if len(x.shape) < 2 or x.dtype not in FLOATS or any(t.device != x.device for t in tensors):
        return "arguments"
    if 0 in x.shape:
        return "empty"
    if any(t.aligned is None and 0 not in t.shape for t in tensors):
        return "tensor"
    return None


def statistics_shapes(norm: Norm, x: Any) -> list[tuple[int, ...]]:
    """Of mean and rstd. Where x is as precise as the mean, the mean comes in two parts."""
    sets = (x.shape[1],) if norm.pooled else (x.shape[0], norm.groups or x.shape[1])
    return [(2, *sets) if x.dtype.itemsize > 2 and norm.source == "input" else sets, sets]


def forward(
    norm: Norm,
    strides: Strides,
    x: Signature,
    weight: Signature | None,
    bias: Signature | None,
    running_mean: Signature | None = None,
    running_var: Signature | None = None,
    residual: Signature | None = None,
    saved: torch.dtype | None = None,
) -> Call:
    """Takes the tensors above, in that order, and returns y in `strides`, mean and rstd.

    With `saved`, those two have stock's shape and this dtype.
    """
    shapes = statistics_shapes(norm, x)
    dtype = saved or accumulation_type(x.dtype)
    mean, rstd = (dense(shape, dtype, x) for shape in (shapes[1:] * 2 if saved else shapes))
    inputs = {"x": x, "weight": weight, "bias": bias, "running_mean": running_mean}
    inputs |= {"running_var": running_var, "residual": residual}
    return Call(norm, inputs, {"out": x._replace(strides=strides), "mean": mean, "rstd": rstd})


def backward(
    norm: Norm,
    strides: Strides,
    wanted: Sequence[bool],
    parameters: Sequence[Signature | None],
    **inputs: Signature | None,
) -> Call:
    """Takes `inputs` in their order, and returns dx in `strides`, dweight, dbias and dresidual.

    `wanted` says which of the four to compute, and `parameters` what the middle two look like.
    """
    x, residual = inputs["x"], inputs.get("residual")
    assert x is not None
    dweight, dbias = (t and dense(t.shape, t.dtype, x) for t in parameters)
    gradients = {"out": x._replace(strides=strides), "dweight": dweight, "dbias": dbias}
    gradients["dresidual"] = residual and residual._replace(strides=strides)
    pairs = zip(gradients.items(), wanted, strict=True)
    return Call(norm, inputs, {name: t if want else None for (name, t), want in pairs})
