"""Describe tensors to the planner, and ask ATen which strides it would give a result."""

from typing import Any

import torch
from torch import Tensor

from .._planner import layout
from .._planner.spec import ABSENT, Signature, Strides
from .._planner.tuning import VECTOR_BYTES

CHANNELS_LAST = {4: "channels_last", 5: "channels_last_3d"}  # ATen's formats, by rank


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Any) -> Signature:
    """This does not look at the tensor's memory, so the tensor may be a fake one."""
    shape, strides = tuple(Tensor.size(tensor)), Tensor.stride(tensor)
    return Signature(shape, strides, name_of(tensor.dtype), tensor.device)


def signature_of(tensor: Tensor, slot: int = ABSENT) -> Signature:
    address = Tensor.data_ptr(tensor)
    aligned = address % VECTOR_BYTES == 0 if address else None
    return describe(tensor)._replace(aligned=aligned, slot=slot)


def _meta(tensor: Signature) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, device="meta")


def preserved(tensor: Signature) -> Strides:
    """Return the strides of `torch.empty_like`."""
    return tensor.strides if layout.is_dense(tensor) else torch.empty_like(_meta(tensor)).stride()


def suggested(tensor: Signature) -> Strides:
    """Return the strides of ATen's `suggest_memory_format`."""
    name = CHANNELS_LAST.get(len(tensor.shape))
    if name and torch.ops.aten.is_strides_like_format(_meta(tensor), getattr(torch, name)):
        return layout.channels_last(tensor.shape)
    return layout.contiguous(tensor.shape)


def kept(tensor: Signature) -> Strides:
    """Return channels-last strides, at any rank, if the tensor has them, or contiguous ones."""
    last = layout.is_channels_last(tensor)
    return layout.channels_last(tensor.shape) if last else suggested(tensor)
