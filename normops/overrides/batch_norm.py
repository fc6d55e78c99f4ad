"""`native_batch_norm`, its backward, and the redirects that bring cuDNN's and MIOpen's calls to it."""

from typing import Any

import torch
from torch import Tensor

from .. import gate
from ..engine import calls, layout
from ..engine.layout import Signature, Strides, sign
from ..engine.run import Call, Norm, accumulation_type
from ..registry import Kernel, Registry
from ..usage import count_fallback, counters

OP = "batch_norm"

Pair = tuple[Signature | None, Signature | None]


def register(registry: Registry) -> None:
    registry.leaf("native_batch_norm", native_batch_norm)
    registry.leaf("native_batch_norm_backward", native_batch_norm_backward)
    # Above autograd too, or cuDNN's backward would be handed a reserve that it did not make.
    registry.composite("cudnn_batch_norm", cudnn_batch_norm)
    registry.composite("miopen_batch_norm", miopen_batch_norm)


def refusal(
    x: Signature, affine: Pair, running: Pair, training: bool, *others: Signature | None
) -> str | None:
    """InstanceNorm is built on BatchNorm in stock, so it accepts the same."""
    if reason := calls.refusal(x, *affine, *running, *others):
        return reason
    # On the CPU, parameters and buffers must agree with each other too.
    kinds = [affine + running] if x.device.type == "cpu" else [affine, running]
    fits = (
        calls.are_vectors(x, affine + running)
        and (all(running) or (training and not any(running)))
        and all(calls.share_type(x, kind) for kind in kinds)
    )
    return None if fits else "arguments"


def _is_channels_last(x: Signature) -> bool:
    return len(x.shape) in (4, 5) and layout.has_layout(x, layout.channels_last(x.shape))


def _cpu_strides(x: Signature) -> Strides:
    if layout.has_layout(x, layout.contiguous(x.shape)):
        return layout.contiguous(x.shape)
    return layout.channels_last(x.shape) if _is_channels_last(x) else layout.suggested(x)


def _gradient_strides(x: Signature, dy: Signature) -> Strides:
    if x.device.type == "cpu":
        return _cpu_strides(x)
    if not _is_channels_last(x):
        return layout.contiguous(x.shape)
    return layout.preserved(x) if _is_channels_last(dy) else layout.suggested(x)


def native_batch_norm(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is x, weight, bias, running_mean, running_var, training, momentum and eps."""
    call = _forward(*map(sign, args[:5]), args[5])
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    return _run_forward(call, *args)


def _run_forward(call: Call, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, rstd = call(args[:5], (args[7], args[6], 0.0))
    counters[OP].forward += 1
    if not args[5] and y.is_cpu:
        return y, mean.new_empty(0), rstd.new_empty(0)
    return y, mean, rstd


@calls.cached
def _forward(
    x: Signature,
    weight: Signature | None,
    bias: Signature | None,
    running_mean: Signature | None,
    running_var: Signature | None,
    training: bool,
) -> Call | str:
    weight, bias = _flat(weight), _flat(bias)
    if reason := refusal(x, (weight, bias), (running_mean, running_var), training):
        return reason
    strides, saved = layout.preserved(x), None
    if x.device.type == "cpu":
        strides, saved = _cpu_strides(x), (weight or bias or running_mean or x).dtype
    tensors = x, weight, bias, running_mean, running_var
    return calls.forward(Norm.of(OP, 0, training), strides, *tensors, saved=saved)


def _flat(parameter: Signature | None) -> Signature | None:
    """Stock counts a parameter's values, so it takes (1, C) as well as (C,)."""
    if parameter and len(parameter.shape) > 1:
        kept = [dim for dim, size in enumerate(parameter.shape) if size != 1]
        if len(kept) == 1 and parameter.strides[kept[0]] == 1:
            return parameter._replace(shape=(parameter.shape[kept[0]],), strides=(1,))
    return parameter


def native_batch_norm_backward(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is dy, x, weight, both running and both saved statistics, train, eps and the mask."""
    tensors = *args[:3], *(args[5:7] if args[7] else args[3:5])
    call = _backward(*map(sign, tensors), args[7], tuple(args[9]))
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, *args)
    gradients = call(tensors, (args[8], 0.0, 0.0))[:3]
    counters[OP].backward += 1
    return gradients


@calls.cached
def _backward(
    dy: Signature,
    x: Signature,
    weight: Signature | None,
    centre: Signature | None,
    spread: Signature | None,
    training: bool,
    wanted: tuple[bool, ...],
) -> Call | str:
    """The statistics are the saved mean and rstd in training, the running ones otherwise."""
    if reason := refusal(x, (_flat(weight), None), (centre, spread), False, dy):
        return reason
    if (dy.shape, dy.dtype) != (x.shape, x.dtype):
        return "arguments"
    parameter = weight or calls.dense(x.shape[1:2], accumulation_type(x.dtype), x)
    names = ("mean", "rstd") if training else ("running_mean", "running_var")
    return calls.backward(
        Norm.of(OP, 0, training), _gradient_strides(x, dy), (*wanted, False), (parameter, parameter),
        dy=dy, x=x, weight=weight, **{names[0]: centre, names[1]: spread},
    )  # fmt: skip


def miopen_batch_norm(stock: Kernel, keyset: Any, *args: Any) -> tuple[Tensor, ...]:
    """`args` is `native_batch_norm`'s."""
    tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*args[:5])
    if not tracked and gate.admits(keyset, args[0]):
        # With nothing for autograd to record, a second trip through the dispatcher is waste.
        call = _forward(*map(sign, args[:5]), args[5])
        if not isinstance(call, str):
            return _run_forward(call, *args)
    return torch.native_batch_norm(*args)


def cudnn_batch_norm(stock: Kernel, keyset: Any, *args: Any) -> tuple[Tensor, ...]:
    return *miopen_batch_norm(stock, keyset, *args), args[0].new_empty(0, dtype=torch.uint8)
