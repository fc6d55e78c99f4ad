"""Send a call of `functional` to our op, or to stock ops where those must serve."""

import numbers
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function, has_torch_function

from .. import _compat
from .._activations import canonical
from .._kernels.arguments import Scalars
from .._operands import NAMES, Saves, Tensors
from .._planner import signs
from .._planner.spec import Norm, source_of
from .._runtime import support
from . import ops, schemas, stock
from .errors import check_channels, checked_residual

_fused_norm, _GRAPH_OPERANDS = schemas.fused_norm.op, (None,) * (len(NAMES) - 7)
_X, _SIGNS = int(Saves.X), int(Saves.X | Saves.SIGNS)

enabled_device: str | None = None  # The switch keeps this up to date.
is_off = True


def switch(off: bool) -> None:
    """While they are off, our ops run as stock ops, also in graphs that are compiled already."""
    global is_off
    if is_off != (off := off or support.vetoed()):
        ops.unregister() if off else ops.register()
        is_off = off


switch(False)


def serves(x: Tensor) -> bool:
    """Return whether the kernels run on x's device. CUDA needs no `enable()`."""
    return not is_off if x.is_cuda else x.device.type == enabled_device


def run(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    name: str, groups: Any, training: Any, form: Any, momentum: Any, eps: Any,
    activation: str | None, negative_slope: Any, mask: Any = None,
) -> Tensor:  # fmt: skip
    """Every call of `functional` pays for this, so the usual path builds no records."""
    activation = canonical(activation)
    tensors = input, weight, bias, running_mean, running_var, residual
    if has_torch_function(tensors) or torch.jit.is_tracing():
        options = name, groups, training, form, momentum, eps, activation, negative_slope, mask
        if torch.jit.is_tracing() or _knows_only_stock(tensors):
            return stock.fused_norm(_call(tensors, *options))
        if not torch.compiler.is_compiling():  # A subclass sees one call, as with a stock norm.
            return handle_torch_function(run, tensors, *(tensors + options))
    if residual is not None:
        residual = checked_residual(residual, input)
    if name == "channel_norm":
        check_channels(input, weight, bias)
    elif name != "batch_norm" and weight is not None and bias is not None:  # noqa: SIM102
        if weight.dim() + bias.dim() == 3:
            weight, bias = both_by_sample(weight, bias, input)

    usual = type(momentum) is type(eps) is type(negative_slope) is float and type(groups) is int
    if not usual:
        groups = int(groups) if _is_number(groups, numbers.Integral) else groups
        scalars = [float(v) if _is_number(v) else v for v in (momentum, eps, negative_slope)]
        momentum, eps, negative_slope = scalars
        usual = type(groups) is int and all(type(value) is float for value in scalars)
    # Stock has its own rules for other types, and for an eps that is not positive.
    usual = usual and type(training) is bool and (eps > 0 or name != "batch_norm")
    tensors = input, weight, bias, running_mean, running_var, residual
    if usual and serves(input) and not _compat.is_exporting():
        masks = residual is not None and activation in signs.ACTIVATIONS and torch.is_grad_enabled()
        return _fused_norm(
            *tensors, *_GRAPH_OPERANDS, mask, eps, momentum, negative_slope, 1.0, name, groups,
            "input" if training else "running", form, activation, None, _SIGNS if masks else _X,
        )  # fmt: skip
    options = name, groups, training, form, momentum, eps, activation, negative_slope, mask
    return stock.like_the_kernels(_call(tensors, *options))


def both_by_sample(weight: Tensor, bias: Tensor, x: Tensor) -> Any:
    """In 16 bits, the shared one's gradient would be rounded before its sum over samples."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.broadcast_tensors(weight.to(wide), bias.to(wide))


def _call(
    tensors: Any, name: str, groups: Any, training: Any, form: Any, momentum: Any, eps: Any,
    activation: str | None, negative_slope: Any, mask: Any,
) -> schemas.Call:  # fmt: skip
    # Stock gets `training` as it was given, because it may be a proxy or of a type that it rejects.
    norm = Norm(name, groups, source_of(training is not False), form, activation)
    scalars = Scalars(eps, momentum, negative_slope, 1.0)
    return schemas.Call(Tensors(*tensors, mask=mask), norm, scalars, {"training": training})


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _knows_only_stock(tensors: tuple[Any, ...]) -> bool:
    """Look for FX's proxies, and for parameters that exist to intercept an op, as Opacus's do."""
    if any(isinstance(t, fx.Proxy) for t in tensors):
        return True
    # A weight that is made from the input, such as a time embedding, may share the input's type.
    x, weight, bias = map(type, tensors[:3])
    return any(kind not in (x, Tensor) and _has_hook(kind) for kind in (weight, bias))


def _has_hook(kind: type) -> bool:
    no_hook = torch.nn.Parameter.__torch_function__
    return getattr(kind, "__torch_function__", no_hook) is not no_hook
