"""Run a pointwise convolution before the upsampling of its input, on the small tensor.

Each position's result depends on that position alone, so the two commute exactly. A SpatialNorm's
scale and offset are made this way, and a gather then reads them through the upsampling's map.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .._compat import hint
from . import calls, edits, strides
from .effects import Effects, value
from .padding import CONVOLUTION_ARGUMENTS
from .patterns import read


def convolve_first(graph: Graph, serves: Callable[[Tensor], bool]) -> None:
    effects = Effects(graph)
    for conv in effects.position:
        if not (_is_pointwise(conv, effects) and serves(value(conv))):
            continue
        chain, roots = dict[Node, None](), dict[Node, None]()
        _follow(large := read(CONVOLUTION_ARGUMENTS, conv)[0], chain, roots, effects)
        (small, *others) = roots
        if (
            not others
            and any(calls.spelled(node).name == "interpolate" for node in chain)
            and hint(value(large).numel()) >= hint(value(small).numel())
            and value(small).dtype == value(large).dtype
            and not any(map(effects.is_changed, (small, *chain)))
        ):
            _commute(conv, small, list(chain))


def _is_pointwise(conv: Node, effects: Effects) -> bool:
    x, weight, _, stride, padding, *_ = read(CONVOLUTION_ARGUMENTS, conv) or [None] * 5
    if not (all(map(effects.is_reliable, (conv, x, weight))) and strides.format_of(value(conv))):
        return False
    kernel = value(weight).shape[2:]
    return (
        not value(conv).requires_grad
        and value(x).dim() == value(weight).dim() > 3
        and strides.are_equal(kernel, [1] * len(kernel))
        and _are_all(stride, 1)
        and _are_all(padding, 0)
    )


def _are_all(argument: Any, number: int) -> bool:
    return set(argument if isinstance(argument, list | tuple) else [argument]) == {number}


def _follow(node: Node, chain: dict[Node, None], roots: dict[Node, None], effects: Effects) -> None:
    """Collect the ops that only pick positions, operands first, and the tensors that they read."""
    call = calls.call_of(node, effects)
    if not (call and _picks_positions(call, node)):
        roots[node] = None
        return
    for operand in calls.operands(call):
        _follow(operand, chain, roots, effects)
    chain[node] = None


def _picks_positions(call: calls.Spelled, node: Node) -> bool:
    if call.name == "index":
        is_sliced = all(isinstance(each, slice) for each in call.args[1:])
        return is_sliced and call.args[1:3] == (slice(None), slice(None))
    if call.name == "cat":
        return type(dim := call.args[1]) is int and dim % value(node).dim() > 1
    return call.name == "interpolate"


def _commute(conv: Node, small: Node, chain: list[Node]) -> None:
    result = value(conv)

    def copy(node: Node, like: Node, new: dict[Node, Node]) -> Node:
        with conv.graph.inserting_before(conv):
            made = conv.graph.node_copy(node, lambda source: new.get(source, source))
        made.meta = dict(conv.meta)
        return edits.refake(made, (*result.shape[:2], *value(like).shape[2:]))

    new = {small: copy(conv, small, {chain[-1]: small})}
    for node in chain:
        new[node] = copy(node, node, new)
    options = {"copy": True, "memory_format": strides.format_of(result)}
    edits.replace(conv, edits.insert(conv, conv, "to", new[chain[-1]], result.dtype, **options))
    for node in reversed(chain):
        if not node.users:
            node.graph.erase_node(node)
