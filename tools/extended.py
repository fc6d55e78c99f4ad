"""A norm and its gradients in NumPy's long double, to judge fp64 results by.

The usual reference is fp64 itself, so there its own rounding is as large as what is being measured.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def _sigmoid(z: Any) -> Any:
    return 1 / (1 + np.exp(-z))


def _gelu_gate(z: Any) -> tuple[Any, Any]:
    z = z.clip(-10, 10)
    density = np.exp(-z * z / 2) / np.sqrt(8 * np.arctan(np.longdouble(1)))
    term = total = z
    for odd in range(3, 600, 2):  # the series of Φ, whose terms all have one sign
        term = term * z * z / odd
        total = total + term
    return 0.5 + density * total, density


def _gate(z: Any, activation: str | None, negative_slope: float) -> tuple[Any, Any]:
    """g and its derivative, where the activation is z·g(z)."""
    if activation == "silu":
        return _sigmoid(z), _sigmoid(z) * _sigmoid(-z)
    if activation == "gelu":
        return _gelu_gate(z)
    if activation == "mish":
        softplus = np.logaddexp(0, z)
        return np.tanh(softplus), _sigmoid(z) / np.cosh(softplus) ** 2
    if activation == "hardswish":
        return (z + 3).clip(0, 6) / 6, (abs(z) < 3) / np.longdouble(6)
    if activation == "relu6":
        capped = np.maximum(z, 6)
        return (z > 0) * 6 / capped, (z > 6) * -6 / capped**2
    return np.where(z > 0, 1, {None: 1, "relu": 0, "leaky_relu": negative_slope}[activation]), 0


def results(
    trial: Any, tensors: dict[str, Tensor], negative_slope: float, factor: float
) -> dict[str, Tensor]:
    """y and every gradient for a `Trial`, rounded once to fp64."""
    t = {name: v.detach().cpu().numpy().astype(np.longdouble) for name, v in tensors.items()}
    samples, channels = trial.shape[:2]
    x, dy = (t[name].reshape(samples, channels, -1) for name in ("x", "dy"))
    if trial.skip:  # The total is rounded to fp64, step by step.
        total = sum(tensors[name].detach() for name in ("x", "skip", "shift") if name in t) * factor
        x = total.cpu().numpy().astype(np.longdouble).reshape(x.shape)  # type: ignore[union-attr]
    elif "shift" in t:
        x = x + t["shift"].reshape(-1, channels, 1)

    def mean(values: Any) -> Any:
        if trial.op in ("channel", "rms"):
            return values.mean(1, keepdims=True)
        sets = values.reshape(samples, trial.groups or channels, -1)
        means = sets.mean((0, 2) if trial.op == "batch" else 2, keepdims=True)
        return np.broadcast_to(means, sets.shape).reshape(x.shape)

    def vector(name: str, default: float = 0) -> Any:
        return t[name][..., None] if name in t else default

    centres = trial.op != "rms"
    centred = x - centres * (mean(x) if trial.training else vector("running_mean"))
    variance = mean(centred**2) if trial.training else vector("running_var")
    rstd, weight = 1 / np.sqrt(variance + trial.eps), vector("weight", 1)
    standard = centred * rstd
    unscaled = standard * weight + vector("bias")
    z = unscaled * (scale := t["scale"].reshape(x.shape) if trial.scaled else 1)
    z += t["residual"].reshape(x.shape) if "residual" in t else 0
    gate, slope = _gate(z, trial.activation, vector("prelu", negative_slope))
    dresidual = dy * (gate + z * slope)
    dz = dresidual * scale
    dx = dz * weight
    if trial.training:
        dx = dx - centres * mean(dx) - standard * mean(dx * standard)

    dx = dx * rstd * (factor if trial.skip else 1)
    full = {
        "y": z * gate,
        "dx": dx,
        "dskip": dx,
        "dresidual": dresidual,
        "dscale": dresidual * unscaled,
    }
    found = {name: values.reshape(trial.shape) for name, values in full.items()}
    axes = 2 if trial.parameters == "per_sample" else (0, 2)
    found |= {"dweight": (dz * standard).sum(axes), "dbias": dz.sum(axes)}
    found["dprelu"] = (dy * z * (z <= 0)).sum((0, 2))
    device = tensors["x"].device
    return {name: torch.tensor(v.astype(np.float64), device=device) for name, v in found.items()}
