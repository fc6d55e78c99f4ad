"""The op `normops::gather`, which runs a recipe of stock ops in as few passes as it can.

Each result is a new tensor, whose layout the recipe gives. Its derivative is that of the stock ops.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._activations import activate
from .._planner import layout
from .._planner.gather import passes, recipe
from .._planner.gather.pieces import Unmappable
from .._planner.gather.recipe import MAX_INPUTS, MAX_OUTPUTS
from .._planner.gather.spellings import FORMULAS
from .._planner.spec import Norm
from .._runtime import gate
from .._runtime.validation import Declined
from . import formula, schemas

# The executors number flat arguments, so the tensors do not come as a list.
_ARGUMENTS = {"x": "Tensor", "sizes": "SymInt[]", "recipe": "str"}
_ARGUMENTS |= {f"x{number}=None": "Tensor?" for number in range(1, MAX_INPUTS)}
op = schemas.Op("gather", _ARGUMENTS, MAX_OUTPUTS, torch.Tag.flexible_layout).op


def normalize_channels(x: Tensor, form: Any, eps: float) -> Tensor:
    return formula.normalized(Norm("channel_norm", form=form), x, eps)


def _interpolate(x: Tensor, size: Any, scale_factor: Any, mode: str) -> Tensor:
    return F.interpolate(x.contiguous(), size, scale_factor, mode)


STOCK: dict[str, Any] = FORMULAS | {
    "activate": activate,
    "cast": lambda x, dtype=None: x,  # Each call's result is cast anyway.
    "interpolate": _interpolate,
    "normalize_channels": normalize_channels,
    "pad": F.pad,
}


def in_stock_ops(x: Tensor, sizes: list[int], text: str, *others: Tensor) -> tuple[Any, ...]:
    """This serves fake tensors, modes that watch ops, and sizes that no index map fits."""
    steps, results = recipe.parse(text), list[Any]([None] * MAX_OUTPUTS)
    values = [x, *others][: steps.inputs]
    with formula.no_autocast(x.device.type):
        for call in steps.calls:
            function = STOCK.get(call.name) or getattr(Tensor, call.name, None)
            args, kwargs = recipe.bind(call, values.__getitem__, sizes)
            value = (function or getattr(torch, call.name))(*args, **kwargs)
            is_tensor = isinstance(value, Tensor)
            values.append(value.to(getattr(torch, call.dtype)) if is_tensor else value)
    for place, (index, order) in enumerate(steps.outputs):
        value = values[index]
        strides = layout.strides_in(tuple(order), value.shape)
        results[place] = value.new_empty_strided(value.shape, strides).copy_(value)
    return tuple(results)


def with_autograd(*args: Any) -> Any:
    differentiated = torch.is_grad_enabled() and _compat.any_requires_grad(*args)
    if differentiated or not gate.can_hold_op(args):
        return in_stock_ops(*args)
    with _compat.below_autograd():
        return op(*args)


def spec(x: Any, sizes: Any, text: str, *others: Any) -> passes.Gather:
    inputs = [x, *filter(None, others)]
    if any(each.aligned is None for each in inputs):
        raise Declined("empty" if any(0 in each.shape for each in inputs) else "tensor")
    try:
        return passes.gather(text, inputs, sizes, len(_ARGUMENTS))
    except Unmappable:
        raise Declined("map") from None
