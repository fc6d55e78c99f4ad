"""Share moments between the ranks of `torch.distributed`, with one collective each way.

A group is known by its name here, which a graph can hold. SyncBatchNorm sends the same messages as
stock's does, so a rank that runs stock's code can work with ranks that do not.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._operands import Tensors
from . import given, route, steps
from .schemas import Call

SYNC = "sync_batch_norm"


def normalize(call: Call, group: str) -> Tensor:
    return _Normalize.apply(*given.inputs(call), call, group)[0]


def gather(own: Tensor, group: str) -> Tensor:
    """Stack the tensors of all ranks, in the same order on each."""
    return _Gather.apply(own, group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _compat.all_gather(own, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group)[_compat.group_named(ctx.group).rank()], None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _compat.all_reduce(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None


class _Normalize(torch.autograd.Function):
    """The moments of the whole are a second result, through which a second derivative returns."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        x, *_, call, ctx.group = args
        local = call.norm._replace(source="input", activation=None, dtype=None, per_sample=False)
        local = Call(Tensors(x, mask=call.tensors.mask), local, call.scalars)
        if call.norm.name == SYNC:
            own = steps.announce(local, route.serves(x)).message
            results = given.forward(call, message=_compat.all_gather(own, ctx.group))
        else:
            own = steps.measure(local, route.serves(x)).merged
            results = given.forward(call, moments=_compat.all_gather(own, ctx.group))
        given.save(ctx, call, results, results.merged)
        ctx.set_materialize_grads(False)
        return results.out, results.merged

    @staticmethod
    def backward(ctx: Any, dy: Any, dwhole: Any) -> tuple[Tensor | None, ...]:
        call, (whole,) = given.restore(ctx, dy)
        if dy is None:
            call = call._replace(tensors=call.tensors._replace(dy=torch.zeros_like(call.tensors.x)))
        reduce = _compat.all_reduce
        if torch.is_grad_enabled():
            call, reduce = given.differentiably(call, whole), _AllReduce.apply
        # Stock has no second derivative, so a rank that takes one runs this code.
        as_stock = call.norm.name == SYNC and dwhole is None
        results, rest = given.sums(ctx, call, "message" if as_stock else "dmoments")
        dx, t = None, rest.tensors._replace(moments=whole)
        if ctx.needs_input_grad[0]:
            if as_stock:
                t = t._replace(message=reduce(results.message, ctx.group))
            else:
                own = results.dmoments if dwhole is None else results.dmoments + dwhole[1:]
                t = t._replace(dmoments=reduce(own, ctx.group))
            dx = steps.spread(rest._replace(tensors=t), route.serves(t.x)).out
        return dx, results.dweight, results.dbias, results.dresidual, None, None
