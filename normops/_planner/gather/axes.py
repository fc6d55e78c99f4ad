"""Fit a closed form to an axis's table, so that the kernel computes its offsets and loads none.

A plan then needs no memory on the device, which a CUDA graph or another stream could outlive.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import pieces
from .pieces import Piece, Table, Term, Unmappable

FRACTION = 32  # the bits of a slope and a phase
MAX_AXIS = 2**30  # A coordinate has 32 bits.
MAX_CUTS = 8  # Each takes a launch.


class Line(NamedTuple):
    """The offset at j is j · stride + ((j · slope + phase) >> FRACTION) · jump.

    The second part is a staircase. It gives upsampling, repeats, shuffles and circular pads.
    """

    stride: int
    jump: int = 0
    slope: int = 0
    phase: int = 0

    @property
    def mean_step(self) -> float:
        jumps = self.slope / 2**FRACTION
        return (1 - jumps) * abs(self.stride) + jumps * abs(self.stride + self.jump)


class Fold(NamedTuple):
    """Outside `first` to `last`, an index sticks to the edge or is mirrored in it."""

    first: int
    last: int
    mirrors: bool


class Axis(NamedTuple):
    size: int
    fold: Fold | None  # It applies to all but the first line, which is the output's.
    lines: tuple[Line, ...]


class Pass(NamedTuple):
    """A pass is a piece in closed form. It has an origin and lines for each access of its term."""

    term: Term
    origins: Any
    axes: list[Axis]

    @property
    def unit_axis(self) -> Axis:
        return Axis(1, None, (Line(0),) * len(self.origins))


def passes(piece: Piece) -> list[Pass]:
    """The term's root is the "keep" of the output."""
    found = list(itertools.islice(_passes(piece), MAX_CUTS + 1))
    if len(found) > MAX_CUTS:
        raise Unmappable
    return found


def _passes(piece: Piece) -> Iterator[Pass]:
    axes, origins, whole = list[Axis](), piece.origins[1:].copy(), pieces.channel_axis(piece)
    for dim, table in enumerate(piece.tables):
        if not (fitted := _factored(table)) or (dim == whole and len(fitted) > 1):
            if dim == whole:
                raise Unmappable
            lengths = range(1, table.shape[1])
            cut = bisect.bisect(lengths, False, key=lambda n, t=table: not _fit(t[:, :n]))  # type: ignore[misc]
            for part in table[:, :cut], table[:, cut:]:
                yield from _passes(piece.with_table(dim, part))
            return
        for axis, first in fitted:
            axes += [axis] * (axis.size > 1)
            origins[1:] += first
    result = Pass(piece.term, origins, _coalesced(axes))
    yield result if axes else result._replace(axes=[result.unit_axis])


def _factored(table: Table) -> list[tuple[Axis, Any]]:
    """Return the table as one axis or as several, each with its inputs' first offsets."""
    if axis := _fit(table):
        return [(axis, table[2:, axis.fold.first if axis.fold else 0])]
    counted = np.vstack([np.arange(size := table.shape[1]), table[1:]])
    for inner in np.nonzero(size % np.arange(2, size) == 0)[0] + 2:
        with contextlib.suppress(Unmappable):
            outer, rest = pieces.split(counted, int(inner))
            if _fit(rest) and (others := _factored(outer)):
                return others + _factored(rest)
    return []


def _coalesced(axes: list[Axis]) -> list[Axis]:
    """Join the axes that every access runs through as one."""
    joined: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.lines[0].mean_step):
        for place, inner in enumerate(joined):
            plain = not (inner.fold or any(line.jump for line in inner.lines))
            beyond = Axis(axis.size, None, tuple(Line(inner.size * s) for s, *_ in inner.lines))
            if plain and axis == beyond and inner.size * axis.size <= MAX_AXIS:
                joined[place] = inner._replace(size=inner.size * axis.size)
                break
        else:
            joined.append(axis)
    return joined


def _fit(table: Table) -> Axis | None:
    if not (output := _line(table[1])):
        return None
    for fold in _folds(table[2:]):
        middle = table[2:, fold.first : fold.last + 1] if fold else table[2:]
        if all(lines := list(map(_line, middle))):
            return Axis(table.shape[1], fold, (output, *filter(None, lines)))
    return None


def _line(offsets: Table) -> Line | None:
    steps = np.diff(offsets)
    if not len(steps) or (low := int(steps.min())) == (high := int(steps.max())):
        return Line(int(steps[0]) if len(steps) else 0)
    if not np.all((steps == low) | (steps == high)):
        return None
    # The commoner step is the stride, so a run between two jumps is as long as it can be.
    stride, other = (low, high) if 2 * np.sum(steps == low) >= len(steps) else (high, low)
    stairs, j = np.append(0, np.cumsum(steps == other)) << FRACTION, np.arange(len(offsets))
    least, most = 0, 2**FRACTION - 1
    while least <= most:
        slope = (least + most) // 2
        gaps = stairs - slope * j
        if gaps.max() - gaps.min() < 2**FRACTION:
            return Line(stride, other - stride, slope, int(gaps.max()))
        least, most = (slope + 1, most) if gaps.argmax() > gaps.argmin() else (least, slope - 1)
    return None


def _folds(table: Table) -> Iterator[Fold | None]:
    yield None
    last = table.shape[1] - 1
    (flat, mirrored), (flat_end, mirrored_end) = _edges(table), _edges(table[:, ::-1])
    for first, end, mirrors in (flat, flat_end, False), (mirrored, mirrored_end, True):
        if (first or end) and max(first, end) * mirrors <= last - end - first:
            yield Fold(first, last - end, mirrors)


def _edges(table: Table) -> tuple[int, int]:
    """Count the columns at the start that repeat the next one, and those that mirror later ones."""
    same = (table == table[:, :1]).all(0)
    mirrored = (
        int(end) // 2
        for end in np.nonzero(same)[0][::-1]
        if end % 2 == 0 and np.array_equal(table[:, : end + 1], table[:, end::-1])
        if 3 * end <= 2 * (table.shape[1] - 1)  # A whole axis may be its own mirror image.
    )
    return int(same.argmin()) - 1, next(mirrored)
