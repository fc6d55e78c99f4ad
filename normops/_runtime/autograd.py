"""The autograd node that a `Derivative` describes. `executor.cpp` has its twin.

Stock's derivatives would copy channels-last tensors and round the saved statistics to 16 bits.
Calls that need neither keep stock's nodes.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._planner.spec import ABSENT, Derivative


def attach(derivative: Any, values: Any) -> None:
    """Give the result, which is computed already, its node. `values` is indexed by slots."""
    for copy, source in derivative.copies:
        if values[source].requires_grad:
            values[copy] = _compat.with_history_of(values[source], values[copy])
    inputs = [values[slot] for slot in derivative.inputs]
    values[derivative.result] = _apply((derivative, values), *inputs)


class NormOps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Derivative, Any], *inputs: Tensor | None) -> Tensor:
        derivative, values = call
        ctx.save_for_backward(*[values[slot] for slot in derivative.saved])
        scalars = [0.0 if slot == ABSENT else values[slot] for slot in derivative.scalars]
        wanted = sum(needed << bit for bit, needed in enumerate(ctx.needs_input_grad[1:]))
        ctx.op, ctx.rest = derivative.op, (*scalars, *derivative.constants, wanted)
        return values[derivative.result]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.op is None:
            scaled = grad if ctx.rest[0] == 1 else grad * ctx.rest[0]
            return tuple(scaled if needed else None for needed in ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if torch.compiler.is_compiling():  # Compiled autograd cannot trace the context below.
            return None, *ctx.op(grad, *saved, *ctx.rest)
        with _compat.no_torch_function():
            return None, *ctx.op(grad, *saved, *ctx.rest)


_apply = _compat.fast_apply(NormOps)
_compat.hide_from_dynamo(NormOps.backward)
