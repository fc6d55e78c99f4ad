"""SyncBatchNorm's five ops: the engine's steps, with `torch.distributed`'s collectives between."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import calls, layout
from .._runtime.cache import cached
from .._runtime.layout import Signature, Signatures
from .._runtime.run import Call, Norm, accumulation_type
from .._stats import count_fallback, counters
from .batch_norm import has_channels_innermost
from .registry import Kernel, Registry

OP = "sync_batch_norm"
LOCAL, GIVEN = Norm(pooled=True, partial=True), Norm(pooled=True, source="given")


def register(registry: Registry) -> None:
    registry.leaf("batch_norm_stats", stats)
    registry.leaf("batch_norm_gather_stats_with_counts", gather_stats_with_counts)
    registry.leaf("batch_norm_elemt", elemt)
    registry.leaf("batch_norm_backward_reduce", backward_reduce)
    registry.leaf("batch_norm_backward_elemt", backward_elemt)


def _serve(
    call: Call | str,
    stock: Callable[[], Any],
    tensors: tuple[Any, ...],
    eps: float = 0.0,
    momentum: float = 0.0,
) -> Any:
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock()
    outputs = call(tensors, (eps, momentum, 0.0))
    if call.problem.backward:
        counters[OP].backward += 1
    else:
        counters[OP].forward += 1
    return outputs


def _refusal(
    x: Signature,
    parameters: tuple[Signature | None, ...] = (),
    sums: tuple[Signature, ...] = (),
    dy: Signature | None = None,
) -> str | None:
    if reason := calls.refusal(x, *parameters, *sums, dy):
        return reason
    fits = (
        calls.are_vectors(x, parameters + sums)
        and calls.share_type(x, parameters)
        and all(t.dtype == accumulation_type(x.dtype) for t in sums)
        and (dy is None or (dy.shape, dy.dtype) == (x.shape, x.dtype))
    )
    return None if fits else "arguments"


def _statistic(x: Signature) -> Signature:
    return calls.dense(x.shape[1:2], accumulation_type(x.dtype), x)


def stats(stock: Kernel, keyset: Any, x: torch.Tensor, eps: float) -> Any:
    return _serve(_stats((x,)), functools.partial(stock, keyset, x, eps), (x,), eps)


@cached
def _stats(tensors: Signatures) -> Call | str:
    (x,) = tensors
    return _refusal(x) or Call(LOCAL, {"x": x}, {"mean": _statistic(x), "rstd": _statistic(x)})


def gather_stats_with_counts(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is x, each rank's mean and rstd, both running statistics, momentum, eps and counts."""
    tensors = *args[1:5], args[7], None
    call = _gather(tensors)
    return _serve(call, functools.partial(stock, keyset, *args), tensors, args[6], args[5])


@cached
def _gather(tensors: Signatures) -> Call | str:
    means, rstds, running_mean, running_var, counts, _ = tensors
    running = running_mean, running_var
    if reason := calls.refusal(means, rstds, *running, counts):
        return reason
    if not (
        len(means.shape) == 2
        and (rstds.shape, rstds.dtype, counts.shape) == (means.shape, means.dtype, means.shape[:1])
        and calls.are_vectors(means, running)
        and (all(running) or not any(running))
        and all(accumulation_type(t.dtype) == means.dtype for t in (means, *running) if t)
    ):
        return "arguments"
    inputs = {"rank_mean": means, "rank_rstd": rstds, "running_mean": running_mean}
    # An x that is never passed: it only tells the engine the channels and the dtype.
    inputs |= {
        "running_var": running_var,
        "counts": counts,
        "x": calls.dense(means.shape, means.dtype, means),
    }
    return Call(GIVEN, inputs, {"mean": _statistic(means), "rstd": _statistic(means)})


def elemt(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is x, weight, bias, mean, rstd and an eps that nothing reads."""
    return _serve(_elemt(args[:5]), functools.partial(stock, keyset, *args), args[:5])


@cached
def _elemt(tensors: Signatures) -> Call | str:
    x, weight, bias, mean, rstd = tensors
    inputs = {"x": x, "weight": weight, "bias": bias, "mean": mean, "rstd": rstd}
    out = x._replace(strides=layout.preserved(x))
    return _refusal(x, (weight, bias), (mean, rstd)) or Call(GIVEN, inputs, {"out": out})


def backward_reduce(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is dy, x, mean, rstd, weight, and whether x, weight and bias need gradients."""
    call = _backward_reduce(args[:5], *args[5:])
    return _serve(call, functools.partial(stock, keyset, *args), args[:4])


@cached
def _backward_reduce(tensors: Signatures, *wanted: bool) -> Call | str:
    dy, x, mean, rstd, weight = tensors
    if reason := _refusal(x, (weight,), (mean, rstd), dy):
        return reason
    total = _statistic(x) if wanted[0] else None
    parameter = calls.dense(mean.shape, (weight or mean).dtype, x)
    outputs = {"sum_dy": total, "sum_dy_xmu": total, "dweight": parameter if wanted[1] else None}
    outputs["dbias"] = parameter if wanted[2] else None
    return Call(LOCAL, {"dy": dy, "x": x, "mean": mean, "rstd": rstd}, outputs)


def backward_elemt(stock: Kernel, keyset: Any, *args: Any) -> Any:
    """`args` is dy, x, mean, rstd, weight, the two sums over all ranks, and each rank's count."""
    return _serve(_backward_elemt(args), functools.partial(stock, keyset, *args), args)


@cached
def _backward_elemt(tensors: Signatures) -> Call | str:
    dy, x, mean, rstd, weight, sum_dy, sum_dy_xmu, counts = tensors
    if reason := _refusal(x, (weight,), (mean, rstd, sum_dy, sum_dy_xmu), dy):
        return reason
    if counts.dtype != torch.int32 or counts.device != x.device or 0 in counts.shape:
        return "arguments"
    names = "dy", "x", "mean", "rstd", "weight", "sum_dy", "sum_dy_xmu", "counts"
    last = has_channels_innermost(x) and has_channels_innermost(dy)
    out = x if last else x._replace(strides=layout.contiguous(x.shape))
    return Call(GIVEN, dict(zip(names, tensors, strict=True)), {"out": out})
