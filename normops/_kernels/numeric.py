"""Precision: values are widened as they are loaded and rounded once, as they are stored."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(value, V: tl.constexpr):
    return tl.cast(value, tl.float64 if V.double else tl.float32)


@triton.jit
def unpack(tile, V: tl.constexpr):
    """`widen` for a tile: two instructions for a pair of bf16, where the compiler's has three."""
    if V.nvidia and tile.dtype == tl.bfloat16 and V.vector > 1:
        tile = tl.inline_asm_elementwise(
            "{ .reg .b32 two; mov.b32 two, $2; shl.b32 $0, two, 16; and.b32 $1, two, -65536; }",
            "=r,=r,r", [tile], tl.float32, is_pure=True, pack=2,
        )  # fmt: skip
    return widen(tile, V)


@triton.jit
def constant(value, V: tl.constexpr):
    """A float argument in the accumulation type. The interpreter passes it as a Python float."""
    return tl.full((), value, tl.float64 if V.double else tl.float32)


@triton.jit
def narrow(value, pointer):
    """Round to nearest even in the type that `pointer` points to."""
    dtype: tl.constexpr = pointer.dtype.element_ty
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = value.to(dtype)
    return rounded


@triton.jit
def read(pointer, index, mask, default: tl.constexpr, V: tl.constexpr):
    """Load a small tensor, which is all `default` if it is absent."""
    if pointer is None:
        value = tl.full(index.shape, default, tl.float32)
    else:
        value = tl.load(pointer + index, mask, other=default)
    return widen(value, V)


@triton.jit
def write(pointer, index, value, mask):
    """Store a small tensor, if it is wanted."""
    if pointer is not None:
        tl.store(pointer + index, narrow(value, pointer), mask)


@triton.jit
def blend(pointer, index, value, mask, momentum, V: tl.constexpr):
    """Move a running statistic towards `value`."""
    if V.overwrite:
        write(pointer, index, value, mask)
    else:
        old = read(pointer, index, mask, 0.0, V)
        # Threads may hold copies of a value that only one of them stores.
        tl.debug_barrier()
        write(pointer, index, (1 - momentum) * old + momentum * value, mask)


@triton.jit
def inverse_root(value, x):
    """The hardware's is off by up to two last places, which only 16-bit `x` can afford."""
    if value.dtype == tl.float64:
        root = 1 / tl.sqrt(value)
    elif x is not None and x.dtype.element_ty.primitive_bitwidth == 16:
        root = tl.rsqrt(value)
    else:
        root = tl.div_rn(1.0, tl.sqrt_rn(value))
    return root


@triton.jit
def pin(quotient):
    """The same value at every use. An fp32 division ends in a product, which ptxas may fuse into
    some uses, unrounded, and not into others. Clearing the last bit stops that.
    """
    if quotient.dtype == tl.float32:
        quotient = (quotient.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)
    return quotient


@triton.jit
def divide(value, divisor, reciprocal):
    """Quotient and remainder. `//` would delay the first load by some hundred cycles."""
    wide = value.to(tl.uint32).to(tl.int64)
    quotient = (wide * (reciprocal >> 32) + (wide * (reciprocal & 0xFFFFFFFF) >> 32)) >> 30
    return quotient.to(tl.int32), value - quotient.to(tl.int32) * divisor


@triton.jit
def add_compensated(total, lost, value):
    """Kahan's sum, whose error does not grow with the number of values. An inf stays an inf."""
    value += lost
    larger = total + value
    lost = value - (larger - total)
    return larger, tl.where(lost == lost, lost, 0.0)


@triton.jit
def sum_pair(first, second, axis: tl.constexpr):
    """Two sums for the barriers of one."""
    return tl.split(tl.sum(tl.join(first, second), axis))
