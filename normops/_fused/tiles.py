"""The autograd nodes of a tile's moments, and of a norm on given moments.

x gets one gradient through the norm and one through its moments. To write both and add them would
take five more transfers. So the moments' node has a *stand-in* for x among its results. A norm
that finds it sends dy there, and the moments' node writes the whole of dx in one pass.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._operands import Tensors
from . import given, route, steps
from .schemas import Call

KEY = "normops"  # in the metadata of a mean's node, which has the sources by the `id` of their x


@dataclass
class Source:
    """This is a tensor whose moments were taken, as it was then."""

    x: Any  # a weak reference
    version: int
    mask: Tensor | None  # as the caller gave it
    sets: tuple[int, ...]
    stand_in: Tensor | None  # Only one norm may take it, because two dys must not be added.
    handover: list[Call]  # That norm's backward leaves its small tensors here.


def measure(call: Call, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    x, handover = call.tensors.x, list[Call]()
    count, mean, var, stand_in = _Measure.apply(x, call, handover)
    if mean.requires_grad and not x.is_inference():
        mean = mean.view_as(mean)  # The stand-in's own node would keep itself alive through it.
        source = Source(weakref.ref(x), _compat.version_of(x), mask, mean.shape, stand_in, handover)
        mean.grad_fn.metadata[KEY] = {id(x): source}
    return count, mean, var


def _sources(mean: Tensor) -> dict[int, Source]:
    return mean.grad_fn.metadata.get(KEY, {}) if mean.grad_fn else {}  # type: ignore[attr-defined]


def inherit(mean: Tensor, parts: list[Tensor]) -> None:
    if mean.grad_fn:
        sources = {key: source for part in parts for key, source in _sources(part).items()}
        mean.grad_fn.metadata[KEY] = sources  # type: ignore[index]


def normalize(call: Call, moments: Any, mask: Tensor | None) -> Tensor:
    """`mask` is the caller's own, by which a source is known."""
    x, stand_in, handover = call.tensors.x, None, None
    source = _sources(moments.mean).get(id(x)) if torch.is_grad_enabled() else None
    is_same = source and source.x() is x and source.version == _compat.version_of(x)
    if source and is_same and source.mask is mask and source.sets == call.norm.sets(x.shape):
        stand_in, source.stand_in, handover = source.stand_in, None, source.handover
    fields = [each.expand(call.norm.sets(x.shape)) for each in moments]
    return _Normalize.apply(*given.inputs(call), *fields, stand_in, call, handover)


def stacked(rows: list[Tensor]) -> Tensor:
    """These are usually the rows of one tensor already, and a view of that spares a launch."""
    first = rows[0]
    if torch.is_grad_enabled() or not all(type(t) is Tensor and steps.is_opaque([t]) for t in rows):
        return torch.stack(rows)
    if all(
        t.is_contiguous()
        and _compat.storage_id(t) == _compat.storage_id(first)
        and t.storage_offset() == first.storage_offset() + place * first.numel()
        for place, t in enumerate(rows)
    ):
        return first.as_strided((len(rows), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(rows)


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, handover: list[Call]) -> tuple[Tensor, ...]:
        results = steps.measure(call, True)
        count, mean, var = results.merged.unbind()
        ctx.mark_non_differentiable(count)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, call.tensors.mask, results.mean, results.merged, mean)
        norm = call.norm._replace(source="moments")
        ctx.call, ctx.handover = Call(Tensors(), norm, call.scalars), handover
        return count, mean, var, x.new_empty_strided(x.shape, [0] * x.dim())

    @staticmethod
    def backward(ctx: Any, _: None, dmean: Any, dvar: Any, dy: Any) -> tuple[Tensor, None, None]:
        x, mask, statistics, own, mean = ctx.saved_tensors
        if torch.is_grad_enabled():  # Only this mean has a history.
            own = torch.stack([own[0], mean, own[2]])
        call = ctx.call._replace(tensors=Tensors(mean=statistics))
        call = call if dy is None else ctx.handover[0]
        dmoments = stacked([torch.zeros_like(mean) if g is None else g for g in (dmean, dvar)])
        tensors = call.tensors._replace(x=x, mask=mask, dy=dy, moments=own, dmoments=dmoments)
        return steps.spread(call._replace(tensors=tensors), route.serves(x)).out, None, None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *_, count, mean, var, stand_in, call, handover = args
        results = given.forward(call, moments=stacked([count, mean, var])[None])
        given.save(ctx, call, results, count, mean, var)
        ctx.handover = None if stand_in is None else handover
        return results.out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        call, moments = given.restore(ctx, dy)
        if torch.is_grad_enabled():
            call = given.differentiably(call, torch.stack(moments))
        hands_over = ctx.handover is not None and not torch.is_grad_enabled()
        writes_dx = ctx.needs_input_grad[0] and not hands_over
        results, rest = given.sums(ctx, call, "dmoments", *["out"] * writes_dx)
        if hands_over:
            # An optimizer may change the parameters as soon as their gradients are complete.
            t, recomputes = rest.tensors, rest.norm.activation is not None
            vectors = [
                v if v is None else v.clone() for v in (t.weight, t.bias if recomputes else None)
            ]
            ctx.handover[:] = [rest._replace(tensors=Tensors(None, *vectors, mean=t.mean))]
        gradients = results.out, results.dweight, results.dbias, results.dresidual
        dz = rest.tensors.dy if hands_over else None
        return *gradients, None, *results.dmoments.unbind(), dz, None, None
