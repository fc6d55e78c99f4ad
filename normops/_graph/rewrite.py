"""Rewrite a graph: first its norms, then the ops between its convolutions, then its layouts."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _compat, _report
from .._fused import route
from .._stats import OPS
from . import arithmetic, cleanup, growth, padding, patterns, preview, regions, upsampling
from .effects import Effects, value
from .growth import Options
from .layouts import Layouts
from .patterns import Match, Skipped
from .surgery import substitute

# Higher-order ops whose subgraphs are ordinary code, and whether that may update buffers.
SUBGRAPHS = {"tag_activation_checkpoint": True, "cond": False, "invoke_subgraph": False}


def rewrite(
    module: GraphModule,
    ops: Collection[str] = OPS,
    serves: Callable[[Tensor], bool] = route.serves,
    may_update: bool = True,
) -> list[Any]:
    """Rewrite a graph and its subgraphs for a compiler. Return the matches and the gathers."""

    def check(found: Match) -> None:
        if found.name not in ops or not serves(value(found.tensors.x)):
            raise Skipped("normops is not enabled for this op and device")
        if not found.training:
            raise Skipped("with frozen statistics it is pointwise, and fuses with its neighbours")
        is_short = found.name == "channel_norm" or (
            found.groups and value(found.tensors.x).dim() == 2
        )
        if is_short and not found.gathered:
            raise Skipped("it has one pass over short sets too, and fuses with its neighbours")
        if found.is_spelled and not found.gathered:
            raise Skipped("it is written out, and fuses with its neighbours")
        if found.tensors.running_mean and not may_update:
            raise Skipped("it updates buffers inside a subgraph that must not")

    replaced = []
    for subgraph, updates in dict(_subgraphs(module)).items():
        replaced += rewrite(subgraph, ops, serves, may_update and updates)
    gathers = "gather" in ops and any(map(_is_inference, module.graph.nodes))
    if _report.active or gathers or any(n.target in patterns.NORMS for n in module.graph.nodes):
        changes, rows = _rewrite(module, check, serves, Options(gathers=gathers))
        replaced += changes
        if gathers and changes:
            preview.compile_for_inductor(module)
        _report.add(rows)
    return replaced


def rewrite_for_eager(
    module: GraphModule, keep_dtype: bool, gathers: bool = True
) -> tuple[list[Any], list[_report.Placed]]:
    """Return the matches and the gathers, and what `explain()` says of each norm."""

    def check(found: Match) -> None:
        if not route.serves(value(found.tensors.x)):
            raise Skipped("normops does not serve this device")

    return _rewrite(module, check, route.serves, Options(True, keep_dtype, gathers))


def _is_inference(node: Node) -> bool:
    """Return whether the node is a convolution that needs no gradient."""
    return node.target in patterns.CONVOLUTIONS and not getattr(value(node), "requires_grad", True)


def _rewrite(
    module: GraphModule,
    check: Callable[[Match], None],
    serves: Callable[[Tensor], bool],
    options: Options,
) -> tuple[list[Any], list[_report.Placed]]:
    graph, eager = module.graph, options.eager
    _compat.undo_inlining(graph)
    transformed = any(_compat.is_transform(node.target) for node in graph.nodes)
    gathers = options.gathers and not transformed
    if gathers:
        cleanup.join_fills(graph)
        cleanup.drop_false_readers(graph)
        padding.fold_pads(graph, serves)
        upsampling.convolve_first(graph, serves)
    effects, rows, taken = Effects(graph), list[_report.Placed](), set[Node]()
    norms, matches = list(patterns.norms(effects)), list[Match]()
    # A compiler keeps these unless a gather takes them, but `explain()` lists them.
    if eager or gathers or _report.active:
        norms += arithmetic.norms(effects)
    norms.sort(key=lambda found: effects.position[found.nodes[0]])
    for found in norms:
        x = value(found.tensors.x)
        if not isinstance(x, Tensor):  # The graph is not Dynamo's.
            continue
        try:
            check(replace(found, gathered=gathers))
            if transformed:
                raise Skipped("the graph has a torch.func transform or forward AD")
            check(found := growth.match(replace(found, eager=eager), effects, taken, options))
        except Skipped as reason:
            outcome = f"{'not fused' if eager else 'left to the compiler'}: {reason}"
        else:
            matches.append(found)
            taken.update(found.summing, found.inner, found.nodes)
            outcome = " + ".join(["fused: norm" if eager else "compiled as our norm", *found.parts])
        row = _report.row(found.name, "fuse" if eager else "compile", x, outcome)
        path = _compat.layer_of(found.nodes[0])
        rows.append(_report.Placed(row, path, sum(each.path == path for each in rows)))
    substitute(matches, effects, options.keep_dtype)
    changes = matches + (regions.make_gathers(graph, eager, serves) if gathers else [])
    if changes:
        Layouts(graph, eager, gathers).apply()
    graph.lint()
    module.recompile()
    return changes, rows


def _subgraphs(module: GraphModule) -> Iterator[tuple[GraphModule, bool]]:
    for node in module.graph.nodes:
        if _compat.is_higher_order(node.target) and node.target.name() in SUBGRAPHS:
            for argument in node.all_input_nodes:
                if argument.op == "get_attr":
                    subgraph = getattr(module, argument.target, None)
                    if isinstance(subgraph, GraphModule):
                        yield subgraph, SUBGRAPHS[node.target.name()]
