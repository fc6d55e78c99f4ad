"""Route a fused norm: to the kernels in eager code, a custom op under a compiler, or stock ops."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._aten import switch
from .._runtime import calls, gate, layout
from .._runtime.cache import cached
from .._runtime.layout import Signatures
from .._runtime.run import Call, Norm, accumulation_type
from .._stats import count_fallback
from . import custom_ops, formula
from .autograd import normalize

_CUDA_WORKS = switch.HAS_TRITON and not switch.vetoed()


class Layer(NamedTuple):
    """The arguments that are not tensors."""

    op: str
    groups: int
    training: bool  # statistics come from the input
    momentum: float
    eps: float
    activation: str | None
    negative_slope: float


def serves(x: Tensor) -> bool:
    if x.is_cuda:
        return _CUDA_WORKS
    return switch.settings is not None and switch.settings.device == x.device.type


def fits(op: str, groups: int, training: bool, x: Any, *others: Any) -> bool:
    """Whether the kernels take these tensors, or signatures: x, weight, bias and both buffers."""
    running_mean, running_var = others[2:]
    present = [t for t in others if t is not None]
    if len(x.shape) < 2 or any(t.device != x.device for t in present):
        return False
    wide = accumulation_type(x.dtype)
    if any(
        t.dtype not in calls.FLOATS or accumulation_type(t.dtype) != wide for t in [x, *present]
    ):
        return False
    if op == "group_norm":
        shaped = calls.are_vectors(x, present) or all(t.shape == x.shape[:2] for t in present)
        several = x.shape[0] * x.shape[1] * math.prod(x.shape[2:]) > groups
        return shaped and groups > 0 and x.shape[1] % groups == 0 and several
    if not calls.are_vectors(x, present) or (running_mean is None) != (running_var is None):
        return False
    if not training:
        return running_mean is not None
    return math.prod(x.shape[2:]) * (x.shape[0] if op == "batch_norm" else 1) > 1


def readable(residual: Tensor | None, x: Tensor) -> Tensor | None:
    """The kernels take a residual in x's dtype or in its accumulation type."""
    if residual is None or residual.dtype == x.dtype:
        return residual
    return residual.to(accumulation_type(x.dtype))


def run(layer: Layer, x: Tensor, *others: Any) -> Tensor:
    """`others` is weight, bias, running_mean, running_var and residual."""
    *parameters, residual = others
    # Stock has its own rules for an eps that is not positive, and they vary by version.
    if not serves(x) or (layer.op == "batch_norm" and layer.eps <= 0):
        return _by_stock(layer, x, *others)
    residual = readable(residual, x)
    if torch.compiler.is_compiling():
        if x.numel() > 0 and fits(layer.op, layer.groups, layer.training, x, *parameters):
            return traced(layer, x.dtype, x, *parameters, residual)
    elif gate.admits_tensors(x, *others):
        tensors = x, *parameters, residual
        call = _prepare(tensors, layer.op, layer.groups, layer.training, layer.activation)
        if not isinstance(call, str):
            return normalize(
                layer.op, call, tensors, (layer.eps, layer.momentum, layer.negative_slope)
            )
        count_fallback(layer.op, call)
    return _by_stock(layer, x, *others)


@cached
def _prepare(
    tensors: Signatures, op: str, groups: int, training: bool, activation: str | None
) -> Call | str:
    x, *others = tensors
    if reason := calls.refusal(x, *others):
        return reason
    if not fits(op, groups, training, x, *others[:4]):
        return "arguments"
    return calls.forward(Norm.of(op, groups, training, activation), layout.preserved(x), x, *others)


def traced(layer: Layer, dtype: torch.dtype, x: Tensor, *others: Any) -> Tensor:
    """The op mutates nothing, so that a compiler may run it twice: buffers are updated here."""
    weight, bias, running_mean, running_var, residual = others
    frozen = (None, None) if layer.training else (running_mean, running_var)
    if residual is not None:
        residual = custom_ops.laid_out_like(x, residual)
    tracks = layer.training and running_mean is not None
    y, _, _, mean, var = custom_ops.norm(
        x, weight, bias, residual, *frozen, layer.op, layer.groups, layer.activation,
        layer.eps, layer.negative_slope, tracks, dtype,
    )  # fmt: skip
    if tracks:
        buffers, keep = [running_mean, running_var], 1 - layer.momentum
        pairs = zip(buffers, (mean, var), strict=True)
        # As a list, so that a compiler updates both in one launch.
        torch._foreach_copy_(buffers, [keep * a.to(b.dtype) + layer.momentum * b for a, b in pairs])
    return y


def _by_stock(layer: Layer, x: Tensor, *others: Any) -> Tensor:
    weight, bias, running_mean, running_var, residual = others
    wide = accumulation_type(x.dtype) if x.is_floating_point() else x.dtype
    z = x.to(wide)
    weight, bias = (None if t is None else t.to(wide) for t in (weight, bias))
    scale = shift = None
    if layer.op == "group_norm":
        if all(t is None or t.shape == x.shape[:2] for t in (weight, bias)):
            scale, shift, weight, bias = weight, bias, None, None
        z = F.group_norm(z.contiguous(), layer.groups, weight, bias, layer.eps)
    else:
        stock: Any = F.batch_norm if layer.op == "batch_norm" else F.instance_norm
        buffers = running_mean, running_var
        widened = [None if t is None else t.to(wide) for t in buffers]
        z = stock(z, *widened, weight, bias, layer.training, layer.momentum, layer.eps)
        for buffer, updated in zip(buffers, widened, strict=True):
            if layer.training and updated is not buffer:
                buffer.copy_(updated)
    y = formula.epilogue(z, scale, shift, residual, layer.activation, layer.negative_slope)
    # Channels first or last as x is, in ops that every transform supports.
    if x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous():
        y = y.movedim(1, -1).contiguous().movedim(-1, 1)
    else:
        y = y.contiguous()
    return y.to(x.dtype)
