"""Real models run on the kernels alone, and agree with stock. These need the `bench` extra."""

import copy
import re

import pytest
import torch

import normops
from tools import networks

from ..common import enabled, needs_gpu, randn, usage

pytestmark = needs_gpu

STOCK_KERNELS = re.compile(
    "batch_?norm|bn_fw|bn_bw|group_?norm|RowwiseMoments|instance_?norm", re.IGNORECASE
)


def kernels_of_a_step(model, x, dtype):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            y = model(x)
        y.float().square().mean().backward()
        torch.cuda.synchronize()
    return {event.name for event in profile.events()}


def assert_served(model, x, dtype, op, layers):
    assert any(map(STOCK_KERNELS.search, kernels_of_a_step(model, x, dtype)))
    with enabled():
        names = kernels_of_a_step(model, x, dtype)
    ours = {name for name in names if name.startswith("normops_")}
    assert {"_".join(name.split("_")[1:4]) for name in ours} == {f"{op}_norm_fwd", f"{op}_norm_bwd"}
    assert not list(filter(STOCK_KERNELS.search, names - ours))
    assert usage() == {op: (layers, layers, {})}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_resnet50(dtype, layout):
    pytest.importorskip("torchvision")
    model = networks.resnet50().to("cuda", memory_format=layout)
    assert_served(model, randn(4, 3, 128, 128).to(memory_format=layout), dtype, "batch", 53)


def test_dynunet():
    pytest.importorskip("monai")
    assert_served(networks.dynunet().cuda(), randn(1, 4, 64, 64, 64), torch.float16, "instance", 22)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_vae_decoder(layout):
    pytest.importorskip("diffusers")
    model = networks.vae_decoder().to("cuda", torch.bfloat16, memory_format=layout)
    latent = randn(1, 4, 32, 32, dtype=torch.bfloat16).to(memory_format=layout)
    exact = copy.deepcopy(model).double()(latent.double())
    stock_error = (model(latent) - exact).norm()
    fused = normops.fuse(copy.deepcopy(model))
    with enabled(keep_layout=True):
        for variant in (model, fused):
            assert (variant(latent) - exact).norm() <= 1.5 * stock_error
    served = usage()
    gathers, _, fallbacks = served.pop("gather")
    assert gathers
    assert (fallbacks, served) == ({}, {"group": (60, 0, {})})
