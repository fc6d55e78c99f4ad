"""A prepared call: everything is decided once, so running it only allocates and launches."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._kernels.arguments import Config, Scalars, Tensors
from .._planner.plan import plan
from .._planner.problem import Problem
from .._planner.stages import Stages, stage
from . import layout
from .device import allocator, hardware_of
from .layout import Order, Signature

FULL_SIZE = ("out", "x", "dy", "residual", "dresidual")  # the first to be present breaks ties
UPDATED = ("running_mean", "running_var")


class Norm(NamedTuple):
    """Which values share statistics, where those come from, and what follows."""

    groups: int | None = None  # None: each channel on its own
    pooled: bool = False  # statistics span the batch
    source: str = "input"  # or "running", or "given"
    activation: str | None = None
    partial: bool = False  # other ranks hold the rest of the batch

    @staticmethod
    def of(op: str, groups: int, training: bool, activation: str | None = None) -> "Norm":
        if op == "group_norm":
            return Norm(groups, False, "input", activation)
        # With frozen statistics, InstanceNorm is BatchNorm.
        pooled = op == "batch_norm" or not training
        return Norm(None, pooled, "input" if training else "running", activation)


def accumulation_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Call:
    """Runs `norm` on tensors with the signatures `inputs`, and returns new `outputs` in order.

    Both are keyed by the fields of `Tensors`. A None stands for an absent input or an output that
    is not wanted. The direction is backward if there is a "dy".
    """

    def __init__(
        self, norm: Norm, inputs: dict[str, Signature | None], outputs: dict[str, Signature | None]
    ) -> None:
        given = {name: tensor for name, tensor in inputs.items() if tensor}
        made = {name: tensor for name, tensor in outputs.items() if tensor}
        x, present = given["x"], given | made
        order = _choose_order(norm, [present[name] for name in FULL_SIZE if name in present])
        strides = {
            name: layout.strides_in(order, x.shape)
            if name in FULL_SIZE
            else layout.contiguous(t.shape)
            for name, t in present.items()
        }
        moved = [name for name in present if not layout.has_layout(present[name], strides[name])]
        aligned = all(given[name].aligned or name in moved for name in FULL_SIZE if name in given)

        self.problem = _describe(norm, x, order, aligned, given, made)
        task = _task(norm, x, given, made)
        updates = not task.backward and norm.source != "running" and "running_mean" in present
        finishes = not norm.pooled and (updates or "dweight" in made or "dbias" in made)
        ranks = math.prod(given["counts"].shape) if "counts" in given else 0
        hardware = hardware_of(x.device)
        packed = made["mean"].shape[0] if "mean" in made and "rstd" not in made else 0
        self.plan = plan(self.problem, hardware)
        self.stages = stage(self.plan, hardware, task, finishes, ranks, packed)
        self.norm, self.signatures = norm, present

        # A call holds its tensors in one list: a None, what it allocates, and its inputs.
        allocations = _allocations(made, self.stages, accumulation_type(x.dtype))
        names = [*allocations, *(name if name in given else None for name in inputs)]
        slots = {name: slot for slot, name in enumerate(names, 1)}
        if self.stages.lodges:
            slots["scratch"] = slots["mean"]
        self.allocations, self.counters = list(allocations.values()), slots.get("counters")
        self.results = operator.itemgetter(*(slots[n] if n in made else 0 for n in outputs))
        # A tensor in another layout gets a stand-in, which is copied in, out, or both.
        written = [*made, *(UPDATED if updates else ())]
        self.stand_ins = [(slots[n], strides[n], n in given, n in written) for n in moved]

        from .launch import Launcher  # imports Triton, which `functional` can do without

        arrange = operator.itemgetter(*(slots.get(name, 0) for name in Tensors._fields))
        self.launcher = Launcher(self.stages.launches, x.device, arrange)
        self.empty = allocator(x.device)
        self.gpu = x.device.index if x.device.type == "cuda" else None

    def __call__(
        self, inputs: Sequence[torch.Tensor | None], scalars: Scalars = (0.0, 0.0, 0.0)
    ) -> Any:
        if self.gpu is not None and self.gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(self.gpu):
                return self(inputs, scalars)
        tensors: list[Any] = [None, *itertools.starmap(self.empty, self.allocations), *inputs]
        if self.counters:
            # Never reused: another stream or a captured graph might be counting in it.
            tensors[self.counters].zero_()
        if self.stand_ins:
            self._launch_with_stand_ins(tensors, scalars)
        else:
            self.launcher(tensors, scalars)
        return self.results(tensors)

    def _launch_with_stand_ins(self, tensors: list[Any], scalars: Scalars) -> None:
        dense = tensors.copy()
        for slot, strides, read, _ in self.stand_ins:
            dense[slot] = self.empty(tuple(tensors[slot].shape), strides, tensors[slot].dtype)
            if read:
                dense[slot].copy_(tensors[slot])
        self.launcher(dense, scalars)
        for slot, _, _, written in self.stand_ins:
            if written:
                # Through `data`, because BatchNorm leaves its buffers' version counters alone.
                tensors[slot].data.copy_(dense[slot])


def _allocations(made: dict[str, Signature], stages: Stages, wide: torch.dtype) -> dict[str, Any]:
    """The shape, strides and dtype of each tensor that a call makes."""
    found = {name: (tuple(t.shape), t.strides, t.dtype) for name, t in made.items()}
    if stages.scratch:
        found["mean" if stages.lodges else "scratch"] = (stages.scratch,), (1,), wide
    if stages.counters:
        found["counters"] = (stages.counters,), (1,), torch.int32
    return found


def _choose_order(norm: Norm, tensors: list[Signature]) -> Order:
    """The order of dimensions that the kernel can address and that needs the fewest copies."""
    shape = tensors[0].shape
    orders = [layout.order_of(tensor) for tensor in tensors] + [tuple(range(len(shape)))]
    if not norm.pooled:
        orders = [(0, *(dim for dim in order if dim)) for order in orders]

    def copies(order: Order) -> int:
        strides = layout.strides_in(order, shape)
        return sum(not layout.has_layout(tensor, strides) for tensor in tensors)

    return min(orders, key=copies)


def _describe(
    norm: Norm,
    x: Signature,
    order: Order,
    aligned: bool,
    given: dict[str, Signature],
    made: dict[str, Signature],
) -> Problem:
    samples, channels = 1 if norm.pooled else x.shape[0], x.shape[1]
    positions = math.prod(x.shape) // (samples * channels)
    span = positions if channels == 1 else layout.strides_in(order, x.shape)[1]
    backward = "dy" in given
    # With frozen statistics, dx needs no sums. If anything else does, reduce writes dx as well.
    frozen_sums = backward and norm.source == "running" and made.keys() != {"out"}
    return Problem(
        samples=samples,
        rows=positions // span,
        channels=channels,
        span=span,
        width=channels // (norm.groups or channels),
        itemsize=x.dtype.itemsize,
        pooled=norm.pooled,
        backward=backward,
        fused=norm.activation is not None,
        aligned=aligned,
        reduces=norm.source == "input" or frozen_sums,
        applies="out" in made and not frozen_sums,
    )


def _task(
    norm: Norm, x: Signature, given: dict[str, Signature], made: dict[str, Signature]
) -> Config:
    parameters = [t for name, t in (given | made).items() if name.endswith(("weight", "bias"))]
    mean, rstd = map((given | made).get, ("mean", "rstd"))
    own = norm.source == "input" and not norm.partial
    has_room = mean is not None and (not rstd or math.prod(mean.shape) > math.prod(rstd.shape))
    return Config(
        stage="",
        backward="dy" in given,
        double=x.dtype == torch.float64,
        source=norm.source,
        pooled=norm.pooled,
        per_sample=norm.groups is not None and any(len(t.shape) == 2 for t in parameters),
        correct_mean=own and not has_room and "mean" in given,
        split_mean=own and has_room,
        overwrite="running_mean" in made,
        dresidual="dresidual" in made,
        activation=norm.activation,
    )
