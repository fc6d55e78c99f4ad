"""What the engine needs from a device: its description, and memory on it."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .._planner.problem import Hardware


def is_nvidia(device: torch.device) -> bool:
    """Whether kernels are compiled for an NVIDIA GPU, and so may use what only those have."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return device.type == "cuda" and not torch.version.hip and not interpreted


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware()
    from .launch import DIRECT  # imports Triton, which `functional` can do without

    card, nvidia = torch.cuda.get_device_properties(device), is_nvidia(device)
    hopper = nvidia and card.major >= 9
    # Eight is the size that every such GPU supports. Only the direct launch can ask for a cluster.
    cluster = 8 if hopper and DIRECT else 1
    return Hardware(card.multi_processor_count, card.L2_cache_size, nvidia, hopper, cluster)


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """A function from shape, strides and dtype to a new tensor on `device`.

    A CUDA device must be the current one when it is called.
    """
    if device.type == "cuda":
        # Inductor's allocator, which skips the dispatcher.
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )
