"""Check a wide sample of real architectures against stock: outputs, gradients and buffers.

Each runs in fp64, where any difference is a fault, and under autocast, where it must only work.
"""

import argparse
import contextlib
import copy
import fnmatch
import functools
import multiprocessing
import re
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import normops
from normops._runtime.registry import Registry

from . import reference
from .timing import executor_name

TOLERANCE = 1e-7  # of a tensor's norm; deep networks at a small batch amplify fp64's rounding

Built = tuple[nn.Module, list[Any]]  # a model and its arguments


def _torchvision(name: str, size: int = 64, **options: Any) -> Built:
    import torchvision

    return torchvision.models.get_model(name, **options), [torch.randn(4, 3, size, size)]


def _frozen_resnet() -> Built:
    import torchvision

    return _torchvision("resnet18", norm_layer=torchvision.ops.FrozenBatchNorm2d)


def _video(name: str) -> Built:
    import torchvision

    return torchvision.models.get_model(name), [torch.randn(2, 3, 8, 32, 32)]


def _timm(name: str, size: int = 64) -> Built:
    import timm

    return timm.create_model(name), [torch.randn(4, 3, size, size)]


def _monai(name: str, shape: tuple[int, ...], *args: Any, **options: Any) -> Built:
    from monai.data import MetaTensor
    from monai.networks import nets

    return getattr(nets, name)(*args, **options), [MetaTensor(torch.randn(shape))]


def _diffusers(name: str, shape: tuple[int, ...], *args: Any, **options: Any) -> Built:
    import diffusers

    model = getattr(diffusers, name)(**options)
    if model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model, [torch.randn(shape), *args]


def models() -> dict[str, Callable[[], Built]]:
    bind, cube, time = functools.partial, (2, 1, 32, 32, 32), torch.tensor([3, 500])
    found: dict[str, Callable[[], Built]] = {}
    for name in (
        "resnet18", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_small",
        "efficientnet_b0", "regnet_y_400mf", "shufflenet_v2_x0_5", "mnasnet0_5", "vgg11_bn",
        "convnext_tiny",
    ):  # fmt: skip
        found[f"torchvision/{name}"] = bind(_torchvision, name)
    found["torchvision/googlenet"] = bind(_torchvision, "googlenet", init_weights=True)
    for name in ("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large", "fcn_resnet50"):
        found[f"torchvision/{name}"] = bind(_torchvision, name, weights_backbone=None)
    found["torchvision/resnet18-frozen"] = _frozen_resnet
    found["torchvision/r2plus1d_18"] = bind(_video, "r2plus1d_18")
    for name in (
        "resnet50_gn", "resnetv2_50d_gn", "resnetv2_50x1_bit", "nf_resnet26", "regnety_002",
        "efficientnet_b0_gn", "mobilenetv4_conv_small", "poolformer_s12", "ghostnet_050",
        "repvgg_a0", "resnest14d", "res2net50_48w_2s", "hrnet_w18_small", "dla34", "cspdarknet53",
        "mobilevitv2_050", "fastvit_t8", "xception41", "seresnet18", "skresnet18", "convnext_atto",
    ):  # fmt: skip
        found[f"timm/{name}"] = bind(_timm, name)
    found["timm/levit_128s"] = bind(_timm, "levit_128s", 224)
    widths, strides = (8, 16, 32), (2, 2)
    medical: list[Any] = [
        ("UNet", cube, (3, 1, 2, widths, strides), {"num_res_units": 2}),
        ("BasicUNet", cube, (3, 1, 2, (8, 8, 16, 16, 32, 8)), {}),
        ("DynUNet", cube, (3, 1, 2, [3] * 3, [1, 2, 2], [2, 2]), {"res_block": True}),
        ("SegResNet", cube, (), {}),
        ("SegResNetDS", cube, (), {"init_filters": 8}),
        ("AttentionUnet", cube, (3, 1, 2, widths, strides), {}),
        ("VNet", cube, (), {}),
        ("HighResNet", (2, 1, 16, 16, 16), (), {}),
        ("UNETR", cube, (1, 2, 32, 8, 48, 96, 4), {}),
        ("AutoEncoder", cube, (3, 1, 1, widths[:2], strides), {}),
        ("DenseNet121", (2, 1, 64, 64), (2, 1, 2), {}),
    ]
    for name, shape, args, options in medical:
        found[f"monai/{name}"] = bind(_monai, name, shape, *args, **options)
    small = {"block_out_channels": (32, 64), "layers_per_block": 1}
    plain = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"]}
    plain["up_block_types"] = ["AttnUpBlock2D", "UpBlock2D"]
    text = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "cross_attention_dim": 16}
    text["up_block_types"] = ["UpBlock2D", "CrossAttnUpBlock2D"]
    video = {"down_block_types": ["CrossAttnDownBlock3D", "DownBlock3D"], "cross_attention_dim": 16}
    video |= {"up_block_types": ["UpBlock3D", "CrossAttnUpBlock3D"], "attention_head_dim": 8}
    coder = {"down_block_types": ["DownEncoderBlock2D"] * 2}
    coder["up_block_types"] = ["UpDecoderBlock2D"] * 2
    shifted = plain | {"resnet_time_scale_shift": "scale_shift"}
    image, prompt = (
        (2, 3, 16, 16),
        torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0)),
    )
    diffusion: list[Any] = [
        ("unet", "UNet2DModel", image, (time,), plain),
        ("unet-scale-shift", "UNet2DModel", image, (time,), shifted),
        ("unet-text", "UNet2DConditionModel", (2, 4, 16, 16), (time, prompt), text),
        ("unet-3d", "UNet3DConditionModel", (2, 4, 3, 8, 8), (time, prompt), video),
        ("vae", "AutoencoderKL", image, (), coder),
        ("vq", "VQModel", image, (), coder),
    ]
    for label, name, shape, args, options in diffusion:
        found[f"diffusers/{label}"] = bind(_diffusers, name, shape, *args, **small, **options)
    wan = {"base_dim": 8, "dim_mult": [1, 2], "temperal_downsample": [True], "num_res_blocks": 1}
    found["diffusers/wan"] = bind(_diffusers, "AutoencoderKLWan", (1, 3, 5, 8, 8), **wan)
    return found


def step(model: nn.Module, args: list[Any], autocast: bool = False) -> dict[str, Tensor]:
    """One training step's outputs, gradients and buffers, on a model of its own."""
    torch.manual_seed(0)
    with torch.autocast(args[0].device.type, torch.bfloat16, autocast):
        outputs = [t for t in tree_leaves(model(*args)) if isinstance(t, Tensor)]
    torch.stack([t.sin().sum() for t in outputs if t.requires_grad]).sum().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    buffers = [t.flatten() for t in model.buffers() if t.is_floating_point()]
    results = {f"output {index}": t.detach() for index, t in enumerate(outputs)}
    return (
        results
        | {"gradients": torch.cat(gradients)}
        | ({"buffers": torch.cat(buffers)} if buffers else {})
    )


def prepared(built: Built, device: str, dtype: torch.dtype, last: bool) -> Built:
    def move(tensor: Tensor) -> Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if last else {}
        memory_format = formats.get(tensor.dim(), torch.preserve_format)
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(device, kind, memory_format=memory_format)

    return copy.deepcopy(built[0])._apply(move), list(map(move, built[1]))


def exact_hardswish(device: str) -> Registry:
    """Stock's CUDA kernel has an fp32 constant even in fp64, and a fused hardswish does not."""

    def kernel(in_place: bool, stock: Any, keyset: Any, z: Tensor) -> Tensor:
        if z.dtype != torch.float64:
            return stock(keyset, z)
        y = reference.activate(z, "hardswish")
        return z.copy_(y) if in_place else y

    registry = Registry("aten", torch.device(device).type)
    registry.wrap(torch.ops.aten.hardswish.default, functools.partial(kernel, False))
    registry.wrap(torch.ops.aten.hardswish_.default, functools.partial(kernel, True))
    return registry


def compare(built: Built, device: str, mode: str, dtype: torch.dtype = torch.float64) -> int:
    """Raises unless `mode` agrees with stock. Returns how many forward calls the kernels served."""
    autocast, options, fuses = dtype != torch.float64, mode == "options", mode == "fuse"
    expected = step(*prepared(built, device, dtype, mode != "default"), autocast)
    model, args = prepared(built, device, dtype, mode != "default")
    ops: Any = [] if fuses else None
    normops.reset_stats()
    with normops.enabled(device=device, ops=ops, keep_layout=options, keep_dtype=options):
        ours = step(normops.fuse(model, keep_dtype=True) if fuses else model, args, autocast)
    for name, stock in expected.items():
        assert (type(ours[name]), ours[name].shape) == (type(stock), stock.shape), name
        if autocast:
            assert ours[name].isfinite().all() or not stock.isfinite().all(), name
        else:
            error = ((ours[name] - stock).norm() / stock.norm().clamp(min=1e-30)).item()
            assert error < TOLERANCE, f"{name} is off by {error:.2g}"
        if not options:
            assert (ours[name].dtype, ours[name].stride()) == (stock.dtype, stock.stride()), name
    counts = normops.stats().values()
    assert not any(each.fallbacks for each in counts), counts
    return sum(each.forward for each in counts)


def count_norms(built: Built, device: str) -> int:
    """The calls in a step of modules that are named as norms, but for a transformer's."""
    (model, args), calls = prepared(built, device, torch.float32, True), list[None]()
    for module in model.modules():
        if re.search("(Batch|Group|Instance)Norm|Norm2d|RMS_norm", type(module).__name__):
            module.register_forward_pre_hook(lambda *_: calls.append(None))
    step(model, args)
    return len(calls)


def check(name: str, args: argparse.Namespace) -> tuple[str, bool]:
    torch.set_num_threads(1)
    executor_name()
    cells, passed = [], True
    torch.manual_seed(0)
    built = models()[name]()
    if "fuse" in args.mode:
        cells.append(f"norms {count_norms(built, args.device)}")
    for mode in args.mode:
        for dtype in (torch.float64, torch.float32)[: 1 + args.autocast]:
            try:
                with contextlib.closing(exact_hardswish(args.device)):
                    cells.append(f"{mode} {compare(built, args.device, mode, dtype)}")
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                cells.append(f"{mode} {dtype} FAILED at {place.name}: {error!r:.300}")
                passed = False
    return f"{name}: {', '.join(cells)}", passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["*"], help="globs: 'timm/*'")
    parser.add_argument(
        "--mode", nargs="+", choices=["default", "last", "options", "fuse"],
        default=["default", "options", "fuse"],
        help="default is channels first, and the others channels last; options has both",
    )  # fmt: skip
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    args = parser.parse_args()
    names = [name for name in models() if any(fnmatch.fnmatch(name, each) for each in args.model)]
    failed = 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for line, passed in pool.map(functools.partial(check, args=args), names):
            print(line, flush=True)
            failed += not passed
    print(f"{len(names)} models, {failed} failed")
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
