"""Moments: the statistics of a part of a tensor, which merge into those of the whole.

They are fp64, so that the means of parts far from zero still differ by what they should.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.arguments import Scalars
from .._operands import Tensors
from .._planner.spec import Norm
from . import route, steps, tiles
from .errors import checked_groups, checked_mask
from .schemas import Call
from .step_formulas import exact_type

# The statistics that `measure` saves only centre x, and this eps keeps their rstd finite.
SCALARS = Scalars(1.0, 0.0, 0.0, 1.0)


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
    positions = checked_mask(input, mask)
    if over_batch and groups != input.shape[1]:
        by_sample = moments(input, groups, mask=mask)
        return merged(torch.stack(list(by_sample), 1), [by_sample])
    if over_batch:
        norm = Norm("batch_norm")
    else:
        norm = Norm("instance_norm") if num_groups is None else Norm("group_norm", groups)
    call = Call(Tensors(input, mask=positions), norm, SCALARS)
    if _kernels_take(input):
        return Moments(*tiles.measure(call, mask))
    return _fields(steps.measure.formula(call).merged)


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """Return the moments of all the parts' values together."""
    parts = [checked_moments(part) for part in parts]
    shapes = [tuple(part.mean.shape) for part in parts]
    if not parts or any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"parts must be one or more Moments of one shape, not of {shapes}")
    stack = torch.stack([field for part in parts for field in part])
    return merged(stack.view(len(parts), 3, *shapes[0]), parts)


def merged(stack: Tensor, parts: list[Moments]) -> Moments:
    """Merge a (parts, 3, ...) stack, which was made of these moments."""
    if not (stack.dim() in (3, 4) and _kernels_take(stack)):
        return _fields(steps.merge.formula(Call(Tensors(stack), Norm(""), SCALARS)).merged)
    whole = Moments(*_Merge.apply(stack))
    tiles.inherit(whole.mean, [part.mean for part in parts])
    return whole


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Tensor) -> tuple[Tensor, ...]:
        norm = steps.norm_of("batch_norm" if stack.dim() == 3 else "group_norm", stack.shape[-1])
        count, mean, var = steps.merge(Call(Tensors(stack), norm, SCALARS), True).merged.unbind()
        ctx.mark_non_differentiable(count)
        ctx.save_for_backward(stack, count, mean)
        return count, mean, var

    @staticmethod
    def backward(ctx: Any, _: Tensor, dmean: Tensor, dvar: Tensor) -> Tensor:
        stack, count, mean = ctx.saved_tensors
        share = stack[:, 0].detach() / count.clamp(min=1)
        dmeans = torch.addcmul(dmean, torch.where(share > 0, stack[:, 1] - mean, 0), dvar, value=2)
        dvars = dvar.expand_as(dmeans)  # The counts are detached, and drop their row.
        return torch.stack([dvars, dmeans, dvars], 1) * share[:, None]


def _fields(stack: Tensor) -> Moments:
    return Moments(stack[0].detach(), stack[1], stack[2])


def _kernels_take(x: Tensor) -> bool:
    """A compiler fuses the formula with the ops around it."""
    if torch.compiler.is_compiling():
        return False
    return route.serves(x) and steps.is_opaque([x])


def checked_moments(given: Any) -> Moments:
    if not (isinstance(given, tuple) and len(given) == 3 and all(map(torch.is_tensor, given))):
        raise TypeError(f"expected Moments of three tensors, not {type(given).__name__}")
    if any(each.shape != given[1].shape for each in given):
        shapes = [tuple(each.shape) for each in given]
        raise ValueError(f"count, mean and var must have one shape, not {shapes}")
    count, mean, var = (each.to(exact_type(each)) for each in given)
    return Moments(count.detach(), mean, var)
