"""Masks of valid positions, and what a masked norm means: the norm of those positions alone."""

from collections.abc import Callable

import torch
from torch import Tensor

KINDS = "holes", "right", "left"


def drawn(kind: str, noise: Tensor) -> Tensor:
    """Make a mask from normal noise. A batch's third sample has no valid position."""
    flat = noise.flatten(1)
    lengths = (flat[:, :1].sigmoid() * flat.shape[1]).clamp(min=4)
    mask = torch.arange(flat.shape[1], device=flat.device) < lengths
    if kind == "holes":
        mask = flat >= flat.topk(min(4, flat.shape[1])).values[:, -1:].clamp(max=0)
    mask[2:3] = False
    return (mask.flip(1) if kind == "left" else mask).view(noise.shape)


def on_valid(
    function: Callable[[dict[str, Tensor]], Tensor], pooled: bool, tensors: dict[str, Tensor]
) -> Tensor:
    """Run an unmasked norm on the valid positions, sample by sample unless it pools them."""
    x, mask = tensors["x"], tensors["mask"][:, 0]
    samples = torch.arange(len(x), device=x.device).view(-1, *[1] * (mask.dim() - 1))
    y = None
    for sample in range(1 if pooled else len(x)):
        valid, given = mask if pooled else mask & (samples == sample), {}
        if not valid.any():
            continue
        for name, tensor in tensors.items():
            if name in ("x", "residual"):
                given[name] = tensor.movedim(1, -1)[valid].T[None].contiguous()
            elif name not in ("mask", "dy"):
                given[name] = tensor[sample : sample + 1] if tensor.dim() == 2 else tensor
        z = function(given)[0].T
        y = (z.new_zeros(x.movedim(1, -1).shape) if y is None else y).index_put((valid,), z)
    assert y is not None
    return y.movedim(-1, 1)
