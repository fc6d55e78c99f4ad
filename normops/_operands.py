"""The tensors that a fused norm takes. It computes

    activation((norm(x + shift) · weight + bias) · scale + residual)

With a skip or a `sum_shift`, it first rounds and writes out the *total* that then stands for x:

    total = (x + skip + sum_shift) · factor

The ops' schemas, the kernel's pointers, the checks of arguments, what backward saves and the
gradients that it returns are all derived from the table here.
"""

import collections
import enum
from typing import TYPE_CHECKING, Any, NamedTuple


class Shape(enum.Enum):
    FULL = "x's"
    AFFINE = "(C,), or (N, C) in a norm whose samples have statistics of their own"
    CHANNELS = "(C,)"
    BROADCAST = "(1, C, 1, ...), or (N, C, 1, ...) in such a norm"
    POSITIONS = "x's, with one channel"


class Dtype(enum.Enum):
    """The accumulation type is fp64 for fp64, and fp32 for every other float."""

    X_OR_WIDER = "x's dtype, or its accumulation type"
    SAME_ACCUMULATION = "any float with x's accumulation type"
    ANY = "any float"
    BOOL = "bool"


class Saved(enum.Enum):
    NEVER = "backward does not read it"
    ALWAYS = "backward reads it"
    ON_REQUEST = "the caller says whether backward reads it"
    TO_RECOMPUTE = "backward reads it only to recompute the activation's input"


class Operand(NamedTuple):
    name: str
    shape: Shape
    dtype: Dtype
    saved: Saved
    gradient: str | None  # the field of `Tensors` that backward writes it to

    @property
    def copy(self) -> str | None:
        """Name the field for forward's copy of a vector, which backward can read in its place."""
        is_vector = self.shape not in (Shape.FULL, Shape.POSITIONS)
        is_copyable = is_vector and self.saved is not Saved.NEVER
        return f"{self.name}_copy" if is_copyable else None


# The first six and the last are those of `functional`. Only rewritten graphs have the others.
OPERANDS = (
    Operand("x", Shape.FULL, Dtype.ANY, Saved.ON_REQUEST, "out"),
    Operand("weight", Shape.AFFINE, Dtype.SAME_ACCUMULATION, Saved.ALWAYS, "dweight"),
    Operand("bias", Shape.AFFINE, Dtype.SAME_ACCUMULATION, Saved.TO_RECOMPUTE, "dbias"),
    Operand("running_mean", Shape.CHANNELS, Dtype.SAME_ACCUMULATION, Saved.NEVER, None),
    Operand("running_var", Shape.CHANNELS, Dtype.SAME_ACCUMULATION, Saved.NEVER, None),
    Operand("residual", Shape.FULL, Dtype.X_OR_WIDER, Saved.TO_RECOMPUTE, "dresidual"),
    # The shift's gradient is dx, which autograd then sums to the shift's shape.
    Operand("shift", Shape.BROADCAST, Dtype.ANY, Saved.ALWAYS, "out"),
    # This gives a leaky ReLU a negative slope for each channel.
    Operand("prelu", Shape.CHANNELS, Dtype.SAME_ACCUMULATION, Saved.ALWAYS, "dprelu"),
    Operand("scale", Shape.FULL, Dtype.X_OR_WIDER, Saved.ALWAYS, "dscale"),
    # These two get their gradients from the total's own autograd node.
    Operand("skip", Shape.FULL, Dtype.X_OR_WIDER, Saved.NEVER, None),
    Operand("sum_shift", Shape.BROADCAST, Dtype.ANY, Saved.NEVER, None),
    # Where this is false, x counts for nothing, and y and the gradients are zero.
    Operand("mask", Shape.POSITIONS, Dtype.BOOL, Saved.ALWAYS, None),
)
NAMES = tuple(each.name for each in OPERANDS)
DIFFERENTIABLE = tuple(each for each in OPERANDS if each.gradient)
SUMMANDS = "x", "skip", "sum_shift"
COPYABLE = tuple(each for each in OPERANDS if each.copy)

# A kernel also reads or writes these tensors, which are no operands.
INTERNAL = (
    "dy",
    "out",  # y in forward, and dx in backward
    "total",
    "x_copy",  # x in channels first, for backward
    "mean",  # With packed statistics, this holds rstd too.
    "rstd",
    "signs",  # one bit for each value of the activation's input, in x's memory order
    "rank_mean", "rank_rstd", "sum_dy", "sum_dy_xmu", "counts",  # SyncBatchNorm exchanges these.
    "moments", "merged", "dmoments",  # Tiles and other ranks exchange these.
    "message",  # A fused SyncBatchNorm exchanges this, in the format of stock's collectives.
    "scratch", "counters",
)  # fmt: skip
FIELDS = tuple(
    dict.fromkeys(
        [*NAMES, *INTERNAL, *(o.gradient for o in DIFFERENTIABLE), *(o.copy for o in COPYABLE)]
    )
)
# These fields have x's shape. Where their layouts tie, the first one's wins.
_FULL = [(each.name, each.gradient) for each in OPERANDS[1:] if each.shape is Shape.FULL]
FULL_SIZE = "out", "total", "x", "dy", *(n for pair in _FULL for n in pair if n), "x_copy"

# A `Tensors` holds real tensors, their signatures or graph nodes. A field that is None is absent,
# and a kernel is compiled without the code for it.
if TYPE_CHECKING:
    Tensors = Any
else:
    Tensors = collections.namedtuple("Tensors", FIELDS, defaults=[None] * len(FIELDS))


def present(fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields._asdict().items() if value is not None}


class Saves(enum.IntFlag):
    """The large tensors that forward keeps for backward. The higher bits are `copy_bit`'s."""

    X = 1  # Frozen statistics with a constant weight can do without x.
    # Where the sign of the activation's input is enough, one of these spares recomputing it.
    Y = 2
    SIGNS = 4  # Forward ignores this if x's layout allows no bit mask.


def copy_bit(name: str) -> int:
    """Return the bit of `Saves` that makes backward read this vector from a copy."""
    return int(max(Saves)) << 1 + [each.name for each in COPYABLE].index(name)
