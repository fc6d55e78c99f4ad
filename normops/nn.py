"""Modules with a fused activation."""

from typing import Any

import torch

from . import functional
from ._activations import ACTIVATIONS, canonical

__all__ = ["GroupNorm"]


class GroupNorm(torch.nn.GroupNorm):
    """This is `torch.nn.GroupNorm` and then `activation`, with stock's arguments and `state_dict`.

    The output has the input's layout and dtype, as with `normops.functional.group_norm`.
    """

    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        activation = canonical(activation)
        super().__init__(*args, **kwargs)
        self.activation, self.negative_slope = activation, float(negative_slope)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"negative_slope": 0.01} | state)  # Pickles of 0.1 have none.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps,
            activation=self.activation, negative_slope=self.negative_slope,
        )  # fmt: skip

    def extra_repr(self) -> str:
        has_slope = self.activation in ACTIVATIONS and ACTIVATIONS[self.activation].has_slope
        slope = f", negative_slope={self.negative_slope}" if has_slope else ""
        return f"{super().extra_repr()}, activation={self.activation!r}{slope}"
