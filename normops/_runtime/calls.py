"""The forward and backward calls that all three norms make, and the arguments that they accept."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import layout
from .layout import Signature, Strides
from .run import Call, Norm, accumulation_type

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SAVED = ("dy", "x", "weight", "bias", "residual", "mean", "rstd")  # what a fused backward reads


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


def sets_of(norm: Norm, x: Any) -> tuple[int, ...]:
    """The shape of stock's mean and rstd."""
    return (x.shape[1],) if norm.pooled else (x.shape[0], norm.groups or x.shape[1])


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

    With `saved`, those two have stock's shape and this dtype. Without, rstd is None and the mean
    is *packed*: one flat tensor starts with the means, what rounding took from them, and the rstds.
    """
    inputs = {"x": x, "weight": weight, "bias": bias, "running_mean": running_mean}
    inputs |= {"running_var": running_var, "residual": residual}
    rstd = dense(sets_of(norm, x), saved, x) if saved else None
    mean = rstd or dense((3 * math.prod(sets_of(norm, x)),), accumulation_type(x.dtype), x)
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
