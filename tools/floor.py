"""The floor of an inference step: the GPU time of its convolutions and matrix products alone."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .timing import Work, graph_time

aten = torch.ops.aten
PRODUCTS = aten.convolution, aten.mm, aten.addmm, aten.bmm, aten.baddbmm


@dataclass
class Like:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def random(self) -> Tensor:
        """A GPU draws less power on zeros, and so runs faster."""
        span = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        values = torch.randn(span + 1, dtype=self.dtype, device=self.device)
        return values.as_strided(self.shape, self.strides)


class Products(TorchDispatchMode):
    """This mode counts each distinct product. Attention is two of them in one op."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = collections.Counter[str]()
        self.calls: dict[str, Any] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in PRODUCTS or "_scaled_dot_product" in op.name():
            call = tree_map_only(
                Tensor,
                lambda t: Like(t.shape, t.stride(), t.dtype, t.device),
                (op, args, kwargs or {}),
            )
            self.calls[repr(call)] = call
            self.counts[repr(call)] += 1
        return op(*args, **(kwargs or {}))


def _at_its_best(op: Any, args: Any, kwargs: Any) -> Work:
    """A convolution runs in channels last and with no bias, which spares cuDNN all other passes."""
    args, kwargs = tree_map_only(Like, Like.random, (args, kwargs))
    if op.overloadpacket is aten.convolution:
        args = *(t.movedim(1, -1).contiguous().movedim(-1, 1) for t in args[:2]), None, *args[3:]
    return functools.partial(op, *args, **kwargs)


def floor_time(step: Work, time: Callable[[Work], float] = graph_time) -> float:
    with Products() as products:
        step()
    return sum(n * time(_at_its_best(*products.calls[key])) for key, n in products.counts.items())
