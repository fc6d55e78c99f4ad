"""Benchmark cases: a norm, a shape, a dtype and a layout."""

import argparse
import fnmatch
import itertools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from normops._fused.spec import statistics
from normops._kernels.arguments import Scalars
from normops._operands import Tensors
from normops._planner import layout
from normops._planner.spec import Norm, Scalar, Signature, Spec, source_of
from normops._runtime.signature import name_of

from .memory import arrange

WORKLOADS = Path(__file__).with_name("workloads.json")
CHANNEL_NORMS = "channel", "rms"
ROTATED_BYTES = 300e6  # several times any L2, so that each call reads from memory


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    groups: int | None = None
    training: bool = True
    # "first", or "last" with keep_layout. Any other is run with default settings, and names the
    # input's layout and the gradient's: "last+same", "first+last", "video+same".
    layout: str = "first"

    @property
    def norm(self) -> Norm:
        if self.op in CHANNEL_NORMS:
            return Norm("channel_norm", form="rms" if self.op == "rms" else "centred")
        return Norm(f"{self.op}_norm", self.groups or 0, source_of(self.training))

    @property
    def channels_last(self) -> bool:
        return self.layout == "last"

    @property
    def label(self) -> str:
        return f"{self.name}/{self.layout}"

    @property
    def strides(self) -> tuple[int, ...]:
        return (layout.channels_last if self.channels_last else layout.contiguous)(self.shape)

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32 if self.op in ("batch", "instance") else self.dtype

    @property
    def copies(self) -> int:
        """How many distinct inputs a timed run goes through."""
        size = math.prod(self.shape) * self.dtype.itemsize
        return min(max(math.ceil(ROTATED_BYTES / size), 2), 64)

    def tensor(self) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cuda").normal_(0.5, 1.0)
        return arrange(values, self.layout.split("+")[0])

    def spec(self, backward: bool) -> Spec:
        """Return what the overrides ask for. Its arguments are its inputs, eps and momentum."""
        norm, x = self.norm, Signature(self.shape, self.strides, name_of(self.dtype))
        vector = layout.dense(self.shape[1:2], name_of(self.parameter_dtype))
        dtype = x.dtype if self.op == "group" and not self.channels_last else "float32"
        saved = dict.fromkeys(["mean", "rstd"], layout.dense(norm.sets(self.shape), dtype))
        if norm.per_position:  # It has no ATen op.
            saved = {"mean": statistics(norm, x)}
        running = dict.fromkeys(["running_mean", "running_var"], vector) if norm.pooled else {}
        if backward:
            inputs = Tensors(x=x, dy=x, weight=vector, **(saved if self.training else running))
            outputs = Tensors(out=x, dweight=vector, dbias=vector)
        else:
            inputs = Tensors(x=x, weight=vector, bias=vector, **running)
            outputs = Tensors(out=x, **saved)
        if self.layout.startswith("last+") and not norm.pooled:  # The results are channels first.
            last = x._replace(strides=layout.channels_last(self.shape))
            if not backward:
                inputs, outputs = inputs._replace(x=last), outputs._replace(x_copy=x)
            elif self.layout == "last+last":
                inputs = inputs._replace(dy=last)
        slots = itertools.count()
        return Spec(
            norm,
            "backward" if backward else "forward",
            Tensors(*(like and like._replace(slot=next(slots)) for like in inputs)),
            outputs,
            returns=("out",),
            scalars=Scalars(Scalar(next(slots)), Scalar(next(slots))),
            statistics="packed" if norm.per_position else "rounded",
            running="update" if running and self.training and not backward else None,
        )


def add_filters(parser: argparse.ArgumentParser, files: Iterable[Path] = (WORKLOADS,)) -> None:
    parser.add_argument("--workloads", type=Path, nargs="+", default=list(files), help="case files")
    parser.add_argument("--op", nargs="+", choices=["group", "batch", "instance", *CHANNEL_NORMS])
    parser.add_argument("--case", nargs="+", default=["*"], help="names or globs: 'vae-*/last'")


def read(paths: Iterable[Path]) -> list[Case]:
    return [
        Case(
            row["name"], row["op"], tuple(row["shape"]), getattr(torch, row["dtype"]),
            row.get("groups"), row.get("training", True), each,
        )
        for path in paths
        for row in json.loads(path.read_text())
        for each in row.get("layouts", ["first", "last"] if len(row["shape"]) > 3 else ["first"])
    ]  # fmt: skip


def select(args: argparse.Namespace) -> list[Case]:
    chosen = [
        case
        for case in read(args.workloads)
        if (not args.op or case.op in args.op)
        and any(fnmatch.filter([case.name, case.label], pattern) for pattern in args.case)
    ]
    if not chosen:
        raise SystemExit("no case matches these filters")
    return chosen
