"""What strides say about memory."""

import math
from collections.abc import Sequence

from .spec import Signature, Strides

Order = tuple[int, ...]  # dimensions, outermost in memory first


def strides_in(order: Order, shape: Sequence[int]) -> Strides:
    return tuple(
        math.prod(shape[inner] for inner in order[order.index(dim) + 1 :])
        for dim in range(len(shape))
    )


def contiguous(shape: Sequence[int]) -> Strides:
    return strides_in(tuple(range(len(shape))), shape)


def channels_last(shape: Sequence[int]) -> Strides:
    return strides_in((0, *range(2, len(shape)), 1), shape)


def dense(shape: Sequence[int], dtype: str) -> Signature:
    return Signature(tuple(shape), contiguous(shape), dtype)


def has_layout(tensor: Signature, strides: Strides) -> bool:
    """Strides of dimensions of size 1 address nothing, so they may differ."""
    pairs = zip(tensor.shape, tensor.strides, strides, strict=True)
    return all(size == 1 or own == other for size, own, other in pairs)


def is_contiguous(tensor: Signature) -> bool:
    return has_layout(tensor, contiguous(tensor.shape))


def is_channels_last(tensor: Signature) -> bool:
    """This holds at any rank. A tensor that is also contiguous does not count."""
    return has_layout(tensor, channels_last(tensor.shape)) and not is_contiguous(tensor)


def order_of(tensor: Signature) -> Order:
    """Dimensions of size 1 go first, where they leave the longest span."""
    shape, strides = tensor.shape, tensor.strides
    return tuple(sorted(range(len(shape)), key=lambda dim: (shape[dim] > 1, -strides[dim])))


def is_dense(tensor: Signature) -> bool:
    return has_layout(tensor, strides_in(order_of(tensor), tensor.shape))
