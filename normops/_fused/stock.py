"""The fused norms as a stock model would write them.

The first four functions take the arguments of `functional`. FX and TorchScript can read them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import formula
from .epilogue import affine, epilogue
from .formula import dtype_of, on_total, shifted
from .schemas import Call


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
        z = affine(F.group_norm(input, num_groups, None, None, eps), weight, bias)
    else:
        z = F.group_norm(input, num_groups, _like(weight, input), _like(bias, input), eps)
    return epilogue(z, None, None, residual, activation, negative_slope).to(input.dtype)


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
    return epilogue(z, None, None, residual, activation, negative_slope).to(input.dtype)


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
        z = affine(z, weight, bias)
    return epilogue(z, None, None, residual, activation, negative_slope).to(input.dtype)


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
    z = z.transpose(1, -1)
    return epilogue(z, weight, bias, residual, activation, negative_slope).to(input.dtype)


def _is_per_sample(parameter: Tensor | None, x: Tensor) -> bool:
    if parameter is None:
        return False
    if not torch.jit.is_scripting():
        return _may_be_per_sample(parameter, x)
    return parameter.dim() == 2


@torch.jit.unused
def _may_be_per_sample(parameter: Any, x: Any) -> bool:
    if isinstance(parameter, torch.fx.Proxy):  # It has no shape, but `affine` takes either kind.
        node, tracer = parameter.node, parameter.tracer
        stored = dict(tracer.root.named_parameters()) if node.op == "get_attr" else {}  # type: ignore[attr-defined]
        return node.target not in stored or stored[node.target].dim() == 2
    return len(parameter.shape) == 2 and (
        not isinstance(x, Tensor) or parameter.shape == x.shape[:2]
    )


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """Cast a parameter to x's dtype, which stock's GroupNorm requires."""
    if parameter is None:
        return None
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _same_dtype(parameter, x):
            return parameter  # A subclass may allow no op but the norm.
    return parameter.to(x.dtype)


@torch.jit.unused
def _same_dtype(parameter: Any, x: Any) -> bool:
    return parameter.dtype is x.dtype


def fused_norm(call: Call) -> Tensor:
    """Call one of those four functions. The call has only the operands of `functional`."""
    t, norm, (eps, momentum, negative_slope, _) = call.tensors, call.norm, call.scalars
    fusion = norm.activation, negative_slope, t.residual
    if t.mask is not None:
        return _masked(call)
    if norm.name == "group_norm":
        return group_norm(t.x, norm.groups, t.weight, t.bias, eps, *fusion)
    if norm.form == "clamped":
        root = math.sqrt(t.x.shape[1])
        z = F.normalize(t.x, dim=1, eps=eps * root) * root
        return epilogue(z, t.weight, t.bias, t.residual, norm.activation, negative_slope)
    if norm.name == "channel_norm":
        return channel_norm(t.x, t.weight, t.bias, eps, norm.form == "rms", *fusion)
    function: Any = {"batch_norm": batch_norm, "instance_norm": instance_norm}[norm.name]
    training = call.others.get("training", norm.source == "input")
    return function(
        t.x, t.running_mean, t.running_var, t.weight, t.bias, training, momentum, eps, *fusion
    )


def _masked(call: Call) -> Tensor:
    """No stock norm takes a mask."""
    t, momentum = call.tensors, call.scalars.momentum
    tracks = call.norm.source == "input" and t.running_mean is not None
    others = {"tracks": tracks, "applies": True}
    y, _, _, _, *terms = formula.forward(call._replace(others=others))
    if tracks:
        count = t.mask.sum()
        for buffer, term in zip((t.running_mean, t.running_var), terms, strict=True):
            buffer.copy_(formula.blended(buffer, term, momentum, count))
    return y


def like_the_kernels(call: Call) -> Tensor:
    """Compute the op `fused_norm`, rounded once, and channels first or last as x is."""
    call, _ = on_total(call)
    given, norm, x = call.tensors, call.norm, call.tensors.x
    wide = given
    if x.is_floating_point():  # Stock raises its own error for any other x.
        wide = given._replace(x=shifted(given))
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (vector := getattr(given, name)) is not None:
                wide = wide._replace(**{name: vector.to(wide.x.dtype)})
    if norm.name == "group_norm":
        wide = wide._replace(x=wide.x.contiguous())  # Forward AD needs this before torch 2.14.
    if given.prelu is None and given.scale is None:
        y = fused_norm(call._replace(tensors=wide))
    else:
        bare = Call(wide._replace(residual=None), norm._replace(activation=None), call.scalars)
        fusion = given.residual, norm.activation, call.scalars.negative_slope, given.prelu
        y = epilogue(fused_norm(bare), None, None, *fusion, given.scale)
    for buffer, updated in (
        (given.running_mean, wide.running_mean),
        (given.running_var, wide.running_var),
    ):
        if norm.source == "input" and buffer is not None and buffer.dtype != updated.dtype:
            buffer.copy_(updated)
    if x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous():
        y = y.movedim(1, -1).contiguous().movedim(-1, 1)
    else:
        y = y.contiguous()
    return y.to(dtype_of(norm.dtype, x))


def with_total(call: Call) -> tuple[Tensor, Tensor | None]:
    """Compute the op `summed_norm`."""
    call, total = on_total(call)
    return like_the_kernels(call), total
