"""`normops::norm` and `normops::norm_backward`: the kernels as ops that a compiler can hold.

An op cannot return None, so an output that is not wanted is an empty tensor. Inductor's disk cache
knows an op only by its name and arguments: a release that reshapes an output must change those too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import calls, gate, layout
from .._runtime.cache import cached
from .._runtime.layout import Signatures
from .._runtime.run import Call, Norm, accumulation_type
from .._stats import counters
from . import formula

_shortcuts = torch.library.Library("normops", "IMPL")


def _define(name: str, function: Callable[..., Any]) -> Any:
    """A custom op. A compiled graph's plain calls skip its wrappers, which take longer than it."""
    op = torch.library.custom_op(f"normops::{name}", function, mutates_args=())

    def shortcut(wrapped: Callable[..., Any], keyset: Any, *args: Any) -> Any:
        if torch.is_grad_enabled() or not gate.admits(keyset, args[0]):
            return wrapped(keyset, *args)
        return function(*args)

    gate.hide_from_dynamo(shortcut)
    for key in ("AutogradCPU", "AutogradCUDA"):
        wrapped = torch.library.get_kernel(f"normops::{name}", key).call_boxed
        _shortcuts.impl(name, functools.partial(shortcut, wrapped), key, with_keyset=True)
    return op


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    op: str,
    groups: int,
    activation: str | None,
    eps: float,
    negative_slope: float,
    tracks: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns y, mean and rstd, and with `tracks` this batch's terms for the running statistics.

    Running statistics that are passed in are frozen: they take the place of the input's.
    """
    tensors = x, weight, bias, residual, running_mean, running_var
    call = _forward_call(tensors, op, groups, activation, tracks, dtype)
    outputs = call(tensors, (eps, 0.0, negative_slope))
    counters[op].forward += 1
    return _filled(outputs, outputs[1])


norm = _define("norm", _norm)


@cached
def _forward_call(
    tensors: Signatures,
    op: str,
    groups: int,
    activation: str | None,
    tracks: bool,
    dtype: torch.dtype,
) -> Call:
    kind = Norm.of(op, groups, tensors[4] is None, activation)
    names = "x", "weight", "bias", "residual", "running_mean", "running_var"
    x, inputs = tensors[0], dict(zip(names, tensors, strict=True))
    wide = accumulation_type(x.dtype)
    mean, rstd = (calls.dense(shape, wide, x) for shape in _statistics_shapes(kind, x))
    term = calls.dense(x.shape[1:2], wide, x) if tracks else None
    out = x._replace(strides=layout.preserved(x), dtype=dtype)
    outputs = {"out": out, "mean": mean, "rstd": rstd, "running_mean": term, "running_var": term}
    return Call(kind, inputs, outputs)


def _statistics_shapes(kind: Norm, x: Any) -> list[tuple[int, ...]]:
    """Of mean and rstd. Where x is as precise as the mean, the mean comes in two parts."""
    sets = calls.sets_of(kind, x)
    return [(2, *sets) if x.dtype.itemsize > 2 and kind.source == "input" else sets, sets]


def _filled(outputs: Sequence[Tensor | None], like: Tensor) -> Any:
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in outputs])


@norm.register_fake
def _(x: Tensor, *args: Any) -> Any:
    running_mean, _, op, groups, activation, _, _, tracks, dtype = args[3:]
    shapes = _statistics_shapes(Norm.of(op, groups, running_mean is None, activation), x)
    shapes += [x.shape[1:2] if tracks else (0,)] * 2
    statistics = [x.new_empty(shape, dtype=accumulation_type(x.dtype)) for shape in shapes]
    return torch.empty_like(x, dtype=dtype), *statistics


def _norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    op: str,
    groups: int,
    training: bool,
    activation: str | None,
    negative_slope: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, weight, bias and residual."""
    tensors = dy, x, weight, bias, residual, mean, rstd
    call = _backward_call(tensors, (op, groups, training, activation), *wanted)
    gradients = call(tensors, (0.0, 0.0, negative_slope))
    counters[op].backward += 1
    return _filled(gradients, mean)


norm_backward = _define("norm_backward", _norm_backward)


@cached
def _backward_call(tensors: Signatures, layer: tuple[Any, ...], *wanted: bool) -> Call:
    kind = Norm.of(*layer)
    inputs = dict(zip(calls.SAVED, tensors, strict=True))
    return calls.backward(kind, layout.preserved(inputs["x"]), wanted, tensors[2:4], **inputs)


@norm_backward.register_fake
def _(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, residual: Any, mean: Tensor, *args: Any
) -> Any:
    gradients = (
        torch.empty_like(x),
        None if weight is None else weight.new_empty(weight.shape),
        None if bias is None else bias.new_empty(bias.shape),
        None if residual is None else torch.empty_like(x, dtype=residual.dtype),
    )
    wanted = [t if want else None for t, want in zip(gradients, args[-1], strict=True)]
    return _filled(wanted, mean)


def laid_out_like(x: Tensor, tensor: Tensor) -> Tensor:
    """Traced, so that a compiler can have the tensor's producer write this layout at no cost."""
    if tensor.stride() == x.stride():
        return tensor
    return torch.empty_like(x, dtype=tensor.dtype).copy_(tensor)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, running_mean, _, op, groups, activation, eps, slope = inputs[:11]
    ctx.rest = op, groups, running_mean is None, activation, eps, slope
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, bias, residual if activation else None, *output[1:3])


def _differentiate(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    op, groups, training, activation, eps, slope = ctx.rest
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
    passes_through = wanted[3] and activation is None
    wanted[3] &= not passes_through
    gradients: list[Any] = [None] * 4
    if any(wanted) and torch.is_grad_enabled():
        kind = Norm.of(op, groups, training, activation)
        gradients = formula.gradients(kind, dy, saved[:4], wanted, saved[4], saved[5], eps, slope)
    elif any(wanted):
        found = norm_backward(
            laid_out_like(saved[0], dy), *saved, op, groups, training, activation, slope, wanted
        )
        gradients = [t if want else None for t, want in zip(found, wanted, strict=True)]
    return *gradients[:3], dy if passes_through else gradients[3], *[None] * 9


norm.register_autograd(_differentiate, setup_context=_save)
