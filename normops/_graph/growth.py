"""Grow a norm over the ops around it, as far as that is safe."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._fused import ops, schemas
from .._operands import Tensors
from .._runtime import signature
from . import calls, patterns, strides
from .effects import Effects, consumers, is_in_place, name_of, storages, value
from .patterns import ADDS, Match, Skipped, Table, read


class Options(NamedTuple):
    eager: bool = False  # No compiler will see the graph.
    keep_dtype: bool = False
    gathers: bool = False


def _constant(argument: Any, kind: type) -> Any:
    """A symbolic number is specialized, as stock's op would have it."""
    number = value(argument)
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
    if not (isinstance(number, int | float) or symbolic) or has_free_unbacked_symbols(
        [number][:symbolic]
    ):
        raise Skipped("one of its scalars is known only at run time")
    return kind(number)


def match(found: Match, effects: Effects, taken: set[Node], options: Options) -> Match:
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
    frozen = [] if found.training else [found.tensors.running_mean, found.tensors.running_var]
    saved = [found.tensors.x, found.tensors.weight]
    if value(node).requires_grad and effects.is_written(saved + frozen, node):
        # A norm by itself saves what stock saves, or a copy where stock does.
        is_like_stocks = found.eager and not (found.spelling or effects.is_written(frozen, node))
        if is_like_stocks and _has_known_strides(found):
            return found
        raise Skipped("one of its tensors may be changed in place before backward")

    if found.group and not strides.format_of(value(found.tensors.x)):
        raise Skipped("its input is neither contiguous nor channels last")
    candidates = [found]
    while grown := _grow(candidates[-1], effects, taken):
        candidates.append(grown)
    if options.gathers and _gains_from_a_gather(candidates[-1], effects, taken):
        found = replace(found, gathered=True)
        is_summed = found.training and not found.norm.per_position
        return _with_prologue(found, effects, taken, options) if is_summed else found
    for each in reversed(candidates):
        if _has_known_strides(each) and _keeps_order(each, effects):
            return _with_prologue(each, effects, taken, options)
    raise Skipped("its result is neither contiguous nor channels last")


def _has_known_strides(found: Match) -> bool:
    """In other layouts than those two, a fake norm on the CPU may differ from the real one."""
    ends = [value(found.nodes[0]), value(found.nodes[-1])]
    is_right = found.eager and not found.permutation and (found.spelling or ends[0].is_cuda)
    return all(strides.format_of(each) or (is_right and strides.order_of(each)) for each in ends)


def _gains_from_a_gather(grown: Match, effects: Effects, taken: set[Node]) -> bool:
    """Return whether a gather would take over more around this norm than the fused op has."""
    first, last, x = grown.nodes[0], grown.nodes[-1], grown.tensors.x
    if (
        value(last).requires_grad
        or grown.permutation
        or grown.group
        or (grown.training and grown.tensors.running_mean)
    ):
        return False
    if value(x).dim() < 4 or not strides.order_of(value(first)) or grown.tensors.prelu:
        return False
    readers = [n not in taken and calls.call_of(n, effects) for n in calls.readers(last, effects)]
    moves = all(readers) and any(call and call.name in calls.MOVES for call in readers)
    if grown.norm.per_position and (grown.eager or value(x).dim() > 4):
        # Such a norm is one pass either way, so anything next to it is a gain.
        while calls.is_followed(x, effects):
            x = x.args[0]
        is_made = x not in taken and (calls.call_of(x, effects) or read(patterns.CONVOLUTIONS, x))
        return bool(is_made or any(readers))
    # A scale is often made by ops that a gather can follow, such as an upsampling.
    return bool(strides.format_of(value(first)) and (moves or grown.tensors.scale))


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
    return found.norm.pooled or bool(found.activation) or not (passed or found.gain)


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


def _with_prologue(found: Match, effects: Effects, taken: set[Node], options: Options) -> Match:
    if found.group:
        return found
    found = _with_shift(found, effects, taken) or found
    if not found.shift and (summed := _with_total(found, effects, taken, options)):
        return summed
    bias = _bias_of(found.tensors.x, found, effects)
    is_alone = bias and _is_absorbable(found.tensors.x, found, effects)
    return replace(found, conv_bias=bias) if is_alone else found


def _with_shift(found: Match, effects: Effects, taken: set[Node]) -> Match | None:
    add = found.tensors.x
    operands = read(ADDS, add)
    if not operands or is_in_place(add) or add in taken or not _is_absorbable(add, found, effects):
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


def _bias_of(conv: Node, found: Match, effects: Effects) -> Node | None:
    """Return the bias of a convolution, which costs cuDNN another pass, if the norm can add it."""
    weight, bias = read(patterns.CONVOLUTIONS, conv) or (None, None)
    if not (_is_operand(bias, conv, effects) and value(weight).dim() == value(conv).dim()):
        return None
    same_state = effects.region[conv] == effects.region[found.nodes[0]]
    fits = same_state and value(bias).dim() == 1 and _can_wait(bias, conv, found, effects)
    return bias if fits else None


def _with_total(found: Match, effects: Effects, taken: set[Node], options: Options) -> Match | None:
    """Take over `(x + skip) · factor`, or the bias of a convolution that has other readers too."""
    total, last = found.tensors.x, found.nodes[-1]
    add, factor = _without_factor(total)
    summands, summing = [total], tuple(dict.fromkeys([add, total]))
    if (pair := read(ADDS, add)) and all(_is_like(each, total, effects) for each in pair):
        # The result has x's layout, and a convolution's is the likelier one to be channels last.
        summands = sorted(pair, key=lambda each: each.target not in patterns.CONVOLUTIONS)
    elif _is_absorbable(total, found, effects):
        return None
    else:
        summing, factor = (), 1.0
    biases = [
        _bias_of(each, found, effects) if consumers(each) == [add] or not summing else None
        for each in summands
    ]
    others = [user for user in consumers(total) if user not in (*found.inner, found.nodes[0])]
    if (
        not (summing or biases[0])
        or len({*summands}) < len(summands)
        or not taken.isdisjoint(summing)
        or list(found.operands.values()).count(total) > 1
        or any(effects.position[user] <= effects.position[last] for user in others)
        or any(effects.region[node] != effects.region[last] for node in summing)
        or any(is_in_place(node) and not effects.takes_over(node) for node in summing)
        or effects.is_written([*summands, total], total, last)
        or (add is not total and effects.is_written(summands, add, total))
        or not strides.format_of(value(total))
        # Stock may save a copy of the total, where we save the total itself.
        or (value(last).requires_grad and effects.is_exposed(total))
        or (options.keep_dtype and value(total).dtype == torch.float32)
    ):
        return None
    x, skip = [*summands, None][:2]
    conv_bias, skip_bias = [*biases, None][:2]
    return replace(
        found, tensors=found.tensors._replace(x=x, skip=skip), summing=summing or (total,),
        total_factor=factor, conv_bias=conv_bias, skip_bias=skip_bias,
    )  # fmt: skip


def _without_factor(node: Node) -> tuple[Node, float]:
    """Return the tensor that this node only multiplies by a number, and that number."""
    pairs = [pair := read(patterns.MULTIPLIES, node), pair and pair[::-1]]
    if (pair := read(patterns.DIVIDES, node)) and type(pair[1]) in (int, float) and pair[1]:
        pairs = [(pair[0], 1 / pair[1])]
    for tensor, number in filter(None, pairs):
        if type(number) in (int, float) and consumers(tensor) == [node]:
            return tensor, float(number)
    return node, 1.0


def _is_like(node: Any, x: Node, effects: Effects) -> bool:
    return (
        _is_operand(node, x, effects)
        and strides.are_equal(value(node).shape, value(x).shape)
        and value(node).dtype == value(x).dtype
    )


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
    # Its collectives must keep their order among the others, as on a rank that is not fused.
    if found.group and any(
        n.target not in patterns.INFALLIBLE for n in effects.between(last, user)
    ):
        return None
    found = replace(found, nodes=(*found.nodes, user))
    if read(patterns.DROPOUTS, user):
        return found
    if found.activation:
        return None
    if other := _other_operand(patterns.MULTIPLIES, last, user):
        gain = None if found.gain else _with_vector(found, "gain", other, effects)
        return gain or _with_full_size(found, "scale", other, effects)
    if other := _other_operand(ADDS, last, user):
        return _with_vector(found, "offset", other, effects) or _with_full_size(
            found, "residual", other, effects
        )
    if operands := read(patterns.PRELUS, user):
        return _with_prelu(found, operands[1], effects) if operands[1] is not last else None
    if activation := read(patterns.FUSED_ACTIVATIONS, user):
        name, slope = activation
        return _with_activation(found, name, slope, effects)
    return None


def _other_operand(table: Table, last: Node, user: Node) -> Node | None:
    """Return the other operand of a binary op on `last`, unless the op writes to that operand."""
    first, second = read(table, user) or (last, last)
    other = second if first is last else None if is_in_place(user) else first
    return other if isinstance(other, Node) and other is not last else None


def _with_vector(found: Match, name: str, vector: Node, effects: Effects) -> Match | None:
    """Absorb a gain or an offset, which is folded into each sample's weight and bias."""
    node, tensors = found.nodes[-1], found.tensors
    if found.offset or tensors.residual or tensors.scale or not _takes_samples(found):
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
    if found.gain or found.offset or found.norm.per_position or found.group:
        return None
    if not (_is_operand(slopes, x, effects) and _keeps_dtype(node, found)):
        return None
    # If only the slopes need a gradient, stock saves nothing of the norm.
    if value(node).requires_grad and effects.is_written([x, found.tensors.weight], found.nodes[0]):
        return None
    found = replace(found, activation="leaky_relu", tensors=found.tensors._replace(prelu=slopes))
    return found if _can_recompute(found, effects) else None


def _with_full_size(found: Match, name: str, other: Node, effects: Effects) -> Match | None:
    """Absorb a scale or a residual, which has x's shape."""
    tensors = found.tensors
    if tensors.residual or getattr(tensors, name) or not effects.is_reliable(other):
        return None
    if found.group and name == "scale":
        return None
    node, x, operand = found.nodes[-1], value(tensors.x), value(other)
    wide = torch.promote_types(x.dtype, torch.float32)
    fits = (
        strides.are_equal(operand.shape, x.shape)
        and operand.device == x.device
        and operand.layout == torch.strided
        and {operand.dtype, value(node).dtype} <= {x.dtype, wide}
    )
    # If only this operand needs a gradient, stock saves nothing of the norm.
    saved = [tensors.x, tensors.weight, found.gain, tensors.scale]
    if name == "scale":
        saved += [tensors.bias, found.offset, other]
    if not fits or (value(node).requires_grad and effects.is_written(saved, found.nodes[0])):
        return None
    return replace(found, tensors=tensors._replace(**{name: other}))


def _with_activation(found: Match, name: str, slope: Any, effects: Effects) -> Match | None:
    node, residual = found.nodes[-1], found.tensors.residual
    if not isinstance(slope, int | float):
        return None
    found = replace(found, activation=name, negative_slope=float(slope))
    # Stock saves the result of these, which has the sign of their input.
    in_place = storages([node]) == storages(found.nodes[-2:-1])
    has_sign = name == "relu" or (name == "leaky_relu" and in_place and slope >= 0)
    if (found.eager or found.group) and has_sign and (residual or not found.training):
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
    needed = [tensors.bias, found.offset, tensors.residual, tensors.prelu, tensors.scale]
    exposed = tensors.residual and effects.is_exposed(tensors.residual)
    return not (value(node).requires_grad and (effects.is_written(needed, node) or exposed))
