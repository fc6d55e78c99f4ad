"""A spec says what a call is to compute, and from which of the op's arguments."""

import math
from typing import Any, Literal, NamedTuple

from .._kernels.arguments import Form, Scalars, Source
from .._operands import Saves, Tensors

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}  # of the supported dtypes

# A slot numbers a value during a call. The op's arguments come first, and then the allocations.
ABSENT = -1

Strides = tuple[int, ...]


def accumulation_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


class Signature(NamedTuple):
    """The facts about a tensor that a plan or a compiled kernel depends on."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: str
    device: Any = None
    aligned: bool | None = True  # to 16 bytes; None if the tensor has no memory
    slot: int = ABSENT


Maybe = Signature | None  # the signature of an optional tensor


class Scalar(NamedTuple):
    """A float argument. A plan holds its slot and not its value, so one plan serves any value."""

    slot: int


class Norm(NamedTuple):
    """The options of a norm. Our ops take each field as an argument of the same name."""

    name: str
    groups: int = 0  # of a GroupNorm
    source: Source = "input"
    form: Form = "centred"
    activation: str | None = None
    dtype: str | None = None  # of y; None is x's
    saves: int = int(Saves.X)
    per_sample: bool = False  # Weight and bias are (N, C).

    @property
    def pooled(self) -> bool:
        """Whether the statistics span the batch. With frozen ones, InstanceNorm is BatchNorm."""
        return self.name in ("batch_norm", "sync_batch_norm") or self.source == "running"

    @property
    def per_position(self) -> bool:
        return self.name == "channel_norm"

    def width(self, channels: int) -> int:
        """Return how many channels share a mean."""
        return channels if self.per_position else channels // (self.groups or channels)

    def sets(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of stock's mean and rstd."""
        if self.per_position:
            return shape[0], math.prod(shape[2:])
        return (shape[1],) if self.pooled else (shape[0], self.groups or shape[1])


def source_of(training: bool) -> Source:
    return "input" if training else "running"


class Derivative(NamedTuple):
    """An autograd node, as data. Its backward calls

        op(gradient of the result, *saved, *scalars, *constants, wanted)

    which returns a gradient for each input. `wanted` has a bit for each input that needs one.
    A node without an op is a sum's: each input gets the gradient times the one scalar.
    In a spec the fields hold names of `Tensors`, and in a plan they hold slots.
    """

    op: Any
    result: Any
    inputs: tuple[Any, ...]
    saved: tuple[Any, ...]
    scalars: tuple[Any, ...]
    constants: tuple[Any, ...]
    # Each pairs a saved copy with its input. A second derivative passes from one to the other.
    copies: tuple[Any, ...] = ()


class Spec(NamedTuple):
    norm: Norm
    direction: Literal["forward", "backward"]
    inputs: Tensors  # a Signature for each tensor that the op is given
    outputs: Tensors  # a Signature for each tensor that the plan makes
    # Each of the op's results is a field of `Tensors`, a tensor to leave unwritten, or None.
    returns: tuple[str | Signature | None, ...]
    scalars: Scalars = Scalars()
    # "rounded" statistics are two tensors, as stock has them. "packed" ones are one stack, which
    # includes the mean's rounding error. "shared" ones belong to a batch that other ranks hold too.
    statistics: Literal["rounded", "packed", "shared"] = "rounded"
    # "update" blends into the running statistics. "store" returns this batch's in new tensors.
    running: Literal["update", "store"] | None = None
    bumps_versions: bool = False  # of the running statistics
    # The update waits until backward's tensors are saved, where a checkpoint's second pass may end.
    updates_last: bool = False
    derivatives: tuple[Derivative, ...] = ()  # It has none if the op has a derivative of its own.
    # The executor first copies x to this memory format, in view of autograd, so that backward
    # finds the copy and need not repeat it. `inputs.x` describes the copy.
    relayout: str | None = None
    untracked: Any = None  # If it is set, this spec serves the calls that autograd does not record.
    backward: Any = None  # a function that foresees the backward call's spec from this one
    from_output: bool = False  # Backward gets y as `inputs.residual`, and reads only its sign.
    spared_by: str | None = None  # the option that would spare the call's copies

    @property
    def name(self) -> str:
        return self.norm.name
