"""Tensors in awkward layouts, and allocations that expose stray writes and missed ones."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from normops import _compat
from normops._runtime import cache, device

LAYOUTS = ("first", "last", "video", "reversed", "sliced", "offset", "expanded")
GUARD_BYTES = 256
POISON = 0xFF  # NaN in every float type


def arrange(values: Tensor, layout: str) -> Tensor:
    """A copy in one of LAYOUTS. "expanded" repeats the first index of the last dimension."""
    dims = list(range(values.dim()))
    if layout == "expanded":
        return values[..., :1].clone().expand(values.shape)
    if layout == "sliced":
        wider = values.new_full((*values.shape[:-1], 2 * values.shape[-1]), torch.nan)
        return wider[..., ::2].copy_(values)
    if layout == "offset":
        return (
            values.new_full((values.numel() + 1,), torch.nan)[1:].view(values.shape).copy_(values)
        )
    order = {
        "first": dims,
        "last": [0, *dims[2:], 1],
        "video": [0, *dims[2:3], 1, *dims[3:]],
        "reversed": dims[::-1],
    }[layout]
    return torch.empty_permuted(
        values.shape, order, dtype=values.dtype, device=values.device
    ).copy_(values)


@contextlib.contextmanager
def guarded(device_type: str) -> Iterator[None]:
    """Poison what either executor allocates, and check on exit the bytes on both sides of it."""
    blocks: list[Tensor] = []

    def empty_strided(shape: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
        dtype, where = options.get("dtype") or torch.get_default_dtype(), options.get("device")
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = (extent if all(shape) else 0) * dtype.itemsize + 2 * GUARD_BYTES
        blocks.append(torch.full((size,), POISON, dtype=torch.uint8, device=where))
        tensor = torch.empty(0, dtype=dtype, device=where)
        offset = GUARD_BYTES // dtype.itemsize
        return tensor.set_(blocks[-1].untyped_storage(), offset, shape, strides)

    # C++ allocates through the dispatcher, and Python past it.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        library.impl("empty_strided", empty_strided, device_type.upper())
    cache.forget()
    try:
        with mock.patch.object(device, "allocator", device.dispatching_allocator):
            yield
    finally:
        _compat.destroy(library)
        cache.forget()
    guards = [side for block in blocks for side in (block[:GUARD_BYTES], block[-GUARD_BYTES:])]
    if guards and not (torch.cat(guards) == POISON).all():
        raise AssertionError("a kernel wrote outside its outputs")
