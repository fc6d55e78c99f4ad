"""`native_batch_norm`, its backward, and the redirects from cuDNN's and MIOpen's ops."""

import functools
import math

import torch

from .._kernels.arguments import Scalars
from .._operands import Tensors
from .._planner import layout, spec
from .._planner.spec import Maybe, Norm, Scalar, Signature, Spec, Strides
from .._runtime.registry import Registry
from .._runtime.router import Override, Redirect
from .._runtime.signature import preserved, suggested
from .._runtime.validation import is_like, require, share_type, validate
from .settings import Settings

NAME = "batch_norm"
CUDNN_MAX_RANK = 5  # above it, stock's op runs and raises

aten = torch.ops.aten


def register(registry: Registry, settings: Settings) -> None:
    registry.leaf(_FORWARD)
    registry.leaf(_backward(settings.keep_layout))
    # These also stand above autograd, or cuDNN's backward would get a reserve that it did not make.
    registry.composite(Redirect(aten.cudnn_batch_norm.default, _FORWARD.op, 1, CUDNN_MAX_RANK))
    registry.composite(Redirect(aten.miopen_batch_norm.default, _FORWARD.op, 0, CUDNN_MAX_RANK))


def _is_channels_last(x: Signature) -> bool:
    """Answer as `is_contiguous` does for ATen's two channels-last formats."""
    return len(x.shape) in (4, 5) and layout.has_layout(x, layout.channels_last(x.shape))


def has_channels_innermost(x: Signature) -> bool:
    """Return whether stock's CUDA code gives its results channels-last strides."""
    return x.strides[1] == 1 if layout.is_contiguous(x) else _is_channels_last(x)


def _cpu_strides(x: Signature) -> Strides:
    if layout.is_contiguous(x):
        return layout.contiguous(x.shape)
    return layout.channels_last(x.shape) if _is_channels_last(x) else suggested(x)


def gradient_strides(x: Signature, dy: Signature, keeps_layout: bool) -> Strides:
    if x.device.type == "cpu":
        return _cpu_strides(x)
    if not (has_channels_innermost(x) and keeps_layout):
        return layout.contiguous(x.shape)
    return x.strides if has_channels_innermost(dy) else suggested(x)


def _flat(parameter: Maybe) -> Maybe:
    """Stock counts a parameter's values, so it takes (1, C) as well as (C,)."""
    if parameter and len(parameter.shape) > 1:
        kept = [dim for dim, size in enumerate(parameter.shape) if size != 1]
        if len(kept) == 1 and parameter.strides[kept[0]] == 1:
            return parameter._replace(shape=(parameter.shape[kept[0]],), strides=(1,))
    return parameter


def _has_stock_types(x: Signature, affine: tuple[Maybe, ...], running: tuple[Maybe, ...]) -> bool:
    return share_type(x, affine + running if x.device.type == "cpu" else affine)


def native_batch_norm(
    input: Signature, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe,
    training: bool, momentum: Scalar, eps: Scalar,
) -> Spec:  # fmt: skip
    norm = Norm(NAME, source=spec.source_of(training))
    affine, running = (_flat(weight), _flat(bias)), (running_mean, running_var)
    validate(norm, inputs := Tensors(input, *affine, *running))
    require((training or running_mean) and _has_stock_types(input, affine, running))
    cpu = input.device.type == "cpu"
    dtype = (
        (weight or bias or running_mean or input).dtype
        if cpu
        else spec.accumulation_type(input.dtype)
    )
    saved, nothing = layout.dense(input.shape[1:2], dtype), layout.dense((0,), dtype)
    out = input._replace(strides=_cpu_strides(input) if cpu else preserved(input))
    return Spec(
        norm,
        "forward",
        inputs,
        Tensors(out=out, mean=saved, rstd=saved),
        returns=("out", nothing, nothing) if cpu and not training else ("out", "mean", "rstd"),
        scalars=Scalars(eps, momentum),
        running="update" if training and running_mean else None,
        backward=_foreseen_backward,
    )


def _foreseen_backward(forward: Spec) -> Spec:
    x, weight, bias, mean, var = forward.inputs[:5]
    saved = forward.outputs.mean._replace(slot=0, device=x.device)
    trains, wanted = forward.norm.source == "input", (True, bool(weight), bool(bias))
    return native_batch_norm_backward(
        x, x, weight, mean, var, saved, saved, trains, Scalar(0), wanted, keep_layout=False
    )


def _prefers_running(x: Signature, output_mask: tuple[bool, ...]) -> bool:
    """In eval mode stock's CUDA code reads the saved statistics if there are any. The exception is
    its one kernel for dx and a parameter's gradient together, which reads the running ones.
    """
    channels_first = not (has_channels_innermost(x) or _is_channels_last(x))
    return (
        output_mask[0]
        and any(output_mask[1:])
        and channels_first
        and math.prod(x.shape) < 2**31 - 1
    )


def native_batch_norm_backward(
    grad_out: Signature, input: Signature, weight: Maybe, running_mean: Maybe, running_var: Maybe,
    save_mean: Maybe, save_invstd: Maybe, train: bool, eps: Scalar, output_mask: tuple[bool, ...],
    *, keep_layout: bool,
) -> Spec:  # fmt: skip
    norm = Norm(NAME, source=spec.source_of(train))
    has_saved = any(t and 0 not in t.shape for t in (save_mean, save_invstd))
    inputs = Tensors(x=input, dy=grad_out, weight=_flat(weight))
    if train or (has_saved and not (running_mean and _prefers_running(input, output_mask))):
        statistics = save_mean, save_invstd
        inputs = inputs._replace(mean=save_mean, rstd=save_invstd)
    else:
        statistics = running_mean, running_var
        inputs = inputs._replace(running_mean=running_mean, running_var=running_var)
    validate(norm, inputs, vectors=("mean", "rstd"))
    require(all(statistics) and is_like(input, grad_out))
    require(_has_stock_types(input, (weight,), statistics))

    strides = gradient_strides(input, grad_out, train or keep_layout)
    shape = weight.shape if weight else input.shape[1:2]
    parameter = layout.dense(shape, weight.dtype if weight else spec.accumulation_type(input.dtype))
    return Spec(
        norm,
        "backward",
        inputs,
        Tensors(
            out=input._replace(strides=strides) if output_mask[0] else None,
            dweight=parameter if output_mask[1] else None,
            dbias=parameter if output_mask[2] else None,
        ),
        returns=("out", "dweight", "dbias"),
        scalars=Scalars(eps),
        spared_by=None if strides == gradient_strides(input, grad_out, True) else "keep_layout",
    )


_FORWARD = Override(aten.native_batch_norm.default, native_batch_norm, NAME)


@functools.cache
def _backward(keep_layout: bool) -> Override:
    describe = functools.partial(native_batch_norm_backward, keep_layout=keep_layout)
    return Override(aten.native_batch_norm_backward.default, describe, NAME, "backward")
