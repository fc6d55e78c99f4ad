"""The norms by their definition, in fp64. This shares no code with normops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (x.dim() - 2))


class _Broadcast(torch.autograd.Function):
    """`along_channels`, with a backward sum that is exact enough to judge another fp64 sum by."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, x: Tensor) -> Tensor:
        ctx.dims = [0] * (vector.dim() == 1) + list(range(2, x.dim()))
        return along_channels(vector, x).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, terms: Tensor) -> tuple[Tensor, None]:
        coarse = (terms * 2**16).round() / 2**16  # these add up without rounding
        return coarse.sum(ctx.dims) + (terms - coarse).sum(ctx.dims), None


broadcast = _Broadcast.apply


def as_sets(op: str, x: Tensor, groups: int | None) -> Tensor:
    """(samples, sets, values), with one sample for BatchNorm."""
    if op == "batch":
        return x.transpose(0, 1).reshape(1, x.shape[1], -1)
    return x.reshape(x.shape[0], groups or x.shape[1], -1)


def standardize(op: str, x: Tensor, groups: int | None, eps: float) -> Tensor:
    if op == "rms":
        return x / (x.square().mean(1, keepdim=True) + eps).sqrt()
    if op == "channel":
        x = x - x.mean(1, keepdim=True)
        return standardize("rms", x - x.mean(1, keepdim=True), groups, eps)
    sets = as_sets(op, x, groups)
    centred = sets - sets.mean(2, keepdim=True)
    centred = centred - centred.mean(2, keepdim=True)  # removes the first mean's rounding error
    z = centred / (centred.square().mean(2, keepdim=True) + eps).sqrt()
    return (
        z.reshape(x.transpose(0, 1).shape).transpose(0, 1) if op == "batch" else z.reshape(x.shape)
    )


def norm(
    op: str,
    x: Tensor,
    groups: int | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    frozen: tuple[Tensor, ...] = (),
    eps: float = 1e-5,
) -> Tensor:
    x = x.double()
    if frozen:
        mean, var = (along_channels(t.double(), x) for t in frozen)
        z = (x - mean) / (var + eps).sqrt()
    else:
        z = standardize(op, x, groups, eps)
    if weight is not None:
        z = z * broadcast(weight.double(), x)
    return z if bias is None else z + broadcast(bias.double(), x)


def running_statistics(
    op: str, x: Tensor, before: tuple[Tensor, ...], momentum: float
) -> tuple[Tensor, ...]:
    sets = as_sets(op, x.detach().double(), None)
    pairs = zip(before, (sets.mean(2), sets.var(2)), strict=True)
    return tuple((1 - momentum) * old.double() + momentum * new.mean(0) for old, new in pairs)


def activate(z: Tensor, activation: str | None, negative_slope: float = 0.01) -> Tensor:
    if activation == "silu":  # stock's derivative subtracts a sigmoid near 1 from 1
        return torch.where(z < 0, z * z.sigmoid(), z - z * (-z).sigmoid())
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if activation == "hardswish":  # stock's CUDA kernel has an fp32 constant even in fp64
        return z * (z + 3).clamp(0, 6) / 6
    return getattr(F, activation)(z) if activation else z


def near_kink(z: Tensor, activation: str | None, margin: float = 0.01) -> Tensor:
    """Where rounding may put `z` on either side of a jump in the activation's derivative."""
    kinks = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}
    near = torch.zeros_like(z, dtype=torch.bool)
    for kink in kinks.get(activation or "", []):
        near |= (z - kink).abs() < margin
    return near
