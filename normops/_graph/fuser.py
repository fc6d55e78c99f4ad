"""A `Fuser` runs a module's `forward` as a rewritten graph, wherever that is safe.

Every module of a fused model has one. The outermost that is called and can be traced covers all
that is inside it. One that cannot runs its own code, which gives its children their turn.
"""

import contextlib
import functools
import importlib
import logging
import threading
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat, _progress, _report
from .._fused import route
from . import holders, subclasses

MAX_TRACES = 16  # This allows a few kinds of size for each training mode and grad mode.
MAX_REFUSALS = 4  # After this many, a module is traced again only at doubling intervals.
NORMS = (
    nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm,
    nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
)  # fmt: skip

log = logging.getLogger("normops")
_tracing = threading.RLock()  # Fake tensors share their caches between threads.


def fuser_of(module: nn.Module) -> "Fuser | None":
    return found if isinstance(found := _compat.call_override(module), Fuser) else None


class Fuser:
    """A Fuser stands in for one module's `__call__`.

    Args:
        path: the module's name in the model.
        picks: whether to pass over a module that has no sign of a norm or a convolution.
        unwrapped: whether it runs the class's `forward`, and not what has replaced that.
    """

    def __init__(
        self, module: nn.Module, keep_dtype: bool, path: str, picks: bool, unwrapped: bool = False
    ) -> None:
        self.module: Any = weakref.ref(module)
        self.keep_dtype, self.path, self.picks, self.unwrapped = keep_dtype, path, picks, unwrapped
        self.history: dict[str, Any] = {}  # the sizes and numbers that its traces have seen
        self.traces: list[Any] = []
        self.refusals: list[Any] = []  # Each holds for as long as its guards do.
        self.attempts = 0  # This counts the calls that fit neither a trace nor a refusal.
        self.verdict: str | None = None  # why tracing has ended; empty if there are no norms
        self.rows: list[_report.Placed] = []  # of the norms in a graph that has nothing to fuse
        self.wrapper: Any = None, None  # what has replaced `forward`, and where that keeps it
        self.was_fused: bool | None = None  # whether the last call with gradients was fused

    def install(self) -> "Fuser":
        _compat.override_call(self.module(), self, _Mark)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is a stock module."""
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fuser | None":
        if (copy := memo.get(id(self.module()))) is None:
            return None
        return fuser_of(copy) or Fuser(copy, self.keep_dtype, self.path, self.picks).install()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = _compat.calling_module()  # DataParallel's replicas share one Fuser
        is_on = not route.is_off and (torch.cuda.is_initialized() or route.enabled_device)
        if not is_on or self.module() is not module or _compat.is_being_recorded():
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
            return self.forward(*args, **kwargs)
        # Its own hooks run as they did, around a `forward` that is ours until it is called.
        if vars(module).setdefault("forward", self.forward) != self.forward:
            with self._detour(module, args, kwargs, "it has hooks and a replaced forward"):
                return _compat.stock_call(module, args, kwargs)
        try:
            return _compat.stock_call(module, args, kwargs)
        finally:
            self._withdraw(module)

    def _withdraw(self, module: nn.Module) -> None:
        if vars(module).get("forward") == self.forward:
            vars(module).pop("forward", None)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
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
        if self._has_detour(module):
            with self._detour(module, args, kwargs, reason):
                return self._code_of(module)(*args, **kwargs)
        self._leave(module, args, kwargs, reason)
        return self._code_of(module)(*args, **kwargs)

    def _code_of(self, module: nn.Module) -> Any:
        return types.MethodType(type(module).forward, module) if self.unwrapped else module.forward

    # Code that cannot be traced may still lead to code that can.

    def _has_detour(self, module: nn.Module) -> bool:
        return ("forward" in vars(module) and not self.unwrapped) or isinstance(module, NORMS)

    @contextlib.contextmanager
    def _detour(self, module: nn.Module, args: Any, kwargs: Any, reason: str) -> Iterator[None]:
        """Take over where a wrapper calls the class's `forward`, or a subclass calls a norm."""
        is_wrapped = "forward" in vars(module) and not self.unwrapped
        if is_wrapped and (place := self._place(module)):
            self._note(True)
            (table, key), inner = place, self._inner.forward
            own, table[key] = types.MethodType(type(module).forward, module), inner
            try:
                yield
            finally:
                if table.get(key) is inner:
                    table[key] = own
        elif isinstance(module, NORMS) and reason and _has_subclass(args, kwargs, module):
            self._note(True)
            with subclasses.BelowSubclass(self._norm_call):
                yield
        else:
            self._leave(module, args, kwargs, reason)
            yield

    def _place(self, module: nn.Module) -> Any:
        wrapper, place = self.wrapper
        if wrapper is not vars(module)["forward"] or (
            place and not holders.holds(place[0], place[1], module)
        ):
            self.wrapper = vars(module)["forward"], holders.place_of_forward(module)
        return self.wrapper[1]

    @functools.cached_property
    def _inner(self) -> "Fuser":
        return Fuser(self.module(), self.keep_dtype, self.path, self.picks, unwrapped=True)

    @functools.cached_property
    def _norm_call(self) -> subclasses.Call:
        Fuser(call := subclasses.Call(), self.keep_dtype, self.path, False).install()
        return call

    # Tracing

    def _obstacle(self, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        """Return why this call is not traced, though a later call may be."""
        if self.picks and not _shows_norms(module):
            self.verdict = ""
            return ""
        for refusal in self.refusals:
            if refusal.guards(module, args, kwargs) is not None:
                return str(refusal)
        with _compat.no_torch_function():
            if not any(map(route.serves, _tensors_in(args, kwargs))):
                return ""
        if any(each is not module and _compat.has_hooks(each) for each in module.modules()):
            return "a module inside it has hooks"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "it was not called before a CUDA graph's capture"
        if len(self.refusals) == MAX_REFUSALS:
            self.attempts += 1
            if self.attempts & (self.attempts - 1):
                return str(self.refusals[0])
        return None

    def _trace(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tracing = importlib.import_module("normops._graph.trace")  # It brings SymPy in.
        if len(self.traces) >= MAX_TRACES:
            self.verdict = self._warn_of_limit(module)
            return self._own_code(module, args, kwargs, self.verdict)
        with _tracing, _report.muted(), _progress.waiting("tracing the model"):
            trace = tracing.trace(module, args, kwargs, self)
        if isinstance(trace, tracing.Refused):
            result = self._own_code(module, args, kwargs, str(trace))
            # If the call raised, its input may have been at fault.
            self.refusals = [trace, *self.refusals[: MAX_REFUSALS - 1]]
            return result
        if not trace.fuses:
            self._retire(module, trace.rows)
            return self._own_code(module, args, kwargs, "")
        self.traces = [*self.traces, trace]
        if (result := trace.replay(module, args, kwargs)) is trace.MISS:
            return self._own_code(module, args, kwargs, "it changed while it was being traced")
        return self._outcome(trace, result, module, args, kwargs)

    def _retire(self, module: nn.Module, rows: list[_report.Placed]) -> None:
        """Mark this module as having no norms.

        Mark its children too, except those with a norm that this call did not reach.
        """
        self.verdict, self.rows = "", rows
        for part in module.modules():
            fuser = fuser_of(part)
            if fuser and not any(isinstance(m, NORMS) for m in part.modules()):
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
            for report in _report.active:
                report.saw_fuse = True
            if reason and (tensors := _tensors_in(args, kwargs)):
                outcome, is_norm = f"runs its own code: {reason}", isinstance(module, NORMS)
                _report.record(type(module).__name__, "fuse", tensors[0], outcome, is_norm=is_norm)


class _Mark(list[str]):
    """A module's copies leave out its call's override, and take this list of names along."""

    owner: Fuser

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[str]:
        module = self.owner.module()
        if module is None or fuser_of(module) is not self.owner or id(module) not in memo:
            return list(self)
        mark = _Mark(self)
        mark.owner = self.owner.__deepcopy__(memo)  # type: ignore[assignment]
        return mark


def _shows_norms(module: nn.Module) -> bool:
    """A text encoder or a transformer has neither norms of ours nor kernels of convolutions."""
    has_norm = any(isinstance(each, NORMS) for each in module.modules())
    return has_norm or any(each.dim() > 2 for each in module.parameters())


def _tensors_in(*arguments: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _has_subclass(args: Any, kwargs: Any, module: nn.Module) -> bool:
    tensors = *_tensors_in(args, kwargs), *module.parameters()
    return any(type(each) not in (Tensor, nn.Parameter) for each in tensors)


_compat.pass_through_dynamo(Fuser.__call__)
