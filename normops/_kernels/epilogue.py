"""What follows the weight and the bias, for every schedule: the residual and the activation.

`_fused/epilogue.py` is the same in stock ops.
"""

import triton
import triton.language as tl

from .activations import activate, backpropagate
from .numeric import upcast_tile
from .signs import store_signs, unpack_signs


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
    return activate(z, slope, ptr.out.dtype.element_ty.primitive_bitwidth == 16, cfg)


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
