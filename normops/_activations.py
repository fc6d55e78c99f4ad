"""The activations that a norm can fuse. `_kernels/activations.py` has them in Triton."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    """An activation has the name of its function in `torch.nn.functional`."""

    backward: Callable[[Tensor, Tensor, float], Tensor]  # It takes dy, z and the slope.
    has_slope: bool = False
    aliases: tuple[str, ...] = ()


def _silu_backward(dy: Tensor, z: Tensor, _: float) -> Tensor:
    return dy * z.sigmoid() * (1 + z * (-z).sigmoid())


def _mish_backward(dy: Tensor, z: Tensor, _: float) -> Tensor:
    gate = F.softplus(z).tanh()
    return dy * (gate + z * z.sigmoid() * (1 - gate * gate))


ACTIVATIONS = {
    "silu": Activation(_silu_backward, aliases=("swish",)),
    "relu": Activation(lambda dy, z, _: aten.threshold_backward(dy, z, 0)),
    "relu6": Activation(lambda dy, z, _: aten.hardtanh_backward(dy, z, 0, 6)),
    "leaky_relu": Activation(
        lambda dy, z, slope: aten.leaky_relu_backward(dy, z, slope, False), has_slope=True
    ),
    "gelu": Activation(lambda dy, z, _: aten.gelu_backward(dy, z)),
    "hardswish": Activation(lambda dy, z, _: aten.hardswish_backward(dy, z)),
    "mish": Activation(_mish_backward),
}
_NAMES = {alias: name for name, row in ACTIVATIONS.items() for alias in (name, *row.aliases)}


def canonical(activation: str | None) -> str | None:
    if activation is None:
        return None
    if not (isinstance(activation, str) and activation in _NAMES):
        raise ValueError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}")
    return _NAMES[activation]


def activate(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    """TorchScript cannot look a function up in a table, so this has a branch for each name."""
    if activation is None:
        return z
    if activation == "silu" or activation == "swish":
        return F.silu(z)
    if activation == "relu":
        return F.relu(z)
    if activation == "relu6":
        return F.relu6(z)
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if activation == "gelu":
        return F.gelu(z)
    if activation == "hardswish":
        return F.hardswish(z)
    if activation == "mish":
        return F.mish(z)
    raise ValueError("unknown activation")
