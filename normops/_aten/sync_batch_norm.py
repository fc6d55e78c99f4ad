"""SyncBatchNorm's five ops: the kernel's steps, with `torch.distributed`'s collectives between."""

import torch

from .._kernels.arguments import Scalars
from .._operands import Tensors
from .._planner import layout
from .._planner.spec import Maybe, Norm, Scalar, Signature, Spec, accumulation_type
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import preserved
from .._runtime.validation import is_like, require, share_type, validate
from .batch_norm import has_channels_innermost
from .settings import Settings

NAME = "sync_batch_norm"
LOCAL, GIVEN = Norm(NAME), Norm(NAME, source="given")


def register(registry: Registry, settings: Settings) -> None:
    for override in _OVERRIDES:
        registry.leaf(override)


def _check(inputs: Tensors, *sums: str) -> None:
    """`sums` name the tensors that have a value for each channel, in the accumulation type."""
    validate(LOCAL, inputs, vectors=sums)
    require(share_type(inputs.x, (inputs.weight, inputs.bias)))
    require(all(getattr(inputs, name).dtype == _statistic(inputs.x).dtype for name in sums))
    require(inputs.dy is None or is_like(inputs.x, inputs.dy))


def _statistic(x: Signature) -> Signature:
    return layout.dense(x.shape[1:2], accumulation_type(x.dtype))


def batch_norm_stats(input: Signature, eps: Scalar) -> Spec:
    validate(LOCAL, Tensors(input))
    outputs = Tensors(mean=_statistic(input), rstd=_statistic(input))
    return Spec(
        LOCAL, "forward", Tensors(x=input), outputs, ("mean", "rstd"), Scalars(eps), "shared"
    )


def batch_norm_gather_stats_with_counts(
    input: Signature, mean: Signature, invstd: Signature, running_mean: Maybe, running_var: Maybe,
    momentum: Scalar, eps: Scalar, counts: Signature,
) -> Spec:  # fmt: skip
    """`mean` and `invstd` have a row for each rank."""
    inputs = Tensors(
        mean, None, None, running_mean, running_var, rank_mean=mean, rank_rstd=invstd, counts=counts
    )
    validate(GIVEN, inputs._replace(dy=input))
    require(len(mean.shape) == 2 and is_like(mean, invstd) and counts.shape == mean.shape[:1])
    require(mean.dtype == accumulation_type(mean.dtype))
    return Spec(
        GIVEN,
        "forward",
        # This x has no slot. It only tells the planner the channels and the dtype.
        inputs._replace(x=layout.dense(mean.shape, mean.dtype)),
        Tensors(mean=_statistic(mean), rstd=_statistic(mean)),
        returns=("mean", "rstd"),
        scalars=Scalars(eps, momentum),
        statistics="shared",
        running="update" if running_mean else None,
    )


def batch_norm_elemt(
    input: Signature, weight: Maybe, bias: Maybe, mean: Signature, invstd: Signature, eps: Scalar
) -> Spec:
    _check(inputs := Tensors(input, weight, bias, mean=mean, rstd=invstd), "mean", "rstd")
    outputs = Tensors(out=input._replace(strides=preserved(input)))
    return Spec(GIVEN, "forward", inputs, outputs, ("out",), statistics="shared")


def batch_norm_backward_reduce(
    grad_out: Signature, input: Signature, mean: Signature, invstd: Signature, weight: Maybe,
    input_g: bool, weight_g: bool, bias_g: bool,
) -> Spec:  # fmt: skip
    inputs = Tensors(input, dy=grad_out, mean=mean, rstd=invstd)
    _check(inputs._replace(weight=weight), "mean", "rstd")
    total = _statistic(input) if input_g else None
    parameter = layout.dense(mean.shape, (weight or mean).dtype)
    return Spec(
        LOCAL,
        "backward",
        inputs,
        Tensors(
            sum_dy=total,
            sum_dy_xmu=total,
            dweight=parameter if weight_g else None,
            dbias=parameter if bias_g else None,
        ),
        returns=("sum_dy", "sum_dy_xmu", "dweight", "dbias"),
        statistics="shared",
    )


def batch_norm_backward_elemt(
    grad_out: Signature, input: Signature, mean: Signature, invstd: Signature, weight: Maybe,
    sum_dy: Signature, sum_dy_xmu: Signature, count: Signature,
) -> Spec:  # fmt: skip
    """The two sums are over all ranks, and `count` has each rank's number of values."""
    inputs = Tensors(
        x=input, dy=grad_out, weight=weight, mean=mean, rstd=invstd,
        sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu, counts=count,
    )  # fmt: skip
    _check(inputs, "mean", "rstd", "sum_dy", "sum_dy_xmu")
    require(count.dtype == "int32" and 0 not in count.shape)
    last = has_channels_innermost(input) and has_channels_innermost(grad_out)
    out = input if last else input._replace(strides=layout.contiguous(input.shape))
    return Spec(GIVEN, "backward", inputs, Tensors(out=out), ("out",), statistics="shared")


_FORWARD = batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt
_OVERRIDES = [
    Override(getattr(torch.ops.aten, each.__name__).default, each, NAME, direction)  # type: ignore[arg-type]
    for each in (*_FORWARD, batch_norm_backward_reduce, batch_norm_backward_elemt)
    for direction in ["forward" if each in _FORWARD else "backward"]
]
