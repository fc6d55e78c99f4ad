"""Grow a norm over the ops around it, as far as that is safe."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._fused import ops, schemas
from .._operands import Tensors
from .._runtime import signature
from . import patterns, strides
from .effects import Effects, name_of, storages, value
from .patterns import ADDS, Match, Skipped, Table, consumers, read


def _constant(argument: Any, kind: type) -> Any:
    """A symbolic number is specialized, as stock's op would have it."""
    number = value(argument)
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
    if not (isinstance(number, int | float) or symbolic) or has_free_unbacked_symbols(
        [number][:symbolic]
    ):
        raise Skipped("one of its scalars is known only at run time")
    return kind(number)


def match(found: Match, effects: Effects, taken: set[Node]) -> Match:
    """Grow a norm as far as is safe. `taken` are other matches' nodes."""
    (node,) = found.nodes
    if not taken.isdisjoint([node, *found.inner]):
        raise Skipped("it is part of another norm")
    found = replace(
        found,
        groups=_constant(found.groups, int),
        training=_constant(found.training, bool),
        momentum=_constant(found.momentum, float),
        eps=_constant(found.eps, float),
    )
    inputs = [each for each in found.tensors if each is not None]
    if not all(isinstance(each, Node) and effects.is_reliable(each) for each in [node, *inputs]):
        raise Skipped("one of its tensors is a subclass, or may change shape in place")
    fakes = Tensors(*map(value, found.tensors))
    if found.spelling:  # Its vectors are shaped to broadcast.
        fakes = Tensors(fakes.x, *(t if t is None else t.reshape(-1) for t in fakes[1:]))
    norm = found.norm._replace(dtype=signature.name_of(value(node).dtype))
    if found.eps <= 0 or not ops.kernels_take(schemas.Call(fakes, norm, found.scalars)):
        raise Skipped(
            "the kernels do not take its arguments, or its sizes are known only at run time"
        )
    saved = [found.tensors.x, found.tensors.weight]
    saved += [] if found.training else [found.tensors.running_mean, found.tensors.running_var]
    if value(node).requires_grad and effects.is_written(saved, node):
        raise Skipped("one of its tensors may be changed in place before backward")

    candidates = [found]
    while grown := _grow(candidates[-1], effects, taken):
        candidates.append(grown)
    # In other layouts, fake tensors do not always have the strides that real ones get.
    for each in reversed(candidates):
        has_format = strides.format_of(value(node)) and strides.format_of(value(each.nodes[-1]))
        if has_format and _keeps_order(each, effects):
            each = _with_shift(each, effects, taken) or each
            return _with_conv_bias(each, effects) or each
    raise Skipped("its result is neither contiguous nor channels last")


def _keeps_order(found: Match, effects: Effects) -> bool:
    """Return whether an interrupted call leaves the same changes behind as it does in stock.

    The fused op runs at the place of its last node. An error can come before that. So can the end
    of a checkpoint's second pass, which stops at the last op that saves a tensor.
    """
    first, last = found.nodes[0], found.nodes[-1]
    if first is last or not found.eager:
        return True
    passed = [node for node in effects.between(first, last) if node not in found.nodes]
    changes = [node for node in passed if effects.is_visible(node)]
    # BatchNorm changes its buffers before it saves, so a second pass never stops short of that.
    saves_last = found.activation or not changes or "batch_norm" in name_of(changes[-1])
    if value(last).requires_grad and not saves_last:
        return False
    if not (found.training and found.tensors.running_mean):
        return True
    if any(node.target not in patterns.INFALLIBLE for node in passed):
        return False
    if not value(first).requires_grad:
        return not any(value(node).requires_grad for node in (*passed, last))
    # InstanceNorm changes its buffers after it saves, and only an activation undoes that order.
    return found.name == "batch_norm" or bool(found.activation) or not (passed or found.scale)


def _takes_samples(found: Match) -> bool:
    """Return whether the norm's vectors may differ by sample."""
    return not (found.norm.pooled or found.norm.per_position)


def _is_operand(node: Any, x: Node, effects: Effects) -> bool:
    """Return whether a kernel can read this node's tensor beside x."""
    if not (isinstance(node, Node) and effects.is_reliable(node)):
        return False
    fakes = value(node), value(x)
    wide = {torch.promote_types(each.dtype, torch.float32) for each in fakes}
    usable = fakes[0].is_floating_point() and not has_free_unbacked_symbols(fakes[0])
    return usable and fakes[0].device == fakes[1].device and len(wide) == 1


def _is_vector(node: Any, found: Match, effects: Effects) -> bool:
    """Return whether the node has a value for each channel of x, or for each sample's channels."""
    if not _is_operand(node, found.tensors.x, effects):
        return False
    samples, channels, *sides = value(found.tensors.x).shape
    rest = channels, *[1] * len(sides)
    shapes = [rest, (1, *rest), *[(samples, *rest)] * _takes_samples(found)]
    return any(strides.are_equal(value(node).shape, shape) for shape in shapes)


def _keeps_dtype(node: Node, found: Match) -> bool:
    dtype = value(found.tensors.x).dtype
    return value(node).dtype in (dtype, torch.promote_types(dtype, torch.float32))


# Before the norm


def _is_absorbable(node: Node, found: Match, effects: Effects) -> bool:
    """Return whether this node, which is the norm's x, has no other reader."""
    first, reads = found.nodes[0], list(found.operands.values())
    return (
        set(consumers(node)) <= {*found.inner, first}
        and reads.count(node) == 1
        and effects.region[node] == effects.region[first]
    )


def _can_wait(operand: Any, reader: Node, found: Match, effects: Effects) -> bool:
    """Return whether the operand keeps its value from `reader` until the fused op's last read."""
    last = found.nodes[-1]
    return not effects.is_written([operand], reader, None if value(last).requires_grad else last)


def _with_shift(found: Match, effects: Effects, taken: set[Node]) -> Match | None:
    add = found.tensors.x
    operands = read(ADDS, add)
    if not operands or _is_in_place(add) or add in taken or not _is_absorbable(add, found, effects):
        return None
    for x, shift in (operands, operands[::-1]):
        if (
            _is_vector(shift, found, effects)
            and _is_operand(x, add, effects)
            and strides.are_equal(value(x).shape, value(add).shape)
            and value(x).dtype == value(add).dtype
            and all(_can_wait(each, add, found, effects) for each in (x, shift))
            # Stock saves the sum.
            and not (value(found.nodes[-1]).requires_grad and effects.is_exposed(x))
        ):
            found = replace(found, spelling=(add, *found.spelling), inner=(add, *found.inner))
            return replace(found, tensors=found.tensors._replace(x=x), shift=shift)
    return None


def _with_conv_bias(found: Match, effects: Effects) -> Match | None:
    """Take over the bias of the convolution that makes x, which costs cuDNN another pass."""
    conv = found.tensors.x
    weight, bias = read(patterns.CONVOLUTIONS, conv) or (None, None)
    if not (_is_operand(bias, conv, effects) and _is_absorbable(conv, found, effects)):
        return None
    batched = value(weight).dim() == value(conv).dim()
    if batched and value(bias).dim() == 1 and _can_wait(bias, conv, found, effects):
        return replace(found, conv_bias=bias)
    return None


# After the norm


def _grow(found: Match, effects: Effects, taken: set[Node]) -> Match | None:
    last, tensors = found.nodes[-1], found.tensors
    if len(consumers(last)) != 1:
        return None
    (user,) = consumers(last)
    # The fused op runs where its last node stood, so nothing on the way may disturb it.
    buffers = [tensors.running_mean, tensors.running_var]
    if (
        user in taken
        or not effects.is_reliable(user)
        or effects.region[user] != effects.region[last]
        or effects.is_written(found.operands.values(), last, user)
        or effects.is_used(buffers, last, user)
    ):
        return None
    found = replace(found, nodes=(*found.nodes, user))
    if read(patterns.DROPOUTS, user):
        return found
    if found.activation:
        return None
    if other := _other_operand(patterns.MULTIPLIES, last, user):
        return None if found.scale else _with_vector(found, "scale", other, effects)
    if other := _other_operand(ADDS, last, user):
        return _with_vector(found, "offset", other, effects) or _with_residual(
            found, other, effects
        )
    if operands := read(patterns.PRELUS, user):
        return _with_prelu(found, operands[1], effects) if operands[1] is not last else None
    if activation := read(patterns.FUSED_ACTIVATIONS, user):
        name, slope = activation
        return _with_activation(found, name, slope, effects)
    return None


def _is_in_place(node: Node) -> bool:
    return name_of(node) in ("iadd", "add_", "imul", "mul_")


def _other_operand(table: Table, last: Node, user: Node) -> Node | None:
    """Return the other operand of a binary op on `last`, unless the op writes to that operand."""
    first, second = read(table, user) or (last, last)
    other = second if first is last else None if _is_in_place(user) else first
    return other if isinstance(other, Node) and other is not last else None


def _with_vector(found: Match, name: str, vector: Node, effects: Effects) -> Match | None:
    """Absorb a scale or an offset, which is folded into each sample's weight and bias."""
    node, tensors = found.nodes[-1], found.tensors
    if found.offset or tensors.residual or not _takes_samples(found):
        return None
    if not (_is_vector(vector, found, effects) and _keeps_dtype(node, found)):
        return None
    saved = [tensors.x, tensors.weight, tensors.bias]
    if value(node).requires_grad and (
        effects.is_written(saved, found.nodes[0]) or effects.is_written([vector], node)
    ):
        return None
    return replace(found, **{name: vector})  # type: ignore[arg-type]


def _with_prelu(found: Match, slopes: Any, effects: Effects) -> Match | None:
    node, x = found.nodes[-1], found.tensors.x
    if found.scale or found.offset or found.norm.per_position:
        return None
    if not (_is_operand(slopes, x, effects) and _keeps_dtype(node, found)):
        return None
    # If only the slopes need a gradient, stock saves nothing of the norm.
    if value(node).requires_grad and effects.is_written([x, found.tensors.weight], found.nodes[0]):
        return None
    found = replace(found, activation="leaky_relu", tensors=found.tensors._replace(prelu=slopes))
    return found if _can_recompute(found, effects) else None


def _with_residual(found: Match, other: Node, effects: Effects) -> Match | None:
    if found.tensors.residual or not effects.is_reliable(other):
        return None
    add, x, residual = found.nodes[-1], value(found.tensors.x), value(other)
    wide = torch.promote_types(x.dtype, torch.float32)
    fits = (
        strides.are_equal(residual.shape, x.shape)
        and residual.device == x.device
        and residual.layout == torch.strided
        and {residual.dtype, value(add).dtype} <= {x.dtype, wide}
    )
    # If only the residual needs a gradient, stock saves nothing of the norm.
    saved = [found.tensors.x, found.tensors.weight, found.scale]
    if not fits or (value(add).requires_grad and effects.is_written(saved, found.nodes[0])):
        return None
    return replace(found, tensors=found.tensors._replace(residual=other))


def _with_activation(found: Match, name: str, slope: Any, effects: Effects) -> Match | None:
    node, residual = found.nodes[-1], found.tensors.residual
    if not isinstance(slope, int | float):
        return None
    found = replace(found, activation=name, negative_slope=float(slope))
    # Stock saves the result of these, which has the sign of their input.
    in_place = storages([node]) == storages(found.nodes[-2:-1])
    has_sign = name == "relu" or (name == "leaky_relu" and in_place and slope >= 0)
    if found.eager and has_sign and (residual or not found.training):
        return None if residual and _ends_in_a_mean(found) else replace(found, saves_output=True)
    return found if _can_recompute(found, effects) else None


def _ends_in_a_mean(found: Match) -> bool:
    """Return whether only means read y in training.

    Their gradient is channels first, so our backward would copy it while it still holds y. In a
    ResNet, that would be the step's peak of memory.
    """
    last = found.nodes[-1]
    return value(last).requires_grad and all(
        user.target in patterns.MEANS for user in consumers(last)
    )


def _can_recompute(found: Match, effects: Effects) -> bool:
    """Return whether backward will find the parts of the activation's input unchanged."""
    node, tensors = found.nodes[-1], found.tensors
    needed = [tensors.bias, found.offset, tensors.residual, tensors.prelu]
    exposed = tensors.residual and effects.is_exposed(tensors.residual)
    return not (value(node).requires_grad and (effects.is_written(needed, node) or exposed))
