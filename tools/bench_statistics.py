"""Time forward + backward of masked norms, and of norms that run in tiles."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normops import functional

from . import reference
from .bench import Layer, floor
from .cases import WORKLOADS, Case, read
from .timing import Work, collect, graph_time, timing_stream, warm_then_measure

TILES = 4


def written_out(case: Case, x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """This is the masked norm as a model would write it."""
    sets = x.float().unflatten(1, (case.groups or x.shape[1], -1))
    dims, valid = [0] * (case.op == "batch") + list(range(2, sets.dim())), mask[:, None]
    count = (valid.sum(dims, keepdim=True) * sets.shape[2]).clamp(min=1)
    centred = torch.where(valid, sets - torch.where(valid, sets, 0).sum(dims, True) / count, 0)
    z = (centred * torch.rsqrt(centred.square().sum(dims, True) / count + 1e-5)).flatten(1, 2)
    z = z * reference.along_channels(weight, x) + reference.along_channels(bias, x)
    return torch.where(mask, z, 0).to(x.dtype)


def masked_steps(layer: Layer, xs: list[Tensor], dys: list[Tensor]) -> dict[str, Work]:
    """Each sample keeps between half and all of its last side."""
    samples, _, *sides = layer.case.shape
    lengths = torch.linspace(sides[-1] / 2, sides[-1], samples, device="cuda")
    mask = torch.arange(sides[-1], device="cuda") < lengths.view(-1, 1, *[1] * len(sides))
    mask = mask.expand(samples, 1, *sides).contiguous()
    compiled = torch.compile(functools.partial(written_out, layer.case), dynamic=False)
    functions = {
        "unmasked": lambda x: layer.norm(functional, x),
        "masked": lambda x: layer.norm(functional, x, mask=mask),
        "compile": lambda x: compiled(x, mask, *layer.affine),
    }
    return {name: functools.partial(layer.step, f, xs, dys) for name, f in functions.items()}


def tiled_steps(layer: Layer, xs: list[Tensor], dys: list[Tensor]) -> dict[str, Work]:
    kind = {"num_groups": layer.case.groups, "over_batch": layer.case.op == "batch"}

    def step() -> Any:
        whole = functional.merge_moments(functional.moments(x, **kind) for x in xs)  # type: ignore[arg-type]
        ys = [layer.norm(functional, x, moments=whole) for x in xs]
        return torch.autograd.grad(ys, [*xs, *layer.affine], dys)

    return {"tiled": step}


def steps_of(case: Case, is_tiled: bool, copies: int) -> tuple[dict[str, Work], Work]:
    layer, xs = Layer(case, "plain"), [case.tensor().requires_grad_() for _ in range(copies)]
    dys = [case.tensor() for _ in xs]
    return (tiled_steps if is_tiled else masked_steps)(layer, xs, dys), lambda: floor(xs, dys)


def warm(item: tuple[Case, bool]) -> Work:
    with torch.cuda.stream(timing_stream()):
        for step in steps_of(*item, 1)[0].values():
            step()
    return functools.partial(measure, *item)


def measure(case: Case, is_tiled: bool) -> dict[str, Any]:
    copies = TILES if is_tiled else case.copies
    with torch.cuda.stream(timing_stream()):
        steps, time_floor = steps_of(case, is_tiled, copies)
        rounds = [{name: graph_time(step) for name, step in steps.items()} for _ in range(2)]
        us = {name: min(each[name] for each in rounds) for name in steps}
        us["floor"] = time_floor()["both"]
    return {"case": case.label, "us": {name: round(t / copies, 2) for name, t in us.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--jobs", type=int, default=12, help="processes that compile side by side")
    args = parser.parse_args()
    items = [
        (case, name == "tiled")
        for name in ("masked", "tiled")
        for case in read([WORKLOADS.with_stem(name)])
    ]
    for row in collect(warm_then_measure(warm, items, args.jobs), args.json):
        us = row["us"]
        cells = (f"{name} {t / us['floor']:.2f}" for name, t in us.items() if name != "floor")
        print(f"{row['case']:26} floor {us['floor']:7.1f} µs, over it: {', '.join(cells)}")


if __name__ == "__main__":
    main()
