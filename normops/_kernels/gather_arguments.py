"""What the gather kernel is called with. The planner fills these in, so this imports no Triton."""

from dataclasses import dataclass
from typing import Any, Literal

from .arguments import Form, LaunchConfig

# Triton specializes on the integers in a tuple. So each goes as a 64-bit multiple of 16, a *word*.
WORD_SHIFT, WORD_BIAS = 4, 2**61

# How an offset depends on a coordinate: not at all, by adding it, by a stride, or by a staircase.
Kind = Literal["none", "unit", "strided", "stairs"]


def word(value: int) -> int:
    return (value << WORD_SHIFT) + WORD_BIAS


def reciprocal_word(divisor: int) -> int:
    """Return the multiplier for `fast_divmod`. It is exact while value · divisor is under 2**58."""
    return -(-(2**62) // (divisor << WORD_SHIFT)) << WORD_SHIFT


@dataclass(frozen=True)
class Activation:
    name: str
    negative_slope: float


@dataclass(frozen=True)
class RowNorm:
    form: Form
    eps: float
    channels: int


@dataclass(frozen=True)
class Access:
    """A load or a store. Its words are an origin, and then those that each axis's kind needs."""

    pointer: int
    origin: int  # the index of its first word
    kinds: tuple[Kind, ...]  # for each axis
    words: tuple[int, ...]  # the index of each axis's first word
    folded: bool  # All accesses but the output's follow the axes' folds.
    transposed: bool  # Neighbours in memory lie along the rows, and not along the lanes.
    vector: int  # values per aligned access
    repeats: int  # This many adjacent lanes share a value, which is loaded once.
    wide: bool  # Offsets inside a tile need 64 bits.


@dataclass(frozen=True)
class Step:
    """A step computes a tile from those of earlier steps, which it knows by their index."""

    op: str
    first: int
    second: int
    option: Any


@dataclass(frozen=True)
class Axis:
    """Its words are its size, that size's reciprocal and, if it has a fold, the fold's three."""

    words: int  # the index of the first
    folded: bool


@dataclass(frozen=True)
class GatherConfig:
    """A tile has rows and lanes. Its lanes run along axis 0, and its rows along the next axes.

    A program has one coordinate on each further axis. Words 0 to 4 are the number of rows, and the
    number of tiles across the lanes and down the rows, each with its reciprocal.
    """

    steps: tuple[Step, ...]  # The loads come first, and the stores last.
    axes: tuple[Axis, ...]
    row_axes: int
    rows: int
    lanes: int
    blocks: int  # A tile has this many blocks of lanes, so that 96 channels need no padding.
    masks_lanes: bool
    fp64: bool
    coarse: bool  # All that it stores has 16 bits.
    launch: LaunchConfig
