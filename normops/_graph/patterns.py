"""Find a norm in a Dynamo graph, with the add and the activation that alone consume it.

Each table has a function with the signature of an op that it knows. So arguments are read as Python
would bind them, and a call with any other argument, such as `out`, matches nothing.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._activations import ACTIVATIONS
from .._fused import ops, spec
from .._kernels.arguments import Tensors
from .._runtime import signature
from . import strides
from .effects import Effects, name_of, storages, value

Table = dict[Any, Callable[..., Any]]


@dataclass(frozen=True)
class Match:
    """`activation(norm(x) + residual)`, as the nodes of its tensors and its constants."""

    norm: str
    tensors: Tensors
    groups: Any = 0
    training: Any = True
    momentum: Any = 0.0
    eps: Any = 1e-5
    activation: str | None = None
    negative_slope: Any = 0.0
    nodes: tuple[Node, ...] = ()  # from the norm to the last node that it absorbs
    # A norm that is written out ends at the first of `nodes`. These come before, and `inner` are
    # those among them that depend on x.
    spelling: tuple[Node, ...] = ()
    inner: tuple[Node, ...] = ()
    factor: float = 1.0  # of the weight
    eager: bool = False  # no compiler will choose what to save for backward
    saves_output: bool = False  # in place of what recomputes the activation's input

    @property
    def name(self) -> str:
        return self.norm.partition(".")[0]


class Skipped(Exception):
    """The norm stays as it is. The argument says why."""


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> Match:  # fmt: skip
    return Match("group_norm", Tensors(x=input, weight=weight, bias=bias), num_groups, eps=eps)


def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: Any = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Match:  # fmt: skip
    tensors = Tensors(input, None, None, weight, bias, running_mean, running_var)
    return Match("batch_norm", tensors, 0, training, momentum, eps)


def _instance_norm(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: Any = True, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Match:  # fmt: skip
    tensors = Tensors(input, None, None, weight, bias, running_mean, running_var)
    return Match("instance_norm", tensors, 0, use_input_stats, momentum, eps)


def _as_builtin(read: Callable[..., Match]) -> Callable[..., Match]:
    """`torch.batch_norm` and `torch.instance_norm` take the parameters first."""

    def reordered(input: Any, weight: Any, bias: Any, *rest: Any) -> Match:
        running_mean, running_var, training, momentum, eps, _cudnn_enabled = rest
        return read(input, running_mean, running_var, weight, bias, training, momentum, eps)

    return reordered


NORMS: Table = {
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch.group_norm: _group_norm,
    torch.batch_norm: _as_builtin(_batch_norm),
    torch.instance_norm: _as_builtin(_instance_norm),
}


def _activation(name: str) -> Callable[..., Any]:
    if ACTIVATIONS[name].has_slope:
        return lambda input, negative_slope=0.01, inplace=False: (name, negative_slope)
    return lambda input, inplace=False: (name, 0.0)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Any:
    return (min_val, max_val) == (0, 6) and ("relu6", 0.0)


# Each gives the activation's name and slope.
FUSED_ACTIVATIONS: Table = {getattr(F, name): _activation(name) for name in ACTIVATIONS} | {
    **dict.fromkeys([torch.relu, torch.relu_, "relu", "relu_"], _activation("relu")),
    F.leaky_relu_: _activation("leaky_relu"),
    F.hardtanh: _hardtanh,
    F.hardtanh_: _hardtanh,
    F.gelu: lambda input, approximate="none": approximate == "none" and ("gelu", 0.0),
}
# Each gives the two operands. The in-place ones write to the first.
ADDS: Table = dict.fromkeys(
    [operator.add, torch.add, "add", operator.iadd, "add_"],
    lambda input, other, alpha=1: alpha == 1 and (input, other),
)
# Each gives whether it returns its input.
DROPOUTS: Table = dict.fromkeys(
    [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d],
    lambda input, p=0.5, training=True, inplace=False: p == 0 or training is False,
)


def read(table: Table, node: Node) -> Any:
    if node.op not in ("call_function", "call_method") or node.target not in table:
        return None
    try:
        return table[node.target](*node.args, **node.kwargs)
    except (TypeError, ValueError):
        return None


def asks_for_shape(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


def consumers(node: Node) -> list[Node]:
    return [user for user in node.users if not asks_for_shape(user)]


def _constant(argument: Any, kind: type) -> Any:
    """A symbolic number is specialized, as stock's op would have it."""
    number = value(argument)
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
    if not (isinstance(number, int | float) or symbolic) or has_free_unbacked_symbols(
        [number][:symbolic]
    ):
        raise Skipped("one of its scalars is known only at run time")
    return kind(number)


def norms(effects: Effects) -> Iterator[Match]:
    """Those that reach ATen."""
    for node in effects.position:
        if found := read(NORMS, node):
            yield replace(found, nodes=(node,))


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
    if found.spelling:  # its vectors are shaped to broadcast
        fakes = Tensors(fakes.x, *(t if t is None else t.reshape(-1) for t in fakes[1:]))
    norm = spec.norm_of(found.norm, found.groups, found.training, None, None, None)
    if found.eps <= 0 or not ops.kernels_take(norm, fakes, signature.name_of(value(node).dtype)):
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
        if strides.format_of(value(node)) and strides.format_of(value(each.nodes[-1])):
            return each
    raise Skipped("its result is neither contiguous nor channels last")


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
        or effects.is_written(tensors, last, user)
        or effects.is_used(buffers, last, user)
    ):
        return None
    found = replace(found, nodes=(*found.nodes, user))
    if read(DROPOUTS, user):
        return found
    if found.activation:
        return None
    if operands := read(ADDS, user):
        return _with_residual(found, operands, effects)
    if activation := read(FUSED_ACTIVATIONS, user):
        name, slope = activation
        return _with_activation(found, name, slope, effects)
    return None


def _with_residual(found: Match, operands: tuple[Any, Any], effects: Effects) -> Match | None:
    normalized, add = found.nodes[-2:]
    other = operands[1] if operands[0] is normalized else operands[0]
    in_place = name_of(add) in ("iadd", "add_")
    if found.tensors.residual or other is normalized or (in_place and other is operands[0]):
        return None
    if not (isinstance(other, Node) and effects.is_reliable(other)):
        return None
    x, residual = value(found.tensors.x), value(other)
    wide = torch.promote_types(x.dtype, torch.float32)
    fits = (
        strides.are_equal(residual.shape, x.shape)
        and residual.device == x.device
        and residual.layout == torch.strided
        and {residual.dtype, value(add).dtype} <= {x.dtype, wide}
    )
    # If only the residual needs a gradient, stock saves nothing of the norm.
    saved = [found.tensors.x, found.tensors.weight]
    if not fits or (value(add).requires_grad and effects.is_written(saved, found.nodes[0])):
        return None
    return replace(found, tensors=found.tensors._replace(residual=other))


def _with_activation(found: Match, name: str, slope: Any, effects: Effects) -> Match | None:
    node, (bias, residual) = found.nodes[-1], (found.tensors.bias, found.tensors.residual)
    if not isinstance(slope, int | float):
        return None
    found = replace(found, activation=name, negative_slope=float(slope))
    # Stock saves the result of these, which has the sign of their input.
    in_place = storages([node]) == storages(found.nodes[-2:-1])
    has_sign = name == "relu" or (name == "leaky_relu" and in_place and slope >= 0)
    if found.eager and has_sign and (residual or not found.training):
        return replace(found, saves_output=True)
    # Backward recomputes it from the bias and the residual, which stock does not save.
    if value(node).requires_grad and (
        effects.is_written([bias, residual], node) or (residual and effects.is_exposed(residual))
    ):
        return None
    return found
