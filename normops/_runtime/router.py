"""The kernels that normops registers. Each replays a plan, or hands the call to the one below."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat, _report, _stats
from .._planner import layout
from .._planner.spec import Spec
from . import ahead, cache, gate, support
from .executor import CompiledPlan
from .native import native
from .validation import REASONS, Declined

Below = Callable[..., Any]  # It takes the key set and the op's arguments.


def _compiled(spec: Any, device: torch.device, arguments: int) -> CompiledPlan:
    start = time.perf_counter()
    compiled = CompiledPlan(spec, device, arguments, cache.choice)
    is_cold = time.perf_counter() - start > ahead.COLD
    if is_cold and torch.is_grad_enabled() and ahead.can_help(device) and not cache.choice:
        ahead.start_backward(spec, device)
    return compiled


class _ByRecording:
    """This has one plan for the calls that autograd records, and one for the others."""

    def __init__(self, spec: Spec, device: torch.device, arguments: int) -> None:
        def plan(records: bool) -> CompiledPlan:
            with _compat.unobserved():
                return _compiled(spec if records else spec.untracked, device, arguments)

        self.plan = functools.cache(plan)


class Override:
    """An override serves `op` with the plan of `describe(...)`.

    That function takes the op's arguments as `cache.Cache` describes them, and returns a Spec or
    raises Declined.

    Args:
        norm: what it counts as. None takes that from the op's argument of this name.
        lapses: what a call loses if it is not plain. None for a kernel below autograd, to which
            the dispatcher brings only real tensors.
        under_mode: computes a spec from the arguments, in ops that a dispatch mode can watch.
        counts_fallbacks: False where another override will see the call that this one declines.
        declines_most: whether most calls are silently left to stock's composite, which C++ then
            calls itself.
        redispatches: whether the kernel below the autograd key sends such a call here again.
    """

    def __init__(
        self,
        op: Any,
        describe: Callable[..., Any],
        norm: str | None,
        direction: str = "forward",
        *,
        lapses: str | None = None,
        under_mode: Callable[[Spec, Sequence[Any]], Any] | None = None,
        counts_fallbacks: bool = True,
        declines_most: bool = False,
        redispatches: bool = False,
    ) -> None:
        self.op, self.describe, self.norm, self.direction = op, describe, norm, direction
        self.lapses, self.under_mode, self.counts_fallbacks = lapses, under_mode, counts_fallbacks
        self.declines_most, self.redispatches = declines_most, redispatches
        arguments = _compat.arguments_of(op)
        self.names = [argument.name for argument in arguments]
        self.defaults = tuple(argument.default_value for argument in arguments)
        self.cache = cache.Cache(op, self._make)
        self.number = native.enrol(self._plan_for_native)

    def __call__(self, below: Below, keyset: Any, *args: Any) -> Any:
        if len(args) < len(self.defaults):  # The dispatcher drops trailing default values.
            args += self.defaults[len(args) :]
        with _compat.no_torch_function():  # A subclass must not see what we do.
            results = self._serve(keyset, args)
            return below(keyset, *args) if results is None else results

    def _serve(self, keyset: Any, args: Sequence[Any]) -> Any:
        keys, obstacle, records = 0, None, False
        if self.lapses is not None:
            keys, tensors = keyset.raw_repr(), self.cache.tensors_of(args)
            obstacle = gate.obstacle(keys, tensors)
            if keys & gate.AUTOGRAD and torch.is_grad_enabled():
                records = _compat.any_requires_grad(*tensors)
        under_mode = self.under_mode if obstacle is gate.MODE else None
        if obstacle and not under_mode:
            if _report.active and self.lapses and not _compat.in_torch_compile():
                self._record(args, f"{self.lapses} lapsed: {obstacle}")
            return None

        found = self.cache.find(args)
        if type(found) is _ByRecording:
            found = found.plan(records)
        if type(found) is Declined:
            if not (self.redispatches and keys & gate.AUTOGRAD):
                self._note(found, args)
            return None
        if under_mode:
            return under_mode(found.spec, args)
        if records and not found.plan.derivatives:  # Double backward gets here.
            return None
        if native.pending:
            native.poll(args[0].device)
        if _report.active:
            self._record_plan(found, args, "Python")
        return found(args, records)

    def as_data(self, is_above_stock: bool) -> dict[str, Any]:
        """Return the fields of `Route` in `executor.cpp`."""
        decomposes = self.declines_most and is_above_stock
        return {"planner": self.number, "decomposes": decomposes, "redirect": None}

    def _make(self, *described: Any) -> CompiledPlan | _ByRecording | Declined:
        device = described[0].device
        try:
            spec = self.describe(*described)
        except Declined as declined:
            return declined.with_traceback(None)
        if reason := support.obstacle(device):
            support.warn_once(reason)
            return Declined("triton")
        if isinstance(spec, Spec) and spec.untracked:
            return _ByRecording(spec, device, len(described))
        return _compiled(spec, device, len(described))

    def _plan_for_native(self, args: Sequence[Any], records: bool) -> dict[str, Any] | None:
        with _compat.no_torch_function():
            found = self.cache.find(args)
            if type(found) is _ByRecording:
                found = found.plan(records)
            if type(found) is Declined:
                return None  # The call comes back through `__call__`.
            if _report.active and (found.plan.derivatives or not records):
                self._record_plan(found, args, "C++")
            return found.as_data()

    def _norm_of(self, args: Sequence[Any]) -> str:
        return self.norm or args[self.names.index("name")]

    def _note(self, declined: Declined, args: Sequence[Any]) -> None:
        counted = declined.reason in REASONS
        if counted and self.counts_fallbacks:
            _stats.count_fallback(self._norm_of(args), declined.reason)
        if _report.active and (self.counts_fallbacks if counted else declined.reason):
            outcome = REASONS.get(declined.reason, declined.reason)
            self._record(args, outcome, bool(declined.spared_by), declined.spared_by)

    def _record_plan(self, found: CompiledPlan, args: Sequence[Any], executor: str) -> None:
        plan = found.plan
        # The copies of buffers that wait for their update are no change of layout.
        copies = len(plan.copies_in + plan.copies_out) - len(plan.last_copies)
        is_norm = isinstance(found.spec, Spec)
        copies += bool(plan.relayout or (is_norm and found.spec.spared_by))
        fused = f" with {name}" if is_norm and (name := found.spec.norm.activation) else ""
        outcome = f"{plan.schedule}{fused}, {found.launch.description} launch from {executor}"
        self._record(args, outcome, copies, found.spec.spared_by if is_norm else None)

    def _record(self, args: Sequence[Any], outcome: str, *copies: Any) -> None:
        x = args[self.names.index("input" if "input" in self.names else "x")]
        x = args[0] if x is None else x
        # After a lapse or a note of copies, the same norm comes here again.
        is_norm = self.norm != "gather" and (
            outcome in REASONS.values() or " launch from " in outcome
        )
        _report.record(self._norm_of(args), self.direction, x, outcome, *copies, is_norm=is_norm)


def _has_stray_stride(x: Tensor) -> bool:
    """Look for an odd stride on a dimension of size 1.

    cuDNN resets such a stride. Stock's own kernel keeps it, which at rank 3 can turn a later
    convolution to channels last.
    """
    shape = Tensor.size(x)
    has_one = len(shape) == 3 and any(type(size) is int and size == 1 for size in shape)
    return has_one and Tensor.stride(x) != layout.contiguous(shape)


class Redirect:
    """A redirect serves `op` with `target`, which takes the same arguments, up to `max_rank`.

    Each result that `target` lacks is an empty tensor of bytes.
    """

    def __init__(self, op: Any, target: Any, missing: int, max_rank: int) -> None:
        self.op, self.target, self.missing, self.max_rank = op, target, missing, max_rank
        # This is quicker than the op.
        self.function = getattr(torch, target.overloadpacket.__name__)

    def __call__(self, below: Below, keyset: Any, *args: Any) -> Any:
        with _compat.no_torch_function():
            if Tensor.dim(args[0]) > self.max_rank:
                return below(keyset, *args)
            if _has_stray_stride(args[0]):
                args = Tensor.view(Tensor.flatten(args[0]), Tensor.size(args[0])), *args[1:]
            results = self.function(*args)
            for _ in range(self.missing):
                results += (Tensor.new_empty(args[0], 0, dtype=torch.uint8),)
            return results

    def as_data(self, is_above_stock: bool) -> dict[str, Any]:
        fields = {"target": self.target.name(), "missing": self.missing, "max_rank": self.max_rank}
        return {"planner": -1, "decomposes": False, "redirect": fields}


_compat.hide_from_dynamo(Override.__call__)
_compat.hide_from_dynamo(Redirect.__call__)
