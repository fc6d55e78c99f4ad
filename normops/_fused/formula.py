"""The fused norm in plain differentiable ops, for whatever must see into it: higher derivatives,
transforms, subclasses that wrap tensors, and exporters.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, activate
from .._kernels.arguments import Tensors
from .._planner.spec import Norm


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A (C,) or (N, C) tensor, shaped to broadcast against `x`."""
    return vector.reshape(*vector.shape, *[1] * (x.dim() - 2)).to(x.dtype)


def _as_sets(norm: Norm, x: Tensor) -> Tensor:
    """(samples, sets, values)."""
    if norm.per_position:
        return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).mT
    sets = norm.groups or x.shape[1]
    return x.reshape(x.shape[0], sets, math.prod(x.shape[1:]) // sets)


def _shaped_like(norm: Norm, x: Tensor, sets: Tensor) -> Tensor:
    return (sets.mT if norm.per_position else sets).reshape(x.shape)


def _mean(norm: Norm, sets: Tensor) -> Tensor:
    return sets.mean((0, 2) if norm.pooled else 2, keepdim=True)


def _moments(norm: Norm, x: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """The centred sets, the mean and its rounding error if it is subtracted, and the variance."""
    sets, means = _as_sets(norm, x), []
    if norm.form == "centred":
        mean = _mean(norm, sets)
        error = _mean(norm, sets - mean)
        sets, means = sets - mean - error, [mean, error]
    return sets, means, _mean(norm, sets * sets)


def _rstd(norm: Norm, variance: Tensor, eps: float) -> Tensor:
    """As it is saved: negative where it is clamped."""
    if norm.form != "clamped":
        return (variance + eps).rsqrt()
    clamped = variance.sqrt() < eps
    return torch.where(clamped, -1 / eps, variance.masked_fill(clamped, 1).rsqrt())


def _before_activation(z: Tensor, tensors: Tensors) -> Tensor:
    if tensors.weight is not None:
        z = z * _per_channel(tensors.weight, z)
    if tensors.bias is not None:
        z = z + _per_channel(tensors.bias, z)
    return z if tensors.residual is None else z + tensors.residual


def _shifted(tensors: Tensors, dtype: torch.dtype) -> Tensor:
    x = tensors.x.to(dtype)
    return x if tensors.shift is None else x + tensors.shift.to(dtype)


def prelu(values: Tensor, z: Tensor, slopes: Tensor) -> Tensor:
    """PReLU of z if `values` is z, and its derivative if it is dy."""
    return torch.where(z > 0, values, values * _per_channel(slopes, z))


def _unpacked(signs: Tensor, x: Tensor) -> Tensor:
    """A stand-in for z. `_planner/signs.py` has the format."""
    places = torch.arange(x.numel() // signs.numel(), dtype=signs.dtype, device=signs.device)
    z = (signs[..., None] >> places & 1).to(x.dtype) - 0.5
    return (
        z.reshape(x.shape) if signs.dim() == 3 else z.reshape(x.movedim(1, -1).shape).movedim(-1, 1)
    )


def forward(
    norm: Norm,
    tensors: Tensors,
    tracks: bool,
    eps: float,
    negative_slope: float,
    dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """The results of `schemas.forward`."""
    given, running_mean, running_var = tensors.x, tensors.running_mean, tensors.running_var
    x, terms = _shifted(tensors, torch.promote_types(given.dtype, torch.float32)), [None, None]
    if running_mean is None or running_var is None:
        centred, means, variance = _moments(norm, x)
        statistics = [*means, _rstd(norm, variance, eps)]
        if tracks:
            mean = means[0]
            count = centred.numel() // max(mean.numel(), 1)
            terms = [t.detach().mean((0, 2)) for t in (mean, variance * count / (count - 1))]  # type: ignore[misc]
    else:
        mean, variance = (t.to(x.dtype)[:, None] for t in (running_mean, running_var))
        centred, statistics = _as_sets(norm, x) - mean, [mean, (variance + eps).rsqrt()]
    z = _before_activation(_shaped_like(norm, x, centred * statistics[-1].abs()), tensors)
    if tensors.prelu is None:
        y = activate(z, norm.activation, negative_slope)
    else:
        y = prelu(z, z, tensors.prelu)
    packed = torch.stack([t.detach().reshape(norm.sets(x.shape)) for t in statistics])
    return laid_out_like(given, y.to(dtype)), packed, None, *terms


def backward(norm: Norm, tensors: Tensors, negative_slope: float) -> tuple[Any, ...]:
    """The gradients of x, weight, bias, residual and PReLU's slopes, in the accumulation type."""
    statistics = tensors.mean
    dz, x = tensors.dy.to(statistics.dtype), _shifted(tensors, statistics.dtype)
    if norm.source == "input":  # from x again, because the saved statistics have no derivative
        centred, _, variance = _moments(norm, x)
        # The saved value, with the derivative of (variance + eps)^-½.
        saved = statistics[-1].reshape(variance.shape)
        varies = ~(saved < 0)
        change = (variance - variance.detach()) * varies
        rstd = saved.abs() * (1 + change * saved * saved).rsqrt()
    else:
        centred, rstd = _as_sets(norm, x) - statistics[0, :, None], statistics[1, :, None]
    sets = centred * rstd
    normalized = _shaped_like(norm, x, sets)

    def sum_per_channel(terms: Tensor) -> Tensor:
        planes = terms.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        return planes.sum(2 if norm.per_sample else (0, 2))

    dprelu = None
    if tensors.signs is not None:
        z = _unpacked(tensors.signs, x)
    elif tensors.out is not None:
        z = tensors.out.to(x.dtype)
    elif norm.activation:
        z = _before_activation(normalized, tensors)
    if tensors.prelu is not None:
        dprelu, dz = sum_per_channel(torch.where(z > 0, 0, dz * z)), prelu(dz, z, tensors.prelu)
    elif norm.activation:
        dz = ACTIVATIONS[norm.activation].backward(dz, z, negative_slope)

    dx = _as_sets(norm, _before_activation(dz, Tensors(weight=tensors.weight)))
    if norm.source == "input":
        offset = _mean(norm, dx) if norm.form == "centred" else 0
        dx = dx - offset - sets * (_mean(norm, dx * sets) * varies)
    dx = _shaped_like(norm, x, dx * rstd)
    return dx, sum_per_channel(dz * normalized), sum_per_channel(dz), dz, dprelu


def laid_out_like(x: Tensor, tensor: Tensor) -> Tensor:
    """In the strides of `torch.empty_like(x)`, by ops that every transform supports."""
    order = [dim for dim in x.dim_order() if x.shape[dim] != 1]
    order = [dim for dim in range(x.dim()) if dim not in order] + order
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(x.dim())])
