"""Let a fused norm's result keep x's layout and dtype for as long as no consumer can tell."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import patterns, strides
from .effects import Effects, storages, value
from .patterns import CONVOLUTIONS, POOLS, Match, Table, consumers, read

# With padding, stock's CUDA backward of `avg_pool2d` is wrong in channels last in torch 2.11.
SAFE_POOLS = {pool for pool in POOLS if not pool.__name__.startswith("avg")}
# What a residual stream passes through, with no loss but a rounding if it has 16 bits.
STREAM = {*SAFE_POOLS, *patterns.FUSED_ACTIVATIONS, operator.add, torch.add, "add", torch.cat}
POINTWISE = "add", "sub", "mul", "div", "neg", "sigmoid", "tanh", "exp"
# On batched input, their values and gradients do not depend on their inputs' strides.
# `tests/test_layouts.py` holds each of them to that.
LAYOUT_BLIND = {
    *STREAM, *CONVOLUTIONS, *patterns.NORMS, *patterns.ADDS, *patterns.MULTIPLIES, *POINTWISE,
    *(getattr(torch, name) for name in POINTWISE), operator.sub, operator.truediv, operator.neg,
    torch.mean, "mean", F.interpolate, F.pad, F.prelu,
}  # fmt: skip

# In channels last, stock has kernels for these that raise on a tensor of this many values.
INDEXED_IN_32_BITS, INT32_MAX = {*SAFE_POOLS, F.interpolate}, 2**31 - 1

PADDED_RANKS: Table = {
    F.pad: lambda input, pad, mode="constant", value=None: (
        None if mode == "constant" else 2 + len(pad) // 2
    )
}

Restorations = dict[Node, list[Node]]  # a node that differs from stock's, and who could tell


def match_of_node(matches: list[Match]) -> dict[Node, Match]:
    return {node: found for found in matches for node in (*found.inner, *found.nodes)}


def _makes_a_tensor(node: Node, effects: Effects) -> bool:
    return (
        node.op in ("call_function", "call_method")
        and effects.is_reliable(node)
        and not storages([node]) & storages(node.all_input_nodes)
    )


def narrowed(
    matches: list[Match], effects: Effects, keep_dtype: bool
) -> tuple[dict[Node, torch.dtype], Restorations]:
    """Find the nodes that will have 16 bits where stock's have 32.

    Without `keep_dtype`, those are the norms whose result autocast rounds for every consumer.
    """
    by_node, dtypes = match_of_node(matches), dict[Node, torch.dtype]()

    def dtype_of(node: Node) -> Any:
        return dtypes.get(node) or getattr(value(node), "dtype", None)

    def rounds(user: Node, dtype: torch.dtype) -> bool:
        known = user.target in (*CONVOLUTIONS, F.linear) and effects.is_reliable(user)
        return known and value(user).dtype == dtype

    for node in effects.position:
        found, users = by_node.get(node), consumers(node)
        if found and node is found.nodes[-1]:
            sources = {dtype_of(found.tensors.x)}
        elif not found and keep_dtype and node.target in STREAM and _makes_a_tensor(node, effects):
            sources = set(map(dtype_of, node.all_input_nodes)) - {None}
        else:
            continue
        dtype = sources.pop() if len(sources) == 1 else None
        if dtype not in (torch.float16, torch.bfloat16) or value(node).dtype != torch.float32:
            continue
        if not found and dtypes.keys().isdisjoint(node.all_input_nodes):
            continue  # Autocast widens this node, and no norm does.
        rounding = [rounds(user, dtype) for user in users]
        streams = any(rounding) or any(user in by_node or user.target in STREAM for user in users)
        # A tensor that is written to must stay one tensor for all its consumers.
        if (users and all(rounding)) or (
            keep_dtype and streams and not effects.is_written([node], node)
        ):
            dtypes[node] = dtype

    def is_blind(user: Node, dtype: torch.dtype) -> bool:
        if found := by_node.get(user):
            return dtype_of(found.tensors.x) == dtype
        return user in dtypes or rounds(user, dtype)

    return dtypes, {
        node: [user for user in consumers(node) if not is_blind(user, dtype)]
        for node, dtype in dtypes.items()
    }


def _takes_over(node: Node, effects: Effects) -> bool:
    """Return whether the node writes to a new tensor that nothing else sees, as `y += x` may."""
    while effects.is_reliable(node) and node.args and isinstance(first := node.args[0], Node):
        if consumers(first) != [node] or storages([first]) != storages([node]):
            break
        if effects.region[first] != effects.region[node]:
            break  # Under `no_grad` the write keeps the tensor's history, and a copy would not.
        if _makes_a_tensor(first, effects):
            return True
        node = first
    return False


def can_deviate(node: Node, effects: Effects) -> bool:
    """Return whether the node may get other strides than stock's, to be restored afterwards."""
    return (
        node.target in LAYOUT_BLIND
        and _is_batched(node)
        and (_makes_a_tensor(node, effects) or _takes_over(node, effects))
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


def relayouts(matches: list[Match], effects: Effects, turned: Iterable[Node] = ()) -> Restorations:
    """Find the nodes whose strides may differ from stock's, once the convolutions are `turned`."""
    by_node, deviating, reached = match_of_node(matches), Restorations(), set(turned)
    for node in effects.position:
        found = by_node.get(node)
        if found and node is not found.nodes[-1]:
            continue
        if found:
            as_x = strides.has_strides(value(node), value(found.tensors.x).stride())
            as_x = as_x and not found.permutation
            deviates = not as_x or not reached.isdisjoint([*found.inner, *found.nodes])
            # Where stock turns to channels last, the convolutions that follow gain from it.
            turns = not as_x and strides.format_of(value(node)) != torch.contiguous_format
        else:
            deviates, turns = node in reached, False
        if deviates:
            blind = [u for u in consumers(node) if u in by_node or can_deviate(u, effects)]
            # A tensor that is written to must stay one tensor for all its consumers.
            handed_on = any(u.args[:1] == (node,) and _takes_over(u, effects) for u in blind)
            if turns or (effects.is_written([node], node) and not handed_on):
                blind = []
            reached.update(blind)
            deviating[node] = [user for user in consumers(node) if user not in blind]
    return deviating
