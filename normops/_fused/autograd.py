"""The autograd Function behind both options, InstanceNorm and `functional`.

Stock's derivatives would copy channels-last tensors and round the saved statistics to 16 bits.
Other calls keep them, because a Function takes longer on the host than even two Python kernels.
"""

from typing import Any

import torch
from torch import Tensor

from .._kernels.arguments import Scalars
from .._runtime import calls, gate
from .._runtime.cache import cached
from .._runtime.layout import Signatures
from .._runtime.run import Call
from .._stats import counters
from . import formula


def normalize(op: str, call: Call, tensors: tuple[Any, ...], scalars: Scalars) -> Tensor:
    """Run a `calls.forward` call that the gate has admitted, and count it under `op`."""
    x, weight, bias, running_mean, running_var, residual = tensors
    if torch.is_grad_enabled() and torch._C._any_requires_grad(x, weight, bias, residual):
        y = _apply(x, weight, bias, residual, (op, call, running_mean, running_var, scalars))
    else:
        y = call(tensors, scalars)[0]
    if running_mean is not None and not call.norm.pooled:
        # Stock's InstanceNorm marks its buffers as written; its BatchNorm does not.
        torch.autograd.graph.increment_version((running_mean, running_var))
    counters[op].forward += 1
    return y


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Tensor:
        op, call, running_mean, running_var, scalars = rest
        y, statistics, _ = call((x, weight, bias, running_mean, running_var, residual), scalars)
        ctx.rest = op, call, scalars
        if call.norm.activation is None:
            bias = residual = None  # only the activation's derivative reads them
        ctx.save_for_backward(x, weight, bias, residual, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        op, call, scalars = ctx.rest
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        passes_through = wanted[3] and call.norm.activation is None
        if passes_through:
            wanted = (*wanted[:3], False)
        if not any(wanted):
            gradients: Any = (None,) * 4
        elif torch.is_grad_enabled() or not gate.admits_tensors(dy):
            gradients = _by_formula(call, dy, saved, wanted, scalars)
        else:
            tensors = dy, *saved
            gradients = _backward_call(tensors, call, wanted)(tensors, scalars)
            counters[op].backward += 1
        return *gradients[:3], dy if passes_through else gradients[3], None


# Function.apply only adds checks for torch.func, which the gate has turned away already.
_apply = super(torch.autograd.Function, Normalize).apply
gate.hide_from_dynamo(Normalize.backward)


@cached
def _backward_call(tensors: Signatures, forward: Call, wanted: tuple[bool, ...]) -> Call:
    parameters = forward.signatures.get("weight"), forward.signatures.get("bias")
    strides = forward.signatures["out"].strides
    inputs = dict(zip(calls.SAVED[:-1], tensors, strict=True))
    return calls.backward(forward.norm, strides, wanted, parameters, **inputs)


def _by_formula(
    call: Call, dy: Tensor, saved: tuple[Any, ...], wanted: tuple[bool, ...], scalars: Any
) -> list[Tensor | None]:
    x, weight, bias, residual, statistics = saved
    mean, _, rstd = statistics[: call.signatures["mean"].shape[0]].chunk(3)
    if wanted[2] and bias is None:
        # It was not saved, because no gradient depends on its value.
        bias = mean.new_zeros(call.signatures["bias"].shape).requires_grad_()
    inputs = x, weight, bias, residual
    return formula.gradients(call.norm, dy, inputs, wanted, mean, rstd, scalars[0], scalars[2])
