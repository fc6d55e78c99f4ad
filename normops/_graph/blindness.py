"""Which of stock's ops cannot tell their input's layout or dtype, and which gain from another."""

import operator

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._runtime.device import is_nvidia
from . import patterns, strides
from .effects import Effects, consumers, value
from .patterns import CONVOLUTIONS, POOLS, UNGROUPED_CONVOLUTIONS, Table, read

# With padding, stock's CUDA backward of `avg_pool2d` is wrong in channels last in torch 2.11.
SAFE_POOLS = {pool for pool in POOLS if not pool.__name__.startswith("avg")}
# What a residual stream passes through, with no loss but a rounding if it has 16 bits.
STREAM = {*SAFE_POOLS, *patterns.FUSED_ACTIVATIONS, operator.add, torch.add, "add", torch.cat}
POINTWISE = "add", "sub", "mul", "div", "neg", "sigmoid", "tanh", "exp"
# On batched input, their values and gradients do not depend on their inputs' strides.
# `tests/test_layouts.py` holds each of them to that.
LAYOUT_BLIND = {
    *STREAM, *CONVOLUTIONS, *patterns.STOCK_NORMS, *patterns.ADDS, *patterns.MULTIPLIES, *POINTWISE,
    *(getattr(torch, name) for name in POINTWISE), operator.sub, operator.truediv, operator.neg,
    torch.mean, "mean", F.interpolate, F.pad, F.prelu,
}  # fmt: skip

# In channels last, stock has kernels for these that raise on a tensor of this many values.
INDEXED_IN_32_BITS, INT32_MAX = {*SAFE_POOLS, F.interpolate}, 2**31 - 1

HALVES = torch.float16, torch.bfloat16

PADDED_RANKS: Table = {
    F.pad: lambda input, pad, mode="constant", value=None: (
        None if mode == "constant" else 2 + len(pad) // 2
    )
}


def can_deviate(node: Node, effects: Effects) -> bool:
    """Return whether the node may get other strides than stock's, to be restored afterwards."""
    return (
        node.target in LAYOUT_BLIND
        and _is_batched(node)
        and (effects.makes_a_tensor(node) or effects.takes_over(node))
        and not has_free_unbacked_symbols(value(node))
        and strides.format_of(value(node)) is not None
        and not (node.target in INDEXED_IN_32_BITS and _is_huge(node))
    )


def _is_batched(node: Node) -> bool:
    """Without a batch, these ops take dimension 0 for the channels, and some reject the layout."""
    rank = getattr(value(node), "ndim", None)
    if node.target in POOLS:
        return rank == POOLS[node.target]
    if node.target in CONVOLUTIONS:
        weight, _ = read(CONVOLUTIONS, node) or (None, None)
        return rank == getattr(value(weight), "ndim", 0)
    return read(PADDED_RANKS, node) in (None, rank)


def _is_huge(node: Node) -> bool:
    """With dynamic sizes, the comparison becomes one of the graph's guards."""
    tensors = filter(torch.is_tensor, map(value, [node, *node.all_input_nodes]))
    return any(has_free_unbacked_symbols(t) or t.numel() >= INT32_MAX for t in tensors)


def may_turn(conv: Node) -> bool:
    """Return whether this convolution would be quicker in channels last."""
    result, weight = value(conv), read(UNGROUPED_CONVOLUTIONS, conv)
    return bool(weight) and result.dim() == value(weight).dim() and _gains(result, value(weight))


def _gains(result: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        is_nvidia(result.device)
        and torch.backends.cudnn.enabled
        and result.dtype in HALVES
        # Backward would hold a second copy of the weight, unless autocast makes one anyway.
        and not (result.requires_grad and weight.dtype == result.dtype)
    )


def rounds(user: Node, dtype: torch.dtype) -> bool:
    """Return whether autocast rounds this node's inputs to the dtype."""
    return user.target in (*CONVOLUTIONS, F.linear) and getattr(value(user), "dtype", None) == dtype


def rounds_to(node: Node) -> torch.dtype | None:
    """Return the dtype to which autocast rounds an fp32 tensor for all of its consumers."""
    users = consumers(node) if value(node).dtype == torch.float32 else []
    return next((half for half in HALVES if users and all(rounds(u, half) for u in users)), None)
