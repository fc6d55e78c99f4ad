"""The kernels of our ops. A plain call replays a plan. The functions here serve all other calls."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars, Tensors
from .._planner.spec import COPIES, Norm, Spec
from .._runtime import autograd, gate, support
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import describe
from .._runtime.validation import Declined
from . import formula, schemas, spec, stock


def kernels_take(norm: Norm, tensors: Tensors, dtype: str | None = None) -> bool:
    """For the fake tensors of a graph."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # slow to import

    present = [t for t in tensors if t is not None]
    if not all(map(_compat.is_traced, present)) or has_free_unbacked_symbols(present):
        return False
    try:
        spec.check_functional(norm, _described(tensors), dtype)
    except Declined:
        return False
    if reason := support.obstacle(tensors.x.device):
        support.warn_once(reason)
    return reason is None


def _described(tensors: Tensors) -> Tensors:
    return Tensors(*(t if t is None else describe(t) for t in tensors))


def _without_mutation(norm: Norm, tensors: Tensors, scalars: Scalars, dtype: str | None) -> Tensor:
    """`schemas.fused_norm` as `schemas.forward`, and an update of the buffers in stock ops."""
    buffers = [tensors.running_mean, tensors.running_var]
    for name, letter in COPIES.items():
        if letter in norm.saves and (vector := getattr(tensors, name)) is not None:
            tensors = tensors._replace(**{name: vector.clone()})
        norm = norm._replace(saves=norm.saves.replace(letter, ""))
    tracks = norm.source == "input" and buffers[0] is not None
    y, _, _, *terms = schemas.forward(
        tensors.x, tensors.weight, tensors.bias, *([None, None] if tracks else buffers),
        tensors.residual, tensors.shift, tensors.prelu, norm.full_name, norm.groups or 0, tracks,
        scalars.eps, norm.activation, scalars.negative_slope, dtype, norm.saves,
    )  # fmt: skip
    if tracks:
        momentum, pairs = scalars.momentum, zip(buffers, terms, strict=True)
        # As a list, so that a compiler updates both in one launch.
        updated = [(1 - momentum) * old.to(new.dtype) + momentum * new for old, new in pairs]
        _compat.foreach_copy(buffers, updated)
    return y


def under_mode(wanted: Spec, args: Sequence[Any]) -> Tensor:
    """A differentiable spec, as ops that a dispatch mode can watch, cache or replay.

    It saves what the plan would, so checkpointing may recompute with other modes than it ran with.
    """
    tensors = Tensors(*(like and args[like.slot] for like in wanted.inputs))
    if wanted.relayout:
        memory_format = getattr(torch, wanted.relayout)
        tensors = tensors._replace(x=Tensor.contiguous(tensors.x, memory_format=memory_format))
    if wanted.running and not wanted.bumps_versions:
        mean, var = tensors.running_mean.data, tensors.running_var.data
        tensors = tensors._replace(running_mean=mean, running_var=var)
    scalars = Scalars(*(args[each.slot] if each else 0.0 for each in wanted.scalars))
    out = wanted.outputs.out
    y = _without_mutation(wanted.norm, tensors, scalars, out.dtype)
    return y if y.stride() == out.strides else y.as_strided(out.shape, out.strides)


def _norm_of(call: Any, training: bool) -> Norm:
    return spec.norm_of(
        call.norm, call.groups, training, call.activation, call.weight, call.bias, call.saves
    )


def _tensors_of(call: Any) -> Tensors:
    vectors = call.weight, call.bias, call.running_mean, call.running_var, call.shift, call.prelu
    return Tensors(call.input, call.residual, None, *vectors)


def _dtype(name: str | None, default: torch.dtype) -> torch.dtype:
    return getattr(torch, name) if name else default


def _fused_norm(*args: Any) -> Tensor:
    if _compat.in_torch_compile() and gate.can_hold_op(args):
        call = schemas.FusedNormCall(*args)
        norm, tensors = _norm_of(call, call.training), _tensors_of(call)
        if kernels_take(norm, tensors, call.dtype):
            scalars = Scalars(call.eps, call.momentum, call.negative_slope)
            norm = norm._replace(saves=norm.saves.replace("s", ""))  # a compiler may change layouts
            return _without_mutation(norm, tensors, scalars, call.dtype)
    return _by_stock(*args)


def _by_stock(*args: Any) -> Tensor:
    return stock.like_the_kernels(*args[:-1])  # stock's ops save what they need


def forward_by_formula(*args: Any) -> Any:
    call = schemas.ForwardCall(*args)
    norm, dtype = _norm_of(call, call.running_mean is None), _dtype(call.dtype, call.input.dtype)
    with _without_autocast(call.input):
        return formula.forward(
            norm, _tensors_of(call), call.tracks, call.eps, call.negative_slope, dtype
        )


class _ReluMask(torch.autograd.Function):
    """The derivative of a ReLU that has been applied already, for a graph.

    The kernel would need the residual to recompute the mask. A compiler takes it from y, which the
    next layer saves anyway, and applies it while it sums the gradients of y's consumers.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y <= 0)
        return y.clone()  # which a compiler removes; a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0], 0, grad)


def _forward_with_autograd(*args: Any) -> Any:
    if not gate.can_hold_op(args):
        return forward_by_formula(*args)
    with _compat.below_autograd():
        y, statistics, signs, *terms = schemas.forward(*args)
    call = schemas.ForwardCall(*args)
    tensors = _tensors_of(call)._replace(mean=statistics, signs=signs, out=y)
    if torch.is_grad_enabled() and _compat.any_requires_grad(*tensors):
        norm = _norm_of(call, call.running_mean is None)
        masks = norm.activation == "relu" and call.residual is not None and _compat.is_traced(y)
        norm = norm._replace(activation=None) if masks else norm
        derivative = spec.derivative(norm, _described(tensors), signs is not None)
        values: Any = tensors._asdict() | {None: None, "negative_slope": call.negative_slope}
        y = autograd.attach(derivative, values, "out")
        y = _ReluMask.apply(y) if masks else y
    return y, statistics, signs, *terms


def _forward_fake(*args: Any) -> Any:
    call = schemas.ForwardCall(*args)
    x, wide = call.input, torch.promote_types(call.input.dtype, torch.float32)
    norm = _norm_of(call, call.running_mean is None)
    statistics = x.new_empty(spec.statistics_shape(norm, x.shape), dtype=wide)
    signs = (like := spec.signs(norm, describe(x))) and x.new_empty(like.shape, dtype=torch.uint8)
    terms = [x.new_empty(x.shape[1], dtype=wide) if call.tracks else None for _ in range(2)]
    y = torch.empty_like(x, dtype=_dtype(call.dtype, x.dtype))
    return y, statistics, signs, *terms


def _with_stand_ins(*args: Any) -> Any:
    """As `spec.backward` has them."""
    call = schemas.BackwardCall(*args)
    x = next(t for t in (call.input, call.output, call.grad) if t is not None)
    return call._replace(input=x, residual=call.residual if call.output is None else call.output)


def backward_by_formula(*args: Any) -> Any:
    call = _with_stand_ins(*args)
    norm = Norm.of(call.norm, call.groups, call.training, call.activation)
    x = call.input
    tensors = Tensors(
        x, call.residual, call.grad, call.weight, call.bias, shift=call.shift, prelu=call.prelu,
        signs=call.signs, mean=call.statistics, out=call.output,
    )  # fmt: skip
    with _without_autocast(x):
        dx, dweight, dbias, dz, dprelu = formula.backward(
            norm._replace(per_sample=call.per_sample), tensors, call.negative_slope
        )
    if call.residual_grad and call.activation:
        dz = formula.laid_out_like(x, dz.to(_dtype(call.residual_dtype, dz.dtype)))
    return (
        formula.laid_out_like(x, dx.to(x.dtype)) if call.input_grad else None,
        dweight.to(call.weight.dtype) if call.weight_grad else None,
        dbias.to(_dtype(call.bias_dtype, dbias.dtype)) if call.bias_grad else None,
        dz if call.residual_grad else None,
        dx if call.shift_grad else None,
        dprelu.to(call.prelu.dtype) if call.prelu_grad else None,
    )


def _backward_with_autograd(*args: Any) -> Any:
    differentiated = torch.is_grad_enabled() and _compat.any_requires_grad(*args)
    if differentiated or not gate.can_hold_op(args):
        return backward_by_formula(*args)
    call = schemas.BackwardCall(*args)
    # In a graph an op must not return its own argument, or one tensor twice, as a plan does.
    passes_through = call.residual_grad and call.activation is None
    distinct = call._replace(
        input_grad=call.input_grad or call.shift_grad,
        residual_grad=call.residual_grad and not passes_through,
        shift_grad=False,
    )
    with _compat.below_autograd():
        dx, dweight, dbias, dresidual, _, dprelu = schemas.backward(*distinct)
    return (
        dx if call.input_grad else None, dweight, dbias, call.grad if passes_through else dresidual,
        dx if call.shift_grad else None, dprelu,
    )  # fmt: skip


def _backward_fake(*args: Any) -> Any:
    call = _with_stand_ins(*args)
    x, shape = call.input, call.input.shape[0 if call.per_sample else 1 : 2]
    bias_dtype = _dtype(call.bias_dtype, call.statistics.dtype)
    residual_dtype = _dtype(call.residual_dtype, x.dtype)
    return (
        torch.empty_like(x) if call.input_grad else None,
        call.weight.new_empty(shape) if call.weight_grad else None,
        x.new_empty(shape, dtype=bias_dtype) if call.bias_grad else None,
        torch.empty_like(x, dtype=residual_dtype) if call.residual_grad else None,
        torch.empty_like(x) if call.shift_grad else None,
        call.prelu.new_empty(shape) if call.prelu_grad else None,
    )


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if enabled else contextlib.nullcontext()


def implement(op: Any, kernel: Callable[..., Any], *keys: str) -> None:
    _compat.hide_from_dynamo(kernel)
    for key in keys:
        schemas.library.impl(op, kernel, key)


# torch.func's transforms, and the vmap that batched gradients use.
TRANSFORMS = "FuncTorchDynamicLayerFrontMode", "Batched"

implement(schemas.fused_norm, _fused_norm, "CompositeImplicitAutograd")
implement(schemas.fused_norm, _by_stock, *TRANSFORMS)
implement(schemas.forward, _forward_with_autograd, "Autograd")
implement(schemas.forward, forward_by_formula, "CompositeExplicitAutograd", *TRANSFORMS)
implement(schemas.forward, _forward_fake, "Meta")
implement(schemas.backward, _backward_with_autograd, "Autograd")
implement(schemas.backward, backward_by_formula, "CompositeExplicitAutograd", *TRANSFORMS)
implement(schemas.backward, _backward_fake, "Meta")

_OVERRIDES = [
    Override(schemas.fused_norm, spec.fused_norm, None, lapses="fusion", under_mode=under_mode),
    Override(schemas.forward, spec.forward, None, lapses="", redispatches=True),
    Override(schemas.backward, spec.backward, None, "backward", lapses="", redispatches=True),
]
_registries = [Registry("normops", device) for device in ("cuda", "cpu", "privateuse1")]
for _registry in _registries:
    for _override in _OVERRIDES:
        _registry.composite(_override)
