"""Replace a graph's norms by the fused op, and keep the dtypes and strides that stock gives."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _compat, _report
from .._fused import route, schemas
from .._runtime.signature import name_of
from .._stats import OPS
from . import patterns, strides
from .consumers import layout_restorations, result_dtype
from .effects import Effects, value
from .patterns import Match, Skipped

# Higher-order ops whose subgraphs are ordinary code, and whether that may update buffers.
SUBGRAPHS = {"tag_activation_checkpoint": True, "cond": False, "invoke_subgraph": False}


def rewrite(
    module: GraphModule,
    ops: Collection[str] = OPS,
    serves: Callable[[Tensor], bool] = route.serves,
    may_update: bool = True,
) -> list[Match]:
    """Returns what it replaced, in subgraphs too."""
    nodes, replaced = list(module.graph.nodes), []
    for subgraph, updates in dict(_subgraphs(module)).items():
        replaced += rewrite(subgraph, ops, serves, may_update and updates)
    norms = [(node, found) for node in nodes if (found := patterns.read(patterns.NORMS, node))]
    if not norms:
        return replaced

    effects, matches, taken = Effects(module.graph), [], set[Node]()
    transformed = any(_compat.is_transform(node.target) for node in nodes)
    for node, found in norms:
        x = value(found.tensors.x)
        if not isinstance(x, Tensor):  # the graph is not Dynamo's
            continue
        try:
            if found.norm not in ops or not serves(x):
                raise Skipped("normops is not enabled for this op and device")
            if transformed:
                raise Skipped("the graph has a torch.func transform or forward AD")
            found = patterns.match(found, node, effects, taken)
            _check_worth(found, may_update)
        except Skipped as reason:
            outcome = f"left to the compiler: {reason}"
        else:
            matches.append(found)
            taken.update(found.nodes)
            fused = filter(None, [found.tensors.residual and "add", found.activation])
            outcome = " + ".join(["compiled as our norm", *fused])
        if _report.active:
            _report.record(found.norm, "compile", x, outcome)

    _apply(matches, effects)
    module.recompile()
    return replaced + matches


def _subgraphs(module: GraphModule) -> Iterator[tuple[GraphModule, bool]]:
    for node in module.graph.nodes:
        if _compat.is_higher_order(node.target) and node.target.name() in SUBGRAPHS:
            for argument in node.all_input_nodes:
                if argument.op == "get_attr":
                    subgraph = getattr(module, argument.target, None)
                    if isinstance(subgraph, GraphModule):
                        yield subgraph, SUBGRAPHS[node.target.name()]


def _check_worth(found: Match, may_update: bool) -> None:
    if not found.training:
        raise Skipped("with frozen statistics it is pointwise, and fuses with its neighbours")
    if found.norm == "group_norm" and value(found.tensors.x).dim() == 2:
        raise Skipped("the kernels are slow on groups within one row")
    if found.tensors.running_mean and not may_update:
        raise Skipped("it updates buffers inside a subgraph that must not")


def _apply(matches: list[Match], effects: Effects) -> None:
    # All is decided on the graph as it was.
    dtypes = [result_dtype(found, effects) for found in matches]
    copies = [_needs_copy(found, effects) for found in matches]
    restorations = layout_restorations(matches, effects)

    # Each fused op reads its inputs through its match's own nodes, whose arguments stay up to date.
    for node, users in restorations.items():
        if users:
            restored = _restore(node)
            for user in users:
                user.replace_input_with(node, restored)
    for found, dtype, copied in zip(matches, dtypes, copies, strict=True):
        _replace(found, dtype, copied)


def _needs_copy(found: Match, effects: Effects) -> set[str]:
    """The tensors that we would save, that stock would not, and that the caller could write to.

    Parameters are left out: an optimizer's step before backward fails in stock as well.
    """
    first, last, tensors = value(found.nodes[0]), value(found.nodes[-1]), found.tensors
    if not last.requires_grad:
        return set()
    x = value(tensors.x)
    as_given = first.requires_grad and first.dtype == x.dtype
    unsaved = {
        "x": not (as_given and (found.norm == "batch_norm" or x.is_contiguous())),
        "weight": not as_given or found.norm == "instance_norm",
        "bias": found.activation is not None,
    }
    return {
        name
        for name, node in tensors._asdict().items()
        if node and unsaved.get(name) and effects.is_exposed(node) and not _is_parameter(node)
    }


def _is_parameter(node: Node) -> bool:
    return isinstance(value(node), torch.nn.Parameter)


def _insert(before: Node, like: Node, op: str, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node(op, target, args, kwargs)
    node.meta = {key: item for key, item in like.meta.items() if key != "grapharg"}
    return node


def _restore(node: Node) -> Node:
    stock = value(node)
    method = "clone" if strides.has_unit_size(stock) else "contiguous"
    return _insert(
        node.next, node, "call_method", method, node, memory_format=strides.format_of(stock)
    )


def _replace(found: Match, dtype: torch.dtype, copied: set[str]) -> None:
    first, last = found.nodes[0], found.nodes[-1]
    tensors = patterns.read(patterns.NORMS, first).tensors._asdict()
    for previous, node in zip(found.nodes, found.nodes[1:], strict=False):
        if operands := patterns.read(patterns.ADDS, node):
            tensors["residual"] = operands[1] if operands[0] is previous else operands[0]
    for node in found.nodes:
        for user in list(filter(patterns.asks_for_shape, node.users)):
            user.replace_input_with(node, tensors["x"])
    for name in copied:
        tensors[name] = _insert(last, tensors[name], "call_method", "clone", tensors[name])

    names = "x", "weight", "bias", "running_mean", "running_var", "residual"
    fused = _insert(
        last, last, "call_function", schemas.fused_norm, *(tensors[name] for name in names),
        found.norm, found.groups, found.training, found.momentum, found.eps, found.activation,
        found.negative_slope, name_of(dtype),
    )  # fmt: skip
    last.replace_all_uses_with(fused)
    for node in reversed(found.nodes):
        node.graph.erase_node(node)
