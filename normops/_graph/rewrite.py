"""Choose the norms of a graph that the fused op is to replace."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _compat, _report
from .._fused import route
from .._stats import OPS
from . import arithmetic, growth, padding, patterns
from .effects import Effects, value
from .patterns import Match, Skipped
from .surgery import substitute

# Higher-order ops whose subgraphs are ordinary code, and whether that may update buffers.
SUBGRAPHS = {"tag_activation_checkpoint": True, "cond": False, "invoke_subgraph": False}


def rewrite(
    module: GraphModule,
    ops: Collection[str] = OPS,
    serves: Callable[[Tensor], bool] = route.serves,
    may_update: bool = True,
) -> list[Match]:
    """Rewrite a graph and its subgraphs for a compiler. Return the matches that were replaced."""

    def check(found: Match) -> None:
        if found.name not in ops or not serves(value(found.tensors.x)):
            raise Skipped("normops is not enabled for this op and device")
        if not found.training:
            raise Skipped("with frozen statistics it is pointwise, and fuses with its neighbours")
        if found.name == "channel_norm" or (found.groups and value(found.tensors.x).dim() == 2):
            raise Skipped("it has one pass over short sets too, and fuses with its neighbours")
        if found.tensors.running_mean and not may_update:
            raise Skipped("it updates buffers inside a subgraph that must not")

    replaced = []
    for subgraph, updates in dict(_subgraphs(module)).items():
        replaced += rewrite(subgraph, ops, serves, may_update and updates)
    if _report.active or any(node.target in patterns.NORMS for node in module.graph.nodes):
        matches, rows = _rewrite(module, check)
        replaced += matches
        _report.add(rows)
    return replaced


def rewrite_for_eager(
    module: GraphModule, keep_dtype: bool
) -> tuple[list[Match], list[_report.Row]]:
    """Return the matches that were replaced, and what `explain()` says of each norm."""

    def check(found: Match) -> None:
        if not route.serves(value(found.tensors.x)):
            raise Skipped("normops does not serve this device")

    padding.fold_pads(module.graph)
    return _rewrite(module, check, eager=True, keep_dtype=keep_dtype)


def _rewrite(
    module: GraphModule,
    check: Callable[[Match], None],
    eager: bool = False,
    keep_dtype: bool = False,
) -> tuple[list[Match], list[_report.Row]]:
    effects, matches, rows, taken = Effects(module.graph), [], [], set[Node]()
    norms = list(patterns.norms(effects))
    if eager or _report.active:  # A compiler keeps these, so it takes `explain()` to ask for them.
        norms += arithmetic.norms(effects)
    norms.sort(key=lambda found: effects.position[found.nodes[0]])
    transformed = any(_compat.is_transform(node.target) for node in effects.position)
    for found in norms:
        x = value(found.tensors.x)
        if not isinstance(x, Tensor):  # The graph is not Dynamo's.
            continue
        try:
            check(found)
            if transformed:
                raise Skipped("the graph has a torch.func transform or forward AD")
            found = growth.match(replace(found, eager=eager), effects, taken)
        except Skipped as reason:
            outcome = f"{'not fused' if eager else 'left to the compiler'}: {reason}"
        else:
            matches.append(found)
            taken.update(found.inner, found.nodes)
            outcome = " + ".join(["fused: norm" if eager else "compiled as our norm", *found.parts])
        rows.append(_report.row(found.name, "fuse" if eager else "compile", x, outcome))
    if matches:
        substitute(matches, effects, keep_dtype)
        module.recompile()
    return matches, rows


def _subgraphs(module: GraphModule) -> Iterator[tuple[GraphModule, bool]]:
    for node in module.graph.nodes:
        if _compat.is_higher_order(node.target) and node.target.name() in SUBGRAPHS:
            for argument in node.all_input_nodes:
                if argument.op == "get_attr":
                    subgraph = getattr(module, argument.target, None)
                    if isinstance(subgraph, GraphModule):
                        yield subgraph, SUBGRAPHS[node.target.name()]
