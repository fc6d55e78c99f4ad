"""The ops of `steps.py` in differentiable stock ops."""

import math

import torch
from torch import Tensor

from .._operands import Tensors
from .._planner.spec import Norm
from . import formula
from .schemas import Call


def exact_type(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64


def measure(call: Call) -> Tensors:
    norm, x, mask = call.norm, call.tensors.x, call.tensors.mask
    shape, width, dtype = norm.sets(x.shape), norm.width(x.shape[1]), exact_type(x)
    if mask is None:
        positions = math.prod(x.shape[2:]) * (x.shape[0] if norm.pooled else 1)
        count = torch.full(shape, positions * width, dtype=dtype, device=x.device)
    else:
        valid = mask.sum() if norm.pooled else mask.flatten(1).sum(1, keepdim=True)
        count = (valid * width).to(dtype).expand(shape)
    if x.numel():
        _, (mean, error), var = formula.moments(norm, formula.shifted(Tensors(x)), mask)
        mean, var = (mean.to(dtype) + error).view(shape), var.view(shape) * count.sign()
    else:  # An empty rank must still reach the collective in backward.
        mean = var = count + x.sum()
    merged = torch.stack([count, mean, var])
    return Tensors(merged=merged, mean=statistics(merged, x, call.scalars.eps))


def announce(call: Call) -> Tensors:
    own = measure(call)
    mean, _, rstd = own.mean.unbind()
    return Tensors(message=torch.cat([mean, rstd, own.merged[0, :1].to(mean.dtype)]))


def _moments_in(messages: Tensor, eps: float) -> Tensor:
    channels = messages.shape[1] // 2
    mean, rstd, count = messages.to(exact_type(messages)).split([channels, channels, 1], 1)
    return torch.stack([count.expand_as(mean), mean, rstd.pow(-2) - eps], 1)


def merge(call: Call) -> Tensors:
    return Tensors(merged=_merged(call.tensors.x))


def _merged(parts: Tensor) -> Tensor:
    """Merge along the first dimension, by Chan's formula."""
    count = parts[:, 0].detach().sum(0)
    share = parts[:, 0].detach() / count.clamp(min=1)
    means, variances = (torch.where(share > 0, parts[:, field], 0) for field in (1, 2))
    mean = (share * means).sum(0)
    mean = mean + (share * (means - mean)).sum(0)  # Equal means then merge exactly.
    return torch.stack([count, mean, (share * (variances + (means - mean).square())).sum(0)])


def statistics(moments: Tensor, x: Tensor, eps: float) -> Tensor:
    """Return the packed statistics. The mean's gradient passes through its rounding error."""
    count, mean, var = moments.unbind()
    wide = torch.promote_types(x.dtype, torch.float32)
    rounded, spread = mean.detach().to(wide), var + eps
    # An empty set's rstd must be finite, also with an eps of 0.
    rstd = torch.where((count > 0) | (spread > 0), spread, 1).rsqrt()
    return torch.stack([rounded, (mean - rounded).to(wide), rstd.to(wide)])


def normalize(call: Call) -> Tensors:
    t = call.tensors
    parts = t.moments if t.message is None else _moments_in(t.message, call.scalars.eps)
    merged = _merged(parts) if parts.shape[0] > 1 else parts[0].clone()
    packed = statistics(merged, t.x, call.scalars.eps)
    y = formula.forward(Call(t._replace(mean=packed), call.norm, call.scalars, {"applies": True}))
    if t.running_mean is not None:
        update_running(t.running_mean, t.running_var, merged, call.scalars.momentum)
    return Tensors(out=y[0], mean=packed, merged=merged)


def update_running(mean: Tensor, var: Tensor, moments: Tensor, momentum: float) -> None:
    """Average over the samples that have a variance. Without any, the buffers stay as they are."""
    count, means, variances = moments.detach().reshape(3, -1, mean.shape[0]).unbind()
    has_variance = count > 1
    samples, values = has_variance.sum(0), torch.where(has_variance, count, 0).sum(0)
    for buffer, terms in (mean, means), (var, variances * count / (count - 1)):
        new = torch.where(has_variance, terms, 0).sum(0) / samples
        buffer.copy_(formula.blended(buffer, new, momentum, values))


def sums(call: Call) -> Tensors:
    t = call.tensors
    gradients = formula.gradients(call.norm, t, call.scalars.negative_slope)
    dtypes = {"out": t.x.dtype, "dresidual": formula.dtype_of(call.others["residual_dtype"], t.x)}

    def result(name: str) -> Tensor:
        if name in dtypes:
            return formula.laid_out_like(t.x, gradients[name].to(dtypes[name]))
        if name == "dmoments":
            return gradients[name].to(exact_type(t.x))
        if name in ("dweight", "dbias"):
            dtype = formula.dtype_of(call.others.get(f"{name[1:]}_dtype"), t.weight)
            return gradients[name].to(dtype)
        return torch.cat([gradients["dbias"], gradients["dweight"] / t.mean[2]])

    return Tensors(**{name: result(name) for name in call.others["wanted"].split()})


def spread(call: Call) -> Tensors:
    t, norm = call.tensors, call.norm
    if t.dmoments is not None:
        dmean, dvar = t.dmoments.unbind()
    else:
        scale = -t.mean[2] if t.weight is None else -t.mean[2] * t.weight
        sum_dz, sum_dz_xc = t.message.chunk(2)
        dmean, dvar = scale * sum_dz, scale * t.mean[2].square() / 2 * sum_dz_xc
    count, mean = t.moments[0].clamp(min=1), t.moments[1]
    x = formula.only_valid(formula.shifted(t), t.mask)
    centre, slope = mean.detach().to(x.dtype), 2 * dvar / count
    offset = dmean / count - slope * (mean - centre)
    centre, slope, offset = (_by_channel(norm, v.to(x.dtype), x) for v in (centre, slope, offset))
    dx = (x - centre) * slope + offset
    if t.dy is not None:
        dx = dx + formula.gradients(norm, t, call.scalars.negative_slope)["out"]
    return Tensors(out=formula.laid_out_like(t.x, formula.only_valid(dx, t.mask).to(t.x.dtype)))


def _by_channel(norm: Norm, statistic: Tensor, x: Tensor) -> Tensor:
    """Shape the sets' values to broadcast against x."""
    channels = statistic[..., None].expand(*statistic.shape, norm.width(x.shape[1]))
    return channels.reshape(1 if norm.pooled else x.shape[0], x.shape[1], *[1] * (x.dim() - 2))
