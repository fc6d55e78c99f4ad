"""Moments: the statistics of a part of a tensor, which merge into those of the whole.

They are fp64, so that the means of parts far from zero still differ by what they should.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import Tensors
from .._planner.spec import Norm
from .._runtime import gate, support
from . import formula, route, schemas
from .errors import checked_groups, checked_mask


class Moments(NamedTuple):
    """Each is (N, G), or (G,) over the batch. The variance is the biased one."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor


def moments(
    input: Tensor,
    num_groups: int | None = None,
    *,
    over_batch: bool = False,
    mask: Tensor | None = None,
) -> Moments:
    """Return the moments of each group of channels. By default, each channel is a group."""
    groups = checked_groups(input, num_groups)
    mask = checked_mask(input, mask)
    if over_batch and groups != input.shape[1]:
        return merged(moments(input, groups, mask=mask))
    if over_batch:
        norm = Norm("batch_norm")
    else:
        norm = Norm("instance_norm") if num_groups is None else Norm("group_norm", groups)
    count = _count(norm, input, mask)
    if not input.numel():  # An empty rank must still reach the collective in backward.
        return Moments(count, count + input.sum(), count + input.sum())
    if _kernels_take(input):
        return Moments(count, *_Moments.apply(input, mask, count, norm))
    _, (mean, error), var = formula.moments(norm, formula.shifted(Tensors(input)), mask)
    mean = mean.to(count.dtype) + error
    return Moments(count, mean.view_as(count), var.view_as(count) * count.sign())


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """Return the moments of all the parts' values together."""
    parts = [checked_moments(part) for part in parts]
    shapes = [tuple(part.mean.shape) for part in parts]
    if not parts or any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"parts must be one or more Moments of one shape, not of {shapes}")
    return merged(Moments(*[torch.stack([part[field] for part in parts]) for field in range(3)]))


def merged(parts: Moments) -> Moments:
    """Merge along the first dimension, by Chan's formula."""
    count = parts.count.sum(0)
    share = parts.count / count.clamp(min=1)
    means, variances = (torch.where(share > 0, each, 0) for each in parts[1:])
    mean = (share * means).sum(0)
    mean = mean + (share * (means - mean)).sum(0)  # Equal means then merge exactly.
    return Moments(count, mean, (share * (variances + (means - mean).square())).sum(0))


class _Moments(torch.autograd.Function):
    """Forward is the kernel's reduce and merge steps, and backward is its apply step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Any, count: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        others = {"tracks": False, "applies": False}
        call = schemas.Call(Tensors(x, mask=mask), norm, Scalars(0.0, 0.0, 0.0, 1.0), others)
        mean, error, rstd = schemas.forward(call)[2].to(count.dtype)
        mean = mean + error
        ctx.save_for_backward(x, mask, count, mean)
        return mean, count.sign() / rstd.square()

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dvar: Tensor) -> tuple[Tensor, None, None, None]:
        x, mask, count, mean = ctx.saved_tensors
        count = count.clamp(min=1)
        terms = (by_channel(each, x) for each in (mean, 2 * dvar / count, dmean / count))
        return line(x, *terms, mask=mask), None, None, None


def line(
    x: Tensor, centre: Tensor, scale: Tensor, offset: Tensor, *, mask: Tensor | None,
    residual: Tensor | None = None, activation: str | None = None, negative_slope: float = 0.0,
) -> Tensor:  # fmt: skip
    """Compute `activation((x - centre) · scale + offset + residual)` as a frozen BatchNorm.

    The three vectors are (C,) or (N, C). The centre's gradient passes through the offset.
    """
    if not x.numel():  # An empty rank must still reach the collective in backward.
        y = x + sum(each.sum() for each in (centre, scale, offset)).to(x.dtype)  # type: ignore[union-attr]
        return y if residual is None else y + residual.to(x.dtype)
    wide = torch.promote_types(x.dtype, torch.float32)
    frozen = centre.detach().to(wide)
    vectors = torch.broadcast_tensors(scale, offset - (centre - frozen) * scale, frozen)
    weight, bias, mean = (each.to(wide).flatten() for each in vectors)

    def run(x: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        # This variance and this eps add up to exactly 1.
        return route.run(
            x, weight, bias, mean, torch.full_like(mean, 0.5), residual,
            "batch_norm", 0, False, "centred", 0.0, 0.5, activation, negative_slope, mask,
        )  # fmt: skip

    if weight.shape[0] == x.shape[1]:
        return run(x, residual, mask)
    # Frozen statistics have no batch, so the samples' channels go side by side.
    shape = 1, weight.shape[0], *x.shape[2:]
    residual = None if residual is None else formula.only_valid(residual, mask).reshape(shape)
    y = run(formula.only_valid(x, mask).reshape(shape), residual, None).reshape(x.shape)
    y = formula.only_valid(y, mask)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if x.stride(1) == 1 else y.contiguous()


def by_channel(statistic: Tensor, x: Tensor) -> Tensor:
    """Give each channel its group's value."""
    return statistic.repeat_interleave(x.shape[1] // statistic.shape[-1], -1)


def _exact_type(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64


def _count(norm: Norm, x: Tensor, mask: Tensor | None) -> Tensor:
    shape, width, dtype = norm.sets(x.shape), norm.width(x.shape[1]), _exact_type(x)
    if mask is None:
        positions = math.prod(x.shape[2:]) * (x.shape[0] if norm.pooled else 1)
        return torch.full(shape, positions * width, dtype=dtype, device=x.device)
    valid = mask.sum() if norm.pooled else mask.flatten(1).sum(1, keepdim=True)
    return (valid * width).to(dtype).expand(shape).contiguous()


def _kernels_take(x: Tensor) -> bool:
    """A compiler, a transform or a subclass must see the arithmetic."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _compat.is_traced(x):
        return False
    if _compat.transforms_are_active():
        return False
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and gate.can_hold_op([x])
    return is_plain and route.serves(x) and not support.obstacle(x.device)


def checked_moments(given: Any) -> Moments:
    if not (isinstance(given, tuple) and len(given) == 3 and all(map(torch.is_tensor, given))):
        raise TypeError(f"expected Moments of three tensors, not {type(given).__name__}")
    if any(each.shape != given[1].shape for each in given):
        shapes = [tuple(each.shape) for each in given]
        raise ValueError(f"count, mean and var must have one shape, not {shapes}")
    return Moments(*[each.to(_exact_type(each)) for each in given])
