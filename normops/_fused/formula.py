"""The ops `forward` and `backward` in differentiable stock ops.

These serve callers that must see into the norm: higher derivatives, transforms, subclasses that
wrap tensors, and exporters.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS
from .._operands import DIFFERENTIABLE, Shape, Tensors
from .._planner.spec import Norm
from . import schemas
from .epilogue import before_activation, epilogue
from .schemas import Call
from .spec import with_stand_ins


def dtype_of(name: str | None, default: Tensor) -> torch.dtype:
    return getattr(torch, name) if name else default.dtype


def no_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot ask, and these ops narrow nothing.
        return contextlib.nullcontext()
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def _without_autocast(function: Callable[[Call], Any]) -> Callable[[Call], Any]:
    def run(call: Call) -> Any:
        with no_autocast(next(each for each in call.tensors if each is not None).device.type):
            return function(call)

    return run


def _as_sets(norm: Norm, x: Tensor) -> Tensor:
    """Reshape x to (samples, sets, values)."""
    if norm.per_position:
        return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).mT
    sets = norm.groups or x.shape[1]
    return x.reshape(x.shape[0], sets, math.prod(x.shape[1:]) // sets)


def _by_set(norm: Norm, statistic: Tensor) -> Tensor:
    return statistic[None, :, None] if norm.pooled else statistic[:, :, None]


def _shaped_like(norm: Norm, x: Tensor, sets: Tensor) -> Tensor:
    return (sets.mT if norm.per_position else sets).reshape(x.shape)


def only_valid(tensor: Any, mask: Tensor | None) -> Any:
    return tensor if mask is None or tensor is None else torch.where(mask, tensor, 0)


def _mean(norm: Norm, sets: Tensor, valid: Tensor | None = None) -> Tensor:
    dims = (0, 2) if norm.pooled else 2
    if valid is None:
        return sets.mean(dims, keepdim=True)
    count = valid.sum(dims, keepdim=True).clamp(min=1)
    return only_valid(sets, valid).sum(dims, keepdim=True) / count


def _valid(norm: Norm, x: Tensor, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else _as_sets(norm, mask.expand(x.shape))


def moments(
    norm: Norm, x: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return the centred sets, the mean with its rounding error, and the variance.

    A set with no valid value has a variance of 1, so that its rstd is finite with any eps.
    """
    sets, means, valid = _as_sets(norm, only_valid(x, mask)), [], _valid(norm, x, mask)
    if norm.form == "centred":
        mean = _mean(norm, sets, valid)
        error = _mean(norm, sets - mean, valid)
        sets, means = only_valid(sets - mean - error, valid), [mean, error]
    variance = _mean(norm, sets * sets, valid)
    if valid is not None:
        variance = variance + (valid.sum((0, 2) if norm.pooled else 2, keepdim=True) == 0)
    return sets, means, variance


def blended(old: Tensor, new: Tensor, momentum: float, count: Tensor | None) -> Tensor:
    """Return a running statistic's next value. It stays where a count is below two."""
    updated = (1 - momentum) * old.to(new.dtype) + momentum * new
    return updated if count is None else torch.where(count > 1, updated, old)


def _rstd(norm: Norm, variance: Tensor, eps: float) -> Tensor:
    """Return rstd as it is saved, with a minus sign where eps has clamped it."""
    if norm.form != "clamped":
        return (variance + eps).rsqrt()
    clamped = variance.sqrt() < eps
    return torch.where(clamped, -1 / eps, variance.masked_fill(clamped, 1).rsqrt())


def normalized(norm: Norm, x: Tensor, eps: float) -> Tensor:
    centred, _, variance = moments(norm, shifted(Tensors(x)))
    return _shaped_like(norm, x, centred * _rstd(norm, variance, eps).abs())


def on_total(call: Call) -> tuple[Call, Tensor | None]:
    """Return the call with its total in x's place, and that total, if it has one."""
    t = call.tensors
    if not schemas.has_total(t):
        return call, None
    total = shifted(Tensors(t.x, shift=t.sum_shift))
    total = (total if t.skip is None else total + t.skip) * call.scalars.factor
    total = laid_out_like(t.x, total.to(t.x.dtype))
    return call._replace(tensors=t._replace(x=total, skip=None, sum_shift=None)), total


def shifted(tensors: Tensors) -> Tensor:
    """Return x + shift in the accumulation type."""
    x = tensors.x.to(torch.promote_types(tensors.x.dtype, torch.float32))
    return x if tensors.shift is None else x + tensors.shift.to(x.dtype)


def _unpacked(signs: Tensor, x: Tensor) -> Tensor:
    """Return values with the signs of the bit mask. `_planner/signs.py` has its format."""
    places = torch.arange(x.numel() // signs.numel(), dtype=signs.dtype, device=signs.device)
    z = (signs[..., None] >> places & 1).to(x.dtype) - 0.5
    return (
        z.reshape(x.shape) if signs.dim() == 3 else z.reshape(x.movedim(1, -1).shape).movedim(-1, 1)
    )


@_without_autocast
def forward(call: Call) -> tuple[Tensor | None, ...]:
    call, total = on_total(call)
    t, norm = call.tensors, call.norm
    x, eps = only_valid(shifted(t), t.mask), call.scalars.eps
    terms: list[Any] = [None, None]
    if norm.source == "input":
        centred, means, variance = moments(norm, x, t.mask)
        statistics = [*means, _rstd(norm, variance, eps)]
        if call.others["tracks"]:
            count = (
                centred.numel() // max(means[0].numel(), 1)
                if t.mask is None
                else t.mask.sum().to(x.dtype)
            )
            terms = [v.detach().mean((0, 2)) for v in (means[0], variance * count / (count - 1))]
    elif norm.source == "moments":
        statistics = [_by_set(norm, each) for each in t.mean.unbind()]
        centred = _as_sets(norm, x) - statistics[0] - statistics[1]
    else:
        mean, variance = (each.to(x.dtype)[:, None] for each in (t.running_mean, t.running_var))
        centred, statistics = _as_sets(norm, x) - mean, [mean, (variance + eps).rsqrt()]
    z, slope = _shaped_like(norm, x, centred * statistics[-1].abs()), call.scalars.negative_slope
    fusion = only_valid(t.residual, t.mask), norm.activation, slope, t.prelu, t.scale
    y = only_valid(epilogue(z, t.weight, t.bias, *fusion), t.mask)
    packed = torch.stack([each.detach().reshape(norm.sets(x.shape)) for each in statistics])
    y = laid_out_like(t.x, y.to(dtype_of(norm.dtype, t.x)))
    return y if call.others["applies"] else None, total, packed, None, *terms


@_without_autocast
def backward(call: Call) -> tuple[Tensor | None, ...]:
    tensors, wanted, results = with_stand_ins(call).tensors, schemas.wanted(call), {}
    found = gradients(call.norm, tensors, call.scalars.negative_slope)
    for name, shape, *_, field in (each for each in DIFFERENTIABLE if each.name in wanted):
        dtype = dtype_of(call.others.get(f"{name}_dtype"), getattr(tensors, name))
        gradient = found[field].to(dtype)
        results[name] = laid_out_like(tensors.x, gradient) if shape is Shape.FULL else gradient
    return tuple(results.get(each.name) for each in DIFFERENTIABLE)


def gradients(norm: Norm, t: Tensors, negative_slope: float) -> dict[Any, Any]:
    """Return the gradients in the accumulation type, by their fields in `Tensors`."""
    t = t._replace(residual=only_valid(t.residual, t.mask), dy=only_valid(t.dy, t.mask))
    statistics, x = t.mean, only_valid(shifted(t), t.mask)
    if norm.source == "input":
        # The saved statistics have no derivative, so these are computed from x again.
        centred, _, variance = moments(norm, x, t.mask)
        saved = statistics[-1].reshape(variance.shape)
        varies = ~(saved < 0)
        change = (variance - variance.detach()) * varies
        # This has the saved rstd's value, and the derivative of (variance + eps)^-½.
        rstd = saved.abs() * (1 + change * saved * saved).rsqrt()
    elif norm.source == "moments":
        mean, error, rstd = (_by_set(norm, each) for each in statistics.unbind())
        centred = _as_sets(norm, x) - mean - error
    else:
        centred, rstd = _as_sets(norm, x) - statistics[0, :, None], statistics[1, :, None]
    sets = centred * rstd
    standard = _shaped_like(norm, x, sets)

    def sum_per_channel(terms: Tensor) -> Tensor:
        planes = terms.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        return planes.sum(2 if norm.per_sample else (0, 2))

    def times(dz: Tensor, vector: Tensor | None) -> Tensor:
        # Batched gradients have no rule for the `flatten` in `epilogue.affine`.
        return dz if vector is None else dz * vector.reshape(*vector.shape, *[1] * (x.dim() - 2))

    dz, dprelu = t.dy.to(x.dtype), None
    if t.signs is not None:
        z = _unpacked(t.signs, x)
    elif t.out is not None:
        z = t.out.to(x.dtype)
    elif norm.activation:
        z = before_activation(standard, t.weight, t.bias, t.residual, t.scale)
    if t.prelu is not None:
        dprelu = sum_per_channel(torch.where(z > 0, 0, dz * z))
        dz = torch.where(z > 0, dz, times(dz, t.prelu))
    elif norm.activation:
        dz = ACTIVATIONS[norm.activation].backward(dz, z, negative_slope)

    dresidual, dscale = dz, None
    if t.scale is not None:
        dz, dscale = dz * t.scale, times(dz * standard, t.weight)
        dscale = dscale if t.bias is None else dscale + times(dresidual, t.bias)

    dx = _as_sets(norm, times(dz, t.weight))
    if norm.source == "input":
        valid = _valid(norm, x, t.mask)
        offset = _mean(norm, dx, valid) if norm.form == "centred" else 0
        dx = dx - offset - sets * (_mean(norm, dx * sets, valid) * varies)
    dmoments = None
    if norm.source == "moments":
        terms = torch.stack([dx * rstd, dx * sets * rstd * rstd / 2])
        dmoments = -terms.sum((1, 3) if norm.pooled else 3)
    return {
        "dmoments": dmoments,
        "out": only_valid(_shaped_like(norm, x, dx * rstd), t.mask),
        "dweight": sum_per_channel(dz * standard),
        "dbias": sum_per_channel(dz),
        "dresidual": dresidual,
        "dscale": dscale,
        "dprelu": dprelu,
    }


def laid_out_like(x: Tensor, tensor: Tensor) -> Tensor:
    """Give the tensor the strides of `empty_like(x)`, by ops that every transform supports."""
    order = [dim for dim in x.dim_order() if x.shape[dim] != 1]
    order = [dim for dim in range(x.dim()) if dim not in order] + order
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(x.dim())])
