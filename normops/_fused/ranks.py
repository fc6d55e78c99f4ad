"""Share moments between the ranks of `torch.distributed`, with one collective each way."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .statistics import Moments, merged


def shared(local: Moments, group: Any) -> Moments:
    """Merge the moments of all ranks, in the same order on each."""
    own = torch.stack(list(local))
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not in process_group")
    # A sum with zeros gathers exactly, and unlike a gather, every backend has its transpose.
    padding = (0, 0) * own.dim() + (rank, ranks - rank - 1)
    rows = _AllReduce.apply(torch.constant_pad_nd(own[None], padding), group)
    return merged(Moments(rows[:, 0].detach(), rows[:, 1], rows[:, 2]))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        # Dynamo in torch 2.11 loses the gradient of a result that was changed in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
