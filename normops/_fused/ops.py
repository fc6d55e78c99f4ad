"""The kernels of our ops. A plain call replays a plan. The functions here serve all other calls."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars, Tensors
from .._planner.spec import Norm, Spec
from .._runtime import autograd, gate, support
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import describe, name_of
from .._runtime.validation import Declined
from . import formula, schemas, spec, stock

Maybe = Tensor | None


def kernels_take(norm: Norm, tensors: Tensors, dtype: str | None = None) -> bool:
    """For the fake tensors of a graph."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # slow to import

    present = [t for t in tensors if t is not None]
    if not all(map(_compat.is_traced, present)) or has_free_unbacked_symbols(present):
        return False
    try:
        spec.check_functional(
            norm, Tensors(*(t if t is None else describe(t) for t in tensors)), dtype
        )
    except Declined:
        return False
    if reason := support.obstacle(tensors.x.device):
        support.warn_once(reason)
    return reason is None


def _without_mutation(norm: Norm, tensors: Tensors, scalars: Scalars, dtype: str | None) -> Tensor:
    """`schemas.fused_norm` as `schemas.forward`, and an update of the buffers in stock ops."""
    buffers = [tensors.running_mean, tensors.running_var]
    tracks = norm.source == "input" and buffers[0] is not None
    y, _, *terms = schemas.forward(
        tensors.x, tensors.weight, tensors.bias, *([None, None] if tracks else buffers),
        tensors.residual, norm.name, norm.groups or 0, tracks, scalars.eps, norm.activation,
        scalars.negative_slope, dtype,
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


def _fused_norm(*args: Any) -> Tensor:
    input, weight, bias, running_mean, running_var, residual = args[:6]
    norm, groups, training, momentum, eps, activation, negative_slope, dtype = args[6:]
    if _compat.in_torch_compile() and gate.can_hold_op(args):
        kind = spec.norm_of(norm, groups, training, activation, weight, bias)
        tensors = Tensors(input, residual, None, weight, bias, running_mean, running_var)
        if kernels_take(kind, tensors, dtype):
            return _without_mutation(kind, tensors, Scalars(eps, momentum, negative_slope), dtype)
    return stock.like_the_kernels(*args)


def forward_by_formula(*args: Any) -> Any:
    input, weight, bias, running_mean = args[:4]
    norm, groups, tracks, eps, activation, negative_slope, dtype = args[6:]
    kind = spec.norm_of(norm, groups, running_mean is None, activation, weight, bias)
    result_type = getattr(torch, dtype) if dtype else input.dtype
    with _without_autocast(input):
        return formula.forward(kind, args[:6], tracks, eps, negative_slope, result_type)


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
        y, statistics, *terms = schemas.forward(*args)
    input, weight, bias, running_mean, _, residual = args[:6]
    norm, groups, _, _, activation, negative_slope, _ = args[6:]
    if torch.is_grad_enabled() and _compat.any_requires_grad(input, weight, bias, residual):
        masks = activation == "relu" and residual is not None and _compat.is_traced(y)
        activation = None if masks else activation
        kind = spec.norm_of(norm, groups, running_mean is None, activation, weight, bias)
        tensors = Tensors(input, residual, None, weight, bias, mean=statistics, out=y)
        values: Any = tensors._asdict() | {None: None, "negative_slope": negative_slope}
        derivative = spec.derivative(kind, None if bias is None else name_of(bias.dtype))
        y = autograd.attach(derivative, values, "out")
        y = _ReluMask.apply(y) if masks else y
    return y, statistics, *terms


def _forward_fake(*args: Any) -> Any:
    input, running_mean = args[0], args[3]
    norm, groups, tracks, _, _, _, dtype = args[6:]
    wide = torch.promote_types(input.dtype, torch.float32)
    shape = spec.statistics_shape(Norm.of(norm, groups, running_mean is None), input.shape)
    terms = [input.new_empty(input.shape[1], dtype=wide) if tracks else None for _ in range(2)]
    y = torch.empty_like(input, dtype=getattr(torch, dtype) if dtype else input.dtype)
    return y, input.new_empty(shape, dtype=wide), *terms


def backward_by_formula(*args: Any) -> Any:
    input, weight, _, residual = args[1:5]
    negative_slope, norm, groups, training, activation, per_sample, bias_dtype = args[6:13]
    kind = Norm.of(norm, groups, training, activation)._replace(per_sample=per_sample)
    with _without_autocast(input):
        dx, dweight, dbias, dresidual = formula.backward(kind, args[:6], negative_slope, args[13:])
    if dx is not None:
        dx = formula.laid_out_like(input, dx.to(input.dtype))
    if dweight is not None:
        dweight = dweight.to(weight.dtype)
    if dbias is not None and bias_dtype:
        dbias = dbias.to(getattr(torch, bias_dtype))
    if dresidual is not None and residual is not None:
        dresidual = formula.laid_out_like(input, dresidual.to(residual.dtype))
    return dx, dweight, dbias, dresidual


def _backward_with_autograd(grad: Tensor, input: Tensor, *args: Any) -> Any:
    tensors = grad, input, *args[:4]
    differentiated = torch.is_grad_enabled() and _compat.any_requires_grad(*tensors)
    if differentiated or not gate.can_hold_op(tensors):
        return backward_by_formula(grad, input, *args)
    # In a graph an op must not return its own argument, as a plan does for a plain residual.
    activation, residual_grad = args[8], args[-1]
    passes_through = residual_grad and activation is None
    with _compat.below_autograd():
        *gradients, dresidual = schemas.backward(
            grad, input, *args[:-1], residual_grad and not passes_through
        )
    return *gradients, grad if passes_through else dresidual


def _backward_fake(*args: Any) -> Any:
    input, weight, _, residual, statistics = args[1:6]
    per_sample, bias_dtype, input_grad, weight_grad, bias_grad, residual_grad = args[11:]
    shape = input.shape[0 if per_sample else 1 : 2]
    bias_type = getattr(torch, bias_dtype) if bias_dtype else statistics.dtype
    return (
        torch.empty_like(input) if input_grad else None,
        weight.new_empty(shape) if weight_grad else None,
        input.new_empty(shape, dtype=bias_type) if bias_grad else None,
        torch.empty_like(input, dtype=residual.dtype) if residual_grad else None,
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
implement(schemas.fused_norm, stock.like_the_kernels, *TRANSFORMS)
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
