"""Tensor signatures, and what their strides say about memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Strides = tuple[int, ...]
Order = tuple[int, ...]  # dimensions, outermost in memory first


class Signature(NamedTuple):
    """All about a tensor that a plan or a compiled kernel depends on."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    device: torch.device
    aligned: bool | None = True  # None: the tensor has no memory


Signatures = Sequence[Any]  # a Signature for each tensor, and None for each absent one


def strides_in(order: Order, shape: Sequence[int]) -> Strides:
    return tuple(
        math.prod(shape[inner] for inner in order[order.index(dim) + 1 :])
        for dim in range(len(shape))
    )


def contiguous(shape: Sequence[int]) -> Strides:
    return strides_in(tuple(range(len(shape))), shape)


def channels_last(shape: Sequence[int]) -> Strides:
    return strides_in((0, *range(2, len(shape)), 1), shape)


def has_layout(tensor: Signature, strides: Strides) -> bool:
    """Strides of dimensions of size 1 address nothing, so they may differ."""
    pairs = zip(tensor.shape, tensor.strides, strides, strict=True)
    return all(size == 1 or own == other for size, own, other in pairs)


def order_of(tensor: Signature) -> Order:
    """Dimensions of size 1 go first, where they leave the longest span."""
    shape, strides = tensor.shape, tensor.strides
    return tuple(sorted(range(len(shape)), key=lambda dim: (shape[dim] > 1, -strides[dim])))


def _meta(tensor: Signature) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, device="meta")


def preserved(tensor: Signature) -> Strides:
    """The strides of `torch.empty_like`."""
    if has_layout(tensor, strides_in(order_of(tensor), tensor.shape)):
        return tensor.strides
    return torch.empty_like(_meta(tensor)).stride()


def suggested(tensor: Signature) -> Strides:
    """The strides of ATen's `suggest_memory_format`."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    candidate = formats.get(len(tensor.shape))
    if candidate and torch.ops.aten.is_strides_like_format(_meta(tensor), candidate):
        return channels_last(tensor.shape)
    return contiguous(tensor.shape)


def kept(tensor: Signature) -> Strides:
    """Channels last, at any rank, if the tensor is; contiguous otherwise."""
    last = channels_last(tensor.shape)
    if has_layout(tensor, last) and not has_layout(tensor, contiguous(tensor.shape)):
        return last
    return suggested(tensor)
