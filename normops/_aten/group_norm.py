"""`native_group_norm`, its backward, and `group_norm` for the two options."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._fused.autograd import normalize
from .._runtime import calls, gate, layout
from .._runtime.cache import cached
from .._runtime.layout import Signature, Signatures, Strides
from .._runtime.run import Call, Norm
from .._stats import count_fallback, counters
from .registry import Kernel, Registry

OP = "group_norm"

# Stock's CUDA kernel returns contiguous tensors before this release, and keeps channels last since.
CUDA_KEEPS_LAYOUT = torch.__version__ >= "2.15.0a0"


def register(registry: Registry) -> None:
    registry.leaf("native_group_norm", native_group_norm)
    registry.leaf("native_group_norm_backward", native_group_norm_backward)
    keep_layout = registry.settings.keep_layout
    if keep_layout:
        registry.composite("group_norm", functools.partial(group_norm, True, False))
    if registry.settings.keep_dtype:
        registry.autocast("group_norm", functools.partial(group_norm, keep_layout, True))


def stock_strides(x: Signature) -> Strides:
    if x.device.type == "cuda" and not CUDA_KEEPS_LAYOUT:
        return layout.contiguous(x.shape)
    return layout.suggested(x)


def _refusal(
    x: Signature, groups: int, parameters: tuple[Signature | None, ...], *others: Signature
) -> str | None:
    if reason := calls.refusal(x, *parameters, *others):
        return reason
    fits = groups > 0 and x.shape[1] % groups == 0 and calls.are_vectors(x, parameters)
    return None if fits else "arguments"


def _has_stock_types(x: Signature, *others: Signature | None) -> bool:
    return calls.share_type(x, others, mixed=x.device.type == "cpu")


def _extents(x: Signature) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


def native_group_norm(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is x, weight, bias, N, C, HxW, group and eps."""
    tensors = args[:3]
    call = _forward(tensors, args[3:6], args[6])
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    outputs = call(tensors, (args[7], 0.0, 0.0))
    counters[OP].forward += 1
    return outputs


@cached
def _forward(tensors: Signatures, extents: tuple[int, int, int], groups: int) -> Call | str:
    x, weight, bias = tensors
    if reason := _refusal(x, groups, (weight, bias)):
        return reason
    if extents != _extents(x) or not _has_stock_types(x, weight, bias):
        return "arguments"
    saved = (weight or bias or x).dtype  # stock's, so that either backward can follow
    return calls.forward(Norm(groups), stock_strides(x), x, weight, bias, saved=saved)


def native_group_norm_backward(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is dy, x, mean, rstd, weight, N, C, HxW, group and output_mask."""
    tensors = args[:5]
    call = _backward(tensors, args[5:8], args[8], *args[9])
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    gradients = call(tensors)[:3]
    counters[OP].backward += 1
    return gradients


@cached
def _backward(
    tensors: Signatures, extents: tuple[int, int, int], groups: int, *wanted: bool
) -> Call | str:
    dy, x, mean, rstd, weight = tensors
    if reason := _refusal(x, groups, (weight,), dy, mean, rstd):
        return reason
    if not (
        extents == _extents(x)
        and (dy.shape, dy.dtype) == (x.shape, x.dtype)
        and math.prod(mean.shape) == math.prod(rstd.shape) == x.shape[0] * groups
        and _has_stock_types(x, mean, rstd, weight)
    ):
        return "arguments"
    parameter = calls.dense(x.shape[1:2], mean.dtype, x)
    return calls.backward(
        Norm(groups), stock_strides(x), (*wanted, False), (parameter, parameter),
        dy=dy, x=x, mean=mean, rstd=rstd, weight=weight,
    )  # fmt: skip


def group_norm(
    keep_layout: bool,
    autocast: bool,
    stock: Kernel,
    keyset: Any,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """At the autocast key this skips the cast to fp32, but only if it can then serve the call."""
    if gate.admits(keyset, x):
        if not (keep_layout or CUDA_KEEPS_LAYOUT) and x.is_cuda:
            x = x.contiguous()  # as stock does, so that backward need not repeat the copy
        if call := _with_options((x, weight, bias), groups, keep_layout, autocast):
            return normalize(OP, call, (x, weight, bias, None, None, None), (eps, 0.0, 0.0))
    return stock(keyset, x, groups, weight, bias, eps, cudnn_enabled)


@cached
def _with_options(
    tensors: Signatures, groups: int, keep_layout: bool, autocast: bool
) -> Call | None:
    """A refusal is not counted here: the stock composite raises, or goes on to the leaf."""
    x, weight, bias = tensors
    if _refusal(x, groups, (weight, bias)):
        return None
    if autocast and x.dtype != torch.float64:
        typed = all(t.dtype in calls.FLOATS[:3] for t in (weight, bias) if t)
    else:
        typed = _has_stock_types(x, weight, bias)
    strides = layout.kept(x) if keep_layout else stock_strides(x)
    return calls.forward(Norm(groups), strides, x, weight, bias) if typed else None
