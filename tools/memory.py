"""Tensors in awkward layouts, and allocations that expose stray writes and missed ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from normops._runtime import run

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
def guarded() -> Iterator[None]:
    """Poison all that the engine allocates, and check on exit the bytes on either side of it."""
    blocks: list[Tensor] = []

    def allocator(device: torch.device) -> Any:
        def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
            size = torch.Size(shape).numel() * dtype.itemsize + 2 * GUARD_BYTES
            blocks.append(torch.full((size,), POISON, dtype=torch.uint8, device=device))
            tensor = torch.empty(0, dtype=dtype, device=device)
            return tensor.set_(
                blocks[-1].untyped_storage(), GUARD_BYTES // dtype.itemsize, shape, strides
            )

        return empty

    with mock.patch.object(run, "allocator", allocator):
        yield
    guards = [side for block in blocks for side in (block[:GUARD_BYTES], block[-GUARD_BYTES:])]
    if guards and not (torch.cat(guards) == POISON).all():
        raise AssertionError("a kernel wrote outside its outputs")
