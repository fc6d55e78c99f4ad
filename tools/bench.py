"""Time single norm layers: the memory floor, stock, torch.compile and normops, in one run."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import normops

from . import reference, stand_in, tables
from .cases import CHANNEL_NORMS, Case, add_filters, select
from .memory import arrange
from .timing import (
    Scope,
    Work,
    collect,
    graph_time,
    timing_stream,
    wall_times,
    warm_then_measure,
)

IMPLEMENTATIONS = ("stock", "compile", "normops", "options")


class LoneSyncBatchNorm(torch.autograd.Function):
    """SyncBatchNorm's five ops without the collectives between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        running_mean, running_var, counts, whole_counts = rest
        mean, rstd = (t[None] for t in torch.batch_norm_stats(x, 1e-5))
        mean, rstd = torch.batch_norm_gather_stats_with_counts(
            x, mean, rstd, running_mean, running_var, 0.1, 1e-5, counts
        )
        ctx.save_for_backward(x, mean, rstd, weight, whole_counts)
        return torch.batch_norm_elemt(x, weight, bias, mean, rstd, 1e-5)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *saved, counts = ctx.saved_tensors
        ops: Any = torch
        *sums, dweight, dbias = ops.batch_norm_backward_reduce(dy, *saved, True, True, True)
        return (
            ops.batch_norm_backward_elemt(dy, *saved, *sums, counts),
            dweight,
            dbias,
            *[None] * 4,
        )


def written_out(x: Tensor, weight: Tensor, bias: Tensor, *, rms: bool) -> Tensor:
    """A channel norm, as diffusers' decoders and ConvNeXt have it."""
    if rms:
        scale, shift = (reference.along_channels(each, x) for each in (weight, bias))
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5) * scale + shift
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


class Layer:
    """A case's parameters, and each way to run it. `form` is "plain", "sync" or an activation."""

    def __init__(self, case: Case, form: str) -> None:
        self.case, self.form = case, form
        self.activation = None if form in ("plain", "sync") else form
        vector = functools.partial(torch.rand, case.shape[1], device="cuda")
        self.affine = [(vector() + 0.5).to(case.parameter_dtype).requires_grad_() for _ in range(2)]
        self.running = [vector(), vector() + 0.5] if case.op == "batch" else [None, None]
        count = torch.full((1,), torch.Size(case.shape).numel() // case.shape[1], device="cuda")
        self.counts = count.float(), count.int()

    def norm(self, library: Any, x: Tensor, **fusion: Any) -> Tensor:
        if self.form == "sync":
            return LoneSyncBatchNorm.apply(x, *self.affine, *self.running, *self.counts)
        if self.case.op in CHANNEL_NORMS:
            function = written_out if library is F else library.channel_norm
            return function(x, *self.affine, rms=self.case.op == "rms", **fusion)
        if self.case.op == "group":
            return library.group_norm(x, self.case.groups, *self.affine, **fusion)
        function = library.batch_norm if self.case.op == "batch" else library.instance_norm
        return function(x, *self.running, *self.affine, self.case.training, **fusion)

    def stock(self, x: Tensor) -> Tensor:
        y = self.norm(F, x)
        return getattr(F, self.activation)(y) if self.activation else y

    def stock_in_layout(self, x: Tensor) -> Tensor:
        y = self.stock(x)
        return y.movedim(1, -1).contiguous().movedim(-1, 1) if self.case.channels_last else y

    def implementation(self, name: str) -> tuple[Scope, Callable[[Tensor], Tensor]]:
        if name == "stock":
            return contextlib.nullcontext, self.stock
        if name == "compile":
            return contextlib.nullcontext, torch.compile(
                self.stock_in_layout, dynamic=False, fullgraph=True
            )
        if self.activation or self.case.op in CHANNEL_NORMS:
            return contextlib.nullcontext, lambda x: self.norm(
                normops.functional, x, activation=self.activation
            )
        both = name == "options"
        keep_layout = both or self.case.channels_last
        return functools.partial(
            normops.enabled, keep_layout=keep_layout, keep_dtype=both
        ), self.stock

    def gradient_like(self, y: Tensor, values: Tensor) -> Tensor:
        layout = self.case.layout.partition("+")[2]
        return (
            torch.empty_like(y).copy_(values) if layout in ("", "same") else arrange(values, layout)
        )

    def step(self, function: Any, xs: list[Tensor], dys: list[Tensor]) -> list[Any]:
        ys = [function(x) for x in xs]
        triples = zip(xs, ys, dys, strict=True)
        return [(y, *torch.autograd.grad(y, (x, *self.affine), dy)) for x, y, dy in triples]

    def exact(self, x: Tensor, dy: Tensor) -> list[Tensor]:
        """Zeroes `dy` where the activation has a kink, and returns y and the gradients in fp64."""
        leaves = [t.detach().double().requires_grad_() for t in (x, *self.affine)]
        frozen: Any = () if self.case.training else tuple(self.running)
        z = reference.norm(self.case.op, leaves[0], self.case.groups, leaves[1], leaves[2], frozen)
        dy.masked_fill_(reference.near_kink(z, self.activation), 0)
        y = reference.activate(z, self.activation)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy.double())]


def warm(item: tuple[Case, str, list[str], bool, str | None]) -> Work:
    case, form, names, eager, chip = item
    stand_in.install(chip)
    torch._dynamo.config.recompile_limit = 4096  # every case goes through one function
    with torch.cuda.stream(timing_stream()):
        layer, x = Layer(case, form), case.tensor().requires_grad_()
        implementations = {name: layer.implementation(name) for name in names}
        for scope, function in implementations.values():
            with scope():
                layer.step(function, [x], [layer.gradient_like(function(x), x.detach())])
    return functools.partial(measure, layer, implementations, eager)


@torch.no_grad()
def floor(xs: list[Tensor], dys: list[Tensor]) -> dict[str, float]:
    return {
        "forward": graph_time(lambda: [-x for x in xs]),
        "both": graph_time(lambda: [-x for x in xs] + list(map(torch.add, xs, dys))),
    }


def largest_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Each tensor's error is relative to its largest value. Any NaN gives NaN."""
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(results, exact, strict=True)]
    return torch.stack(errors).max().item()


def measure(layer: Layer, implementations: dict[str, Any], eager: bool) -> dict[str, Any]:
    case, times, errors = layer.case, {}, {}
    works: dict[str, dict[str, tuple[Scope, Work]]] = {"forward": {}, "both": {}}
    with torch.cuda.stream(timing_stream()):
        xs = [case.tensor().requires_grad_() for _ in range(case.copies)]
        values = [case.tensor() - 0.5 for _ in xs]
        exact = layer.exact(xs[0], values[0])
        times["floor"] = floor(xs, values)
        for name, (scope, function) in implementations.items():
            with scope():
                y = function(xs[0]).detach()
                dys = [layer.gradient_like(y, each) for each in values]
                errors[name] = largest_error(layer.step(function, xs[:1], dys[:1])[0], exact)
                works["forward"][name] = scope, lambda function=function: [function(x) for x in xs]  # type: ignore[misc]
                works["both"][name] = scope, functools.partial(layer.step, function, xs, dys)
                times[name] = {part: graph_time(works[part][name][1]) for part in works}
        # The first timing after memory was freed can be a tenth slow, which would flatter the rest.
        times["floor"] = {
            part: min(us, times["floor"][part]) for part, us in floor(xs, values).items()
        }
        for part in works if eager else ():
            for name, wall in wall_times(works[part], 0.05).items():
                times[name][f"eager {part}"] = wall

    def per_call(row: dict[str, float]) -> dict[str, float]:
        return {part: round(us / case.copies, 2) for part, us in row.items()}

    limit = max(1.5 * errors.get("stock", 0), 4 * torch.finfo(case.dtype).eps)
    return {
        "case": case.name, "layout": case.layout, "op": case.op, "form": layer.form,
        "us": {name: per_call(row) for name, row in times.items()},
        "errors": errors,
        "accurate": all(errors.get(name, 0) <= limit for name in ("normops", "options")),
    }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_filters(parser)
    parser.add_argument(
        "--impl", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS[:3],
        help="normops has keep_layout only in channels last; options has both options everywhere",
    )  # fmt: skip
    parser.add_argument(
        "--form", nargs="+", default=["plain"],
        help="plain, sync (SyncBatchNorm's ops), or an activation to fuse, such as silu",
    )  # fmt: skip
    parser.add_argument(
        "--eager", action="store_true", help="also measure wall time without a graph"
    )
    parser.add_argument("--like", choices=stand_in.SHARED_BYTES, help="plan as for this chip")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--jobs", type=int, default=12, help="processes that compile side by side")
    args = parser.parse_args()
    items = [
        (
            case,
            form,
            [name for name in args.impl if _applies(name, form)],
            args.eager and form == "plain",
            args.like,
        )
        for form in args.form
        for case in select(args)
        if form != "sync" or (case.op == "batch" and case.training)
    ]
    rows = collect(warm_then_measure(warm, items, args.jobs), args.json)
    print(tables.layers(rows))
    if wrong := [f"{row['case']}/{row['layout']}" for row in rows if not row["accurate"]]:
        raise SystemExit(f"less accurate than allowed: {', '.join(wrong)}")


def _applies(name: str, form: str) -> bool:
    return form == "plain" or not (name == "options" or (name, form) == ("compile", "sync"))


if __name__ == "__main__":
    main()
