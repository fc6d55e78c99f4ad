"""Let tensors be channels last for as long as no consumer can tell, and restore stock's strides.

A fused norm's result has x's layout, a gather writes any layout, and a convolution follows its
weight. A node *deviates* if its strides may then differ from stock's.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from .._fused import gather, schemas
from .._planner.gather import recipe
from .._runtime.signature import CHANNELS_LAST, name_of
from . import edits, strides
from .blindness import can_deviate, may_turn, rounds_to
from .effects import Effects, consumers, op_of, value
from .patterns import CONVOLUTIONS, UNGROUPED_CONVOLUTIONS, Table, read

# cuDNN transposes a channels-first convolution's input and output. A channels-last one avoids
# both. Stock's copy into channels last and one back take as long as six such transposes.
CONVOLUTIONS_PER_COPY = 3
# Each gives whether stock's kernel is made for channels first, and so costs as much as a copy.
CHANNELS_FIRST_KERNELS: Table = {
    F.pad: lambda input, pad, mode="constant", value=None: mode != "constant",
    F.interpolate: lambda input, size=None, scale_factor=None, mode="nearest", *_, **__: (
        mode != "nearest"
    ),
}

Restorations = dict[Node, list[Node]]  # each node that deviates, and the users that could tell


class Layouts:
    """Args:
    gathers: whether a gather makes the copies of tensors that need no gradient.
    """

    def __init__(self, graph: Graph, eager: bool, gathers: bool) -> None:
        self.effects, self.eager, self.gathers = Effects(graph), eager, gathers
        self.copies: dict[Any, Node] = {}

    def apply(self) -> None:
        weights = self._convolutions()
        deviating = self._deviating(weights)
        copies = sum(
            bool(read(CHANNELS_FIRST_KERNELS, node) or (users and not self._gathers(node)))
            for node, users in deviating.items()
        )
        if copies * CONVOLUTIONS_PER_COPY > len(weights):
            weights, deviating = {}, self._deviating({})
        entries = [
            (source, user)
            for source, user in self._entries(deviating)
            if weights or (self.eager and _is_weight(source, user))
        ]
        for node, users in deviating.items():
            if _is_gathered(node):
                _write_channels_last(node)
            if users:
                self._restore(node, users)
        readers = {conv: self._turn(conv, deviating) for conv in weights}
        for source, user in entries:
            for reader in (user, *readers.get(user, [])):
                _keep_gradient_contiguous(source, reader)

    def _gathers(self, node: Node) -> bool:
        result = value(node)  # Inductor copies images in the kernels that it makes anyway.
        return self.gathers and not result.requires_grad and (self.eager or result.dim() == 5)

    def _convolutions(self) -> dict[Node, Node]:
        """Return the weight of each convolution that could turn to channels last.

        Either all of them turn or none, or the copies would only move. Inductor turns 2D ones.
        """
        effects, ranks = self.effects, (4, 5) if self.eager else (5,)
        weights = {
            conv: read(UNGROUPED_CONVOLUTIONS, conv)
            for conv in effects.position
            if conv.target in UNGROUPED_CONVOLUTIONS
            and effects.is_reliable(conv)
            and value(conv).dim() in ranks
        }
        first = [c for c in weights if strides.format_of(value(c)) == torch.contiguous_format]
        able = {
            conv: weight
            for conv, weight in weights.items()
            if weight
            and can_deviate(conv, effects)
            and effects.is_reliable(weight)
            and may_turn(conv)
            and (conv in first or self._gathers(conv))
        }
        feeds_ours = any(_is_ours(user) for conv in able for user in conv.users)
        return able if feeds_ours and all(conv in able for conv in first) else {}

    def _deviating(self, turned: dict[Node, Node]) -> Restorations:
        effects, deviating, reached = self.effects, Restorations(), set(turned)
        for node in effects.position:
            if _is_ours(node) and not node.meta.get("follows_x"):
                reached.update(
                    node.users if node in reached and node.target is not gather.op else ()
                )
                continue
            blind = [
                user for user in consumers(node) if _is_ours(user) or can_deviate(user, effects)
            ]
            # A tensor that is written to must stay one tensor for all its consumers.
            handed_on = any(u.args[:1] == (node,) and effects.takes_over(u) for u in blind)
            if effects.is_written([node], node) and not handed_on:
                blind = []
            if x := node.meta.get("follows_x") and _x_of(node):
                as_x = strides.has_strides(value(node), value(x).stride())
                deviates = node in reached or not as_x
                # Where stock turns to channels last, the convolutions that follow gain from it.
                if not as_x and strides.format_of(value(node)) != torch.contiguous_format:
                    blind = []
            elif _is_gathered(node):
                wanted = (
                    bool(turned) or any(user.target in CONVOLUTIONS for user in blind) > self.eager
                )
                deviates = (
                    wanted and value(node).dim() in CHANNELS_LAST and blind == consumers(node)
                )
            else:
                deviates = node in reached and node.target is not operator.getitem
            if deviates:
                reached.update(blind)
                deviating[node] = [user for user in consumers(node) if user not in blind]
        return deviating

    def _entries(self, deviating: Restorations) -> list[tuple[Node, Node]]:
        """Find the tensors whose gradients must stay contiguous, as a caller may `view` them."""
        users = dict.fromkeys(op_of(node) for node in deviating if value(node).requires_grad)
        return [
            (source, user)
            for user in users
            for source in _gradient_sources(user)
            if source not in deviating
            and self.effects.is_reliable(source)
            and (tensor := value(source)).requires_grad
            and strides.format_of(tensor) == torch.contiguous_format
            # DDP compares a parameter's strides even in dimensions of size one.
            and (
                _is_weight(source, user)
                or not strides.are_equal(tensor.shape[2:], [1] * (tensor.dim() - 2))
            )
        ]

    def _turn(self, conv: Node, deviating: Restorations) -> list[Node]:
        """Give the convolution a channels-last weight, in place of autocast's cast of it."""
        weight, dtype = read(UNGROUPED_CONVOLUTIONS, conv), value(conv).dtype
        last = getattr(torch, CHANNELS_LAST[value(conv).dim()])
        if not self._gathers(conv):
            copy = edits.insert(conv, weight, "to", weight, dtype, memory_format=last)
            edits.set_argument(conv, 1, "weight", copy)
            return [copy]
        x: Any = (*conv.args, conv.kwargs.get("input"))[0]
        for index, (name, source) in enumerate([("input", x), ("weight", weight)]):
            if not (source in deviating or strides.is_channels_last(value(source))):
                edits.set_argument(conv, index, name, self._copy_for(conv, source))
        return []

    def _copy_for(self, conv: Node, source: Node) -> Node:
        """Convolutions share the copy of an input."""
        result, key = value(conv), (source, value(conv).dtype, self.effects.region[conv])
        if key not in self.copies or self.effects.is_changed(source):
            order = _channels_last(result.dim())
            self.copies[key] = edits.insert_copy(conv, source, result.dtype, order)
        return self.copies[key]

    def _restore(self, node: Node, users: list[Node]) -> None:
        stock, restored = value(node), None
        for user in users:
            if user.meta.get("widens") and strides.format_of(stock):  # One copy does both.
                user.update_kwarg("memory_format", strides.format_of(stock))
                continue
            restored = restored or self._with_stocks_strides(node)
            user.replace_input_with(node, restored)

    def _with_stocks_strides(self, node: Node) -> Node:
        stock, place = value(node), node.next
        order, layout = strides.order_of(stock), strides.format_of(stock)
        if order and self._gathers(node):
            return edits.insert_copy(place, node, stock.dtype, order)
        if layout:
            method = "clone" if strides.has_unit_size(stock) else "contiguous"
            return edits.insert(place, node, method, node, memory_format=layout)
        permuted = edits.insert(place, node, "permute", node, order)
        dense = edits.insert(place, node, "contiguous", permuted)
        return edits.insert(
            place, node, "permute", dense, tuple(map(order.index, range(len(order))))
        )


def _is_ours(node: Node) -> bool:
    """Our ops take any strides. A `functional` call that the model makes has a fixed layout."""
    return node.target is gather.op or bool(
        node.meta.get("is_operand") or node.meta.get("is_fused")
    )


def _is_gathered(node: Node) -> bool:
    return node.target is operator.getitem and op_of(node).target is gather.op


def _x_of(node: Node) -> Any:
    return op_of(node).args[0]


def _gradient_sources(user: Node) -> list[Any]:
    if not user.meta.get("is_fused"):
        return user.all_input_nodes
    # A fused norm gives x's gradient x's layout, and the other full-size operands' too.
    tensors = schemas.INPUTS.keys()
    named = dict(zip(tensors, user.args, strict=False))
    return [named[name] for name in ("residual", "scale", "skip") if named[name]]


def _channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _write_channels_last(result: Node) -> None:
    """The gather also makes the cast that autocast would make for every consumer."""
    node: Any = op_of(result)
    place: Any = result.args[1]
    steps = recipe.parse(node.args[2])
    calls, outputs = list(steps.calls), list(steps.outputs)
    number = outputs[place].value
    if dtype := rounds_to(result):
        calls.append(recipe.Call("cast", [{"value": number}], {}, name_of(dtype)))
        number = steps.inputs + len(calls) - 1
        edits.refake(result, dtype=dtype)
    outputs[place] = recipe.Output(number, _channels_last(value(result).dim()))
    node.update_arg(2, str(recipe.Recipe(steps.inputs, calls, outputs)))


def _is_weight(source: Node, user: Node) -> bool:
    """Return whether `source` is the weight of a convolution that stock runs in channels first."""
    weight, _ = read(CONVOLUTIONS, user) or (None, None)
    return source is weight and strides.format_of(value(user)) == torch.contiguous_format


def _keep_gradient_contiguous(node: Node, reader: Node) -> None:
    """These two views cost forward nothing, and their backward copies any other layout."""
    if node in reader.all_input_nodes:
        flat = edits.insert(reader, node, "flatten", node)
        reader.replace_input_with(node, edits.insert(reader, node, "view_as", flat, node))
