"""What the autograd nodes of tiles and of ranks share: a norm whose moments come from elsewhere.

The first four inputs of such a node are those of `inputs`.
"""

from typing import Any

from torch import Tensor

from .. import _compat
from .._operands import Saves, Tensors
from .._runtime.signature import name_of
from . import route, step_formulas, steps
from .schemas import Call


def inputs(call: Call) -> tuple[Any, ...]:
    return call.tensors.x, call.tensors.weight, call.tensors.bias, call.tensors.residual


def forward(call: Call, **parts: Tensor) -> Tensors:
    """`parts` names the stack of `moments`, or that of each rank's `message`."""
    t, served = call.tensors._replace(**parts), route.serves(call.tensors.x)
    # The op does not declare its update of the buffers, so a compiler or a mode must not see that.
    if t.running_mean is None or (call.norm.pooled and not _compat.has_dispatch_mode()):
        return steps.normalize(call._replace(tensors=t), served)
    untracked = t._replace(running_mean=None, running_var=None)
    results = steps.normalize(call._replace(tensors=untracked), served)
    momentum = call.scalars.momentum
    step_formulas.update_running(t.running_mean, t.running_var, results.merged, momentum)
    return results


def save(ctx: Any, call: Call, results: Tensors, *others: Tensor) -> None:
    t, norm = call.tensors, call.norm
    y = results.out if norm.saves & Saves.Y else None
    recomputes = norm.activation is not None and y is None
    residual = t.residual if recomputes else None
    bias = t.bias if recomputes else None
    ctx.save_for_backward(t.x, t.weight, bias, residual, y, t.mask, results.mean, *others)
    ctx.call = Call(Tensors(), norm, call.scalars)
    ctx.dtypes = [v if v is None else name_of(v.dtype) for v in (t.bias, t.residual)]


def restore(ctx: Any, dy: Tensor) -> tuple[Call, list[Tensor]]:
    x, weight, bias, residual, y, mask, statistics, *others = ctx.saved_tensors
    tensors = Tensors(x, weight, bias, residual=residual, mask=mask, dy=dy, out=y, mean=statistics)
    return ctx.call._replace(tensors=tensors), others


def differentiably(call: Call, moments: Tensor) -> Call:
    """Replace the saved statistics, which have no history, for a second derivative."""
    statistics = step_formulas.statistics(moments, call.tensors.x, call.scalars.eps)
    return call._replace(tensors=call.tensors._replace(mean=statistics))


def sums(ctx: Any, call: Call, *more: str) -> tuple[Tensors, Call]:
    """Return the inputs' gradients other than dx, and `more`. Also return the call for `spread`."""
    t, norm, (_, weight, bias, residual) = call.tensors, call.norm, ctx.needs_input_grad[:4]
    bias_dtype, residual_dtype = ctx.dtypes
    # With a residual, dz takes the place of dy and of what the activation needs.
    keeps_dz = bool(norm.activation and (residual_dtype or t.out is not None))
    writes_dz = keeps_dz or (residual and t.mask is not None)
    wanted = [*more, *["dweight"] * weight, *["dbias"] * bias, *["dresidual"] * writes_dz]
    others = {
        "wanted": " ".join(wanted),
        "bias_dtype": bias_dtype,
        "residual_dtype": residual_dtype,
    }
    results = steps.sums(call._replace(others=others), route.serves(t.x))
    dz = results.dresidual if writes_dz else t.dy
    if keeps_dz:
        t, norm = (
            t._replace(dy=dz, bias=None, residual=None, out=None),
            norm._replace(activation=None),
        )
    return results._replace(dresidual=dz if residual else None), Call(t, norm, call.scalars)
