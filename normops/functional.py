"""Norms fused with a residual and an activation: `activation(norm(x) + residual)`.

The result has the input's layout and dtype, under autocast too. CUDA tensors need no `enable()`.
Other devices use the kernels while normops is enabled for them, and stock ops otherwise.
"""

import torch
from torch import Tensor

from ._fused import formula, fused

__all__ = ["batch_norm", "group_norm", "instance_norm"]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, fused. Weight and bias may also be (N, C)."""
    _check(input, activation, residual)
    if weight is not None and bias is not None and {weight.dim(), bias.dim()} == {1, 2}:
        # In fp32, so that the shared one's gradient is not rounded before its sum over samples.
        wide = torch.promote_types(input.dtype, torch.float32)
        weight, bias = torch.broadcast_tensors(weight.to(wide), bias.to(wide))
    layer = fused.Layer("group_norm", num_groups, True, 0.0, eps, activation, negative_slope)
    return fused.run(layer, input, weight, bias, None, None, residual)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, fused."""
    _check(input, activation, residual)
    layer = fused.Layer("batch_norm", 0, training, momentum, eps, activation, negative_slope)
    return fused.run(layer, input, weight, bias, running_mean, running_var, residual)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, fused."""
    _check(input, activation, residual)
    layer = fused.Layer(
        "instance_norm", 0, use_input_stats, momentum, eps, activation, negative_slope
    )
    return fused.run(layer, input, weight, bias, running_mean, running_var, residual)


def _check(x: Tensor, activation: str | None, residual: Tensor | None) -> None:
    formula.check_activation(activation)
    if residual is None:
        return
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the input's shape {tuple(x.shape)}, not {tuple(residual.shape)}"
        )
    if residual.device != x.device:
        raise ValueError(
            f"residual must be on the input's device {x.device}, not {residual.device}"
        )
    if not residual.is_floating_point():
        raise TypeError(f"residual must have a floating-point dtype, not {residual.dtype}")
