"""Check the arguments of `functional` that no stock op sees, so that the errors must be our own."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._planner.spec import ITEMSIZE
from .._runtime.signature import name_of


def check_channels(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    if x.dim() < 2:
        raise ValueError(f"input must have the shape (N, C, ...), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"input must have a floating-point dtype, not {x.dtype}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} must have the shape {tuple(x.shape[1:2])}, not {tuple(parameter.shape)}"
            )


def checked_residual(residual: Tensor, x: Tensor) -> Tensor:
    """The kernels take a residual in x's dtype or in its accumulation type."""
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the input's shape {tuple(x.shape)}, not {tuple(residual.shape)}"
        )
    if residual.device != x.device:
        raise ValueError(
            f"residual must be on the input's device {x.device}, not {residual.device}"
        )
    if residual.dtype == x.dtype:
        return residual
    if not residual.is_floating_point():
        raise TypeError(f"residual must have a floating-point dtype, not {residual.dtype}")
    return residual.to(torch.promote_types(x.dtype, torch.float32))


def checked_groups(x: Tensor, groups: Any) -> int:
    if x.dim() < 2 or not x.shape[1]:
        raise ValueError(f"input must have the shape (N, C, ...), not {tuple(x.shape)}")
    if name_of(x.dtype) not in ITEMSIZE:
        raise TypeError(f"input must have a floating-point dtype, not {x.dtype}")
    groups = x.shape[1] if groups is None else operator.index(groups)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels, and {groups} does not")
    return groups


def checked_mask(x: Tensor, mask: Any) -> Tensor | None:
    """Return the mask with every position of x."""
    if mask is None:
        return None
    shape = x.shape[0], 1, *x.shape[2:]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a tensor of the dtype torch.bool, not {kind}")
    if mask.dim() != x.dim() or any(a != b and a != 1 for a, b in zip(mask.shape, shape)):  # noqa: B905
        raise ValueError(
            f"mask must have the shape {shape}, or 1 in place of a size, not {tuple(mask.shape)}"
        )
    if mask.device != x.device:
        raise ValueError(f"mask must be on the input's device {x.device}, not {mask.device}")
    return mask if mask.shape == shape else mask.expand(shape).contiguous()


def checked_group(group: Any) -> str:
    """Return the name of a process group."""
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group must be a group that this process is in, not {group!r}")
    return group.group_name


def check_vectors(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, pooled: bool,
    training: Any,
) -> None:  # fmt: skip
    if type(training) is not bool:
        raise TypeError(f"the flag for training must be a bool, not {type(training).__name__}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var go together, and evaluation needs both")
    named = {
        "weight": weight,
        "bias": bias,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    for name, vector in named.items():
        if vector is None:
            continue
        by_sample = name in ("weight", "bias") and not pooled and vector.dim() == 2
        shape = x.shape[0 if by_sample else 1 : 2]
        if vector.shape != shape or vector.device != x.device:
            raise ValueError(
                f"{name} must have the shape {tuple(shape)} on {x.device}, "
                f"not {tuple(vector.shape)} on {vector.device}"
            )
