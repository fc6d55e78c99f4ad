"""Let a fused norm's result keep x's layout and dtype for as long as no consumer can tell."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._runtime.device import is_nvidia
from . import strides
from .effects import Effects, storages, value
from .patterns import (
    ADDS,
    CONVOLUTIONS,
    CONVOLUTIONS_3D,
    FUSED_ACTIVATIONS,
    MULTIPLIES,
    NORMS,
    RANKS,
    Match,
    consumers,
    read,
)

# Not `avg_pool2d`: with padding, stock's CUDA backward is wrong in channels last in torch 2.11.
POOLS = {getattr(F, f"{kind}_pool{rank}") for kind in ("max", "adaptive_avg") for rank in RANKS}
POINTWISE = "add", "sub", "mul", "div", "neg", "sigmoid", "tanh", "exp"
# Their values do not depend on their inputs' strides.
LAYOUT_BLIND = {
    *CONVOLUTIONS, *POOLS, *NORMS, *FUSED_ACTIVATIONS, *ADDS, *MULTIPLIES, *POINTWISE,
    *(getattr(torch, name) for name in POINTWISE),
    operator.sub, operator.truediv, operator.neg,
    torch.cat, torch.mean, "mean", F.interpolate, F.pad, F.prelu,
}  # fmt: skip
# What a residual stream passes through, with no loss but a rounding if it has 16 bits.
STREAM = {*POOLS, *FUSED_ACTIVATIONS, operator.add, torch.add, "add", torch.cat}

# Each spares two of cuDNN's transposes. A copy into channels last and one back take as long as six.
CONVOLUTIONS_PER_COPY = 3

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


def _takes_over(node: Node, effects: Effects) -> bool:
    """Whether it works in place on a new tensor that nothing else sees, as `y += x` often does."""
    while effects.is_reliable(node) and node.args and isinstance(first := node.args[0], Node):
        if consumers(first) != [node] or storages([first]) != storages([node]):
            break
        if _makes_a_tensor(first, effects):
            return True
        node = first
    return False


def _can_deviate(node: Node, effects: Effects) -> bool:
    """Whether its strides can be restored afterwards."""
    return (
        node.target in LAYOUT_BLIND
        and (_makes_a_tensor(node, effects) or _takes_over(node, effects))
        and not has_free_unbacked_symbols(value(node))
        and strides.format_of(value(node)) is not None
    )


def _gains_from_channels_last(conv: Node, weight: Node) -> bool:
    result = value(conv)
    return (
        is_nvidia(result.device)
        and torch.backends.cudnn.enabled
        and result.dtype in (torch.float16, torch.bfloat16)
        # Backward would hold a second copy of the weight, unless autocast makes one anyway.
        and not (result.requires_grad and value(weight).dtype == result.dtype)
    )


def layouts(matches: list[Match], effects: Effects) -> tuple[dict[Node, Node], Restorations]:
    """The convolutions that turn to channels last, with their weights, and the copies back.

    cuDNN transposes every channels-first tensor for its tensor cores. Inductor spares 2D
    convolutions that, but not 3D ones. It is all of them or none, or the copies would only move.
    """
    as_given = _layout_restorations(matches, effects, set())
    convs = [node for node in effects.position if node.target in CONVOLUTIONS_3D]
    weights = {conv: read(CONVOLUTIONS_3D, conv) for conv in convs}
    if not any(found.tensors.x in weights for found in matches) or not all(
        weight
        and _can_deviate(conv, effects)
        and effects.is_reliable(weight)
        and value(conv).dim() == value(weight).dim()
        and strides.format_of(value(conv)) == torch.contiguous_format
        and _gains_from_channels_last(conv, weight)
        for conv, weight in weights.items()
    ):
        return {}, as_given
    turned = _layout_restorations(matches, effects, set(convs))
    copies = sum(map(bool, turned.values()))
    return (weights, turned) if copies * CONVOLUTIONS_PER_COPY <= len(convs) else ({}, as_given)


def _layout_restorations(
    matches: list[Match], effects: Effects, reached: set[Node]
) -> Restorations:
    """`reached` are the nodes whose strides may differ from stock's, and it grows."""
    by_node, deviating = _by_node(matches), Restorations()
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
            blind = [u for u in consumers(node) if u in by_node or _can_deviate(u, effects)]
            # A tensor that is written to must stay one tensor for all its consumers.
            handed_on = any(u.args[:1] == (node,) and _takes_over(u, effects) for u in blind)
            if turns or (effects.is_written([node], node) and not handed_on):
                blind = []
            reached.update(blind)
            deviating[node] = [user for user in consumers(node) if user not in blind]
    return deviating
