"""The Python executor: make a spec's plan, compile it, and replay it."""

import dataclasses
import importlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat, _stats
from .._planner.choice import Choice
from .._planner.gather import launches as gathers
from .._planner.gather.passes import Gather
from .._planner.plan import Plan, plan
from .._planner.problem import Hardware
from .._planner.spec import ABSENT, Spec
from . import autograd, device

log = logging.getLogger("normops")


def _plan(spec: Spec | Gather, hardware: Hardware, arguments: int, choice: Choice | None) -> Plan:
    if isinstance(spec, Gather):
        return gathers.plan(spec, hardware)
    return plan(spec, hardware, arguments, choice)


class CompiledPlan:
    """Everything is decided here, once, so that a call only allocates and launches."""

    def __init__(
        self, spec: Any, where: torch.device, arguments: int, choice: Choice | None = None,
        hardware: Hardware | None = None,
    ) -> None:  # fmt: skip
        launcher = importlib.import_module("normops._runtime.launcher")  # It imports Triton.
        hardware = hardware or launcher.hardware_here(where)
        try:
            self.plan = _plan(spec, hardware, arguments, choice)
            self.launch = launcher.launcher_for(self.plan, where)
        except launcher.NoDirectLaunch:
            ordinary = dataclasses.replace(hardware.with_clusters(1), shared_bytes=0)
            self.plan = _plan(spec, ordinary, arguments, choice)
            self.launch = launcher.launcher_for(self.plan, where)
        self.spec, self.empty = spec, device.allocator(where)
        self.gpu = where.index if where.type == "cuda" else None
        self.counter = _stats.COUNTERS.index((spec.name, spec.direction))
        self.memory_format = self.plan.relayout and getattr(torch, self.plan.relayout)
        allocations = self.plan.allocations
        self.allocations = [(a.shape, a.strides, getattr(torch, a.dtype)) for a in allocations]
        x = spec.allocations[-1] if isinstance(spec, Gather) else spec.inputs.x
        log.debug(
            "planned %s %s of %s %s: %s", spec.name, spec.direction, x.dtype, x.shape, self.plan
        )

    def __call__(self, args: Sequence[Any], records: bool = False) -> Any:
        """Return what the op returns. With `records`, the results get their autograd nodes."""
        if self.gpu is not None and self.gpu != _compat.current_device():
            with torch.cuda.device(self.gpu):
                return self(args, records)
        plan = self.plan
        if self.memory_format:
            args = Tensor.contiguous(args[0], memory_format=self.memory_format), *args[1:]
        values: list[Any] = [*args, *itertools.starmap(self.empty, self.allocations), None]
        for target, source in plan.copies_in:
            _copy(values[target], values[source])
        if plan.launches:
            scalars = [0.0 if slot == ABSENT else values[slot] for slot in plan.scalars]
            self.launch(values, scalars)
            _stats.calls[self.counter] += 1
        for target, source in plan.copies_out:
            _copy(values[target], values[source])
        for node in plan.derivatives if records else ():
            autograd.attach(node, values)
        for target, source in plan.last_copies:
            _copy(values[target], values[source])
        if plan.bumps_versions:
            torch.autograd.graph.increment_version([values[slot] for slot in plan.mutated])
        if len(plan.results) == 1:
            return values[plan.results[0]]
        return tuple([values[slot] for slot in plan.results])

    def as_data(self) -> dict[str, Any]:
        """Return the fields of `Plan` in `executor.cpp`."""
        plan = self.plan
        return plan._asdict() | self.launch.as_data() | {
            "launches": None,
            "counter": self.counter if plan.launches else ABSENT,
            "allocations": [a._replace(dtype=getattr(torch, a.dtype)) for a in plan.allocations],
            "derivatives": [n._replace(op=n.op and n.op.name()) for n in plan.derivatives],
        }  # fmt: skip


def _copy(target: Tensor, source: Tensor) -> None:
    # Going through `data` hides the copy from autograd, and leaves version counters alone.
    Tensor.copy_(target.data, source.data)
