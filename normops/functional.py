"""Norms fused with a residual and an activation: `activation(norm(x) + residual)`.

The result has the input's layout and dtype, under autocast too. CUDA tensors need no `enable()`.
Other devices use the kernels while normops is enabled for them, and stock ops otherwise.
"""

from typing import Any

from torch import Tensor

from ._fused import route, stock, wider
from ._fused.statistics import Moments, merge_moments, moments

__all__ = [
    "Moments",
    "batch_norm",
    "channel_norm",
    "group_norm",
    "instance_norm",
    "merge_moments",
    "moments",
]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    moments: Moments | None = None,
    process_group: Any = None,
) -> Tensor:
    """Compute `torch.nn.functional.group_norm`, fused. Weight and bias may also be (N, C)."""
    if mask is None and moments is None and process_group is None:
        return route.run(
            input, weight, bias, None, None, residual,
            "group_norm", num_groups, True, "centred", 0.0, eps, activation, negative_slope,
        )  # fmt: skip
    return wider.run(
        input, weight, bias, None, None, residual,
        "group_norm", num_groups, True, "centred", 0.0, eps, activation, negative_slope,
        mask, moments, process_group,
    )  # fmt: skip


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    moments: Moments | None = None,
    process_group: Any = None,
) -> Tensor:
    """Compute `torch.nn.functional.batch_norm`, fused."""
    if mask is None and moments is None and process_group is None:
        return route.run(
            input, weight, bias, running_mean, running_var, residual,
            "batch_norm", 0, training, "centred", momentum, eps, activation, negative_slope,
        )  # fmt: skip
    return wider.run(
        input, weight, bias, running_mean, running_var, residual,
        "batch_norm", 0, training, "centred", momentum, eps, activation, negative_slope,
        mask, moments, process_group,
    )  # fmt: skip


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    moments: Moments | None = None,
    process_group: Any = None,
) -> Tensor:
    """Compute `torch.nn.functional.instance_norm`, fused. Weight and bias may also be (N, C)."""
    if mask is None and moments is None and process_group is None:
        return route.run(
            input, weight, bias, running_mean, running_var, residual,
            "instance_norm", 0, use_input_stats, "centred", momentum, eps, activation,
            negative_slope,
        )  # fmt: skip
    return wider.run(
        input, weight, bias, running_mean, running_var, residual,
        "instance_norm", 0, use_input_stats, "centred", momentum, eps, activation, negative_slope,
        mask, moments, process_group,
    )  # fmt: skip


def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    rms: bool = False,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """Normalize over dimension 1 at each position, fused. With `rms`, no mean is subtracted."""
    return route.run(
        input, weight, bias, None, None, residual,
        "channel_norm", 0, True, "rms" if rms else "centred", 0.0, eps, activation, negative_slope,
    )  # fmt: skip


# TorchScript compiles these in their place.
group_norm.__prepare_scriptable__ = lambda: stock.group_norm  # type: ignore[attr-defined]
batch_norm.__prepare_scriptable__ = lambda: stock.batch_norm  # type: ignore[attr-defined]
instance_norm.__prepare_scriptable__ = lambda: stock.instance_norm  # type: ignore[attr-defined]
channel_norm.__prepare_scriptable__ = lambda: stock.channel_norm  # type: ignore[attr-defined]
