"""Activations and their derivatives. NaN and the kinks are treated as in PyTorch."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(z, fast: tl.constexpr):
    """`fast` needs an NVIDIA GPU."""
    if fast:
        # This saves four instructions of a division, and is as good once rounded to 16 bits.
        value = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + tl.exp2(z * -1.4426950408889634)],
            tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        value = 1 / (1 + tl.exp(-z))
    return value


@triton.jit
def normal_cdf(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def clamp(z, low: tl.constexpr, high: tl.constexpr):
    return tl.where(z < low, low, tl.where(z > high, high, z))


@triton.jit
def mish_gate(z):
    """Return tanh(softplus(z)), and z times its derivative.

    Past 20 they are 1 and 0, even in fp64.
    """
    z = tl.where(z > 20, 20.0, z)
    exp = tl.exp(z)
    grown = exp * (exp + 2)
    inverse = 1 / (grown + 2)
    return grown * inverse, z * (4 * exp * inverse) * ((exp + 1) * inverse)


@triton.jit
def activate(z, name: tl.constexpr, negative_slope, fast: tl.constexpr):
    if name == "silu":
        z *= sigmoid(z, fast)
    elif name == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif name == "relu6":
        z = clamp(z, 0.0, 6.0)
    elif name == "leaky_relu":
        z = tl.where(z > 0, z, z * negative_slope)
    elif name == "gelu":
        z *= normal_cdf(z)
    elif name == "hardswish":
        z *= clamp(z + 3, 0.0, 6.0) / 6
    elif name == "mish":
        z *= mish_gate(z)[0]
    else:
        tl.static_assert(name is None, "unknown activation")
    return z


@triton.jit
def backpropagate(dy, z, negative_slope, coarse: tl.constexpr, cfg: tl.constexpr):
    """Return the gradient of `z`, given that of `activate(z)`."""
    if cfg.math.activation == "silu":
        if coarse:
            gate = sigmoid(z, cfg.launch.nvidia)
            dy *= gate + gate * (z - z * gate)
        else:
            # A subtraction would blur the smaller of the sigmoid and its complement.
            exp = tl.exp(-tl.abs(z))
            small = exp / (1 + exp)
            dy *= tl.where(z < 0, small, 1 - small) + z * small * (1 - small)
    elif cfg.math.activation == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif cfg.math.activation == "relu6":
        dy = tl.where((z <= 0) | (z >= 6), 0.0, dy)
    elif cfg.math.activation == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * negative_slope)
    elif cfg.math.activation == "gelu":
        dy *= normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif cfg.math.activation == "hardswish":
        dy = tl.where(z <= -3, 0.0, tl.where(z < 3, dy * (z / 3 + 0.5), dy))
    elif cfg.math.activation == "mish":
        gate, slope = mish_gate(z)
        dy *= gate + slope
    else:
        tl.static_assert(False, "unknown activation")
    return dy
