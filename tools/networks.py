"""Real models with random weights. Each imports its library only when it is built."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    vae: Any = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
    return nn.Sequential(vae.post_quant_conv, vae.decoder)


class Decoder(nn.Module):
    """This calls `decode` on diffusers' `AutoencoderKL<family>`, in its default configuration."""

    def __init__(self, family: str) -> None:
        import diffusers

        super().__init__()
        self.vae: Any = getattr(diffusers, f"AutoencoderKL{family}")()

    def forward(self, x: Tensor) -> Tensor:
        return self.vae.decode(x).sample


class DiffusionUNet(nn.Module):
    """Stable Diffusion 1.5's, with a fixed time step and prompt."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.unet: Any = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        self.time = nn.Buffer(torch.tensor([500]))
        self.prompt = nn.Buffer(torch.randn(1, 77, 768))

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x, self.time, self.prompt.expand(len(x), -1, -1)).sample


class AdmUNet(nn.Module):
    """The time embedding scales and shifts each block's second norm."""

    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.unet: Any = UNet2DModel(
            block_out_channels=(128, 256, 384, 512),
            down_block_types=("DownBlock2D",) * 3 + ("AttnDownBlock2D",),
            up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 3,
            attention_head_dim=64,
            resnet_time_scale_shift="scale_shift",
        )
        self.time = nn.Buffer(torch.tensor([500]))

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x, self.time).sample


def monai_unet() -> nn.Module:
    """With InstanceNorm and PReLU."""
    from monai.networks.nets import UNet

    return UNet(3, 4, 3, (32, 64, 128, 256), (1, 2, 2), num_res_units=2)


def dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 4, 3, [3] * 6, [1] + [2] * 5, [2] * 5, filters=[32, 64, 128, 256, 320, 320])


def segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)


def resnet50(groups: int = 0) -> nn.Module:
    import torchvision

    norm = functools.partial(nn.GroupNorm, groups) if groups else nn.BatchNorm2d
    return torchvision.models.resnet50(norm_layer=norm)


def frozen_backbone() -> nn.Module:
    import torchvision

    resnet = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    return nn.Sequential(*list(resnet.children())[:-2])


def convnext() -> nn.Module:
    import torchvision

    return torchvision.models.convnext_tiny(stochastic_depth_prob=0.0)
