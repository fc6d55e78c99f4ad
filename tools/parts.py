"""Run a norm on parts of its input: tile by tile, or as the one rank of a process group."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normops import functional

CUT = "x", "residual", "mask"


def in_tiles(
    norm: Callable[..., Tensor], tensors: dict[str, Any], lengths: Sequence[int], **kind: Any
) -> Tensor:
    """Cut the last side into these lengths. `kind` has the arguments of `moments`."""
    pieces = {name: tensors[name].split(list(lengths), -1) for name in CUT if name in tensors}
    tiles = [{name: cut[k] for name, cut in pieces.items()} for k in range(len(lengths))]
    whole = functional.merge_moments(
        functional.moments(tile["x"], **kind, mask=tile.get("mask")) for tile in tiles
    )
    untracked = tensors | {"running_mean": None, "running_var": None}
    results = [
        norm((untracked if number else tensors) | tile, moments=whole)
        for number, tile in enumerate(tiles)
    ]
    return torch.cat(results, -1)


@contextlib.contextmanager
def lone_rank(backend: str = "gloo") -> Iterator[Any]:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
