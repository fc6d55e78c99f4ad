"""Small models from the libraries that users have, against stock in fp64."""

import pytest
import torch

from tools import zoo

from .common import DEVICE, import_monai


def monai_network():
    monai = import_monai()
    norms = [("instance", {"affine": True}), "batch"]
    nets = [monai.networks.nets.UNet(3, 2, 2, (2, 4), (2,), num_res_units=1, norm=n) for n in norms]
    return torch.nn.Sequential(*nets), [monai.data.MetaTensor(torch.randn(2, 2, 4, 4, 4))]


def diffusers_unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(4,), down_block_types=["DownBlock2D"], up_block_types=["AttnUpBlock2D"],
        layers_per_block=1, norm_num_groups=2, attention_head_dim=4,
    )  # fmt: skip
    model.enable_gradient_checkpointing()
    return model, [torch.randn(2, 3, 4, 4), torch.tensor([3, 500])]


def timm_resnet():
    timm = pytest.importorskip("timm")
    block = timm.models.resnet.BasicBlock
    model = timm.models.ResNet(
        block, (1,) * 4, num_classes=3, channels=(4, 4, 4, 4), stem_width=4, stem_type="deep"
    )
    return model, [torch.randn(3, 3, 16, 16)]


@pytest.mark.parametrize("mode", ["default", "options"])
@pytest.mark.parametrize("build", [monai_network, diffusers_unet, timm_resnet])
def test_outputs_gradients_and_buffers(build, mode):
    assert zoo.compare(build(), DEVICE, mode) >= 6


@pytest.mark.parametrize("build", [diffusers_unet, timm_resnet])
def test_every_norm_is_fused(build):
    built = build()
    assert zoo.compare(built, DEVICE, "fuse") == zoo.count_norms(built, DEVICE)
