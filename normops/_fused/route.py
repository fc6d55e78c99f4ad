"""Send a call of `functional` to our op, or to stock ops where those must serve."""

import numbers
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function, has_torch_function

from .. import _compat
from .._activations import canonical
from .._planner import signs
from .._runtime import support
from . import ops as ops  # which implements the op
from . import schemas, stock

_VETOED = support.vetoed()

enabled_device: str | None = None  # the switch keeps it up to date


def serves(x: Tensor) -> bool:
    """CUDA needs no `enable()`."""
    return not _VETOED if x.is_cuda else x.device.type == enabled_device


def run(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    norm: str, groups: Any, training: Any, momentum: Any, eps: Any, activation: str | None,
    negative_slope: Any,
) -> Tensor:  # fmt: skip
    activation = canonical(activation)
    tensors = input, weight, bias, running_mean, running_var, residual
    overridden = has_torch_function(tensors)
    if overridden or torch.jit.is_tracing():
        arguments = *tensors, norm, groups, training, momentum, eps, activation, negative_slope
        if torch.jit.is_tracing() or _knows_only_stock(tensors):
            return stock.fused_norm(*arguments)
        if not torch.compiler.is_compiling():  # a subclass sees one call, as with a stock norm
            return handle_torch_function(run, tensors, *arguments)
    if residual is not None:
        residual = _checked(residual, input)
    if norm.startswith("channel_norm"):
        _check_channels(input, weight, bias)
    elif norm != "batch_norm" and weight is not None and bias is not None:  # noqa: SIM102
        if weight.dim() + bias.dim() == 3:
            # In fp32, so that the shared one's gradient is not rounded before its sum over samples.
            wide = torch.promote_types(input.dtype, torch.float32)
            weight, bias = torch.broadcast_tensors(weight.to(wide), bias.to(wide))

    usual = type(momentum) is type(eps) is type(negative_slope) is float and type(groups) is int
    if not usual:
        groups = int(groups) if _is_number(groups, numbers.Integral) else groups
        scalars = [float(v) if _is_number(v) else v for v in (momentum, eps, negative_slope)]
        momentum, eps, negative_slope = scalars
        usual = type(groups) is int and all(type(value) is float for value in scalars)
    # Stock has its own rules for other types, and for an eps that is not positive.
    usual = usual and type(training) is bool and (eps > 0 or norm != "batch_norm")
    call = (
        input, weight, bias, running_mean, running_var, residual, None, None, norm, groups,
        training, momentum, eps, activation, negative_slope, None,
    )  # fmt: skip
    if usual and serves(input) and not _compat.is_exporting():
        masks = residual is not None and activation in signs.ACTIVATIONS and torch.is_grad_enabled()
        return schemas.fused_norm(*call, "xs" if masks else "x")
    return stock.like_the_kernels(*call)


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _knows_only_stock(tensors: tuple[Any, ...]) -> bool:
    """FX's proxies, and parameters that exist to intercept an op, as Opacus's do."""
    if any(isinstance(t, fx.Proxy) for t in tensors):
        return True
    # One that is made from the input, as a time embedding is, may share its type.
    x, weight, bias = map(type, tensors[:3])
    return any(kind not in (x, Tensor) and _has_hook(kind) for kind in (weight, bias))


def _has_hook(kind: type) -> bool:
    no_hook = torch.nn.Parameter.__torch_function__
    return getattr(kind, "__torch_function__", no_hook) is not no_hook


def _check_channels(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    """No stock op has these arguments, to raise its own errors."""
    if x.dim() < 2:
        raise ValueError(f"input must have the shape (N, C, ...), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"input must have a floating-point dtype, not {x.dtype}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} must have the shape {tuple(x.shape[1:2])}, not {tuple(parameter.shape)}"
            )


def _checked(residual: Tensor, x: Tensor) -> Tensor:
    """The kernels take a residual in x's dtype or in its accumulation type."""
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the input's shape {tuple(x.shape)}, not {tuple(residual.shape)}"
        )
    if residual.device != x.device:
        raise ValueError(
            f"residual must be on the input's device {x.device}, not {residual.device}"
        )
    if residual.dtype == x.dtype:
        return residual
    if not residual.is_floating_point():
        raise TypeError(f"residual must have a floating-point dtype, not {residual.dtype}")
    return residual.to(torch.promote_types(x.dtype, torch.float32))
