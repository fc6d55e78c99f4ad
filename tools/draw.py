"""Draw benchmark cases from the norm layers of real models, at varied batch sizes and resolutions.

The models run on the meta device, so this needs no GPU. `tools.bench --workloads` reads the result.
"""

import argparse
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from . import networks

MAX_BYTES = 2**29  # the benchmark also holds each case in fp64, many times over
OPS = {
    "group": nn.GroupNorm,
    "batch": nn.BatchNorm2d | nn.BatchNorm3d,
    "instance": nn.InstanceNorm2d | nn.InstanceNorm3d,
}


class Family(NamedTuple):
    builders: dict[str, Callable[[], nn.Module]]
    channels: int
    batches: tuple[int, ...]
    sides: range
    rank: int = 2


def families() -> list[Family]:
    import timm
    import torchvision

    def named(build: Any, names: str) -> dict[str, Any]:
        return {name: lambda name=name: build(name) for name in names.split()}

    vision = "resnet50 densenet121 mobilenet_v3_large efficientnet_b3 shufflenet_v2_x1_0"
    more = "resnetv2_50d_gn efficientnet_b0_gn poolformer_s12 ghostnet_100 xception41 hrnet_w18"
    images = 3, (2, 8, 24, 64, 128, 256), range(128, 641, 32)
    medical = {"dynunet": networks.dynunet, "segresnet": networks.segresnet}
    return [
        Family(named(torchvision.models.get_model, vision), *images),
        Family(named(timm.create_model, more), *images),
        Family(medical, 4, (1, 2, 4), range(64, 193, 32), rank=3),
        Family({"vae": networks.vae_decoder}, 4, (1, 2, 4, 8), range(32, 129, 8)),
        Family({"sd-unet": networks.DiffusionUNet}, 4, (1, 2, 6, 16), range(32, 129, 8)),
    ]


def layers_of(build: Callable[[], nn.Module], shape: list[int]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []

    def note(module: nn.Module, args: Any) -> None:
        for op, kind in OPS.items():
            if isinstance(module, kind):
                groups = {"groups": module.num_groups} if op == "group" else {}
                found.append({"op": op, "shape": list(args[0].shape), **groups})

    with torch.device("meta"), nn.modules.module.register_module_forward_pre_hook(note):
        build()(torch.empty(shape))
    return found


def draw(rng: random.Random) -> dict[str, Any]:
    while True:
        family = rng.choice(families())
        name, build = rng.choice(list(family.builders.items()))
        sides = rng.choices(family.sides, k=family.rank)
        layer = rng.choice(layers_of(build, [rng.choice(family.batches), family.channels, *sides]))
        dtype = rng.choice(["float16", "bfloat16", "bfloat16", "float32"])
        if math.prod(layer["shape"]) * getattr(torch, dtype).itemsize <= MAX_BYTES:
            return {
                "name": name,
                **layer,
                "dtype": dtype,
                "layouts": [rng.choice(["first", "last"])],
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where to write the cases")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    cases = [draw(rng) for _ in range(args.cases)]
    lines = [json.dumps(case | {"name": f"{case['name']}-{n}"}) for n, case in enumerate(cases)]
    args.json.write_text("[\n  " + ",\n  ".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
