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
        self,
        *args: Any,
        activation: str | None = None,
        negative_slope: float = 0.01,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        activation = canonical(activation)
        super().__init__(*args, **kwargs)
        self.activation, self.negative_slope = activation, float(negative_slope)
        self.process_group = process_group

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1 have neither, and those of 0.2 have no group.
        super().__setstate__({"negative_slope": 0.01, "process_group": None} | state)

    def forward(self, input: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is not None or self.process_group is not None:
            return self._over_others(input, mask)
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps,
            activation=self.activation, negative_slope=self.negative_slope,
        )  # fmt: skip

    @torch.jit.unused
    def _over_others(self, input: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps,
            activation=self.activation, negative_slope=self.negative_slope,
            mask=mask, process_group=self.process_group,
        )  # fmt: skip

    def extra_repr(self) -> str:
        has_slope = self.activation in ACTIVATIONS and ACTIVATIONS[self.activation].has_slope
        slope = f", negative_slope={self.negative_slope}" if has_slope else ""
        return f"{super().extra_repr()}, activation={self.activation!r}{slope}"
