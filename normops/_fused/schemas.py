"""Our ops. Each is an overload named for the release, because compilers' disk caches know an op by
its name alone. A dtype is passed by name, since AOTInductor in torch 2.11 garbles a ScalarType.
"""

import collections
from typing import Any

import torch

from .. import _compat
from .._version import __version__

library = torch.library.Library("normops", "FRAGMENT")


def _define(name: str, signature: str, *tags: torch.Tag) -> Any:
    overload = "v" + __version__.replace(".", "_")
    library.define(f"{name}.{overload}{signature}", tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(getattr(torch.ops.normops, name), overload)


# What `functional` and rewritten graphs call. Like `aten::batch_norm` it is a composite, which
# updates buffers without declaring so. A compiler sees it as `forward` and a few stock ops.
# It is `activation(norm(input + shift) · weight + bias + residual)`. `shift` has the shape
# (N or 1, C, 1, ...), and `prelu` gives a leaky ReLU a slope for each channel.
# `saves` has a letter for each large tensor that backward keeps. From "x" it recomputes the
# activation's input. Where that input's sign will do, it reads "y", or with "s" a bit mask if the
# layout allows one. Frozen statistics and a constant weight need no x.
# It also has a letter of `COPIES` for each vector that backward must read from a copy.
fused_norm = _define(
    "fused_norm",
    "(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,"
    " Tensor? residual, Tensor? shift, Tensor? prelu, str norm, int groups, bool training,"
    " float momentum, float eps, str? activation, float negative_slope, str? dtype,"
    " str saves) -> Tensor",
)

# The next two take any strides, so Inductor may hand them the layouts that it has chosen.

# It mutates nothing, so that a compiler may run it twice. Running statistics that it is given are
# frozen. It returns y, the packed statistics, the bit mask, and with `tracks` this batch's terms
# for the running statistics.
forward = _define(
    "fused_norm_forward",
    "(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,"
    " Tensor? residual, Tensor? shift, Tensor? prelu, str norm, int groups, bool tracks, float eps,"
    " str? activation, float negative_slope, str? dtype, str saves)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    torch.Tag.flexible_layout,
)

# The derivative of both. A gradient that is not wanted is None. The shift's is dx, which autograd
# then sums to the shift's shape.
backward = _define(
    "fused_norm_backward",
    "(Tensor grad, Tensor? input, Tensor? output, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? shift, Tensor? prelu, Tensor? signs, Tensor statistics, float negative_slope,"
    " str norm, int groups, bool training, str? activation, bool per_sample, str? bias_dtype,"
    " str? residual_dtype, bool input_grad, bool weight_grad, bool bias_grad, bool residual_grad,"
    " bool shift_grad, bool prelu_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    torch.Tag.flexible_layout,
)


def _named_arguments(op: Any) -> Any:
    return collections.namedtuple("Call", [each.name for each in _compat.arguments_of(op)])


FusedNormCall, ForwardCall, BackwardCall = map(_named_arguments, (fused_norm, forward, backward))
