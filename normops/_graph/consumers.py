"""Let a fused norm's result keep x's layout and dtype for as long as no consumer can tell."""

import operator

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import strides
from .effects import Effects, storages, value
from .patterns import FUSED_ACTIVATIONS, NORMS, Match, consumers

RANKS = "1d", "2d", "3d"
CONVOLUTIONS = {
    getattr(torch, kind + rank) for kind in ("conv", "conv_transpose") for rank in RANKS
}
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


def result_dtype(found: Match, effects: Effects) -> torch.dtype:
    """Stock's, unless autocast rounds it to x's for every consumer."""
    last, dtype = found.nodes[-1], value(found.tensors.x).dtype

    def rounds(user: Node) -> bool:
        known = user.target in (*CONVOLUTIONS, F.linear) and effects.is_reliable(user)
        return known and value(user).dtype == dtype

    users = consumers(last)
    return dtype if users and all(map(rounds, users)) else value(last).dtype


def layout_restorations(matches: list[Match], effects: Effects) -> dict[Node, list[Node]]:
    """Each node whose strides may come to differ from stock's, and the consumers that can tell."""
    by_node = {node: found for found in matches for node in found.nodes}
    deviating: dict[Node, list[Node]] = {}

    def can_deviate(node: Node) -> bool:
        """Whether its strides can be restored afterwards."""
        if node in by_node:
            return True
        return (
            node.op in ("call_function", "call_method")
            and node.target in LAYOUT_BLIND
            and effects.is_reliable(node)
            and not storages([node]) & storages(node.all_input_nodes)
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
            deviates = not as_x or any(each in reached for each in found.nodes)
        else:
            deviates = node in reached
        if deviates:
            # A tensor that is written to must stay one tensor for all its consumers.
            written = effects.is_written([node], node)
            blind = [] if written else list(filter(can_deviate, consumers(node)))
            reached.update(blind)
            deviating[node] = [user for user in consumers(node) if user not in blind]
    return deviating
