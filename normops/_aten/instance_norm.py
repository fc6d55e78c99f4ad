"""`instance_norm`, on the tensor as it is: stock folds the batch into the channels first."""

import functools
from typing import Any

from torch import Tensor

from .._fused.autograd import normalize
from .._runtime import calls, gate, layout
from .._runtime.cache import cached
from .._runtime.layout import Signatures
from .._runtime.run import Call, Norm
from .._stats import count_fallback
from .batch_norm import refusal
from .registry import Kernel, Registry

OP = "instance_norm"


def register(registry: Registry) -> None:
    kernel = functools.partial(instance_norm, registry.settings.keep_layout)
    registry.composite("instance_norm", kernel)


def instance_norm(keep_layout: bool, stock: Kernel, keyset: Any, x: Tensor, *args: Any) -> Tensor:
    """`args` is weight, bias, both buffers, use_input_stats, momentum, eps and cudnn_enabled."""
    # Whether stock takes a rank above 5 depends on whether it picks cuDNN, so it decides.
    if not gate.admits(keyset, x) or x.dim() > 5:
        return stock(keyset, x, *args)
    if not keep_layout:
        # Here and not inside the call, so that backward finds the copy and need not repeat it.
        x = x.contiguous()
    tensors = x, *args[:4]
    call = _forward(tensors, args[4], keep_layout)
    if isinstance(call, str):
        count_fallback(OP, call)
        return stock(keyset, x, *args)
    return normalize(OP, call, (*tensors, None), (args[6], args[5], 0.0))


@cached
def _forward(tensors: Signatures, use_input_stats: bool, keep_layout: bool) -> Call | str:
    x, weight, bias, running_mean, running_var = tensors
    if reason := refusal(OP, x, (weight, bias), (running_mean, running_var), use_input_stats):
        return reason
    norm = Norm.of(OP, 0, use_input_stats)
    strides = layout.kept(x) if keep_layout else layout.contiguous(x.shape)
    return calls.forward(norm, strides, *tensors)
