"""What a graph's nodes do to memory and to global state.

PyTorch's public functions and methods say by their name or arguments what they write to. Of any
other node the worst is assumed.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from .. import _compat
from .._operands import NAMES
from .._trace.recorder import in_python

PUBLIC_MODULES = {
    "_operator", "builtins", "math", "torch", "torch.functional", "torch.nn.functional",
    "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special",
}  # fmt: skip
IN_PLACE_OPERATORS = {
    "iadd", "isub", "imul", "itruediv", "idiv", "ifloordiv", "imod", "ipow", "imatmul", "iand",
    "ior", "ixor", "ilshift", "irshift", "setitem",
}  # fmt: skip
# They write to an argument other than the first.
HIDDEN_WRITERS = {"batch_norm", "native_batch_norm", "instance_norm", "embedding", "embedding_bag"}
# They change how autograd sees a tensor, or run other code.
OPAQUE = {"requires_grad_", "retain_grad", "register_hook", "backward", "setattr"}


def value(node: Any) -> Any:
    """Return a node's fake result as it is at the graph's end, or a constant itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(argument, found.append)
    return found


def _tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, list | tuple):
        for each in result:
            yield from _tensors_in(each)


def _is_ordinary(result: Any) -> bool:
    return _compat.is_traced(result) and result.layout == torch.strided


def storages(nodes: Iterable[Any]) -> set[int]:
    tensors = _tensors_in([value(node) for node in nodes])
    return {_compat.storage_id(t) for t in tensors if _is_ordinary(t)}


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _is_op(node: Node) -> bool:
    """Other nodes only pass tensors between the graph and its caller."""
    return node.op.startswith("call") and node.target is not in_python


def _is_public(node: Node) -> bool:
    name = name_of(node)
    if name in OPAQUE or (name.startswith("_") and not name.endswith("__")):
        return False
    return node.op == "call_method" or getattr(node.target, "__module__", None) in PUBLIC_MODULES


def _is_ours(node: Node) -> bool:
    """Return whether the node calls one of our ops, or a step of a norm that awaits its gather."""
    module = getattr(node.target, "__module__", None) or ""
    return getattr(node.target, "namespace", None) == "normops" or module.startswith("normops._")


def is_in_place(node: Node) -> bool:
    name = name_of(node)
    if name.endswith("__") or getattr(node.target, "__module__", None) == "_operator":
        return name.strip("_") in IN_PLACE_OPERATORS
    if inspect.isfunction(node.target):
        return name.endswith("_") or bool(_arguments(node).get("inplace"))
    return name.endswith("_") or bool(node.kwargs.get("inplace"))


def _arguments(node: Node) -> dict[str, Any]:
    return inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments  # type: ignore[arg-type]


def _changes_metadata(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet else []
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in overloads)


def _writes(node: Node) -> tuple[list[Node], bool]:
    """Return the arguments that the node may write to, and whether it may reshape them too."""
    if not _is_op(node):
        return [], False
    if _compat.is_higher_order(node.target):
        return node.all_input_nodes, False
    if _is_ours(node):
        named = dict(zip(NAMES, node.args, strict=False)) if "_norm." in name_of(node) else {}
        return nodes_in([named.get("running_mean"), named.get("running_var")]), False
    if not _is_public(node):
        pure = _compat.is_pure_op(node.target) and "norm" not in name_of(node)
        return ([], False) if pure else (node.all_input_nodes, True)
    if node.kwargs.get("out") is not None:
        return nodes_in(node.kwargs["out"]), True
    if is_in_place(node):
        return nodes_in(node.args[:1] or node.kwargs), _changes_metadata(name_of(node))
    if name_of(node) in HIDDEN_WRITERS and inspect.isfunction(node.target):
        names = ("weight",) if "embedding" in name_of(node) else ("running_mean", "running_var")
        return nodes_in([_arguments(node).get(name) for name in names]), False
    if name_of(node) in HIDDEN_WRITERS:  # The builtins have the buffers in fourth and fifth place.
        return nodes_in([node.args[3:5], node.kwargs]), False
    return [], False


def op_of(node: Any) -> Node:
    """Return the node itself, unless it only picks one result of an op that has several."""
    is_item = node.target is operator.getitem and isinstance(value(node.args[0]), list | tuple)
    return node.args[0] if is_item else node


def asks_for_shape(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


def consumers(node: Node) -> list[Node]:
    return [user for user in node.users if not asks_for_shape(user)]


def may_switch_state(node: Node) -> bool:
    """Return whether the node may switch state such as grad mode, autocast or the stream."""
    if not _is_op(node) or isinstance(value(node), Tensor) or _is_ours(node):
        return False
    queries = node.op == "call_method" and isinstance(value(node.args[0]), Tensor)
    return not (
        queries or (_is_public(node) and node.op == "call_function" and node.all_input_nodes)
    )


class Effects:
    """This describes a graph as it stands now, and does not follow later changes to it."""

    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.region: dict[Node, int] = {}  # Nodes in one region run in the same global state.
        self._writers: dict[int, list[Node]] = defaultdict(list)
        self._users: dict[int, list[Node]] = defaultdict(list)
        self._reshaped: set[int] = set()
        self._outside: set[int] = set()
        region = 0
        for node in graph.nodes:
            self.region[node] = region = region + may_switch_state(node)
            written, reshapes = _writes(node)
            for storage in storages(written):
                self._writers[storage].append(node)
            for storage in storages(node.all_input_nodes):
                self._users[storage].append(node)
            if reshapes:
                self._reshaped |= storages(written)
            if not _is_op(node):
                self._outside |= storages([node, *node.all_input_nodes])

    def is_reliable(self, node: Any) -> bool:
        """Return whether the node's fake value still has its first shape and strides."""
        return _is_ordinary(value(node)) and not storages([node]) & self._reshaped

    def is_exposed(self, node: Node) -> bool:
        """Return whether the graph's caller can reach the node's memory."""
        return bool(storages([node]) & self._outside)

    def makes_a_tensor(self, node: Node) -> bool:
        return (
            node.op in ("call_function", "call_method")
            and self.is_reliable(node)
            and not storages([node]) & storages(op_of(node).all_input_nodes)
        )

    def takes_over(self, node: Node) -> bool:
        """Return whether the node writes to a tensor that nothing else sees, as `y += x` may."""
        while self.is_reliable(node) and node.args and isinstance(first := node.args[0], Node):
            if consumers(first) != [node] or storages([first]) != storages([node]):
                break
            if self.region[first] != self.region[node]:
                break  # Under `no_grad` the write keeps the tensor's history, and a copy would not.
            if self.makes_a_tensor(first):
                return True
            node = first
        return False

    def written_by(self, node: Node) -> set[int]:
        return storages(_writes(node)[0])

    def between(self, first: Node, last: Node) -> list[Node]:
        return self._nodes[self.position[first] + 1 : self.position[last]]

    def is_visible(self, node: Node) -> bool:
        """Return whether the node changes something that the graph's caller can see."""
        return node.target is in_python or bool(self.written_by(node) & self._outside)

    def is_changed(self, node: Node) -> bool:
        """Return whether any node of the graph may write to this node's memory."""
        return any(self._writers[storage] for storage in storages([node]))

    def is_written(self, nodes: Iterable[Any], after: Node, before: Node | None = None) -> bool:
        return self._any_between(self._writers, nodes, after, before)

    def is_used(self, nodes: Iterable[Any], after: Node, before: Node) -> bool:
        return self._any_between(self._users, nodes, after, before)

    def _any_between(
        self, table: dict[int, list[Node]], nodes: Iterable[Any], after: Node, before: Node | None
    ) -> bool:
        start, end = self.position[after], self.position[before] if before else len(self.position)
        return any(
            start < self.position[node] < end for each in storages(nodes) for node in table[each]
        )
