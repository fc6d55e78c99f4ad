"""The norms in plain differentiable ops, for higher derivatives and transformed gradients."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from .._runtime.run import Norm

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "mish": F.mish,
}


def check_activation(activation: str | None) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}")


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A (C,) or (N, C) tensor, shaped to broadcast against `x`."""
    return parameter.reshape(*parameter.shape, *[1] * (x.dim() - 2))


def epilogue(
    z: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    negative_slope: float,
) -> Tensor:
    if weight is not None:
        z = z * per_channel(weight, z)
    if bias is not None:
        z = z + per_channel(bias, z)
    if residual is not None:
        z = z + residual
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    return ACTIVATIONS[activation](z) if activation else z


def _standardize(norm: "Norm", x: Tensor, mean: Tensor, rstd: Tensor, eps: float) -> Tensor:
    if norm.source == "running":
        return (x - per_channel(mean.detach(), x)) * per_channel(rstd.detach(), x)
    sets = x.reshape(x.shape[0], norm.groups or x.shape[1], -1)
    dims = (0, 2) if norm.pooled else (2,)
    centred = sets - sets.mean(dims, keepdim=True)
    return (centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()).reshape(x.shape)


def gradients(
    norm: "Norm",
    dy: Tensor,
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    negative_slope: float,
) -> list[Tensor | None]:
    """Those of x, weight, bias and residual, which `inputs` holds, differentiable in grad mode."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Fresh nodes, because the residual is usually an ancestor of x as well.
        fresh = [None if t is None else t.to(mean.dtype, copy=True) for t in inputs]
        x, weight, bias, residual = fresh
        assert x is not None
        z = _standardize(norm, x, mean, rstd, eps)
        y = epilogue(z, weight, bias, residual, norm.activation, negative_slope)
        targets = [t for t, want in zip(fresh, wanted, strict=True) if want and t is not None]
        found = iter(torch.autograd.grad(y, targets, dy.to(y.dtype), create_graph=create_graph))
    return [next(found) if want else None for want in wanted]
