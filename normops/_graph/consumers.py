"""Let a fused norm's result keep x's layout and dtype for as long as no consumer can tell."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import strides
from .effects import Effects, storages, value
from .patterns import CONVOLUTIONS, FUSED_ACTIVATIONS, NORMS, RANKS, Match, consumers

# Not `avg_pool2d`: with padding, stock's CUDA backward is wrong in channels last in torch 2.11.
POOLS = {getattr(F, f"{kind}_pool{rank}") for kind in ("max", "adaptive_avg") for rank in RANKS}
POINTWISE = "add", "sub", "mul", "div", "neg", "sigmoid", "tanh", "exp"
# Their values do not depend on their inputs' strides.
LAYOUT_BLIND = {
    *CONVOLUTIONS, *POOLS, *NORMS, *FUSED_ACTIVATIONS, *POINTWISE,
    *(getattr(torch, name) for name in POINTWISE),
    operator.add, operator.sub, operator.mul, operator.truediv, operator.neg,
    torch.cat, torch.mean, "mean", F.interpolate, F.pad, F.prelu,
}  # fmt: skip
# What a residual stream passes through, with no loss but a rounding if it has 16 bits.
STREAM = {*POOLS, *FUSED_ACTIVATIONS, operator.add, torch.add, "add", torch.cat}

Restorations = dict[Node, list[Node]]  # a node that differs from stock's, and who could tell


def _by_node(matches: list[Match]) -> dict[Node, Match]:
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
    """The nodes that have 16 bits where stock's have 32.

    Without `keep_dtype`, those are the norms whose result autocast rounds for every consumer.
    """
    by_node, dtypes = _by_node(matches), dict[Node, torch.dtype]()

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
            continue  # it is autocast that widens it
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


def layout_restorations(matches: list[Match], effects: Effects) -> Restorations:
    by_node, deviating = _by_node(matches), Restorations()

    def can_deviate(node: Node) -> bool:
        """Whether its strides can be restored afterwards."""
        if node in by_node:
            return True
        return (
            node.target in LAYOUT_BLIND
            and _makes_a_tensor(node, effects)
            and not has_free_unbacked_symbols(value(node))
            and strides.format_of(value(node)) is not None
        )

    reached: set[Node] = set()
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
            # A tensor that is written to must stay one tensor for all its consumers.
            written = effects.is_written([node], node)
            blind = [] if written or turns else list(filter(can_deviate, consumers(node)))
            reached.update(blind)
            deviating[node] = [user for user in consumers(node) if user not in blind]
    return deviating
