"""Index maps. A tensor that has not been computed yet is a few pieces, each with one formula.

A piece covers a set of positions along each axis. Each memory access in its formula has a table
for each axis, and reads at the sum of one entry from each. An op that moves values only changes the
tables, and composing two maps is indexing one table by the other.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..spec import Signature

MAX_TABLE = 2**22  # A longer table would take longer to build than its pass takes to run.

Table = Any  # Row 0 has the positions along the axis, and each further row an access's offsets.


class Unmappable(Exception):
    """An index map cannot express the op's result. It may, once the operands are in memory."""


class Term(NamedTuple):
    """A node of a formula. A term that has an access owns one row of the tables, in preorder.

    "load" reads the Signature in `option`. "keep" passes its operand on, and also stores it.
    "norm" has an access to no memory, whose offset is the channel.
    """

    op: str
    operands: tuple["Term", ...] = ()
    option: Any = None

    @property
    def has_access(self) -> bool:
        return self.op in ("load", "keep", "norm")

    def accesses(self) -> Iterator["Term"]:
        if self.has_access:
            yield self
        for operand in self.operands:
            yield from operand.accesses()


class Piece(NamedTuple):
    term: Term
    origins: Any  # Each row has this offset where all its tables are 0, as their first entries are.
    tables: tuple[Table, ...]

    @property
    def size(self) -> int:
        return int(np.prod([table.shape[1] for table in self.tables]))

    def with_table(self, axis: int, table: Table) -> "Piece":
        return piece(
            self.term, self.origins, (*self.tables[:axis], table, *self.tables[axis + 1 :])
        )

    def take(self, axis: int, indices: Any) -> "Piece | None":
        """Return what the piece covers of a tensor that has these positions of this one."""
        table = self.tables[axis]
        columns = np.searchsorted(table[0], indices).clip(max=table.shape[1] - 1)
        (positions,) = np.nonzero(table[0, columns] == indices)
        if not len(positions):
            return None
        table = table[:, columns[positions]]
        table[0] = positions
        return self.with_table(axis, table)

    def wrapped(self, term: Term, strides: Sequence[int]) -> "Piece":
        """Make this the operand of `term`, whose access has these strides."""
        tables = [
            np.insert(table, 1, table[0] * stride, 0)
            for table, stride in zip(self.tables, strides, strict=True)
        ]
        return piece(term._replace(operands=(self.term,)), np.insert(self.origins, 1, 0), tables)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Piece":
        """Join axes until the next new one fits a whole number of times, and then split it off."""
        axes, tables = zip(self.tables, old, strict=True), []
        rest, length = np.zeros((len(self.origins), 1), np.int64), 1
        for size in new:
            while length % size:
                inner, inner_length = next(axes)
                rest, length = _joined(rest, inner, inner_length), length * inner_length
            length //= size
            outer, rest = split(rest, length)
            tables.append(outer)
        return piece(self.term, self.origins, tables)


def piece(term: Term, origins: Any, tables: Sequence[Table]) -> Piece:
    """Move each table's first offsets into the origins, so that equal maps have equal tables."""
    firsts = [table[:, :1] * (np.arange(len(table)) > 0)[:, None] for table in tables]
    moved = tuple(table - first for table, first in zip(tables, firsts, strict=True))
    return Piece(term, origins + sum(first[:, 0] for first in firsts), moved)


def constant(number: float, shape: Sequence[int]) -> Piece:
    if max(shape, default=0) > MAX_TABLE:
        raise Unmappable
    tables = tuple(np.arange(size)[None] for size in shape)
    return Piece(Term("constant", (), float(number)), np.zeros(1, np.int64), tables)


def load(tensor: Signature) -> Piece:
    whole = constant(0, tensor.shape).wrapped(Term("load"), tensor.strides)
    return whole._replace(term=Term("load", (), tensor))


def _joined(outer: Table, inner: Table, inner_length: int) -> Table:
    if outer.shape[1] * inner.shape[1] > MAX_TABLE:
        raise Unmappable
    outer = np.vstack([outer[0] * inner_length, outer[1:]])
    return (outer[:, :, None] + inner[:, None, :]).reshape(len(outer), -1)


def split(table: Table, inner_length: int) -> tuple[Table, Table]:
    """Undo `_joined`, which works only if each offset is the sum of an outer and an inner one."""
    count = np.count_nonzero(table[0] // inner_length == table[0, 0] // inner_length)
    outer, inner = table[:, ::count] - table[:, :1], table[:, :count].copy()
    outer[0], inner[0] = table[0, ::count] // inner_length, inner[0] % inner_length
    if not np.array_equal(_joined(outer, inner, inner_length), table):
        raise Unmappable
    return outer, inner


def combined(op: str, first: Piece, second: Piece) -> Piece | None:
    """Apply a binary op where both pieces cover a position."""
    tables = []
    for one, other in zip(first.tables, second.tables, strict=True):
        _, ones, others = np.intersect1d(one[0], other[0], True, return_indices=True)
        if not len(ones):
            return None
        tables.append(np.vstack([one[:, ones], other[1:, others]]))
    origins = np.concatenate([first.origins, second.origins[1:]])
    return piece(Term(op, (first.term, second.term)), origins, tables)


def merged(first: Piece, second: Piece, axis: int) -> Piece | None:
    """Make one piece of two that differ along one axis alone, where `first` comes first."""
    pairs = enumerate(zip(first.tables, second.tables, strict=True))
    if first.term != second.term or not all(i == axis or np.array_equal(*p) for i, p in pairs):
        return None
    earlier, later = first.tables[axis], second.tables[axis]
    if earlier[0, -1] >= later[0, 0]:
        return None
    later = later + (second.origins - first.origins)[:, None]
    return first.with_table(axis, np.hstack([earlier, later]))


def channel_axis(piece: Piece) -> int | None:
    """Return the axis that the piece's norms sum over. A tile must hold it whole and in order."""
    axes = set()
    for row, term in enumerate(piece.term.accesses(), 1):
        if term.op == "norm":
            (axis, *others) = [i for i, t in enumerate(piece.tables) if t[row].any()] or [-1]
            channels = np.arange(term.option.channels)
            if axis < 0 or others or not np.array_equal(piece.tables[axis][row], channels):
                raise Unmappable
            axes.add(axis)
    if len(axes) > 1:
        raise Unmappable
    return next(iter(axes), None)
