"""Time whole steps of real models, and their peak memory, with and without normops."""

import argparse
import contextlib
import copy
import fnmatch
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import normops
import normops.compiler

from . import networks, tables
from .floor import floor_time
from .timing import Scope, Work, collect, wall_times, warm_then_measure

BACKENDS: dict[str, Any] = {"compile": "inductor", "backend": normops.compiler.backend}
MODES = ("stock", "default", "options", "fuse", "fused", *BACKENDS)


@dataclass(frozen=True)
class Step:
    """Training runs under autocast with SGD; inference casts the model."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    trains: bool = True


FP16, BF16 = torch.float16, torch.bfloat16


def decode(family: str, *latent: int) -> Step:
    return Step(functools.partial(networks.Decoder, family), (1, *latent), BF16, trains=False)


STEPS = {
    "vae-decode/first": Step(networks.vae_decoder, (1, 4, 128, 128), BF16, False, False),
    "vae-decode/last": Step(networks.vae_decoder, (1, 4, 128, 128), BF16, True, False),
    "dynunet/first": Step(networks.dynunet, (2, 4, 128, 128, 128), FP16),
    "dynunet/last": Step(networks.dynunet, (2, 4, 128, 128, 128), FP16, True),
    "segresnet/first": Step(networks.segresnet, (1, 4, 224, 224, 144), FP16),
    "monai-unet/last": Step(networks.monai_unet, (2, 4, 128, 128, 128), FP16, True),
    "resnet50-gn/first": Step(functools.partial(networks.resnet50, 32), (128, 3, 224, 224), BF16),
    "resnet50-gn/last": Step(
        functools.partial(networks.resnet50, 32), (128, 3, 224, 224), BF16, True
    ),
    "resnet50-fp16/first": Step(networks.resnet50, (256, 3, 224, 224), FP16),
    "resnet50-bf16/last": Step(networks.resnet50, (256, 3, 224, 224), BF16, True),
    "resnet50-fp16/last": Step(networks.resnet50, (256, 3, 224, 224), FP16, True),
    "sd-unet-train/last": Step(networks.DiffusionUNet, (16, 4, 64, 64), BF16, True),
    "adm-unet-train/last": Step(networks.AdmUNet, (32, 3, 128, 128), BF16, True),
    "sd-unet-infer-b2/first": Step(networks.DiffusionUNet, (2, 4, 64, 64), FP16, False, False),
    "resnet50-b16/first": Step(networks.resnet50, (16, 3, 224, 224), FP16),
    "frozen-backbone/last": Step(networks.frozen_backbone, (8, 3, 800, 1216), FP16, True),
    "wan-decode/first": decode("Wan", 16, 1, 128, 128),
    "wan-video-decode/first": decode("Wan", 16, 5, 60, 104),
    "flux2-decode/first": decode("Flux2", 32, 128, 128),
    "qwen-image-decode/first": decode("QwenImage", 16, 1, 128, 128),
    "hunyuan15-decode/first": decode("HunyuanVideo15", 32, 5, 16, 16),
    "ltx2-decode/first": decode("LTX2Video", 128, 4, 16, 24),
    "cogvideox-decode/first": decode("CogVideoX", 16, 3, 60, 90),
    "convnext-t/last": Step(networks.convnext, (128, 3, 224, 224), BF16, True),
}


def prepare(step: Step) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = step.build().train(step.trains), torch.randn(step.shape)
    if not step.trains:
        model, x = model.to(step.dtype), x.to(step.dtype)
    if step.channels_last:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.to(memory_format=layout)  # type: ignore[call-overload]
    return model, x


def variant(mode: str, model: nn.Module) -> tuple[Scope, Any]:
    if mode in ("fuse", "fused", *BACKENDS):
        # The copy has modules of its own around the same tensors, which the optimizer holds.
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        model = copy.deepcopy(model, shared)
        # Users fuse a VAE itself, or compile its decoder, and then call its `decode`.
        vae: Any = getattr(model, "vae", None)
        if mode in BACKENDS:
            (vae.decoder if vae else model).compile(backend=BACKENDS[mode], dynamic=False)
        else:
            normops.fuse(vae or model, keep_dtype=mode == "fused")
        return contextlib.nullcontext, model
    options = mode == "options"
    scope = functools.partial(normops.enabled, keep_layout=options, keep_dtype=options)
    return contextlib.nullcontext if mode == "stock" else scope, model


def runner(step: Step, model: nn.Module, x: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    """Return a function that takes one step with a variant of the model."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # the weights stay as they are

    def run(function: Any) -> torch.Tensor:
        with torch.set_grad_enabled(step.trains), torch.autocast("cuda", step.dtype, step.trains):
            y = function(x)
        if step.trains:
            y.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return y.detach()

    return run


def warm(item: tuple[str, list[str]]) -> Work:
    name, modes = item
    step = STEPS[name]
    # Steps and backends share Dynamo's cache. At its usual limit, the later ones would run eagerly.
    torch._dynamo.config.recompile_limit = 256
    model, x = prepare(step)
    run = runner(step, model, x)
    works: dict[str, tuple[Scope, Work]] = {}
    first_steps = {}
    for mode in modes:
        scope, function = variant(mode, model)
        works[mode] = scope, functools.partial(run, function)
        start = time.perf_counter()
        with scope():
            run(function).cpu()
        first_steps[mode] = time.perf_counter() - start
        torch.cuda.empty_cache()
    stock = functools.partial(run, model)
    return lambda: measure(name, works, stock) | {"first_step_s": first_steps}


def measure(name: str, works: dict[str, tuple[Scope, Work]], stock: Work) -> dict[str, Any]:
    peaks, outputs, usage = {}, {}, {}
    for mode, (scope, work) in works.items():
        normops.reset_stats()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()  # weights, this step's and those of steps that wait
        with scope():
            outputs[mode] = work().cpu().float()
        peaks[mode] = (torch.cuda.max_memory_allocated() - held) / 2**20
        usage[mode] = {op: vars(n) for op, n in normops.stats().items() if n != normops.OpStats()}
    expected = stock().cpu().float()
    return {
        "step": name,
        "ms": {mode: us / 1e3 for mode, us in wall_times(works, 0.5).items()},
        "floor_ms": None if STEPS[name].trains else floor_time(stock) / 1e3,
        "peak_mib": peaks,
        "difference": {
            mode: ((y - expected).norm() / expected.norm()).item() for mode, y in outputs.items()
        },
        "stats": usage,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", nargs="+", default=["*"], help=f"globs over {', '.join(STEPS)}")
    parser.add_argument(
        "--mode", nargs="+", choices=MODES, default=MODES[:3],
        help="options: both on; fuse: fuse(); fused: that with keep_dtype; backend: our backend",
    )  # fmt: skip
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--jobs", type=int, default=4, help="processes that warm up side by side")
    args = parser.parse_args()
    items = [
        (name, args.mode)
        for name in STEPS
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.step)
    ]
    if not items:
        raise SystemExit("no step matches these filters")
    rows = collect(warm_then_measure(warm, items, args.jobs), args.json)
    print(tables.models(rows))


if __name__ == "__main__":
    main()
