"""Trace a module's `forward` with Dynamo, and keep the rewritten graph to run it eagerly."""

import random
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from .. import _compat, _report
from .effects import may_switch_state, name_of
from .rewrite import rewrite_for_eager

MISS = object()

# These return no tensor, yet leave nothing but the grad mode to put back after an error.
HARMLESS = {"_set_grad_enabled", "_log_api_usage_once", "_check", "_assert", "_assert_scalar"}


class Untraceable(Exception):
    """The argument says why."""


class _Traced(Exception):
    """Stops the call that made a trace, before its graph runs."""


def _entry(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Python runs this only if Dynamo's guards have failed."""
    return module.forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else MISS


class Trace:
    """Dynamo keeps its results on code objects, so each trace has one of its own. That leaves the
    user's caches and limits alone, and lets the caller choose the order in which to try them.

    Traces of one `name` make those sizes dynamic in which they differ.
    """

    MISS = MISS

    def __init__(self, name: str, keep_dtype: bool) -> None:
        code = _entry.__code__.replace(co_name=name)
        self.entry = types.FunctionType(code, dict(globals()))  # Dynamo adds its own
        self.keep_dtype = keep_dtype
        self.rows: list[_report.Row] = []
        self.fuses = False

    def record(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns MISS, or else the result of a `forward` that has no tensor op, and so has run."""
        recording, refusals, rows = [True], list[str](), self.rows

        def backend(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            if reason := _refusal(graph):
                refusals.append(reason)
            else:
                matches, rows[:] = rewrite_for_eager(graph, self.keep_dtype)
                self.fuses = bool(matches)
            return _runner(graph.forward, rows, recording)

        state = random.getstate()  # Dynamo's code draws its numbers before it calls the graph
        try:
            with (
                _compat.settings_for_eager_graphs(),
                _compat.faithful_tracing(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                return torch.compile(self.entry, backend=backend, fullgraph=True)(
                    module, args, kwargs
                )
        except _Traced:
            random.setstate(state)
            if refusals:
                raise Untraceable(refusals[0]) from None
            return MISS
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise Untraceable(f"Dynamo cannot trace it ({first_line:.80})") from error
        finally:
            recording.clear()

    def replay(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns MISS if the trace does not fit this call."""
        return _compat.run_compiled(self.entry, module, args, kwargs)

    @property
    def is_alive(self) -> bool:
        """`torch.compiler.reset()` drops it."""
        return _compat.is_compiled(self.entry)


def _refusal(graph: fx.GraphModule) -> str | None:
    """Run eagerly, a subgraph is not the code that it came from: a checkpoint saves everything."""
    for node in graph.graph.nodes:
        if _compat.is_higher_order(node.target):
            return f"it calls {node.target.name()}"
        if may_switch_state(node) and name_of(node) not in HARMLESS:
            return f"it calls {name_of(node)}"
    return None


def _runner(
    forward: Callable[..., Any], rows: list[_report.Row], recording: list[bool]
) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if recording:
            raise _Traced
        if _report.active:
            _report.add(rows)
        grad_mode = torch.is_grad_enabled()
        try:
            return forward(*inputs)
        except BaseException:
            torch.set_grad_enabled(grad_mode)  # a graph has no `with`
            raise

    return run
