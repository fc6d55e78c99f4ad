"""The op `normops::norm`, which programs exported by 0.1 hold. Its schema is a stored format.

Real tensors reach the kernels. A compiler or an exporter sees stock ops, so that what it makes
runs without normops.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import Tensors
from .._planner.spec import Norm, source_of
from .._runtime.signature import name_of
from . import formula, ops, schemas

schemas.library.define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? running_mean,"
    " Tensor? running_var, str op, SymInt groups, str? activation, float eps, float negative_slope,"
    " bool tracks, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, op: str, groups: int,
    activation: str | None, eps: float, negative_slope: float, tracks: bool, dtype: torch.dtype,
) -> Any:  # fmt: skip
    """Return y, mean, rstd and the terms for the running statistics, which may be empty."""
    tensors = Tensors(x, weight, bias, running_mean, running_var, residual)
    options = Norm(
        op, groups, source_of(running_mean is None), "centred", activation, name_of(dtype)
    )
    scalars = Scalars(eps, 0.0, negative_slope, 1.0)
    others = {"tracks": tracks, "applies": True}
    call = schemas.Call(tensors, schemas.shaped(options, tensors), scalars, others)
    y, _, statistics, _, *terms = (formula.forward if _compat.is_traced(x) else schemas.forward)(
        call
    )
    # Where x is as precise as the mean, the mean comes with its rounding error.
    mean = statistics[:2] if x.dtype.itemsize > 2 and running_mean is None else statistics[0]
    terms = [statistics.new_empty(0) if each is None else each for each in terms]
    return y, mean.clone(), statistics[-1].clone(), *terms


ops.implement("norm", norm, "CompositeImplicitAutograd", *ops.TRANSFORMS)
