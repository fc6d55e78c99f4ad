"""The bit mask of a ReLU behind a residual, which backward reads in place of that residual."""

import triton
import triton.language as tl

from .tiles import every


@triton.jit
def byte_pointers(ptr, origin, offsets, cfg: tl.constexpr):
    LOG: tl.constexpr = cfg.math.sign_bits.bit_length() - 1
    return ptr.signs + (origin >> LOG) + (every(cfg.math.sign_bits, offsets) >> LOG)


@triton.jit
def store_signs(z, ptr, origin, offsets, mask, cfg: tl.constexpr):
    BITS: tl.constexpr = cfg.math.sign_bits
    # A NaN goes to the side where the activation's derivative has it.
    above = ~(z <= 0) if cfg.math.activation == "relu" else z > 0
    bits = tl.where(above.reshape(z.numel // BITS, BITS), 1 << tl.arange(0, BITS)[None, :], 0)
    packed = tl.sum(bits, 1).to(tl.uint8)
    tl.store(byte_pointers(ptr, origin, offsets, cfg), packed, every(BITS, mask))


@triton.jit
def load_signs(ptr, origin, offsets, mask, cfg: tl.constexpr):
    pointers = byte_pointers(ptr, origin, offsets, cfg)
    return tl.load(pointers, every(cfg.math.sign_bits, mask), other=0)


@triton.jit
def unpack_signs(packed, like, cfg: tl.constexpr):
    """Return values that have z's signs."""
    bits = packed.to(tl.int32)[:, None] & (1 << tl.arange(0, cfg.math.sign_bits)[None, :])
    return tl.where(bits != 0, 1, -1).reshape(like.shape)
