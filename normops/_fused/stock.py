"""The fused norms as a stock model would write them.

FX and TorchScript can read the plain functions, which have `functional`'s arguments.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._activations import activate
from . import formula


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    if _is_per_sample(weight, input) or _is_per_sample(bias, input):
        z = _affine(F.group_norm(input, num_groups, None, None, eps), weight, bias)
    else:
        z = F.group_norm(input, num_groups, _like(weight, input), _like(bias, input), eps)
    return _epilogue(z, input, residual, activation, negative_slope)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    z = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _epilogue(z, input, residual, activation, negative_slope)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    per_sample = _is_per_sample(weight, input) or _is_per_sample(bias, input)
    z = F.instance_norm(
        input, running_mean, running_var, None if per_sample else weight,
        None if per_sample else bias, use_input_stats, momentum, eps,
    )  # fmt: skip
    if per_sample:
        z = _affine(z, weight, bias)
    return _epilogue(z, input, residual, activation, negative_slope)


def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    last, shape = input.transpose(1, -1), [input.size(1)]
    z = F.rms_norm(last, shape, None, eps) if rms else F.layer_norm(last, shape, None, None, eps)
    if weight is not None:
        z = z * weight
    if bias is not None:
        z = z + bias
    return _epilogue(z.transpose(1, -1), input, residual, activation, negative_slope)


def _is_per_sample(parameter: Tensor | None, x: Tensor) -> bool:
    if parameter is None:
        return False
    if not torch.jit.is_scripting():
        return _may_be_per_sample(parameter, x)
    return parameter.dim() == 2


@torch.jit.unused
def _may_be_per_sample(parameter: Any, x: Any) -> bool:
    if isinstance(parameter, torch.fx.Proxy):  # which has no shape; `_affine` serves either kind
        node, tracer = parameter.node, parameter.tracer
        stored = dict(tracer.root.named_parameters()) if node.op == "get_attr" else {}  # type: ignore[attr-defined]
        return node.target not in stored or stored[node.target].dim() == 2
    return len(parameter.shape) == 2 and (
        not isinstance(x, Tensor) or parameter.shape == x.shape[:2]
    )


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """Stock's GroupNorm wants one dtype throughout."""
    if parameter is None:
        return None
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _same_dtype(parameter, x):
            return parameter  # untouched, since a subclass may allow nothing but the norm
    return parameter.to(x.dtype)


@torch.jit.unused
def _same_dtype(parameter: Any, x: Any) -> bool:
    return parameter.dtype is x.dtype


def _affine(z: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    planes = z.unsqueeze(-1).flatten(2)
    if weight is not None:
        planes = planes * weight.unsqueeze(-1)
    if bias is not None:
        planes = planes + bias.unsqueeze(-1)
    return planes.reshape_as(z)


def _epilogue(
    z: Tensor, x: Tensor, residual: Tensor | None, activation: str | None, negative_slope: float
) -> Tensor:
    return activate(z if residual is None else z + residual, activation, negative_slope).to(x.dtype)


def fused_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    norm: str, groups: int, training: bool, momentum: float, eps: float, activation: str | None,
    negative_slope: float,
) -> Tensor:  # fmt: skip
    """One of the plain functions, by the arguments of `schemas.fused_norm`."""
    fusion = activation, negative_slope, residual
    if norm == "group_norm":
        return group_norm(input, groups, weight, bias, eps, *fusion)
    if norm == "channel_norm.clamped":
        root = math.sqrt(input.shape[1])
        z = _affine(F.normalize(input, dim=1, eps=eps * root) * root, weight, bias)
        return _epilogue(z, input, residual, activation, negative_slope)
    if norm.startswith("channel_norm"):
        return channel_norm(input, weight, bias, eps, norm.endswith("rms"), *fusion)
    function: Any = {"batch_norm": batch_norm, "instance_norm": instance_norm}[norm]
    return function(
        input, running_mean, running_var, weight, bias, training, momentum, eps, *fusion
    )


def like_the_kernels(
    input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    shift: Any, prelu: Any, norm: str, groups: int, training: bool, momentum: float, eps: float,
    activation: str | None, negative_slope: float, dtype: str | None,
) -> Tensor:  # fmt: skip
    """`schemas.fused_norm`: rounded once, and channels first or last as the input is."""
    wide = torch.promote_types(input.dtype, torch.float32)
    tensors = input, weight, bias, running_mean, running_var
    upcast = [t if t is None or not input.is_floating_point() else t.to(wide) for t in tensors]
    if shift is not None:
        upcast[0] = upcast[0] + shift.to(wide)
    if norm == "group_norm":
        upcast[0] = upcast[0].contiguous()  # forward AD needs it before torch 2.14
    rest = norm, groups, training, momentum, eps, activation if prelu is None else None
    y = fused_norm(*upcast, residual, *rest, negative_slope)  # type: ignore[call-arg, arg-type]
    if prelu is not None:
        y = formula.prelu(y, y, prelu)
    for buffer, updated in zip(tensors[3:], upcast[3:], strict=True):
        if training and buffer is not None and buffer.dtype != updated.dtype:
            buffer.copy_(updated)
    if input.dim() > 2 and input.stride(1) == 1 and not input.is_contiguous():
        y = y.movedim(1, -1).contiguous().movedim(-1, 1)
    else:
        y = y.contiguous()
    return y.to(getattr(torch, dtype) if dtype else input.dtype)
