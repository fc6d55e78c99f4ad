"""`native_batch_norm`, its backward, and the redirects from cuDNN's and MIOpen's ops."""

import functools
from typing import Any

import torch

from .._runtime import calls, gate, layout
from .._runtime.cache import cached
from .._runtime.layout import Signature, Signatures, Strides
from .._runtime.run import Call, Norm, accumulation_type
from .._stats import count_fallback, counters
from .registry import Kernel, Registry

OP = "batch_norm"

Pair = tuple[Signature | None, Signature | None]


def register(registry: Registry) -> None:
    leaf = registry.leaf("native_batch_norm", native_batch_norm)
    backward = functools.partial(native_batch_norm_backward, registry.settings.keep_layout)
    registry.leaf("native_batch_norm_backward", backward)
    # Above autograd too, or cuDNN's backward would be handed a reserve that it did not make.
    registry.composite("cudnn_batch_norm", functools.partial(redirect, leaf, True))
    registry.composite("miopen_batch_norm", functools.partial(redirect, leaf, False))


def refusal(
    op: str, x: Signature, affine: Pair, running: Pair, training: bool, *others: Signature | None
) -> str | None:
    """InstanceNorm is built on BatchNorm in stock, so it accepts much the same."""
    if reason := calls.refusal(x, *affine, *running, *others):
        return reason
    if x.device.type == "cpu" and op == OP:
        typed = calls.share_type(x, affine + running)
    else:
        wide = {
            t.dtype.is_floating_point and accumulation_type(t.dtype) for t in (x, *running) if t
        }
        typed = calls.share_type(x, affine) and len(wide) == 1
    buffered = all(running) or (training and not any(running))
    fits = typed and buffered and calls.are_vectors(x, affine + running)
    return None if fits else "arguments"


def _is_channels_last(x: Signature) -> bool:
    return len(x.shape) in (4, 5) and layout.has_layout(x, layout.channels_last(x.shape))


def _cpu_strides(x: Signature) -> Strides:
    if layout.has_layout(x, layout.contiguous(x.shape)):
        return layout.contiguous(x.shape)
    return layout.channels_last(x.shape) if _is_channels_last(x) else layout.suggested(x)


def has_channels_innermost(x: Signature) -> bool:
    """Whether stock's CUDA code takes its channels-last path."""
    return (
        x.strides[1] == 1
        if layout.has_layout(x, layout.contiguous(x.shape))
        else _is_channels_last(x)
    )


def _gradient_strides(x: Signature, dy: Signature, training: bool, keep_layout: bool) -> Strides:
    if x.device.type == "cpu":
        return _cpu_strides(x)
    if not (has_channels_innermost(x) and (training or keep_layout)):
        return layout.contiguous(x.shape)
    return x.strides if has_channels_innermost(dy) else layout.suggested(x)


def native_batch_norm(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is x, weight, bias, running_mean, running_var, training, momentum and eps."""
    tensors = args[:5]
    call = _forward(tensors, args[5])
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    y, mean, rstd = call(tensors, (args[7], args[6], 0.0))
    counters[OP].forward += 1
    if not args[5] and y.is_cpu:
        return y, mean.new_empty(0), rstd.new_empty(0)
    return y, mean, rstd


@cached
def _forward(tensors: Signatures, training: bool) -> Call | str:
    x, weight, bias, running_mean, running_var = tensors
    weight, bias = _flat(weight), _flat(bias)
    if reason := refusal(OP, x, (weight, bias), (running_mean, running_var), training):
        return reason
    strides, saved = layout.preserved(x), accumulation_type(x.dtype)
    if x.device.type == "cpu":
        strides, saved = _cpu_strides(x), (weight or bias or running_mean or x).dtype
    return calls.forward(
        Norm.of(OP, 0, training), strides, x, weight, bias, running_mean, running_var, saved=saved
    )


def _flat(parameter: Signature | None) -> Signature | None:
    """Stock counts a parameter's values, so it takes (1, C) as well as (C,)."""
    if parameter and len(parameter.shape) > 1:
        kept = [dim for dim, size in enumerate(parameter.shape) if size != 1]
        if len(kept) == 1 and parameter.strides[kept[0]] == 1:
            return parameter._replace(shape=(parameter.shape[kept[0]],), strides=(1,))
    return parameter


def native_batch_norm_backward(keep_layout: bool, stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is dy, x, weight, both running and both saved statistics, train, eps and the mask."""
    tensors = *args[:3], *(args[5:7] if args[7] else args[3:5])
    call = _backward(tensors, args[7], keep_layout, *args[9])
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    gradients = call(tensors, (args[8], 0.0, 0.0))[:3]
    counters[OP].backward += 1
    return gradients


@cached
def _backward(tensors: Signatures, training: bool, keep_layout: bool, *wanted: bool) -> Call | str:
    # The statistics are the saved mean and rstd in training, and the running ones otherwise.
    dy, x, weight, centre, spread = tensors
    if reason := refusal(OP, x, (_flat(weight), None), (centre, spread), False, dy):
        return reason
    if (dy.shape, dy.dtype) != (x.shape, x.dtype):
        return "arguments"
    parameter = weight or calls.dense(x.shape[1:2], accumulation_type(x.dtype), x)
    strides = _gradient_strides(x, dy, training, keep_layout)
    names = ("mean", "rstd") if training else ("running_mean", "running_var")
    return calls.backward(
        Norm.of(OP, 0, training), strides, (*wanted, False), (parameter, parameter),
        dy=dy, x=x, weight=weight, **{names[0]: centre, names[1]: spread},
    )  # fmt: skip


def redirect(leaf: Kernel, reserves: bool, stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is `native_batch_norm`'s. cuDNN's op has one more output, for its own backward."""
    if args[0].dim() > 5:
        return stock(keyset, *args)  # which rejects it
    tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*args[:5])
    if tracked or not gate.admits(keyset, args[0]):
        outputs = torch.native_batch_norm(*args)
    else:
        # With nothing for autograd to record, a second trip through the dispatcher is waste.
        outputs = leaf(keyset, *args)
    return (*outputs, args[0].new_empty(0, dtype=torch.uint8)) if reserves else outputs
