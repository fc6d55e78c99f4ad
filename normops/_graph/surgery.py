"""Put the fused op in the place of each match, and keep the dtypes and strides that stock gives."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from .._fused import schemas
from .._runtime.signature import name_of
from . import strides
from .consumers import layout_restorations, narrowed
from .effects import Effects, value
from .patterns import Match, asks_for_shape

ARGUMENTS = "x", "weight", "bias", "running_mean", "running_var", "residual"


def substitute(matches: list[Match], effects: Effects, keep_dtype: bool) -> None:
    # All is decided on the graph as it was.
    dtypes, widenings = narrowed(matches, effects, keep_dtype)
    relayouts = layout_restorations(matches, effects)
    copies = {found.nodes[0]: _needs_copy(found, effects) for found in matches}

    fused: dict[Node, Node] = {}  # for each node of a match
    readers: dict[Node, list[Node]] = {}  # the same, with the copies and casts of its inputs
    for found in sorted(matches, key=lambda found: effects.position[found.nodes[-1]]):
        last = found.nodes[-1]
        tensors = {name: fused.get(t, t) for name, t in found.tensors._asdict().items()}
        new = _replace(found, tensors, dtypes.get(last, value(last).dtype), copies[found.nodes[0]])
        fused |= dict.fromkeys([*found.inner, *found.nodes], new[-1])
        readers |= dict.fromkeys([*found.inner, *found.nodes], new)
    for node in widenings | relayouts:
        widened, relaid = widenings.get(node, []), relayouts.get(node, [])
        users = defaultdict[tuple[bool, bool], list[Node]](list)
        for user in dict.fromkeys(widened + relaid):
            users[user in widened, user in relaid] += readers.get(user, [user])
        for needs, alike in users.items():
            restored = _restore(current := fused.get(node, node), *needs)
            for user in alike:
                user.replace_input_with(current, restored)


def _saves(found: Match) -> str:
    weight = found.tensors.weight
    is_linear = not (found.training or (weight and value(weight).requires_grad))
    needs_x = not (found.eager and is_linear) or (found.activation and not found.saves_output)
    return "x" * bool(needs_x) + "y" * found.saves_output


def _needs_copy(found: Match, effects: Effects) -> set[str]:
    """The tensors that we would save, that stock would not, and that the caller could write to.

    Parameters are left out: an optimizer's step before backward fails in stock as well.
    """
    first, last, tensors = value(found.nodes[0]), value(found.nodes[-1]), found.tensors
    if not last.requires_grad:
        return set()
    x = value(tensors.x)
    # A fake tensor also shows the gradient that a later in-place op makes it need.
    differentiated = any(
        node and value(node).requires_grad and not effects.is_written([node], found.nodes[0])
        for node in (tensors.x, tensors.weight, tensors.bias)
    )
    as_given = differentiated and first.dtype == x.dtype and not found.spelling
    unsaved = {
        "x": "x" in _saves(found)
        and not (as_given and (found.norm == "batch_norm" or x.is_contiguous())),
        "weight": not as_given or found.norm == "instance_norm",
        "bias": found.activation is not None and not found.saves_output,
    }
    return {
        name
        for name, node in tensors._asdict().items()
        if node and unsaved.get(name) and effects.is_exposed(node) and not _is_parameter(node)
    }


def _is_parameter(node: Node) -> bool:
    return isinstance(value(node), torch.nn.Parameter)


def _insert(before: Node, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    op = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(op, target, args, kwargs)
    node.meta = {key: item for key, item in like.meta.items() if key != "grapharg"}
    return node


def _restore(node: Node, dtype: bool, layout: bool) -> Node:
    stock = value(node)
    options = {"memory_format": strides.format_of(stock)} if layout else {}
    if dtype:
        return _insert(node.next, node, "to", node, stock.dtype, **options)
    method = "clone" if strides.has_unit_size(stock) else "contiguous"
    return _insert(node.next, node, method, node, **options)


def _replace(
    found: Match, tensors: dict[str, Any], dtype: torch.dtype, copied: set[str]
) -> list[Node]:
    """Returns the nodes that prepare the fused op's arguments, and then that op."""
    last, x, changes = found.nodes[-1], tensors["x"], []
    for node in found.nodes:
        for user in list(filter(asks_for_shape, node.users)):
            user.replace_input_with(node, x)

    def change(name: str, *call: Any) -> None:
        tensors[name] = _insert(last, tensors[name], call[0], tensors[name], *call[1:])
        changes.append(tensors[name])

    for name in ARGUMENTS[1:-1]:
        if tensors[name] and value(tensors[name]).dim() > 1:
            change(name, "reshape", -1)
    for name in copied:
        change(name, "clone")
    if found.factor != 1:
        wide = torch.promote_types(dtype, torch.float32)
        if not tensors["weight"]:
            tensors["weight"] = _insert(last, x, "new_ones", x, value(x).shape[1])
        change("weight", "to", wide)
        change("weight", "mul", found.factor)

    fused = _insert(
        last, last, schemas.fused_norm, *(tensors[name] for name in ARGUMENTS), found.norm,
        found.groups, found.training, found.momentum, found.eps, found.activation,
        found.negative_slope, name_of(dtype), _saves(found),
    )  # fmt: skip
    last.replace_all_uses_with(fused)
    for node in reversed([*found.spelling, *found.nodes]):
        if not node.users:  # a vector may serve others too
            node.graph.erase_node(node)
    return [*changes, fused]
