"""Let a fused norm's result keep x's dtype for as long as no consumer can tell."""

from typing import Any

import torch
from torch.fx import Node

from .blindness import HALVES, STREAM, rounds
from .effects import Effects, consumers, value
from .patterns import Match


def _match_of_node(matches: list[Match]) -> dict[Node, Match]:
    return {node: found for found in matches for node in (*found.inner, *found.nodes)}


def narrowed(
    matches: list[Match], effects: Effects, keep_dtype: bool
) -> tuple[dict[Node, torch.dtype], dict[Node, list[Node]]]:
    """Find the nodes that will have 16 bits where stock's have 32.

    Also return the users of each that could tell. Without `keep_dtype`, the nodes are the norms
    whose result autocast rounds for every consumer.
    """
    by_node, dtypes = _match_of_node(matches), dict[Node, torch.dtype]()

    def dtype_of(node: Node) -> Any:
        return dtypes.get(node) or getattr(value(node), "dtype", None)

    for node in effects.position:
        found, users = by_node.get(node), consumers(node)
        if found and node is found.nodes[-1]:
            sources = {dtype_of(found.tensors.x)}
        elif not found and keep_dtype and node.target in STREAM and effects.makes_a_tensor(node):
            sources = set(map(dtype_of, node.all_input_nodes)) - {None}
        else:
            continue
        dtype = sources.pop() if len(sources) == 1 else None
        if dtype not in HALVES or value(node).dtype != torch.float32:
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
