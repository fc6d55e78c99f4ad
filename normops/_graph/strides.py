"""Compare the layouts of fake tensors, without adding guards on their sizes."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat import are_same_size, hint
from .._planner import layout
from .._runtime.signature import CHANNELS_LAST


def are_equal(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(are_same_size, first, second))


def has_strides(tensor: Tensor, strides: Any) -> bool:
    """A batch of one may have any stride. ATen infers formats from the other strides of size 1."""
    start = int(statically_known_true(tensor.shape[0] == 1)) if tensor.dim() else 0
    return are_equal(tensor.stride()[start:], strides[start:])


def format_of(tensor: Tensor) -> torch.memory_format | None:
    if has_strides(tensor, layout.contiguous(tensor.shape)):
        return torch.contiguous_format
    if tensor.dim() in CHANNELS_LAST and has_strides(tensor, layout.channels_last(tensor.shape)):
        return getattr(torch, CHANNELS_LAST[tensor.dim()])
    return None


def is_channels_last(tensor: Tensor) -> bool:
    """A tensor that is contiguous too counts."""
    pairs = zip(tensor.shape, tensor.stride(), layout.channels_last(tensor.shape), strict=True)
    return all(statically_known_true(n == 1) or are_same_size(a, b) for n, a, b in pairs)


def order_of(tensor: Tensor) -> layout.Order:
    """Return the order of dimensions that gives exactly these strides, or () if there is none."""
    shape, given = tensor.shape, tensor.stride()
    order = sorted(range(len(shape)), key=lambda d: (-hint(given[d]), hint(shape[d]) == 1))
    return tuple(order) if are_equal(given, layout.strides_in(tuple(order), shape)) else ()


def has_unit_size(tensor: Tensor) -> bool:
    """With a size of one, `contiguous` may be satisfied, and leave the strides alone."""
    return any(statically_known_true(size == 1) for size in tensor.shape[1:])
