"""`instance_norm`, on the tensor as it is: stock folds the batch into the channels first."""

import functools

import torch

from .._fused import ops, spec
from .._fused.schemas import Call
from .._kernels.arguments import Scalars
from .._operands import Saves, Tensors, copy_bit
from .._planner import layout
from .._planner.spec import Maybe, Norm, Scalar, Signature, Spec, source_of
from .._runtime.registry import Registry
from .._runtime.router import Override
from .._runtime.signature import kept
from .._runtime.validation import Declined, require, share_type
from .batch_norm import CUDNN_MAX_RANK
from .settings import Settings

NAME = "instance_norm"


def register(registry: Registry, settings: Settings) -> None:
    registry.composite(_override(settings.keep_layout))


def instance_norm(
    input: Signature, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe,
    use_input_stats: bool, momentum: Scalar, eps: Scalar, cudnn_enabled: bool, *, keep_layout: bool,
) -> Spec:  # fmt: skip
    if len(input.shape) > CUDNN_MAX_RANK:  # whether stock takes it depends on its choice of cuDNN
        raise Declined("stock's composite, for a rank above 5")
    # Stock saves a repeated copy of the weight, so the caller may change the weight itself.
    norm = Norm(NAME, source=source_of(use_input_stats), saves=int(Saves.X) | copy_bit("weight"))
    inputs = Tensors(input, weight, bias, running_mean, running_var)
    spec.check(call := Call(inputs, norm, Scalars(eps, momentum)))
    require(share_type(input, (weight, bias)))
    strides = kept(input) if keep_layout else layout.contiguous(input.shape)
    return spec.in_layout(call, strides)


@functools.cache
def _override(keep_layout: bool) -> Override:
    return Override(
        torch.ops.aten.instance_norm.default,
        functools.partial(instance_norm, keep_layout=keep_layout),
        NAME,
        lapses="keep_layout" if keep_layout else "the direct path",
        under_mode=ops.under_mode,
    )
