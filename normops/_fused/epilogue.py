"""What follows the normalization, in stock ops. `_kernels/epilogue.py` is the same in Triton.

FX and TorchScript can read these functions.
"""

import torch
from torch import Tensor

from .._activations import activate


def affine(z: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Apply a weight and a bias of the shape (C,) or (N, C). FX does not know z's rank."""
    if weight is None and bias is None:
        return z
    planes = z.unsqueeze(-1).flatten(2)
    if weight is not None:
        planes = planes * weight.unsqueeze(-1)
    if bias is not None:
        planes = planes + bias.unsqueeze(-1)
    return planes.reshape_as(z)


def before_activation(
    z: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    z = affine(z, weight, bias)
    if scale is not None:
        z = z * scale
    return z if residual is None else z + residual


def epilogue(
    z: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    activation: str | None, negative_slope: float, prelu: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    z = before_activation(z, weight, bias, residual, scale)
    if prelu is not None:
        return torch.where(z > 0, z, affine(z, prelu, None))
    return activate(z, activation, negative_slope)
