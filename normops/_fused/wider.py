"""Norms whose statistics are not simply their input's: over a mask, over tiles, or over ranks."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function

from .._activations import canonical
from . import errors, formula, ranks, route, statistics
from .statistics import Moments


def run(
    x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    name: str, groups: Any, training: Any, form: Any, momentum: Any, eps: Any,
    activation: str | None, negative_slope: Any, mask: Any, moments: Any, process_group: Any,
) -> Tensor:  # fmt: skip
    """Everything is checked before the collective, and before a buffer changes."""
    tensors = x, weight, bias, running_mean, running_var, residual
    options = name, groups, training, form, momentum, eps, canonical(activation), negative_slope
    if isinstance(x, fx.Proxy):  # It has no shape to check, and a proxy of a mask may be None.
        everything: Any = *tensors, *options, mask, moments, process_group
        return handle_torch_function(run, (x,), *everything)
    groups = errors.checked_groups(x, groups if name == "group_norm" else None)
    mask, pooled = errors.checked_mask(x, mask), name == "batch_norm"
    errors.check_vectors(x, weight, bias, running_mean, running_var, pooled, training)
    residual = None if residual is None else errors.checked_residual(residual, x)
    is_local = moments is None and process_group is None
    # The kernel averages InstanceNorm's running statistics over all samples, empty ones too.
    if not training or (is_local and (pooled or running_mean is None)):
        arguments: Any = *tensors, *options, mask
        return route.run(*arguments)

    if moments is None:
        moments = statistics.moments(
            x, groups if name == "group_norm" else None, over_batch=pooled, mask=mask
        )
    else:
        moments = _checked(moments, x, groups, pooled)
    if process_group is not None:
        moments = ranks.shared(moments, process_group)
    spread = moments.var + eps  # An empty set's rstd must be finite, also with an eps of 0.
    rstd = torch.where((moments.count > 0) | (spread > 0), spread, 1).rsqrt()
    mean, rstd = (statistics.by_channel(each, x) for each in (moments.mean, rstd))
    y = statistics.line(
        x, mean, rstd if weight is None else rstd * weight,
        torch.zeros_like(mean) if bias is None else bias,
        mask=mask, residual=residual, activation=activation, negative_slope=negative_slope,
    )  # fmt: skip
    if running_mean is not None:
        _update(running_mean, running_var, moments, momentum)
    return y


def _update(running_mean: Tensor, running_var: Tensor, moments: Moments, momentum: Any) -> None:
    """Average over the samples that have a variance. Without any, the buffers stay as they are."""
    count, mean, var = (torch.atleast_2d(each.detach()) for each in moments)
    has_variance = count > 1
    samples = has_variance.sum(0)
    values = torch.where(has_variance, count, 0).sum(0)
    for buffer, terms in (running_mean, mean), (running_var, var * count / (count - 1)):
        new = torch.where(has_variance, terms, 0).sum(0) / samples
        buffer.copy_(formula.blended(buffer, new, momentum, values))


def _checked(given: Any, x: Tensor, groups: int, pooled: bool) -> Moments:
    moments = statistics.checked_moments(given)
    shapes = [(groups,)] if pooled else [(x.shape[0], groups), (groups,)]
    if not any(moments.mean.shape == shape for shape in shapes):
        raise ValueError(
            f"moments must have the shape {shapes[0]}, not {tuple(moments.mean.shape)}"
        )
    if any(each.device != x.device for each in moments):
        raise ValueError(f"moments must be on the input's device {x.device}")
    return moments
