"""Time forward + backward of masked norms, and of norms that run in tiles."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normops import functional

from . import reference
from .bench import Layer, floor, largest_error
from .cases import WORKLOADS, Case, read
from .timing import Work, collect, graph_time, timing_stream, warm_then_measure

TILES = 4


def written_out(case: Case, x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """This is the masked norm as a model would write it."""
    sets = x.to(torch.promote_types(x.dtype, torch.float32))
    sets = sets.unflatten(1, (case.groups or x.shape[1], -1))
    dims, valid = [0] * (case.op == "batch") + list(range(2, sets.dim())), mask[:, None]
    count = (valid.sum(dims, keepdim=True) * sets.shape[2]).clamp(min=1)
    centred = torch.where(valid, sets - torch.where(valid, sets, 0).sum(dims, True) / count, 0)
    z = (centred * torch.rsqrt(centred.square().sum(dims, True) / count + 1e-5)).flatten(1, 2)
    z = z * reference.along_channels(weight, x) + reference.along_channels(bias, x)
    return torch.where(mask, z, 0).to(x.dtype)


class Masked:
    """Each sample keeps between half and all of its last side."""

    def __init__(self, case: Case, copies: int) -> None:
        self.layer, self.xs, self.dys = inputs(case, copies)
        samples, _, *sides = case.shape
        lengths = torch.linspace(sides[-1] / 2, sides[-1], samples, device="cuda")
        mask = torch.arange(sides[-1], device="cuda") < lengths.view(-1, 1, *[1] * len(sides))
        self.mask = mask.expand(samples, 1, *sides).contiguous()

    def steps(self) -> dict[str, Work]:
        layer = self.layer
        compiled = torch.compile(functools.partial(written_out, layer.case), dynamic=False)
        functions = {
            "unmasked": lambda x: layer.norm(functional, x),
            "masked": lambda x: layer.norm(functional, x, mask=self.mask),
            "compile": lambda x: compiled(x, self.mask, *layer.affine),
        }
        return {
            n: functools.partial(layer.step, f, self.xs, self.dys) for n, f in functions.items()
        }

    def ours_and_exact(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        x, *affine = (
            t.detach().double().requires_grad_() for t in (self.xs[0], *self.layer.affine)
        )
        y = written_out(self.layer.case, x, self.mask, *affine)
        exact = y, *torch.autograd.grad(y, (x, *affine), self.dys[0].double())
        return self.steps()["masked"]()[0], exact


class Tiled:
    """The copies are the tiles of one tensor."""

    def __init__(self, case: Case, copies: int) -> None:
        self.layer, self.xs, self.dys = inputs(case, copies)

    def step(self) -> tuple[list[Tensor], Sequence[Tensor]]:
        case = self.layer.case
        whole = functional.merge_moments(
            functional.moments(x, case.groups, over_batch=case.op == "batch") for x in self.xs
        )
        ys = [self.layer.norm(functional, x, moments=whole) for x in self.xs]
        return ys, torch.autograd.grad(ys, [*self.xs, *self.layer.affine], self.dys)

    def steps(self) -> dict[str, Work]:
        return {"tiled": self.step}

    def ours_and_exact(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        ys, (*dxs, dweight, dbias) = self.step()
        x, dy, y, dx = (torch.cat(tiles, -1) for tiles in (self.xs, self.dys, ys, dxs))
        return (y, dx, dweight, dbias), self.layer.exact(x, dy)


def inputs(case: Case, copies: int) -> tuple[Layer, list[Tensor], list[Tensor]]:
    xs = [case.tensor().requires_grad_() for _ in range(copies)]
    return Layer(case, "plain"), xs, [case.tensor() - 0.5 for _ in xs]


def warm(item: tuple[type[Masked | Tiled], Case]) -> Work:
    kind, case = item
    with torch.cuda.stream(timing_stream()):
        for step in kind(case, TILES if kind is Tiled else 1).steps().values():
            step()
    return functools.partial(measure, *item)


def measure(kind: type[Masked | Tiled], case: Case) -> dict[str, Any]:
    copies = TILES if kind is Tiled else case.copies
    with torch.cuda.stream(timing_stream()):
        run = kind(case, copies)
        steps = run.steps()
        rounds = [{name: graph_time(step) for name, step in steps.items()} for _ in range(2)]
        us = {name: min(each[name] for each in rounds) for name in steps}
        us["floor"] = floor(run.xs, run.dys)["both"]
        error = largest_error(*run.ours_and_exact())
    return {
        "case": case.label,
        "us": {name: round(t / copies, 2) for name, t in us.items()},
        "error": error,
        "accurate": error <= 4 * torch.finfo(case.dtype).eps,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--jobs", type=int, default=12, help="processes that compile side by side")
    args = parser.parse_args()
    items = [
        (kind, case)
        for kind, name in [(Masked, "masked"), (Tiled, "tiled")]
        for case in read([WORKLOADS.with_stem(name)])
    ]
    rows = collect(warm_then_measure(warm, items, args.jobs), args.json)
    for row in rows:
        us = row["us"]
        cells = (f"{name} {t / us['floor']:.2f}" for name, t in us.items() if name != "floor")
        print(f"{row['case']:26} floor {us['floor']:7.1f} µs, over it: {', '.join(cells)}")
    if wrong := [row["case"] for row in rows if not row["accurate"]]:
        raise SystemExit(f"less accurate than allowed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
