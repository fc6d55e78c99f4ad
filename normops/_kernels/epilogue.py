"""What surrounds the norm in every schedule: the total, the scale, the residual, the activation.

`_fused/epilogue.py` is the same in stock ops.
"""

import triton
import triton.language as tl

from .activations import activate, backpropagate
from .numeric import downcast, upcast_tile
from .signs import store_signs, unpack_signs


@triton.jit
def total_of(x, skip, shift, factor, ptr, cfg: tl.constexpr):
    """Round the sum as it is stored, since backward and its other readers will see that."""
    total = upcast_tile(x, cfg)
    if ptr.skip is not None:
        total += upcast_tile(skip, cfg)
    if ptr.sum_shift is not None:
        total += shift
    return downcast(total * factor, ptr.total)


@triton.jit
def with_scale(z, scale, ptr, cfg: tl.constexpr):
    if ptr.scale is not None:
        z *= upcast_tile(scale, cfg)
    return z


@triton.jit
def with_residual(z, residual, ptr, cfg: tl.constexpr):
    if ptr.residual is not None:
        z += upcast_tile(residual, cfg)
    return z


@triton.jit
def epilogue(z, residual, slope, ptr, origin, offsets, mask, cfg: tl.constexpr):
    """Return y, and store the bit mask if there is one, at the tile's place."""
    z = with_residual(z, residual, ptr, cfg)
    if ptr.signs is not None:
        store_signs(z, ptr, origin, offsets, mask, cfg)
    COARSE: tl.constexpr = ptr.out.dtype.element_ty.primitive_bitwidth == 16
    NAME: tl.constexpr = cfg.math.activation
    return activate(z, NAME, slope, COARSE and cfg.launch.nvidia)


@triton.jit
def epilogue_gradient(dy, z, saved, slope, ptr, cfg: tl.constexpr):
    """Return the gradient of the activation's input, and that input.

    `saved` is a tile of the residual, of y or of the bit mask. The last two give only z's sign.
    """
    if cfg.math.from_output:
        z = upcast_tile(saved, cfg)
    elif ptr.signs is not None:
        z = unpack_signs(saved, dy, cfg)
    else:
        z = with_residual(z, saved, ptr, cfg)
    return backpropagate(dy, z, slope, ptr.dy.dtype.element_ty.primitive_bitwidth == 16, cfg), z
