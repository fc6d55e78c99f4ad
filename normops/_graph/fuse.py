"""`fuse(model)`: run each module's `forward` as a rewritten graph, wherever that is safe.

Every module gets a `Fuser`. The outermost one that is called and can be traced covers all that is
inside it. One that cannot runs its own code, which gives its children their turn.
"""

import importlib
import logging
import threading
import warnings
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _compat, _progress, _report
from .._fused import route

Model = TypeVar("Model", bound=nn.Module)

MAX_TRACES = 16  # This allows a few kinds of size for each training mode and grad mode.
NORMS = (
    nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm,
    nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
)  # fmt: skip

log = logging.getLogger("normops")
_tracing = threading.RLock()  # Fake tensors share their caches between threads.


def fuse(model: Model, *, keep_dtype: bool = False) -> Model:
    """Fuse the model's norms with the adds and activations around them, in place and in eager code.

    Args:
        keep_dtype: under autocast, a residual stream may stay in 16 bits where stock's has 32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(keep_dtype, bool):
        raise TypeError(f"keep_dtype must be True or False, not {keep_dtype!r}")
    for module in filter(_may_have_norms, model.modules()):
        current = _compat.call_override(module)
        # Any other is from `module.compile()`.
        if current is None or (isinstance(current, Fuser) and current.keep_dtype != keep_dtype):
            _compat.override_call(module, Fuser(module, keep_dtype))
    return model


def _may_have_norms(module: nn.Module) -> bool:
    is_layer = type(module).__module__.startswith("torch.") and not list(module.children())
    return isinstance(module, NORMS) or not is_layer


class Fuser:
    """A Fuser stands in for one module's `__call__`."""

    def __init__(self, module: nn.Module, keep_dtype: bool) -> None:
        self.module: Any = weakref.ref(module)
        self.keep_dtype = keep_dtype
        self.history: dict[str, Any] = {}  # the sizes and integers that its traces have seen
        self.traces: list[Any] = []
        self.verdict: str | None = None  # why tracing has ended; empty if there are no norms
        self.rows: list[_report.Row] = []  # of the norms in a graph that has nothing to fuse
        self.was_fused: bool | None = None  # whether the last call with gradients was fused

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a stock module."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = _compat.calling_module()  # DataParallel's replicas share one Fuser
        on_gpu = torch.cuda.is_initialized() or route.enabled_device
        if not on_gpu or self.module() is not module or _compat.is_being_recorded():
            return _compat.stock_call(module, args, kwargs)
        # A checkpoint's second pass must save what its first did, whoever watches either.
        if self.was_fused is not None and _compat.in_backward():
            if not self.was_fused:
                return _compat.stock_call(module, args, kwargs)
            with _compat.no_dispatch_modes():
                return self._call(module, args, kwargs)
        if _compat.is_watched():
            self._leave(module, args, kwargs, "a mode or a global hook is watching")
            return _compat.stock_call(module, args, kwargs)
        return self._call(module, args, kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not _compat.has_hooks(module):
            return self._forward(*args, **kwargs)
        # Its own hooks run as they did, around a `forward` that is ours until it is called.
        if vars(module).setdefault("forward", self._forward) != self._forward:
            self._leave(module, args, kwargs, "it has hooks and a replaced forward")
        try:
            return _compat.stock_call(module, args, kwargs)
        finally:
            self._withdraw(module)

    def _withdraw(self, module: nn.Module) -> None:
        if vars(module).get("forward") == self._forward:
            vars(module).pop("forward", None)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        self._withdraw(module)
        # The order is fixed, so that a checkpoint's two passes find the same trace.
        for trace in self.traces:
            if (result := trace.replay(module, args, kwargs)) is not trace.MISS:
                return self._outcome(trace, result, module, args, kwargs)
        reason = self._obstacle(module, args, kwargs) if self.verdict is None else self.verdict
        if reason is None:
            return self._trace(module, args, kwargs)
        return self._own_code(module, args, kwargs, reason)

    def _outcome(self, trace: Any, result: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if result is trace.FAILED:
            return self._own_code(module, args, kwargs, "an op raised, and it has a try")
        self._note(True)
        return result

    def _own_code(self, module: nn.Module, args: Any, kwargs: Any, reason: str) -> Any:
        self._leave(module, args, kwargs, reason)
        return module.forward(*args, **kwargs)

    def _obstacle(self, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        """Return why this call is not traced, though a later call may be."""
        tensors = _tensors_in(args, kwargs)
        if not any(map(route.serves, tensors)):
            return ""
        if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            return "an input is a tensor subclass"
        if any(each is not module and _compat.has_hooks(each) for each in module.modules()):
            return "a module inside it has hooks"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "it was not called before a CUDA graph's capture"
        return None

    def _trace(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tracing = importlib.import_module("normops._graph.trace")  # It brings SymPy in.
        trace, reason = None, ""
        with _tracing, _report.muted(), _progress.waiting("tracing the model"):
            try:
                if len(self.traces) >= MAX_TRACES:
                    raise tracing.Refusal(self._warn_of_limit(module))
                trace = tracing.Trace(module, args, kwargs, self.history, self)
            except tracing.Refusal as refusal:
                log.debug("%s runs its own code", type(module), exc_info=True)
                reason = str(refusal)
        if trace is None:
            result = self._own_code(module, args, kwargs, reason)
            self.verdict = reason  # If the call raised, its input may have been at fault.
            return result
        if not trace.fuses:
            self._retire(module, trace.rows)
            return self._own_code(module, args, kwargs, "")
        self.traces = [*self.traces, trace]
        if (result := trace.replay(module, args, kwargs)) is trace.MISS:
            return self._own_code(module, args, kwargs, "it changed while it was being traced")
        return self._outcome(trace, result, module, args, kwargs)

    def _retire(self, module: nn.Module, rows: list[_report.Row]) -> None:
        """Mark this module as having no norms.

        Mark its children too, except those with a norm that this call did not reach.
        """
        self.verdict, self.rows = "", rows
        for part in module.modules():
            fuser = _compat.call_override(part)
            if isinstance(fuser, Fuser) and not any(isinstance(m, NORMS) for m in part.modules()):
                fuser.verdict = ""

    def _warn_of_limit(self, module: nn.Module) -> str:
        reason = f"it has been traced {MAX_TRACES} times"
        warnings.warn(
            f"normops.fuse fuses a {type(module).__name__} only in part from now on: {reason}. "
            "An argument or an attribute keeps changing; the logger 'normops' shows the guards.",
            stacklevel=1,
        )
        return reason

    def _note(self, fused: bool) -> None:
        if torch.is_grad_enabled() and not _compat.in_backward():
            self.was_fused = fused

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, reason: str) -> None:
        """Note that this call runs the module's own code."""
        self._note(False)
        if _report.active:
            _report.add(self.rows)
            if reason and (tensors := _tensors_in(args, kwargs)):
                outcome = f"runs its own code: {reason}"
                _report.record(type(module).__name__, "fuse", tensors[0], outcome)


def _tensors_in(*arguments: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(arguments) if isinstance(leaf, Tensor)]


_compat.pass_through_dynamo(Fuser.__call__)
