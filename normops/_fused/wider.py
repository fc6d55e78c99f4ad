"""Norms whose statistics are not simply their input's: over a mask, over tiles, or over ranks."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function

from .. import _compat
from .._activations import canonical
from .._kernels.arguments import Scalars
from .._operands import Tensors, present
from . import errors, ranks, route, schemas, statistics, steps, tiles
from .schemas import Call
from .statistics import Moments


def run(
    x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, residual: Any,
    name: str, groups: Any, training: Any, form: Any, momentum: Any, eps: Any,
    activation: str | None, negative_slope: Any, mask: Any, moments: Any, process_group: Any,
) -> Tensor:  # fmt: skip
    """Everything is checked before the collective, and before a buffer changes."""
    tensors = x, weight, bias, running_mean, running_var, residual
    activation = canonical(activation)
    options = name, groups, training, form, momentum, eps, activation, negative_slope
    if isinstance(x, fx.Proxy):  # It has no shape to check, and a proxy of a mask may be None.
        everything: Any = *tensors, *options, mask, moments, process_group
        return handle_torch_function(run, (x,), *everything)
    groups = errors.checked_groups(x, groups if name == "group_norm" else None)
    positions, pooled = errors.checked_mask(x, mask), name == "batch_norm"
    errors.check_vectors(x, weight, bias, running_mean, running_var, pooled, training)
    residual = None if residual is None else errors.checked_residual(residual, x)
    is_local = moments is None and process_group is None
    # The kernel averages InstanceNorm's running statistics over all samples, empty ones too.
    if not training or (is_local and (pooled or running_mean is None)):
        arguments: Any = *tensors, *options, positions
        return route.run(*arguments)

    group = None if process_group is None else errors.checked_group(process_group)
    if moments is not None:
        moments = _checked(moments, x, groups, pooled)
    elif group is None or _compat.is_exporting():
        by_group = groups if name == "group_norm" else None
        moments = statistics.moments(x, by_group, over_batch=pooled, mask=mask)
    if weight is not None and bias is not None and weight.dim() != bias.dim():
        weight, bias = route.both_by_sample(weight, bias, x)
    tensors = Tensors(x, weight, bias, running_mean, running_var, residual, mask=positions)
    scalars = Scalars(float(eps), float(momentum), float(negative_slope), 1.0)
    call = Call(tensors, steps.norm_of(name, groups, activation), scalars)
    if torch.compiler.is_dynamo_compiling() and not _compat.is_exporting():
        return as_op(call, group, moments)
    return _normalize(call._replace(norm=schemas.shaped(call.norm, tensors)), group, moments, mask)


def as_op(call: Call, group: str | None, moments: Moments | None = None) -> Tensor:
    stack = None if moments is None else torch.stack(list(moments))
    call = call._replace(tensors=call.tensors._replace(moments=stack), others={"group": group})
    return schemas.shared_norm(call)


def _shared_norm(*args: Any) -> Tensor:
    call = schemas.shared_norm.parse(args)
    x, stack = call.tensors.x, call.tensors.moments
    if call.norm.name == ranks.SYNC and not _is_channels_last(x):
        x = x.contiguous()  # Stock's SyncBatchNorm has this layout.
    call = call._replace(tensors=call.tensors._replace(x=x, moments=None))
    moments = None if stack is None else Moments(stack[0].detach(), stack[1], stack[2])
    return _normalize(call, call.others["group"], moments, None)


def _is_channels_last(x: Tensor) -> bool:
    formats = torch.channels_last, torch.channels_last_3d
    return any(x.is_contiguous(memory_format=each) for each in formats)


schemas.implement(schemas.shared_norm.op, _shared_norm, "CompositeImplicitAutograd")


def _normalize(call: Call, group: Any, moments: Moments | None, mask: Tensor | None) -> Tensor:
    if moments is None:
        return ranks.normalize(call, group)
    if group is not None:
        moments = statistics.merged(ranks.gather(torch.stack(list(moments)), group), [moments])
    x = call.tensors.x
    if not torch.compiler.is_dynamo_compiling() and route.serves(x):  # noqa: SIM102
        if steps.is_opaque([*present(call.tensors).values(), *moments]):
            return tiles.normalize(call, moments, mask)
    stack = torch.stack([each.expand(call.norm.sets(x.shape)) for each in moments])
    tensors = call.tensors._replace(moments=stack[None])
    return steps.normalize.formula(call._replace(tensors=tensors)).out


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
