"""What the planner and the executors need from a device: its description, and memory on it."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._planner.problem import Hardware
from . import driver

MAX_CLUSTER = 16


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def is_nvidia(device: torch.device) -> bool:
    """Return whether kernels are compiled for an NVIDIA GPU, and so may use its own features."""
    return device.type == "cuda" and not torch.version.hip and not is_interpreted()


def launches_directly(device: torch.device) -> bool:
    return is_nvidia(device) and driver.is_available()


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    """Describe the device. Only the launcher can find out how large its clusters may be."""
    if device.type != "cuda":
        return Hardware()
    card, nvidia = torch.cuda.get_device_properties(device), is_nvidia(device)
    hardware = Hardware(
        card.multi_processor_count, card.L2_cache_size, nvidia, card.warp_size,
        pdl=nvidia and card.major >= 9, card="-".join(re.findall(r"[a-z\d]+", card.name.lower())),
    ).with_clusters(1)  # fmt: skip
    if not launches_directly(device) or card.major < 8:  # Older chips cannot copy asynchronously.
        return hardware
    attribute = functools.partial(driver.device_attribute, index=device.index)
    hardware = dataclasses.replace(hardware, shared_bytes=attribute(driver.DEVICE_MAX_SHARED_BYTES))
    return hardware.with_clusters(MAX_CLUSTER if attribute(driver.DEVICE_CLUSTER_LAUNCH) else 1)


def context_id(device: torch.device) -> int:
    """A plan serves one CUDA context: a green context has only some of the multiprocessors."""
    if device.type != "cuda" or not driver.is_available():
        return 0
    return driver.context_id(_compat.current_raw_stream(device.index))


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    if device.type == "cuda":
        return torch.cuda.device(device)
    return torch.accelerator.device_index(device.index)


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """Return a function from a shape, strides and a dtype to a new tensor on `device`.

    A CUDA device must be the current one when it is called.
    """
    return _compat.empty_strided_cuda if device.type == "cuda" else dispatching_allocator(device)


def dispatching_allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )
