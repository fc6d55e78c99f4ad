"""Precision: values are upcast as they are loaded and rounded once, as they are stored."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def upcast(value, cfg: tl.constexpr):
    return tl.cast(value, tl.float64 if cfg.math.fp64 else tl.float32)


@triton.jit
def widen_pairs(tile):
    """Upcast bf16 in two instructions of PTX for each pair, where the compiler takes three."""
    if tile.dtype == tl.bfloat16:
        tile = tl.inline_asm_elementwise(
            "{ .reg .b32 two; mov.b32 two, $2; shl.b32 $0, two, 16; and.b32 $1, two, -65536; }",
            "=r,=r,r", [tile], tl.float32, is_pure=True, pack=2,
        )  # fmt: skip
    return tile


@triton.jit
def upcast_tile(tile, cfg: tl.constexpr):
    if cfg.launch.nvidia and cfg.tile.vector > 1:
        tile = widen_pairs(tile)
    return upcast(tile, cfg)


@triton.jit
def constant(value, cfg: tl.constexpr):
    """Give a float argument the accumulation type. The interpreter passes it as a Python float."""
    return tl.full((), value, tl.float64 if cfg.math.fp64 else tl.float32)


@triton.jit
def downcast(value, pointer):
    """Round to nearest even in the type that `pointer` points to."""
    return round_to(value, pointer.dtype.element_ty)


@triton.jit
def round_to(value, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates.
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = value.to(dtype)
    return rounded


@triton.jit
def load_vector(pointer, index, mask, default: tl.constexpr, cfg: tl.constexpr):
    """Load a small tensor, which is all `default` if it is absent."""
    if pointer is None:
        value = tl.full(index.shape, default, tl.float32)
    else:
        value = tl.load(pointer + index, mask, other=default)
    return upcast(value, cfg)


@triton.jit
def store_vector(pointer, index, value, mask):
    """Store a small tensor, if it is wanted."""
    if pointer is not None:
        tl.store(pointer + index, downcast(value, pointer), mask)


@triton.jit
def load_running(ptr, index, mask, cfg: tl.constexpr):
    """Load the running mean and variance.

    A job asks early, so that they are there for the update.
    """
    mean = load_vector(ptr.running_mean, index, mask, 0.0, cfg)
    return mean, load_vector(ptr.running_var, index, mask, 0.0, cfg)


@triton.jit
def update_running(ptr, index, old, mean, variance, mask, momentum, cfg: tl.constexpr):
    """Move the running statistics from `old` towards these."""
    if not cfg.math.overwrite:
        mean = (1 - momentum) * old[0] + momentum * mean
        variance = (1 - momentum) * old[1] + momentum * variance
        # Threads may hold copies of a value that only one of them stores.
        tl.debug_barrier()
    store_vector(ptr.running_mean, index, mean, mask)
    store_vector(ptr.running_var, index, variance, mask)


@triton.jit
def rsqrt(value, x):
    """The hardware's rsqrt is off by up to 2 ulp, which is only good enough for 16-bit `x`."""
    if value.dtype == tl.float64:
        root = 1 / tl.sqrt(value)
    elif x is not None and x.dtype.element_ty.primitive_bitwidth == 16:
        root = tl.rsqrt(value)
    else:
        root = tl.div_rn(1.0, tl.sqrt_rn(value))
    return root


@triton.jit
def prevent_fma(product):
    """Give a product the same value at every use.

    The compiler may fuse a product, or an fp32 division, into some uses without rounding it.
    Clearing the last bit stops that.
    """
    BITS: tl.constexpr = tl.int64 if product.dtype == tl.float64 else tl.int32
    return (product.to(BITS, bitcast=True) & -2).to(product.dtype, bitcast=True)


@triton.jit
def fast_divmod(value, divisor, reciprocal):
    """Divide by multiplying. `//` would delay the first load by some hundred cycles."""
    wide = value.to(tl.uint32).to(tl.int64)
    quotient = (wide * (reciprocal >> 32) + (wide * (reciprocal & 0xFFFFFFFF) >> 32)) >> 30
    return quotient.to(tl.int32), value - quotient.to(tl.int32) * divisor


@triton.jit
def two_sum(first, second):
    """Return the rounded sum, and exactly what the rounding lost. This is Knuth's algorithm."""
    total = first + second
    share = total - first
    return total, (first - (total - share)) + (second - share)


@triton.jit
def add_compensated(total, lost, value):
    """Add to Kahan's sum, whose error does not grow with the number of values.

    An inf stays an inf.
    """
    value += lost
    larger = total + value
    lost = value - (larger - total)
    return larger, tl.where(lost == lost, lost, 0.0)


@triton.jit
def sum_pair(first, second, axis: tl.constexpr):
    """Sum two tiles at once, so that they share their barriers."""
    return tl.split(tl.sum(tl.join(first, second), axis))
