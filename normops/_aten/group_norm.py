"""`native_group_norm`, its backward, and `group_norm` for transposing and the two options."""

import functools
import math
from typing import Any

import torch

from .. import _compat, _report
from .._fused import ops, spec
from .._fused.schemas import Call
from .._kernels.arguments import Scalars
from .._operands import Saves, Tensors, copy_bit
from .._planner import layout
from .._planner.spec import Maybe, Norm, Scalar, Signature, Spec, Strides
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import kept, suggested
from .._runtime.validation import Declined, is_like, require, share_type, validate
from .settings import Settings

NAME = "group_norm"

aten = torch.ops.aten


def register(registry: Registry, settings: Settings) -> None:
    registry.leaf(_FORWARD)
    registry.leaf(_BACKWARD)
    if settings.keep_layout:
        registry.composite(_with_options(keep_layout=True, autocast=False))
    elif _compat.GROUP_NORM_COPIES:
        registry.composite(_TRANSPOSING)
    elif _report.active:
        registry.composite(_WATCH_COPIES)
    if settings.keep_dtype:
        registry.autocast(_with_options(settings.keep_layout, autocast=True))
    elif _report.active:
        registry.autocast(_WATCH_CASTS)


def is_watched(settings: Settings) -> bool:
    """Return whether `explain()` adds kernels, to see what an option that is off would spare."""
    return NAME in settings.ops and not (settings.keep_layout and settings.keep_dtype)


def stock_strides(x: Signature) -> Strides:
    if x.device.type == "cuda" and not _compat.GROUP_NORM_KEEPS_LAYOUT:
        return layout.contiguous(x.shape)
    return suggested(x)


def _has_stock_types(x: Signature, *others: Maybe) -> bool:
    return share_type(x, others, mixed=x.device.type == "cpu")


def _extents(x: Signature) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


def native_group_norm(
    input: Signature, weight: Maybe, bias: Maybe, N: int, C: int, HxW: int, group: int, eps: Scalar
) -> Spec:
    norm = Norm(NAME, group)
    validate(norm, inputs := Tensors(input, weight, bias))
    require(_extents(input) == (N, C, HxW) and _has_stock_types(input, weight, bias))
    # The statistics have stock's dtype, so that either backward can follow.
    saved = layout.dense((N, group), (weight or bias or input).dtype)
    return Spec(
        norm,
        "forward",
        inputs,
        Tensors(out=input._replace(strides=stock_strides(input)), mean=saved, rstd=saved),
        returns=("out", "mean", "rstd"),
        scalars=Scalars(eps),
        backward=_foreseen_backward,
    )


def _foreseen_backward(forward: Spec) -> Spec:
    x, weight, bias = forward.inputs[:3]
    outputs = forward.outputs.out, forward.outputs.mean, forward.outputs.rstd
    y, mean, rstd = (each._replace(slot=0, device=x.device) for each in outputs)
    wanted = True, bool(weight), bool(bias)
    return native_group_norm_backward(
        y, y, mean, rstd, weight, *_extents(x), forward.norm.groups, wanted
    )


def native_group_norm_backward(
    grad_out: Signature, input: Signature, mean: Signature, rstd: Signature, weight: Maybe,
    N: int, C: int, HxW: int, group: int, output_mask: tuple[bool, ...],
) -> Spec:  # fmt: skip
    norm = Norm(NAME, group)
    validate(norm, inputs := Tensors(input, weight, dy=grad_out, mean=mean, rstd=rstd))
    require(_extents(input) == (N, C, HxW) and is_like(input, grad_out))
    require(math.prod(mean.shape) == math.prod(rstd.shape) == N * group)
    require(_has_stock_types(input, mean, rstd, weight))
    parameter = layout.dense((C,), mean.dtype)
    return Spec(
        norm,
        "backward",
        inputs,
        Tensors(
            out=input._replace(strides=stock_strides(input)) if output_mask[0] else None,
            dweight=parameter if output_mask[1] else None,
            dbias=parameter if output_mask[2] else None,
        ),
        returns=("out", "dweight", "dbias"),
    )


def group_norm(
    input: Signature, num_groups: int, weight: Maybe, bias: Maybe, eps: Scalar, cudnn_enabled: bool,
    *, keep_layout: bool, autocast: bool,
) -> Spec:  # fmt: skip
    """At the autocast key this skips the cast to fp32, but only if it can then serve the call."""
    is_cast = autocast and weight is not None and weight.dtype != "float32"  # Stock saves the cast.
    norm = Norm(NAME, num_groups, saves=int(Saves.X) | copy_bit("weight") * is_cast)
    validate(norm, inputs := Tensors(input, weight, bias))
    require(autocast or _has_stock_types(input, weight, bias))
    strides = kept(input) if keep_layout else stock_strides(input)
    return spec.in_layout(Call(inputs, norm, Scalars(eps)), strides)


@functools.cache
def _with_options(keep_layout: bool, autocast: bool) -> Override:
    return Override(
        aten.group_norm.default,
        functools.partial(group_norm, keep_layout=keep_layout, autocast=autocast),
        NAME,
        lapses="keep_dtype" if autocast else "keep_layout",
        under_mode=ops.under_mode,
        counts_fallbacks=False,
    )


def _is_copied(x: Signature) -> bool:
    return len(x.shape) > 2 and layout.is_channels_last(x) and kept(x) != stock_strides(x)


def _transposing(input: Signature, *others: Any) -> Spec:
    """Take the calls that stock would first copy to channels first, and leave it all others."""
    if not _is_copied(input):
        raise Declined("")
    return group_norm(input, *others, keep_layout=False, autocast=False)


def _watch_copies(input: Signature, *_: Any) -> Spec:
    if _is_copied(input):
        raise Declined("copied to channels first, as stock does", "keep_layout")
    raise Declined("")


def _watch_casts(input: Signature, *_: Any) -> Spec:
    if input.dtype in ("float16", "bfloat16"):
        raise Declined("cast to fp32 by autocast, as stock is", "keep_dtype")
    raise Declined("")


_FORWARD = Override(aten.native_group_norm.default, native_group_norm, NAME)
_BACKWARD = Override(
    aten.native_group_norm_backward.default, native_group_norm_backward, NAME, "backward"
)
_TRANSPOSING = Override(
    aten.group_norm.default, _transposing, NAME,
    lapses="", under_mode=ops.under_mode, counts_fallbacks=False, declines_most=True,
)  # fmt: skip
_WATCH_COPIES = Override(aten.group_norm.default, _watch_copies, NAME, lapses="")
_WATCH_CASTS = Override(aten.group_norm.default, _watch_casts, NAME, lapses="")
