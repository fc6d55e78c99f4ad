"""Put the fused op in the place of each match, and keep the dtypes that stock gives."""

from typing import Any

import torch
from torch.fx import Node

from .._fused import gather, schemas
from .._operands import NAMES, OPERANDS, Saves, Shape, Tensors, copy_bit
from .._planner.gather import spellings
from .._runtime.signature import name_of
from . import edits, strides
from .dtypes import narrowed
from .effects import Effects, asks_for_shape, storages, value
from .patterns import Match

Replaced = dict[Node, Node]  # the node that now has each result


def substitute(matches: list[Match], effects: Effects, keep_dtype: bool) -> None:
    """The fused ops' results have x's layout, for `layouts.py` to deal with."""
    # All is decided on the graph as it was.
    dtypes, widenings = narrowed([m for m in matches if not m.gathered], effects, keep_dtype)
    copies = {found.nodes[0]: _needs_copy(found, effects) for found in matches}

    replaced, readers = Replaced(), dict[Node, list[Node]]()
    for found in sorted(matches, key=lambda found: effects.position[found.nodes[-1]]):
        arguments, last = _Arguments(found, replaced), found.nodes[-1]
        if found.gathered:
            replaced |= _spell_out(arguments)
        else:
            dtype = dtypes.get(last, value(last).dtype)
            replaced |= _fuse(arguments, dtype, copies[found.nodes[0]])
        readers |= dict.fromkeys([*found.summing, *found.inner, *found.nodes], arguments.nodes)
    for node, users in widenings.items():
        current = replaced.get(node, node)
        wide = (
            edits.insert(current.next, current, "to", current, value(node).dtype) if users else None
        )
        for reader in (reader for user in users for reader in readers.get(user, [user])):
            wide.meta["widens"] = True  # type: ignore[union-attr]
            reader.replace_input_with(current, wide)  # type: ignore[arg-type]
        edits.refake(current, dtype=dtypes[node])


def _saves(found: Match) -> Saves:
    weight = found.tensors.weight
    is_linear = not (found.training or (weight and value(weight).requires_grad))
    is_linear = is_linear and not found.tensors.scale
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
        and not found.summing
        and not (as_given and (found.name.endswith("batch_norm") or x.is_contiguous())),
        "weight": not differentiated
        or found.name == "instance_norm"
        or is_cast
        or found.is_spelled,
        "bias": recomputes or found.gain or tensors.scale,
        "offset": recomputes or tensors.scale,
        "scale": not first.requires_grad,
        "shift": not found.conv_bias,  # The sum of the two is a new tensor.
        "conv_bias": not (found.shift or found.summing),
    } | dict.fromkeys(["gain", "prelu"], True)
    return {
        name
        for name, node in found.operands.items()
        if unsaved.get(name)
        and (effects.is_exposed(node) or effects.is_written([node], found.nodes[-1]))
        and (found.eager or not isinstance(value(node), torch.nn.Parameter))
    }


def _copied_by_kernel(found: Match, copied: set[str]) -> dict[str, int]:
    """Return those of `copied` that the kernel copies, with their bits in `saves`."""
    reaches = {"conv_bias": "shift", "offset": "bias"}
    # The product with a gain saves its factors, before the kernel sees them.
    folded = {"weight", "bias"} if found.gain else set()
    return {
        name: copy_bit(reaches.get(name, name))
        for name in sorted(copied - folded - {"x", "gain", "scale"})
        if found.eager and not found.group
    }


class _Arguments(dict[str, Any]):
    """This turns a match's operands into the fused op's arguments, by inserting small ops."""

    def __init__(self, found: Match, replaced: Replaced) -> None:
        self.operands = {name: replaced.get(node, node) for name, node in found.operands.items()}
        super().__init__(dict.fromkeys(NAMES) | self.operands)
        self.found, self.shape, self.nodes = found, value(found.tensors.x).shape, list[Node]()
        for node in (*found.summing, *found.inner[: bool(found.shift)], *found.nodes):
            for user in list(filter(asks_for_shape, node.users)):
                user.replace_input_with(node, self["x"])

    def insert(self, like: Node, target: Any, *args: Any, **marks: bool) -> Node:
        self.nodes.append(edits.insert(self.found.nodes[-1], like, target, *args))
        self.nodes[-1].meta |= marks
        return self.nodes[-1]

    def call(self, method: str, tensor: Node, *args: Any) -> Node:
        return self.insert(tensor, method, tensor, *args, is_operand=True)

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
        """Take the biases away from their convolutions, and add them to the shift."""
        shape, shifts = (-1, self.size(1), *[1] * (len(self.shape) - 2)), []
        for name in filter(self.get, ["conv_bias", "skip_bias", "shift"]):
            if value(self[name]).dim() != len(shape):
                self.change(name, "reshape", shape)
            shifts.append(self[name])
        for conv in (
            c for name, c in [("conv_bias", "x"), ("skip_bias", "skip")] if self.get(name)
        ):
            edits.set_argument(self.operands[conv], 2, "bias", None)
        joined = self.call("add", *shifts) if shifts[1:] else shifts[0]
        self["sum_shift" if self.found.summing else "shift"] = joined

    def fold_gain(self) -> None:
        """Fold the gain and the offset into a weight and a bias of the shape (N, C)."""
        for name in filter(self.get, ["gain", "offset"]):
            self.change(name, "reshape", -1, self.size(1))
        gain, offset = self.get("gain"), self.get("offset")
        if gain:
            self["weight"] = self.call("mul", self["weight"], gain) if self["weight"] else gain
        if gain and self["bias"]:
            self.change("bias", "mul", gain)
        if offset:
            self["bias"] = self.call("add", self["bias"], offset) if self["bias"] else offset
        for name in ("weight", "bias"):
            if self[name]:
                self.change(name, "expand", self.size(0), -1)

    def run(self, op: schemas.Op, norm: Any, **others: Any) -> Node:
        """Insert one of our ops. Its fake value is that of the match's result."""
        if any(map(self.get, ["shift", "conv_bias", "skip_bias"])):
            self.join_shifts()
        tensors = Tensors(*(self[name] for name in NAMES))
        call = schemas.Call(tensors, norm, self.found.scalars, others)
        return self.insert(self.found.nodes[-1], op.op, *op.arguments(call), is_fused=True)

    def finish(self, result: Node, total: Node | None) -> Replaced:
        """Hand the match's readers its new results, and erase its nodes."""
        found, replaced = self.found, Replaced()
        if total:
            old = self.operands["x"] if found.summing == (found.tensors.x,) else found.summing[-1]
            old.replace_all_uses_with(total, lambda u: not (u in self.nodes or asks_for_shape(u)))
            replaced[found.summing[-1]] = total
        found.nodes[-1].replace_all_uses_with(result)
        for node in reversed([*found.summing, *found.spelling, *found.nodes]):
            if not node.users:  # A vector may serve others too.
                node.graph.erase_node(node)
        # The op's operands may have been changed in place into the total, and now are not.
        for summand in filter(None, [self["x"], self["skip"]] if total else []):
            if storages([summand]) == storages([total]):
                edits.refake(summand)
        return replaced | dict.fromkeys([*found.inner, *found.nodes], result)


def _fuse(arguments: _Arguments, dtype: torch.dtype, copied: set[str]) -> Replaced:
    found, last, total = arguments.found, arguments.found.nodes[-1], None
    by_kernel = _copied_by_kernel(found, copied)
    for name in sorted(copied - by_kernel.keys()):
        arguments.change(name, "clone")
    for name in (each.name for each in OPERANDS if each.shape in (Shape.AFFINE, Shape.CHANNELS)):
        if arguments[name] and value(arguments[name]).dim() != 1:
            arguments.change(name, "reshape", -1)
    if found.factor != 1:
        arguments.fold_factor(dtype)
    if found.gain or found.offset:
        arguments.fold_gain()
    if found.tensors.prelu:
        arguments.change("prelu", "expand", arguments.size(1))

    saves = int(_saves(found)) | sum(set(by_kernel.values()))
    norm = found.norm._replace(dtype=name_of(dtype), saves=saves)
    if found.group:
        norm = norm._replace(source="moments")
        result = arguments.run(schemas.shared_norm, norm, group=found.group)
    else:
        result = arguments.run(schemas.summed_norm if found.summing else schemas.fused_norm, norm)
    if found.summing:
        result, total = edits.unpack(last, result, {0: last, 1: found.summing[-1]})
        total.meta["follows_x"] = True
    if not found.permutation:
        result.meta["follows_x"] = True
        return arguments.finish(result, total)
    # Only linear layers read this result, and they would copy it in any other layout.
    result = edits.insert(last, last, "permute", result, found.permutation)
    layout = {"memory_format": strides.format_of(value(last))}
    method = "clone" if strides.has_unit_size(value(last)) else "contiguous"
    return arguments.finish(edits.insert(last, last, method, result, **layout), total)


def _spell_out(arguments: _Arguments) -> Replaced:
    """Write a norm as steps that a gather will take over, with what comes before and after them."""
    found, (node,), x, total = arguments.found, arguments.found.nodes, arguments["x"], None
    weight, bias = arguments["weight"], arguments["bias"]
    if found.norm.per_position:
        step: Any = gather.normalize_channels, x, found.form, found.eps
    elif not found.training:
        running = arguments["running_mean"], arguments["running_var"]
        step = spellings.normalize_frozen, x, *running, found.eps
    else:
        arguments.update(weight=None, bias=None)
        op = arguments.run(schemas.forward, found.norm, tracks=False, applies=False)
        statistics, *totals = edits.unpack(
            node, op, dict(zip((2, 1), (node, *found.summing[-1:]), strict=False))
        )
        wide = torch.promote_types(value(x).dtype, torch.float32)
        edits.refake(statistics, (3, *found.norm.sets(value(x).shape)), wide)
        for total in totals:
            total.meta["follows_x"] = True
        step = spellings.normalize, total or x, statistics, arguments["shift"]
    z = edits.refake(edits.insert(node, node, *step) if total else arguments.insert(node, *step))
    y = arguments.insert(node, spellings.affine, z, weight, bias, found.factor)
    return arguments.finish(y, total)
