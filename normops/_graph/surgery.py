"""Put the fused op in the place of each match, and keep the dtypes and strides that stock gives."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from .._fused import schemas
from .._operands import NAMES, OPERANDS, Saves, Shape, Tensors, copy_bit
from .._runtime.signature import CHANNELS_LAST, name_of
from . import strides
from .consumers import narrowed
from .convolutions import layouts
from .effects import Effects, value
from .patterns import NORMS, Match, asks_for_shape


def substitute(matches: list[Match], effects: Effects, keep_dtype: bool) -> None:
    # All is decided on the graph as it was.
    dtypes, widenings = narrowed(matches, effects, keep_dtype)
    weights, relayouts, entries = layouts(matches, effects)
    copies = {found.nodes[0]: _needs_copy(found, effects) for found in matches}

    fused: dict[Node, Node] = {}  # for each node of a match
    readers: dict[Node, list[Node]] = {}  # `fused`, with the copies and casts before it
    for conv, weight in weights.items():
        readers[conv] = [_turn_to_channels_last(conv, weight), conv]
    for found in sorted(matches, key=lambda found: effects.position[found.nodes[-1]]):
        last = found.nodes[-1]
        operands = {name: fused.get(node, node) for name, node in found.operands.items()}
        new = _replace(found, operands, dtypes.get(last, value(last).dtype), copies[found.nodes[0]])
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
    for node, user in entries:
        for reader in readers.get(user, [user]):
            _keep_gradient_contiguous(fused.get(node, node), reader)


def _saves(found: Match) -> Saves:
    weight = found.tensors.weight
    is_linear = not (found.training or (weight and value(weight).requires_grad))
    needs_x = not (found.eager and is_linear) or (found.activation and not found.saves_output)
    return Saves(Saves.X * bool(needs_x) | Saves.Y * found.saves_output)


def _needs_copy(found: Match, effects: Effects) -> set[str]:
    """Name the tensors that we would save, that stock would not, and that the caller can change.

    A compiler saves parameters as it likes, with or without us, so they are left out for it.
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
    is_cast = tensors.weight and value(tensors.weight).dtype != first.dtype and found.groups
    recomputes = found.activation is not None and not found.saves_output
    unsaved = {
        "x": Saves.X in _saves(found)
        and not (as_given and (found.name == "batch_norm" or x.is_contiguous())),
        "weight": not differentiated
        or found.name == "instance_norm"
        or is_cast
        or _is_spelled(found),
        "bias": recomputes or found.scale,
        "offset": recomputes,
        "shift": not found.conv_bias,  # The sum of the two is a new tensor.
        "conv_bias": not found.shift,
    } | dict.fromkeys(["scale", "prelu"], True)
    return {
        name
        for name, node in found.operands.items()
        if unsaved.get(name)
        and effects.is_exposed(node)
        and (found.eager or not isinstance(value(node), torch.nn.Parameter))
    }


def _is_spelled(found: Match) -> bool:
    return found.nodes[0].target not in NORMS


def _copied_by_kernel(found: Match, copied: set[str]) -> dict[str, int]:
    """Return those of `copied` that the kernel copies, with their bits in `saves`."""
    reaches = {"conv_bias": "shift", "offset": "bias"}
    # The product with a scale saves its factors, before the kernel sees them.
    folded = {"weight", "bias"} if found.scale else set()
    return {
        name: copy_bit(reaches.get(name, name))
        for name in sorted(copied - folded - {"x", "scale"})
        if found.eager
    }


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


class _Arguments(dict[str, Any]):
    """This turns a match's operands into the fused op's arguments, by inserting small ops."""

    def __init__(self, found: Match, operands: dict[str, Node]) -> None:
        super().__init__(dict.fromkeys(NAMES) | operands)
        self.found, self.shape, self.nodes = found, value(found.tensors.x).shape, list[Node]()

    def call(self, method: str, tensor: Node, *args: Any) -> Node:
        self.nodes.append(_insert(self.found.nodes[-1], tensor, method, tensor, *args))
        return self.nodes[-1]

    def change(self, name: str, method: str, *args: Any) -> None:
        self[name] = self.call(method, self[name], *args)

    def fold_factor(self, dtype: torch.dtype) -> None:
        if not self["weight"]:
            self["weight"] = self.call("new_ones", self["x"], self.size(1))
        self.change("weight", "to", torch.promote_types(dtype, torch.float32))
        self.change("weight", "mul", self.found.factor)

    def size(self, dim: int) -> Any:
        known = type(self.shape[dim]) is int
        return self.shape[dim] if known else self.call("size", self["x"], dim)

    def join_shifts(self) -> None:
        shape, shifts = (-1, self.size(1), *[1] * (len(self.shape) - 2)), []
        for name in filter(self.get, ["conv_bias", "shift"]):
            if value(self[name]).dim() != len(shape):
                self.change(name, "reshape", shape)
            shifts.append(self[name])
        self["shift"] = self.call("add", *shifts) if shifts[1:] else shifts[0]

    def fold_scale(self) -> None:
        """Fold the scale and the offset into a weight and a bias of the shape (N, C)."""
        for name in filter(self.get, ["scale", "offset"]):
            self.change(name, "reshape", -1, self.size(1))
        scale, offset = self.get("scale"), self.get("offset")
        if scale:
            self["weight"] = self.call("mul", self["weight"], scale) if self["weight"] else scale
        if scale and self["bias"]:
            self.change("bias", "mul", scale)
        if offset:
            self["bias"] = self.call("add", self["bias"], offset) if self["bias"] else offset
        for name in ("weight", "bias"):
            if self[name]:
                self.change(name, "expand", self.size(0), -1)


def _replace(
    found: Match, operands: dict[str, Node], dtype: torch.dtype, copied: set[str]
) -> list[Node]:
    """Return the new nodes. The last of them has the match's result."""
    last, arguments = found.nodes[-1], _Arguments(found, operands)
    for node in (*found.inner[: bool(found.shift)], *found.nodes):
        for user in list(filter(asks_for_shape, node.users)):
            user.replace_input_with(node, arguments["x"])

    by_kernel = _copied_by_kernel(found, copied)
    for name in sorted(copied - by_kernel.keys()):
        arguments.change(name, "clone")
    for name in (each.name for each in OPERANDS if each.shape in (Shape.AFFINE, Shape.CHANNELS)):
        if name in operands and value(operands[name]).dim() != 1:
            arguments.change(name, "reshape", -1)
    if found.factor != 1:
        arguments.fold_factor(dtype)
    if found.shift or found.conv_bias:
        arguments.join_shifts()
    if found.conv_bias:
        _set_argument(found.tensors.x, 2, "bias", None)
    if found.scale or found.offset:
        arguments.fold_scale()
    if found.tensors.prelu:
        arguments.change("prelu", "expand", arguments.size(1))

    saves = int(_saves(found)) | sum(set(by_kernel.values()))
    norm = found.norm._replace(dtype=name_of(dtype), saves=saves)
    call = schemas.Call(Tensors(*(arguments[name] for name in NAMES)), norm, found.scalars)
    fused = _insert(last, last, schemas.fused_norm.op, *schemas.fused_norm.arguments(call))
    new = [*arguments.nodes, fused]
    if found.permutation:
        new.append(_insert(last, last, "permute", fused, found.permutation))
    last.replace_all_uses_with(new[-1])
    for node in reversed([*found.spelling, *found.nodes]):
        if not node.users:  # A vector may serve others too.
            node.graph.erase_node(node)
    return new


def _turn_to_channels_last(conv: Node, weight: Node) -> Node:
    """Replace autocast's cast of the weight by a channels-last copy. The result follows it."""
    last = getattr(torch, CHANNELS_LAST[value(weight).dim()])
    copy = _insert(conv, weight, "to", weight, value(conv).dtype, memory_format=last)
    _set_argument(conv, 1, "weight", copy)
    return copy


def _keep_gradient_contiguous(node: Node, reader: Node) -> None:
    """These two views cost forward nothing, and their backward copies any other layout."""
    if node in reader.all_input_nodes:
        flat = _insert(reader, node, "flatten", node)
        reader.replace_input_with(node, _insert(reader, node, "view_as", flat, node))


def _set_argument(node: Node, index: int, name: str, argument: Node | None) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, argument)
    else:
        node.update_arg(index, argument)
