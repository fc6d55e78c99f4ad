"""Remove work that a graph has only because of how its model is written."""

import operator
from typing import Any

from torch.fx import Graph, Node

from . import calls
from .effects import Effects, value

RESHAPES = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}


def drop_false_readers(graph: Graph) -> None:
    """A node that needs only a tensor's shape or dtype would keep that tensor in memory."""
    effects = Effects(graph)
    for node in reversed(effects.position):
        is_method = node.op == "call_method" and len(node.args) == 2 and not node.kwargs
        if is_method and all(map(effects.is_reliable, node.args)):
            x, other = map(value, node.args)
            if node.target in ("type_as", "to") and x.device == other.device:
                node.target, node.args = "to", (node.args[0], other.dtype)
            elif node.target in RESHAPES and all(type(size) is int for size in other.shape):
                node.target, node.args = RESHAPES[node.target], (node.args[0], tuple(other.shape))
        if not node.users and calls.call_of(node, effects):
            graph.erase_node(node)


def join_fills(graph: Graph) -> None:
    """Join the steps of a loop that fills a tensor row by row, as video models build causal masks.

    Each step is a launch. A thousand of them take longer than all of a decoder's norms.
    """
    first, stop = None, 0
    for node in list(graph.nodes):
        if not (row := _row_of(node)):
            first = None
        elif first and row[0] == stop and _but_for_the_row(node) == _but_for_the_row(first[0]):
            stop += 1
            first[0].update_arg(1, (slice(first[1], stop), *row[1:]))
            graph.erase_node(node)
        else:
            first, stop = (node, row[0]), row[0] + 1


def _index_of(node: Node) -> tuple[Any, ...]:
    return index if isinstance(index := node.args[1], tuple) else (index,)


def _row_of(node: Node) -> tuple[Any, ...]:
    """Return the index of `x[i, ...] = number`, if it has only integers and slices."""
    if (
        node.target is not operator.setitem
        or node.users
        or type(node.args[2]) not in (int, float, bool)
    ):
        return ()
    row, *rest = _index_of(node) or [None]
    is_plain = type(row) is int and row >= 0 and all(type(each) in (int, slice) for each in rest)
    return (row, *rest) if is_plain else ()


def _but_for_the_row(node: Node) -> tuple[Any, ...]:
    return node.args[0], _index_of(node)[1:], repr(node.args[2])
