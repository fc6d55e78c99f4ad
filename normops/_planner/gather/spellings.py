"""The ops that a recipe may call, on lazy tensors. Each has the signature of torch's op."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._kernels.gather_arguments import Activation, RowNorm
from .lazy import Lazy, cat, listed
from .pieces import Term, Unmappable

MAX_CHANNELS = 8192  # The registers hold no more of one position's values.

SPELLINGS: dict[str, Callable[..., Any]] = {
    "cat": cat,
    **{name: getattr(Lazy, name) for name in ("reshape", "permute", "expand", "repeat_interleave")},
}
# These are the same for a Tensor and a lazy one.
FORMULAS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")
}


def spelling(function: Any) -> Any:
    return SPELLINGS.setdefault(function.__name__, function)


def formula(function: Any) -> Any:
    return FORMULAS.setdefault(function.__name__, function)


# Views


@formula
def index(x: Any, *indices: Any) -> Any:
    return x[indices[0] if isinstance(x, list | tuple) else indices]


@spelling
def flatten(x: Lazy, start_dim: int = 0, end_dim: int = -1) -> Lazy:
    start, end = start_dim % len(x.shape), end_dim % len(x.shape) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


@spelling
def unflatten(x: Lazy, dim: int, sizes: Sequence[int]) -> Lazy:
    dim %= len(x.shape)
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


@spelling
def unsqueeze(x: Lazy, dim: int) -> Lazy:
    dim %= len(x.shape) + 1
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:])


@spelling
def squeeze(x: Lazy, dim: Any = None) -> Lazy:
    rank = len(x.shape)
    dims = range(rank) if dim is None else [d % rank for d in listed([dim])]
    return x.reshape([size for d, size in enumerate(x.shape) if size != 1 or d not in dims])


@spelling
def transpose(x: Lazy, dim0: int, dim1: int) -> Lazy:
    order = list(range(len(x.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


@spelling
def movedim(x: Lazy, source: Any, destination: Any) -> Lazy:
    # An array without values shows the new order in its shape.
    return x.permute(np.moveaxis(np.empty(range(len(x.shape))), source, destination).shape)


@spelling
def narrow(x: Lazy, dim: int, start: int, length: int) -> Lazy:
    return x.take(dim, np.arange(x.shape[dim])[start:][:length])


@spelling
def select(x: Lazy, dim: int, index: int) -> Lazy:
    return squeeze(narrow(x, dim, index, 1), dim)


@spelling
def split(x: Lazy, split_size: Any, dim: int = 0) -> list[Lazy]:
    size = x.shape[dim]
    ends = (
        range(split_size, size, split_size)
        if type(split_size) is int
        else np.cumsum(split_size)[:-1]
    )
    return [x.take(dim, part) for part in np.split(np.arange(size), ends)]


@spelling
def chunk(x: Lazy, chunks: int, dim: int = 0) -> list[Lazy]:
    return split(x, -(-x.shape[dim] // chunks), dim)


@spelling
def unbind(x: Lazy, dim: int = 0) -> list[Lazy]:
    return [squeeze(part, dim) for part in split(x, 1, dim)]


# Copies


@spelling
def stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return cat([unsqueeze(each, dim) for each in tensors], dim)


@spelling
def repeat(x: Lazy, *repeats: Any) -> Lazy:
    x = x.with_rank(len(counts := listed(repeats)))
    for dim, count in enumerate(counts):
        x = x.take(dim, np.tile(np.arange(x.shape[dim]), count))
    return x


@spelling
def tile(x: Lazy, *dims: Any) -> Lazy:
    return repeat(x, [1] * (len(x.shape) - len(counts := listed(dims))) + counts)


@spelling
def flip(x: Lazy, *dims: Any) -> Lazy:
    for dim in listed(dims):
        x = x.take(dim, np.arange(x.shape[dim])[::-1])
    return x


@spelling
def pixel_shuffle(x: Lazy, upscale_factor: int) -> Lazy:
    (*batch, _, height, width), r = x.shape, upscale_factor
    x = movedim(x.reshape(*batch, -1, r, r, height, width), (-4, -3), (-3, -1))
    return x.reshape(*batch, -1, height * r, width * r)


@spelling
def pixel_unshuffle(x: Lazy, downscale_factor: int) -> Lazy:
    (*batch, channels, height, width), r = x.shape, downscale_factor
    x = movedim(x.reshape(*batch, channels, height // r, r, width // r, r), (-3, -1), (-4, -3))
    return x.reshape(*batch, -1, height // r, width // r)


@spelling
def pad(x: Lazy, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Lazy:
    for place, amounts in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim, size = -1 - place, x.shape[-1 - place]
        before, after = (max(amount, 0) for amount in amounts)
        if mode != "constant":
            kind: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
            x = x.take(dim, np.pad(np.arange(size), (before, after), kind))
        elif before or after:
            fill = 0.0 if value is None else value
            edges = [Lazy.full(x.resized(dim, amount), fill) for amount in (before, after)]
            x = cat([edges[0], x, edges[1]], dim)
        if min(amounts) < 0:
            x = narrow(x, dim, before - amounts[0], size + sum(amounts))
    return x


@spelling
def interpolate(x: Lazy, size: Any, scale_factor: Any, mode: str) -> Lazy:
    """The mode is "nearest" or "nearest-exact"."""
    given = np.broadcast_to(scale_factor if size is None else size, len(x.shape) - 2).tolist()
    for dim, wanted in enumerate(given, 2):
        old = x.shape[dim]
        new = math.floor(old * wanted) if size is None else wanted
        places = np.arange(new) + 0.5 * (mode == "nearest-exact")
        exact = np.floor(places * old / new)
        # Stock's kernels round the ratio in different ways, so we act only where that cannot show.
        scale = 1 / wanted if size is None else old / new
        for kind in ("float32", "float64"):
            if not np.array_equal(np.floor(np.multiply(places, scale, dtype=kind)), exact):
                raise Unmappable
        x = x.take(dim, exact)
    return x


@spelling
def zeros_like(x: Lazy) -> Lazy:
    return Lazy.full(x.shape, 0.0)


@spelling
def cast(x: Lazy, dtype: str | None = None) -> Lazy:
    """Without a dtype this is a clone, a change of layout or a cast that loses nothing."""
    return x.apply("round", dtype) if dtype else x


# Arithmetic


@spelling
def sigmoid(x: Lazy) -> Lazy:
    return x.apply("sigmoid")


@spelling
def activate(x: Lazy, activation: str, negative_slope: float) -> Lazy:
    return x.apply("activate", Activation(activation, negative_slope))


@spelling
def normalize_channels(x: Lazy, form: Any, eps: float) -> Lazy:
    if x.shape[1] > MAX_CHANNELS:
        raise Unmappable
    term = Term("norm", (), RowNorm(form, eps, x.shape[1]))
    strides = [int(dim == 1) for dim in range(len(x.shape))]
    return Lazy(x.shape, (piece.wrapped(term, strides) for piece in x.pieces))


def _by_channel(vector: Any, x: Any) -> Any:
    return vector.reshape(-1, x.shape[1], *[1] * (len(x.shape) - 2))


@formula
def affine(z: Any, weight: Any, bias: Any, factor: float = 1.0) -> Any:
    z = z * (factor if weight is None else _by_channel(weight, z) * factor)
    return z if bias is None else z + _by_channel(bias, z)


@formula
def normalize(x: Any, statistics: Any, shift: Any) -> Any:
    """Normalize x + shift by a stack of each set's mean, the mean's rounding error, and rstd."""
    by_set = statistics.reshape(3, -1, statistics.shape[-1])
    by_channel = by_set.repeat_interleave(x.shape[1] // statistics.shape[-1], 2)
    mean, error, rstd = (_by_channel(by_channel[row], x) for row in range(3))
    return (affine(x, None, shift) - mean - error) * rstd


@formula
def normalize_frozen(x: Any, mean: Any, variance: Any, eps: float) -> Any:
    return (x - _by_channel(mean, x)) * (_by_channel(variance, x) + eps).rsqrt()
