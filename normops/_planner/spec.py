"""A spec says what a call is to compute, and from which of the op's arguments."""

import math
from typing import Any, NamedTuple

from .._kernels.arguments import Scalars, Tensors

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}  # of the dtypes that we take

# A slot numbers a value during a call: first the op's arguments, then what the plan allocates.
ABSENT = -1

Strides = tuple[int, ...]


def accumulation_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


class Signature(NamedTuple):
    """All about a tensor that a plan or a compiled kernel depends on."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: str
    device: Any = None
    aligned: bool | None = True  # to 16 bytes; None if the tensor has no memory
    slot: int = ABSENT


Maybe = Signature | None  # of an optional tensor


# The letter in `Norm.saves` that has forward copy each vector.
COPIES = {"weight": "w", "bias": "b", "shift": "h", "prelu": "p"}


class Scalar(NamedTuple):
    """A float argument. A plan holds its place and not its value, so it serves any value."""

    slot: int


class Norm(NamedTuple):
    """Which values share statistics, where those come from, and what follows."""

    name: str
    groups: int | None = None  # None: each channel on its own
    pooled: bool = False  # statistics span the batch
    source: str = "input"  # or "running" (frozen), or "given" (by other ranks)
    activation: str | None = None
    per_sample: bool = False  # weight and bias are (N, C)
    form: str = "centred"  # see `MathConfig`
    saves: str = "x"  # see `_fused/schemas.py`

    @staticmethod
    def of(name: str, groups: int, training: bool, activation: str | None = None) -> "Norm":
        """A channel norm's name may end in its form, as in "channel_norm.rms"."""
        if name.startswith("channel_norm"):
            name, _, form = name.partition(".")
            return Norm(name, 1, activation=activation, form=form or "centred")
        if name == "group_norm":
            return Norm(name, groups, activation=activation)
        # With frozen statistics, InstanceNorm is BatchNorm.
        pooled = name == "batch_norm" or not training
        return Norm(name, None, pooled, "input" if training else "running", activation)

    @property
    def full_name(self) -> str:
        return self.name if self.form == "centred" else f"{self.name}.{self.form}"

    @property
    def per_position(self) -> bool:
        return self.name == "channel_norm"

    def sets(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of stock's mean and rstd."""
        if self.per_position:
            return shape[0], math.prod(shape[2:])
        return (shape[1],) if self.pooled else (shape[0], self.groups or shape[1])


class Derivative(NamedTuple):
    """An autograd node, as data. Its backward calls

        op(gradient of the first result, *saved, *scalars, *constants, *needs_input_grad)

    which returns a gradient for each input. A spec names the values, and a plan gives their slots.
    """

    op: Any
    inputs: tuple[Any, ...]
    saved: tuple[Any, ...]
    scalars: tuple[Any, ...]
    constants: tuple[Any, ...]
    # Pairs of a saved copy and its input. In a second derivative, the copy stands for the input.
    copies: tuple[tuple[Any, ...], ...] = ()


class Spec(NamedTuple):
    norm: Norm
    direction: str  # "forward" or "backward"
    inputs: Tensors  # a Signature for each tensor that is there
    outputs: Tensors  # and for each that is to be made
    # The op's results: a field of `Tensors`, the Signature of a tensor to leave unwritten, or None.
    returns: tuple[str | Signature | None, ...]
    scalars: Scalars = Scalars()
    # How mean and rstd are stored. "rounded": two tensors, as stock has them. "packed": one stack,
    # with the mean's rounding error. "shared": two tensors, of a batch that other ranks hold too.
    statistics: str = "rounded"
    running: str | None = (
        None  # "update" the inputs of that name, or "store" the batch's as outputs
    )
    bumps_versions: bool = False  # of the running statistics that it updates
    # Update them only once backward's tensors are saved. A checkpoint's second pass may stop there.
    updates_last: bool = False
    derivative: Derivative | None = None  # None where the op has a derivative of its own
    # A memory format to copy the first argument to beforehand, where autograd sees it, so that
    # backward finds the copy and need not repeat it. `inputs.x` describes the copy.
    relayout: str | None = None
    from_output: bool = False  # backward: `inputs.residual` is y, which has the sign of z
    spared_by: str | None = None  # the option that would spare its copies
