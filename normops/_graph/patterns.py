"""Find a norm in a Dynamo graph, with the add and the activation that alone consume it."""

import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from .. import _compat
from .._activations import ACTIVATIONS

NORMS = {F.group_norm: "group_norm", F.batch_norm: "batch_norm", F.instance_norm: "instance_norm"}
NAMED: dict[Any, str] = {getattr(F, name): name for name in ACTIVATIONS}
NAMED |= dict.fromkeys([torch.relu, torch.relu_, "relu", "relu_"], "relu")
NAMED |= {F.hardtanh: "relu6", F.leaky_relu_: "leaky_relu"}
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
ADDS, IN_PLACE_ADDS = (operator.add, torch.add, "add"), (operator.iadd, "add_")


class Layer(NamedTuple):
    """The arguments that are not tensors."""

    op: str
    groups: int
    training: bool  # statistics come from the input
    momentum: float
    eps: float
    activation: str | None
    negative_slope: float


@dataclass
class Match:
    nodes: list[Node]  # from the norm to the last node that it absorbs
    layer: Layer
    tensors: list[Any]  # x, weight, bias, running_mean and running_var
    residual: Node | None = None


def value(node: Any) -> Any:
    """The fake result of a node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _argument(node: Node, position: int, name: str, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def match(node: Node) -> Match | None:
    found = _norm(node)
    if found is None:
        return None
    while len(found.nodes[-1].users) == 1 and found.layer.activation is None:
        (user,) = found.nodes[-1].users
        if not _can_move(found, user) or not _absorb(found, user):
            break
        found.nodes.append(user)
    return found


def _norm(node: Node) -> Match | None:
    if node.op != "call_function" or node.target not in NORMS:
        return None
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    training = given.get("training", given.get("use_input_stats", True))
    constants = given.get("num_groups", 0), training, given.get("momentum", 0.0), given["eps"]
    if not all(isinstance(constant, int | float) for constant in constants) or given["eps"] <= 0:
        return None
    names = "input", "weight", "bias", "running_mean", "running_var"
    layer = Layer(NORMS[node.target], *constants, None, 0.0)
    return Match([node], layer, [given.get(name) for name in names])


def _absorb(found: Match, user: Node) -> bool:
    """Record what `user` does in `found`, if the kernels can do it."""
    last = found.nodes[-1]
    if user.op not in ("call_function", "call_method") or "out" in user.kwargs:
        return False
    if user.target in DROPOUTS:
        return _argument(user, 1, "p", 0.5) == 0 or _argument(user, 2, "training", True) is False
    if user.target in ADDS + IN_PLACE_ADDS:
        if found.residual or user.kwargs or len(user.args) != 2:
            return False
        other = user.args[1] if user.args[0] is last else user.args[0]
        writes_other = user.target in IN_PLACE_ADDS and user.args[0] is not last
        if other is last or writes_other or not _is_residual(value(other), value(last)):
            return False
        assert isinstance(other, Node)
        found.residual = other
        return True

    name, slope = NAMED.get(user.target), 0.0
    if name == "leaky_relu":
        slope = _argument(user, 1, "negative_slope", 0.01)
    if name == "gelu" and user.kwargs.get("approximate", "none") != "none":
        return False
    bounds = _argument(user, 1, "min_val", -1), _argument(user, 2, "max_val", 1)
    if user.target is F.hardtanh and bounds != (0, 6):
        return False
    if name is None or not isinstance(slope, int | float):
        return False
    found.layer = found.layer._replace(activation=name, negative_slope=slope)
    return True


def _is_residual(other: Any, normalized: torch.Tensor) -> bool:
    return (
        isinstance(other, torch.Tensor)
        and other.shape == normalized.shape
        and other.device == normalized.device
        and other.dtype in (normalized.dtype, torch.float32, torch.float16, torch.bfloat16)
    )


def _between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def _storages(nodes: list[Any]) -> set[int]:
    tensors = [value(node) for node in nodes if isinstance(value(node), torch.Tensor)]
    return {_compat.storage_id(t) for t in tensors if t.layout == torch.strided}


def _can_move(found: Match, user: Node) -> bool:
    """The fused op runs where its last node stood, so nothing on the way may touch its inputs.

    A node that gives no tensor may switch autocast or grad mode, so it stops the move as well.
    """
    needed = _storages([*found.tensors, found.residual])
    return all(
        node.op == "placeholder"
        or (isinstance(value(node), torch.Tensor) and not needed & _storages(node.all_input_nodes))
        for node in _between(found.nodes[-1], user)
    )
