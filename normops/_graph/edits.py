"""Small edits of a graph, which keep each node's fake value up to date."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._fused import gather
from .._planner.gather.recipe import Call, Output, Recipe
from .._runtime.signature import name_of
from .effects import value


def insert(before: Node, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call of a function, or of the method of this name, with the fake value of `like`."""
    op = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(op, target, args, kwargs)
    node.meta = {key: item for key, item in like.meta.items() if key not in NOT_INHERITED}
    return node


NOT_INHERITED = "grapharg", "is_operand", "is_fused", "follows_x", "widens"


def refake(node: Node, shape: Any = None, dtype: torch.dtype | None = None) -> Node:
    """Note that the node's result is a new tensor, like its fake value but for these two."""
    old = value(node)
    new = torch.empty_like(old, dtype=dtype) if shape is None else old.new_empty(shape, dtype=dtype)
    node.meta = node.meta | {"example_value": new.requires_grad_(old.requires_grad)}
    return node


def unpack(before: Node, pair: Node, likes: dict[int, Node]) -> list[Node]:
    """Add a node for some of the results of an op that returns several."""
    items = [insert(before, like, operator.getitem, pair, index) for index, like in likes.items()]
    pair.meta["example_value"] = tuple(map(value, items))
    return items


def replace(node: Node, other: Node) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def set_argument(node: Node, index: int, name: str, argument: Node | None) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, argument)
    else:
        node.update_arg(index, argument)


def insert_gather(
    before: Node, steps: Recipe, inputs: Sequence[Node], sizes: list[Node], likes: Sequence[Node]
) -> list[Node]:
    """Return a node for each of the gather's results."""
    node = insert(before, likes[0], gather.op, inputs[0], sizes, str(steps), *inputs[1:])
    return unpack(before, node, dict(enumerate(likes)))


def insert_copy(before: Node, source: Node, dtype: torch.dtype, order: Sequence[int]) -> Node:
    """Copy a tensor with a gather, which transposes several times as fast as stock does."""
    steps = Recipe(1, [Call("cast", [{"value": 0}], {}, name_of(dtype))], [Output(1, order)])
    return refake(insert_gather(before, steps, [source], [], [source])[0], dtype=dtype)
