"""One trace of a module's `forward`: its guards, and its rewritten graph, which runs eagerly."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .. import _compat, _report
from .._trace.tracer import Tracer
from .._trace.values import Refusal, is_same
from . import preview
from .effects import Effects
from .rewrite import rewrite_for_eager

log = logging.getLogger("normops")


class Refused(NamedTuple):
    """The guards cover what tracing had read when it gave up. While they hold, it would again."""

    reason: str
    guards: Any

    def __str__(self) -> str:
        return self.reason


def trace(module: nn.Module, args: Any, kwargs: Any, fuser: Any) -> "Trace | Refused":
    tracer = Tracer(fuser.history, type(fuser))
    try:
        with _compat.no_subclass_hooks():
            graph = tracer.trace(module, args, kwargs, unwrapped=fuser.unwrapped)
            return Trace(tracer, graph, fuser.keep_dtype, type(module))
    except Refusal as refusal:
        log.debug("%s runs its own code", type(module), exc_info=True)
        return Refused(str(refusal), tracer.guards.compile([]))


class Trace:
    """Making one raises Refusal if a graph could not do exactly what the module's code does."""

    MISS = object()  # The trace does not fit the call.
    FAILED = object()  # The graph raised before it changed anything, and the code has a handler.

    def __init__(self, tracer: Tracer, graph: fx.GraphModule, keep_dtype: bool, kind: type) -> None:
        effects, recorder = Effects(graph.graph), tracer.recorder
        written = [name for name in recorder.tensors if effects.is_changed(recorder.inputs[name])]
        self.has_handler = bool(tracer.handler)
        if tracer.handler and (written or tracer.changes or recorder.draws):
            raise Refusal("it has a try, and changes state or draws random numbers", tracer.handler)
        if written:
            self._guard_aliasing(tracer, written)
        matches, self.rows = rewrite_for_eager(graph, keep_dtype, gathers=not recorder.subclass)
        self.fuses = self.is_new = bool(matches)
        recorder.guard_tensors()
        tracer.guard_identities()
        _defer_counters(graph.graph, {recorder.inputs[n]: recorder.tensors[n][0] for n in written})
        _pop_inputs(graph.graph, recorder.inputs.values())
        graph.recompile()
        inputs = list(reversed(recorder.inputs))
        self.guards, self.forward = tracer.guards.compile(inputs), graph.forward
        log.debug("traced %s:\n%s%s", kind, tracer.guards.source(inputs), graph.code)
        for node in graph.graph.nodes:
            node.meta.clear()

    @staticmethod
    def _guard_aliasing(tracer: Tracer, written: list[str]) -> None:
        """The rewrite takes it that a write to one input changes no other."""
        guards, tensors = tracer.guards, tracer.recorder.tensors
        groups = written, [name for name in tensors if name not in written]
        if not _are_apart(*([tensors[name][0] for name in names] for names in groups)):
            raise Refusal("it writes to a tensor that shares memory with another", tracer.entry)
        lists = (f"[{', '.join(names)}]" for names in groups)
        guards.require(f"{guards.constant(_are_apart)}({', '.join(lists)})")

    def replay(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Return the call's result, or MISS, or FAILED."""
        if (inputs := self.guards(module, args, kwargs)) is None:
            return self.MISS
        if self.is_new:
            self.is_new = False
            with _compat.no_subclass_hooks():
                preview.compile_ahead(self.forward, inputs)
        if _report.active:
            _report.add(self.rows)
            with _report.in_graph():
                return self._run(inputs)
        return self._run(inputs)

    def _run(self, inputs: list[Any]) -> Any:
        grad_mode, counters = torch.is_grad_enabled(), list[Tensor]()
        try:
            return self.forward(inputs, counters)
        except BaseException as error:
            torch.set_grad_enabled(grad_mode)  # A graph has no `with`.
            retries = self.has_handler and isinstance(error, Exception)
            if not retries or _compat.stops_recomputation(error):
                raise
        finally:
            if counters:
                _compat.foreach_add(counters, 1)
        return self.FAILED


def _defer_counters(graph: fx.Graph, written: dict[fx.Node, Tensor]) -> None:
    """Collect counters that nothing reads, such as `num_batches_tracked`, for a single launch."""
    with graph.inserting_before(None):
        counters = graph.placeholder("counters")
    for node, tensor in written.items():
        if len(node.users) == 1 and tensor.dtype == torch.int64 and not tensor.is_inference():
            (user,) = node.users
            adds_one = user.target == "add_" and is_same(user.args[1:], (1,))
            if adds_one and not (tensor.dim() or user.kwargs or user.users):
                user.target, user.args = "append", (counters, node)


def _pop_inputs(graph: fx.Graph, placeholders: Iterable[fx.Node]) -> None:
    """Take the inputs out of a list. As arguments, they would outlive a cache that drops them."""
    with graph.inserting_before(None):
        inputs = graph.placeholder("inputs")
    for node in placeholders:
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_method("pop", (inputs,)))
        graph.erase_node(node)


def _are_apart(written: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    storages = set(map(_compat.real_storage_id, written))
    return len(storages) == len(written) and storages.isdisjoint(
        map(_compat.real_storage_id, others)
    )
