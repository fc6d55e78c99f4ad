"""The kernel's steps as ops of their own, so that other tiles or ranks can come between them.

    measure      reduce, merge     x to its moments
    announce     reduce, merge     x to SyncBatchNorm's message
    merge        merge             the moments of parts to those of the whole
    normalize    merge, apply      x and the moments or the messages of parts to y
    sums         reduce, merge     dy to the gradients of the parameters and of the moments
    spread       merge, apply      dy and the gradient of x's own moments to dx

None has a derivative. Each has a formula in stock ops, which has one. `_kernels/moments.py` has the
formats of the moments and of the messages.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import FULL_SIZE, Tensors
from .._planner import layout
from .._planner.spec import Norm, Signature, Spec, accumulation_type
from .._runtime import gate, support
from .._runtime.router import Override
from .._runtime.signature import describe, preserved
from .._runtime.validation import Declined, require, validate
from . import schemas, spec, step_formulas
from .schemas import Call

GRADIENTS = "out", "dweight", "dbias", "dresidual", "dmoments", "message"


class Step:
    """A step maps a call to the tensors that it `returns`, of which some may be None."""

    def __init__(
        self, describe: Callable[[Call], Spec], tensors: str, returns: tuple[str, ...],
        others: dict[str, str] | None = None,
    ) -> None:  # fmt: skip
        name, self.returns = describe.__name__.lstrip("_"), returns
        arguments = {"x": "Tensor"} | dict.fromkeys(tensors.split(), "Tensor?")
        arguments |= dict.fromkeys(Scalars._fields, "float") | schemas.OPTIONS | (others or {})
        self.op = schemas.Op(name, arguments, len(returns), torch.Tag.flexible_layout)
        self.describe, self.formula = describe, getattr(step_formulas, name)
        direction = "backward" if "dy" in arguments else "forward"
        self.override = Override(self.op.op, self._spec, None, direction)
        schemas.library.impl(self.op.op, torch.library.fallthrough_kernel, "Autograd")
        schemas.implement(self.op.op, self._in_stock_ops, "CompositeExplicitAutograd")
        schemas.implement(self.op.op, self._fake, "Meta")

    def __call__(self, call: Call, served: bool) -> Tensors:
        """`served` says whether the kernels run on the device."""
        if not (served and can_run([each for each in call.tensors if each is not None])):
            return self.formula(call)
        results = self.op(call)
        results = results if type(results) is tuple else (results,)
        return Tensors(**dict(zip(self.returns, results, strict=True)))

    def _spec(self, *args: Any) -> Spec:
        return self.describe(self.op.parse(args))._replace(returns=self.returns)

    def _results(self, tensors: list[Any]) -> Any:
        return tuple(tensors) if self.returns[1:] else tensors[0]

    def _in_stock_ops(self, *args: Any) -> Any:
        results = self.formula(self.op.parse(args))
        return self._results([getattr(results, name) for name in self.returns])

    def _fake(self, *args: Any) -> Any:
        # Strides play no part here, and symbolic ones could not be sorted.
        x = args[0]
        given = [describe(a)._replace(strides=()) if isinstance(a, Tensor) else a for a in args]
        try:
            outputs = self._spec(*given).outputs
        except Declined:
            return self._in_stock_ops(*args)

        def empty(name: str, like: Signature) -> Tensor:
            dtype = getattr(torch, like.dtype)
            if name in FULL_SIZE:
                return torch.empty_like(x, dtype=dtype)
            return x.new_empty(like.shape, dtype=dtype)

        likes = [(name, getattr(outputs, name)) for name in self.returns]
        return self._results([like and empty(name, like) for name, like in likes])


def is_opaque(tensors: list[Tensor]) -> bool:
    """Return whether no exporter, transform or subclass must see the arithmetic."""
    if _compat.is_exporting() or torch.jit.is_tracing() or _compat.transforms_are_active():
        return False
    return not torch.overrides.has_torch_function(tensors) and gate.can_hold_op(tensors)


def can_run(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled() and _compat.any_requires_grad(*tensors):
        return False
    return is_opaque(tensors) and not support.obstacle(tensors[0].device)


def _exact(*shape: int) -> Signature:
    return layout.dense(shape, "float64")


def _like(x: Signature, dtype: str | None = None) -> Signature:
    return Signature(x.shape, x.strides and preserved(x), dtype or x.dtype)


def _forward(call: Call, outputs: Tensors, running: Any = None) -> Spec:
    return Spec(call.norm, "forward", call.tensors, outputs, (), call.scalars, "packed", running)


def _measure(call: Call) -> Spec:
    x, norm = call.tensors.x, call.norm
    validate(norm, call.tensors)
    outputs = Tensors(merged=_exact(3, *norm.sets(x.shape)), mean=spec.statistics(norm, x))
    return _forward(call, outputs)


def _announce(call: Call) -> Spec:
    x = call.tensors.x
    validate(call.norm, call.tensors)
    message = layout.dense([2 * x.shape[1] + 1], accumulation_type(x.dtype))
    return _forward(call, Tensors(message=message))


def _merge(call: Call) -> Spec:
    parts = call.tensors.x
    require(parts.dtype == "float64" and 0 not in parts.shape)
    # This x has no slot. It only tells the planner the number of sets.
    sets = parts.shape[2:] if parts.shape[3:] else (1, *parts.shape[2:])
    inputs = Tensors(_exact(*sets), moments=parts)
    outputs = Tensors(merged=_exact(*parts.shape[1:]))
    return Spec(call.norm, "forward", inputs, outputs, (), call.scalars, "shared")


def _normalize(call: Call) -> Spec:
    tensors, norm, x = call.tensors, call.norm, call.tensors.x
    validate(norm, tensors)
    require(norm.pooled or not tensors.running_mean)
    outputs = Tensors(
        out=_like(x, norm.dtype),
        mean=spec.statistics(norm, x),
        merged=_exact(3, *norm.sets(x.shape)),
    )
    return _forward(call, outputs, tensors.running_mean and "update")


def _backward(call: Call, outputs: Tensors) -> Spec:
    """y stands in the residual's place, and only its sign is read."""
    tensors = call.tensors
    validate(call.norm, tensors)
    inputs = tensors._replace(residual=tensors.out or tensors.residual, out=None)
    from_output = tensors.out is not None
    return Spec(
        call.norm, "backward", inputs, outputs, (), call.scalars, "packed", from_output=from_output
    )


def _sums(call: Call) -> Spec:
    x, weight = call.tensors[:2]
    sets, affine = call.norm.sets(x.shape), x.shape[0 if call.norm.per_sample else 1 : 2]
    outputs = {
        "out": _like(x),
        "dweight": weight and layout.dense(affine, weight.dtype),
        "dbias": layout.dense(affine, call.others["bias_dtype"]),
        "dresidual": _like(x, call.others["residual_dtype"]),
        "dmoments": _exact(2, *sets),
        "message": layout.dense([2 * x.shape[1]], call.tensors.mean.dtype),
    }
    return _backward(call, Tensors(**{n: outputs[n] for n in call.others["wanted"].split()}))


def _spread(call: Call) -> Spec:
    return _backward(call, Tensors(out=_like(call.tensors.x)))


def norm_of(name: str, groups: int, activation: str | None = None) -> Norm:
    return Norm(name, groups if name == "group_norm" else 0, "moments", activation=activation)


_SAVED = "dy weight bias residual out mask mean"
measure = Step(_measure, "mask", ("merged", "mean"))
announce = Step(_announce, "", ("message",))
merge = Step(_merge, "", ("merged",))
normalize = Step(
    _normalize,
    "weight bias running_mean running_var residual mask moments message",
    ("out", "mean", "merged"),
)
sums = Step(_sums, _SAVED, GRADIENTS, dict.fromkeys(schemas.DTYPES, "str?") | {"wanted": "str"})
spread = Step(_spread, f"{_SAVED} moments dmoments message", ("out",))
OVERRIDES = [each.override for each in (measure, announce, merge, normalize, sums, spread)]
