"""Register the kernels of our ops. A plain call replays a plan, and all others come here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import COPYABLE, DIFFERENTIABLE, Saves, Shape, Tensors, copy_bit
from .._planner.spec import Maybe, Spec
from .._runtime import autograd, gate, support
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import describe
from .._runtime.validation import Declined
from . import formula, gather, schemas, spec, steps, stock
from .schemas import Call, implement


def kernels_take(call: Call) -> bool:
    """Return whether the kernels will take a call that has the fake tensors of a graph."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # slow to import

    present = [each for each in call.tensors if each is not None]
    if not all(map(_compat.is_traced, present)) or has_free_unbacked_symbols(present):
        return False
    try:
        spec.check_functional(_described(call))
    except Declined:
        return False
    if reason := support.obstacle(call.tensors.x.device):
        support.warn_once(reason)
    return reason is None


def _described(call: Call) -> Call:
    return call._replace(tensors=Tensors(*(t if t is None else describe(t) for t in call.tensors)))


def _without_mutation(call: Call) -> tuple[Tensor, Tensor | None]:
    """Run `summed_norm` as the op `forward`, and update the buffers in stock ops."""
    tensors, norm, momentum = call.tensors, call.norm, call.scalars.momentum
    for name in (each.name for each in COPYABLE):
        if norm.saves & copy_bit(name) and (vector := getattr(tensors, name)) is not None:
            tensors = tensors._replace(**{name: vector.clone()})
        norm = norm._replace(saves=norm.saves & ~copy_bit(name))
    buffers = [tensors.running_mean, tensors.running_var]
    if tracks := norm.source == "input" and buffers[0] is not None:
        tensors = tensors._replace(running_mean=None, running_var=None)
    others = {"tracks": tracks, "applies": True}
    y, total, _, _, *terms = schemas.forward(Call(tensors, norm, call.scalars, others))
    if tracks:
        pairs = zip(buffers, terms, strict=True)
        count = None if tensors.mask is None else tensors.mask.sum()
        updated = [formula.blended(old, new, momentum, count) for old, new in pairs]
        _compat.foreach_copy(buffers, updated)  # A compiler then updates both in one launch.
    return y, total


def under_mode(wanted: Spec, args: Sequence[Any]) -> Any:
    """Compute a differentiable spec in ops that a dispatch mode can watch, cache or replay.

    They save what the plan would, so a checkpoint may recompute under other modes than it ran with.
    """
    tensors = Tensors(*(like and args[like.slot] for like in wanted.inputs))
    if wanted.relayout or wanted.spared_by:
        memory_format = getattr(torch, wanted.relayout or "contiguous_format")
        tensors = tensors._replace(x=Tensor.contiguous(tensors.x, memory_format=memory_format))
    if wanted.running and not wanted.bumps_versions:
        mean, var = tensors.running_mean.data, tensors.running_var.data
        tensors = tensors._replace(running_mean=mean, running_var=var)
    scalars = Scalars(*(args[each.slot] if each else 0.0 for each in wanted.scalars))
    y, total = _without_mutation(Call(tensors, wanted.norm, scalars))
    out = wanted.outputs.out
    y = y if y.stride() == out.strides else y.as_strided(out.shape, out.strides)
    return (y, total) if "total" in wanted.returns else y


def _summed_norm(*args: Any) -> tuple[Tensor, Tensor | None]:
    call = schemas.fused_norm.parse(args)
    if _compat.in_torch_compile() and gate.can_hold_op(args) and kernels_take(call):
        # A bit mask depends on x's layout, which a compiler may change.
        saves = call.norm.saves & ~int(Saves.SIGNS)
        return _without_mutation(call._replace(norm=call.norm._replace(saves=saves)))
    return stock.with_total(call)


class _ReluMask(torch.autograd.Function):
    """The derivative of a ReLU that the kernel has applied already, for a compiler.

    The kernel would need the residual to recompute the mask. A compiler takes the mask from y,
    which the next layer saves anyway, and applies it while it sums y's gradients.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y <= 0)
        return y.clone()  # A compiler removes the copy. A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0], 0, grad)


def _forward_with_autograd(*args: Any) -> Any:
    call = schemas.forward.parse(args)
    if not gate.can_hold_op(args):
        return formula.forward(call)
    with _compat.below_autograd():
        y, total, statistics, signs, *terms = schemas.forward.op(*args)
    if y is not None and torch.is_grad_enabled() and _compat.any_requires_grad(*args):
        norm, tensors = call.norm, call.tensors._replace(mean=statistics, signs=signs)
        masks = norm.activation == "relu" and tensors.residual is not None and _compat.is_traced(y)
        norm = norm._replace(activation=None) if masks else norm
        values = tensors._asdict() | call.scalars._asdict() | {None: None, "out": y, "total": total}
        for node in spec.derivatives(norm, _described(call).tensors, signs is not None):
            autograd.attach(node, values)
        y, total = _ReluMask.apply(values["out"]) if masks else values["out"], values["total"]
    return y, total, statistics, signs, *terms


def _empty(x: Tensor, like: Maybe) -> Tensor | None:
    return like and x.new_empty(like.shape, dtype=getattr(torch, like.dtype))  # type: ignore[return-value]


def _forward_fake(*args: Any) -> Any:
    call = schemas.forward.parse(args)
    x, norm = call.tensors.x, call.norm
    statistics = _empty(x, packed := spec.statistics(norm, describe(x)))
    term = packed._replace(shape=x.shape[1:2]) if call.others["tracks"] else None
    y = torch.empty_like(x, dtype=formula.dtype_of(norm.dtype, x))
    total = torch.empty_like(x) if schemas.has_total(call.tensors) else None
    rest = (_empty(x, like) for like in (spec.signs(norm, describe(x)), term, term))
    return y if call.others["applies"] else None, total, statistics, *rest


def _backward_with_autograd(*args: Any) -> Any:
    call = schemas.backward.parse(args)
    differentiated = torch.is_grad_enabled() and _compat.any_requires_grad(*args)
    if differentiated or not gate.can_hold_op(args):
        return formula.backward(call)
    # In a graph, an op must not return its own argument or one tensor twice, as a plan does.
    fields = spec.gradient_fields(call)
    owners = [each.gradient for each in DIFFERENTIABLE]
    wanted = sum(1 << owners.index(field) for field in set(fields.values()) - {"dy"})
    with _compat.below_autograd():
        results = schemas.backward(call._replace(others={**call.others, "wanted": wanted}))
    made = {field: results[owners.index(field)] for field in owners} | {"dy": call.tensors.dy}
    return tuple(made.get(fields.get(each.name)) for each in DIFFERENTIABLE)


def _backward_fake(*args: Any) -> Any:
    call = spec.with_stand_ins(schemas.backward.parse(args))
    x, described = call.tensors.x, spec.gradients(_described(call))
    return tuple(
        torch.empty_like(x, dtype=getattr(torch, like.dtype))
        if like and (each.gradient == "out" or each.shape is Shape.FULL)
        else _empty(x, like)
        for each in DIFFERENTIABLE
        for like in [described.get(each.name)]
    )


def _implement_with(op: schemas.Op, function: Callable[[Call], Any], *keys: str) -> None:
    implement(op.op, lambda *args: function(op.parse(args)), *keys)


# These are the keys of torch.func's transforms, and of the vmap that batched gradients use.
TRANSFORMS = "FuncTorchDynamicLayerFrontMode", "Batched"

implement(schemas.fused_norm.op, lambda *args: _summed_norm(*args)[0], "CompositeImplicitAutograd")
implement(schemas.summed_norm.op, _summed_norm, "CompositeImplicitAutograd")
implement(schemas.forward.op, _forward_with_autograd, "Autograd")
implement(schemas.forward.op, _forward_fake, "Meta")
implement(schemas.backward.op, _backward_with_autograd, "Autograd")
implement(schemas.backward.op, _backward_fake, "Meta")
_implement_with(schemas.fused_norm, stock.like_the_kernels, *TRANSFORMS)
_implement_with(schemas.summed_norm, stock.with_total, *TRANSFORMS)
_implement_with(schemas.forward, formula.forward, "CompositeExplicitAutograd", *TRANSFORMS)
_implement_with(schemas.backward, formula.backward, "CompositeExplicitAutograd", *TRANSFORMS)

implement(gather.op, gather.with_autograd, "Autograd")
implement(gather.op, gather.in_stock_ops, "Meta", "CompositeExplicitAutograd", *TRANSFORMS)

_OVERRIDES = [
    Override(gather.op, gather.spec, "gather", lapses="", redispatches=True),
    Override(
        schemas.summed_norm.op, spec.summed_norm, None, lapses="fusion", under_mode=under_mode
    ),
    Override(schemas.fused_norm.op, spec.fused_norm, None, lapses="fusion", under_mode=under_mode),
    Override(schemas.forward.op, spec.forward, None, lapses="", redispatches=True),
    Override(schemas.backward.op, spec.backward, None, "backward", lapses="", redispatches=True),
]
OVERRIDES = {override.op: override for override in _OVERRIDES}
_registries: list[Registry] = []


def register() -> None:
    _registries.extend(Registry("normops", device) for device in ("cuda", "cpu", "privateuse1"))
    for registry in _registries:
        for override in _OVERRIDES:
            registry.composite(override)
        for override in steps.OVERRIDES:
            registry.leaf(override)


def unregister() -> None:
    while _registries:
        _registries.pop().close()
