"""The activations that a norm can fuse. `_kernels/activations.py` has them in Triton."""

import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    """Its name is that of its function in `torch.nn.functional`."""

    backward: Callable[[Tensor, Tensor, float], Tensor]  # of dy, z and the slope; differentiable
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
    name = canonical(activation)
    if name is None:
        return z
    return getattr(F, name)(z, *[negative_slope] * ACTIVATIONS[name].has_slope)


def _scriptable_activate() -> Any:
    """TorchScript cannot look a function up in a table, so it gets the table as branches."""
    source = "def activate(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:\n"
    source += "    if activation is None:\n        return z\n"
    for alias, name in _NAMES.items():
        arguments = "z, negative_slope" if ACTIVATIONS[name].has_slope else "z"
        source += f"    if activation == {alias!r}:\n        return F.{name}({arguments})\n"
    source += "    raise ValueError('unknown activation')\n"
    file, scope = f"<{__name__}>", dict(globals())
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # where it reads it
    exec(compile(source, file, "exec"), scope)
    return scope["activate"]


activate.__prepare_scriptable__ = _scriptable_activate  # type: ignore[attr-defined]
