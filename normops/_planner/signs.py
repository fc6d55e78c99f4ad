"""The shape of the bit mask that a ReLU behind a residual saves.

A byte has the signs of adjacent values that every tiling keeps in one vector: eight at best, one
on odd planes. The shape tells backward the order and that number, whatever becomes of x's strides:
it is (N, C, bytes) for channels first, and (N · S, bytes) for channels last.
"""

import math

from . import layout
from .spec import ITEMSIZE, Norm, Signature
from .tiling import power_of_two
from .tuning import VECTOR_BYTES

ACTIVATIONS = "relu", "leaky_relu"  # Their derivatives need only the sign.


def signs_for(norm: Norm, x: Signature) -> Signature | None:
    """Describe the bit mask. There is none if x has another order or is tiled across channels."""
    (samples, channels), positions = x.shape[:2], math.prod(x.shape[2:])
    widest, width = VECTOR_BYTES // ITEMSIZE[x.dtype], norm.width(channels)
    if norm.per_position:
        return None
    if layout.is_contiguous(x) and positions > 1:
        return layout.dense([samples, channels, positions // math.gcd(positions, widest)], "uint8")
    if layout.has_layout(x, layout.channels_last(x.shape)):
        bits = math.gcd(channels if width == power_of_two(width) else width, widest)
        return layout.dense([samples * positions, channels // bits], "uint8")
    return None


def order_of(signs: Signature, rank: int) -> layout.Order:
    return tuple(range(rank)) if len(signs.shape) == 3 else (0, *range(2, rank), 1)
