"""`normops::norm` and `normops::norm_backward`, which programs exported by 0.1 hold.

Their schemas are a stored format. Real tensors reach the kernels. A compiler or an exporter sees
stock ops, so that what it makes runs without normops. An absent result is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._runtime.signature import name_of
from . import ops, schemas, spec

schemas.library.define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? running_mean,"
    " Tensor? running_var, str op, SymInt groups, str? activation, float eps, float negative_slope,"
    " bool tracks, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
schemas.library.define(
    "norm_backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor mean, Tensor rstd, str op, SymInt groups, bool training, str? activation,"
    " float negative_slope, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, op: str, groups: int,
    activation: str | None, eps: float, negative_slope: float, tracks: bool, dtype: torch.dtype,
) -> Any:  # fmt: skip
    """Returns y, mean and rstd, and with `tracks` this batch's terms for the running statistics."""
    forward = ops.forward_by_formula if _compat.is_traced(x) else schemas.forward
    y, statistics, _, *terms = forward(
        x, weight, bias, running_mean, running_var, residual, None, None, op, groups, tracks, eps,
        activation, negative_slope, name_of(dtype), "x",
    )  # fmt: skip
    # Where x is as precise as the mean, the mean comes with its rounding error.
    mean = statistics[:2] if x.dtype.itemsize > 2 and running_mean is None else statistics[0]
    return _filled([y, mean.clone(), statistics[-1].clone(), *terms], statistics)


def norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    mean: Tensor, rstd: Tensor, op: str, groups: int, training: bool, activation: str | None,
    negative_slope: float, wanted: list[bool],
) -> Any:  # fmt: skip
    """Returns the gradients of x, weight, bias and residual."""
    rows = list(mean) if mean.dim() > rstd.dim() else [mean, *[torch.zeros_like(mean)] * training]
    per_sample = spec.norm_of(op, groups, training, activation, weight, bias).per_sample
    wanted = [w and t is not None for w, t in zip(wanted, (x, weight, bias, residual), strict=True)]
    dtypes = [None if t is None else name_of(t.dtype) for t in (bias, residual)]
    backward = ops.backward_by_formula if _compat.is_traced(x) else schemas.backward
    with torch.no_grad():
        gradients = backward(
            dy, x, None, weight, bias, residual, None, None, None, torch.stack([*rows, rstd]),
            negative_slope, op, groups, training, activation, per_sample, *dtypes, *wanted,
            False, False,
        )  # fmt: skip
    return _filled(gradients[:4], mean)


def _filled(results: Any, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in results)


for _kernel in (norm, norm_backward):
    ops.implement(_kernel.__name__, _kernel, "CompositeImplicitAutograd", *ops.TRANSFORMS)
