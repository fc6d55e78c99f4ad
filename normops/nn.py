"""Modules with a fused activation."""

from typing import Any

import torch

from . import functional
from ._fused import formula

__all__ = ["GroupNorm"]


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` and then `activation`, with stock's arguments and `state_dict`.

    The output has the input's layout and dtype, as with `normops.functional.group_norm`.
    """

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        formula.check_activation(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
