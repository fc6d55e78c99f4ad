"""Plan for an older chip, and run those plans on the card at hand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from normops._planner.problem import Hardware
from normops._planner.tuning import KIB
from normops._runtime import launcher

SHARED_BYTES = {"ampere": 163 * KIB, "ada": 99 * KIB}  # the most that a program can have


def like(hardware: Hardware, chip: str | None) -> Hardware:
    """These chips have no clusters and no overlapped launches. The card keeps its size."""
    if chip is None:
        return hardware
    older = dataclasses.replace(hardware, pdl=False, shared_bytes=SHARED_BYTES[chip], card="")
    return older.with_clusters(1)


@functools.cache
def install(chip: str | None) -> None:
    """From now on, this process plans for the chip."""
    if chip is None:
        return
    own = launcher.hardware_here(torch.device("cuda", torch.cuda.current_device()))
    needed: Callable[..., int] = launcher.shared_bytes

    def padded(kernel: Any, launch: Any) -> int:
        """A launch takes the same share of a multiprocessor's memory as it would there."""
        size = needed(kernel, launch)
        extra = size * (own.shared_bytes - SHARED_BYTES[chip]) // SHARED_BYTES[chip]
        return size + extra // KIB * KIB if launch.shared else size

    launcher.hardware_here = lambda device: like(own, chip)
    launcher.shared_bytes = padded
