"""Replace each run of ops that move values or are pointwise by one gather.

A *region* is a set of such nodes that feed one another. It grows until some other node needs one of
its results, or writes to what it reads. Views cost nothing, so they belong to no region: a recipe
repeats the views that it reads through.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .._planner.gather import recipe, spellings
from .._planner.gather.recipe import MAX_INPUTS, MAX_OUTPUTS, Recipe
from .._runtime.signature import name_of
from . import calls, edits, strides
from .blindness import may_turn
from .calls import NORM_STEPS, SLOW_MOVES
from .effects import Effects, storages, value
from .patterns import CONVOLUTIONS, read


def make_gathers(graph: Graph, eager: bool, serves: Callable[[Tensor], bool]) -> list[Node]:
    """Return the gathers that were made."""
    biases = _split_biases(graph, serves)
    gathers = _Regions(graph, eager, serves, biases).run()
    for add, (conv, bias) in biases.items():
        if add.users and add.args[0] is conv:  # No gather has taken it.
            edits.set_argument(conv, 2, "bias", bias)
            conv.meta = add.meta
            edits.replace(add, conv)
    return gathers


def _split_biases(graph: Graph, serves: Callable[[Tensor], bool]) -> dict[Node, tuple[Node, Node]]:
    """Give each convolution's bias a node of its own. cuDNN takes another pass for it anyway."""
    effects, biases = Effects(graph), {}
    for conv in effects.position:
        weight, bias = read(CONVOLUTIONS, conv) or (None, None)
        if not (bias and all(map(effects.is_reliable, (conv, weight, bias))) and conv.users):
            continue
        result = value(conv)
        if result.dim() == value(weight).dim() > 3 and serves(result) and not result.requires_grad:
            users = list(conv.users)
            add = edits.insert(conv.next, conv, spellings.affine, conv, None, bias)
            for user in users:
                user.replace_input_with(conv, add)
            edits.set_argument(conv, 2, "bias", None)
            edits.refake(conv)
            biases[add] = conv, bias
    return biases


class _Regions:
    def __init__(self, graph: Graph, eager: bool, serves: Any, biases: dict[Node, Any]) -> None:
        self.effects, self.eager, self.biases = Effects(graph), eager, biases
        self.followed = {
            node
            for node in self.effects.position
            if calls.call_of(node, self.effects) and serves(calls.tensors_of(node)[0])
        }
        self.views = {node for node in self.followed if calls.is_view(node)}
        self.open: dict[Node, list[Node]] = {}  # the region of each member
        self.gathers: list[Node] = []

    def run(self) -> list[Node]:
        effects, state = self.effects, 0
        for node in effects.position:
            if effects.region[node] != state:
                self._close(list(self.open), node)
                state = effects.region[node]
            if node in self.views:
                continue
            if node in self.followed:
                joined = [self.open.get(base, []) for base in self._bases(node)]
                members = sorted({node}.union(*joined), key=effects.position.__getitem__)
                self.open |= dict.fromkeys(members, members)
                continue
            self._close(map(self._base, node.all_input_nodes), node)
            if written := effects.written_by(node):
                self._close([m for m in self.open if written & storages(m.all_input_nodes)], node)
        return self.gathers

    def _base(self, node: Any) -> Node:
        return self._base(node.args[0]) if node in self.views else node

    def _bases(self, node: Node) -> list[Node]:
        return list(map(self._base, calls.operands(calls.spelled(node))))

    def _close(self, nodes: Iterable[Node], now: Node) -> None:
        """Make the gathers of these nodes' regions, whose results must exist before `now`."""
        for node in list(nodes):
            if members := self.open.get(node):
                for member in members:
                    del self.open[member]
                self._make(members, now)

    def _pays(self, members: list[Node]) -> bool:
        """Return whether a gather is quicker than what would run these nodes otherwise."""
        if any(node.target in NORM_STEPS and node not in self.biases for node in members):
            return True
        names = {calls.spelled(node).name for node in members}
        rank = max(value(node).dim() for node in members)
        neighbours = [
            n for m in members for n in (*self._bases(m), *calls.readers(m, self.effects))
        ]
        # Elsewhere, as in a language model's cache, sizes may change too often to be worth a plan.
        is_between = rank > 3 and any(map(_is_convolution_or_norm, neighbours))
        turns = any(may_turn(self.biases[node][0]) for node in members if node in self.biases)
        if not self.eager:  # Inductor has kernels as good, and gives images channels last itself.
            return is_between and rank > 4 and (turns or bool(names & calls.MOVES))
        if turns or (rank > 3 and names & SLOW_MOVES):
            return True
        return is_between and (len(members) > 1 or bool(names & {"cast", *calls.MOVES} - {"cat"}))

    def _make(self, members: list[Node], now: Node) -> None:
        if not self._pays(members):
            return
        outputs = [out for node in members if (out := self._output(node, members, now))]
        nodes, inputs = self._ancestors(outputs, members)
        if len(inputs) > MAX_INPUTS or len(outputs) > MAX_OUTPUTS:
            if half := len(members) // 2:
                self._make(members[:half], members[half])
                self._make(members[half:], now)
            return
        if not outputs:
            return
        place = max(members + outputs, key=self.effects.position.__getitem__).next
        steps, sizes = self._recipe(nodes, inputs, outputs)
        results = edits.insert_gather(place, steps, inputs, sizes, outputs)
        self.gathers.append(results[0].args[0])  # type: ignore[arg-type]
        for node, result in zip(outputs, results, strict=True):
            node.replace_all_uses_with(result)
        self._tidy(members + results, place)

    def _output(self, member: Node, members: list[Node], now: Node) -> Node | None:
        """Return the node that must be in memory for the member's readers outside the region."""

        def is_needed(node: Node) -> bool:
            return any(is_needed(u) if u in self.views else u not in members for u in node.users)

        if not is_needed(member):
            return None
        # A convolution or a norm would copy a permuted view, so we write that view in its place.
        node = member
        while True:
            (user, *others) = [
                u for u in node.users if u not in members and (u not in self.views or is_needed(u))
            ]
            if others or user not in self.views:
                break
            node = user
        effects = self.effects
        is_private = not (effects.is_exposed(member) or effects.is_written([member], member))
        is_ready = effects.position[node] < effects.position[now] and effects.is_reliable(node)
        is_read = any(map(_is_convolution_or_norm, node.users))
        return (
            node
            if is_private and is_ready and is_read and strides.order_of(value(node))
            else member
        )

    def _ancestors(self, outputs: list[Node], members: list[Node]) -> tuple[list[Node], list[Node]]:
        """Return the nodes that compute the outputs, operands first, and the tensors they read."""
        nodes, inputs = dict[Node, None](), dict[Node, None]()

        def visit(node: Node) -> None:
            if node not in members and node not in self.views:
                inputs[node] = None
            elif node not in nodes:
                for operand in calls.operands(calls.spelled(node)):
                    visit(operand)
                nodes[node] = None

        for output in outputs:
            visit(output)
        return list(nodes), list(inputs)

    def _recipe(
        self, nodes: list[Node], inputs: list[Node], outputs: list[Node]
    ) -> tuple[Recipe, list[Node]]:
        numbers, sizes = {node: n for n, node in enumerate(inputs + nodes)}, dict[Node, int]()

        def reference(node: Node) -> Any:
            if node in numbers:
                return {"value": numbers[node]}
            return {"size": sizes.setdefault(node, len(sizes))}

        steps = []
        for node in nodes:
            name, args, kwargs = calls.spelled(node)
            named = {key: calls.encoded(each, reference) for key, each in kwargs.items()}
            dtype = name_of(calls.tensors_of(node)[0].dtype)
            steps.append(recipe.Call(name, calls.encoded(args, reference), named, dtype))
        results = [recipe.Output(numbers[node], strides.order_of(value(node))) for node in outputs]
        return Recipe(len(inputs), steps, results), list(sizes)

    def _tidy(self, roots: list[Node], place: Node) -> None:
        """Erase what the gather has replaced, and move the views of its results behind it."""

        def views_of(node: Node) -> list[Node]:
            return [n for user in node.users if user in self.views for n in (user, *views_of(user))]

        def erase(node: Node) -> None:
            for user in [user for user in node.users if user in self.views or user in roots]:
                erase(user)
            if not node.users and node in self.followed:
                sources = [source for source in node.all_input_nodes if source in self.views]
                self.followed.remove(node)
                node.graph.erase_node(node)
                for source in sources:
                    erase(source)

        results = [root for root in roots if root not in self.followed]
        for root in roots:
            erase(root)
        position = self.effects.position
        end = max(position[root] for root in roots if root in position)
        early = [view for result in results for view in views_of(result) if position[view] < end]
        for view in sorted(early, key=position.__getitem__, reverse=True):
            results[-1].append(view)


def _is_convolution_or_norm(node: Node) -> bool:
    return node.target in CONVOLUTIONS or any(map(node.meta.get, ("is_fused", "follows_x")))
