"""Evaluate a recipe on lazy tensors, and decide which pieces each pass over memory writes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import layout
from ..spec import Signature
from . import axes, pieces, recipe
from .lazy import Lazy
from .pieces import Piece, Term, Unmappable
from .spellings import FORMULAS, SPELLINGS

OPS = SPELLINGS | FORMULAS
# A recipe with one of these calls counts as that norm.
NORMS = {"normalize_channels": "channel_norm", "normalize_frozen": "batch_norm"}
# A pass may store a value's positions twice over, or any number of times if it is this short.
MAX_STORES, SHORT_PASS = 2, 2**20


class Buffer(NamedTuple):
    """This is the option of a "keep" term: where one piece of a tensor goes."""

    tensor: Signature
    number: int


class Gather(NamedTuple):
    """This is a gather's spec. Its tensors have the slots that follow the op's arguments."""

    name: str
    allocations: tuple[Signature, ...]
    passes: tuple[axes.Pass, ...]
    results: tuple[int, ...]
    direction: str = "forward"


def gather(text: str, inputs: Sequence[Signature], sizes: Sequence[int], arguments: int) -> Gather:
    """Raise Unmappable if only stock's ops can compute the recipe for these sizes."""
    try:
        return Evaluation(arguments, eager=False).run(recipe.parse(text), inputs, sizes)
    except Unmappable:  # Each op's map may have a closed form where their composition has none.
        return Evaluation(arguments, eager=True).run(recipe.parse(text), inputs, sizes)


class Evaluation:
    """A result gets its buffer at once, but is written late, by a pass that has it at hand."""

    def __init__(self, arguments: int, eager: bool) -> None:
        self.arguments, self.eager, self.numbers = arguments, eager, itertools.count()
        self.allocations: list[Signature] = []
        self.unwritten: dict[Buffer, Piece] = {}
        self.passes: list[axes.Pass] = []
        self.values: list[Any] = []
        self.dtypes: list[str] = []

    def run(self, steps: recipe.Recipe, inputs: Sequence[Signature], sizes: Any) -> Gather:
        self.values = [Lazy(each.shape, [pieces.load(each)]) for each in inputs]
        self.dtypes, results = [each.dtype for each in inputs], {}
        for index, call in enumerate(steps.calls, steps.inputs):
            self.values.append(self._call(call, sizes))
            self.dtypes.append(call.dtype)
            for output in (each for each in steps.outputs if each.value == index):
                self._keep(index, output.order)
                results[index] = self.allocations[-1].slot
        while self.unwritten:  # The largest piece is likeliest to have the others at hand.
            self._write(max(self.unwritten, key=lambda b: (self.unwritten[b].size, b.number)))
        name = next((NORMS[call.name] for call in steps.calls if call.name in NORMS), "gather")
        slots = tuple(results[each.value] for each in steps.outputs)
        return Gather(name, tuple(self.allocations), tuple(self.passes), slots)

    def _call(self, call: recipe.Call, sizes: Any) -> Any:
        def attempt(value: Any) -> Any:
            args, kwargs = recipe.bind(call, value, sizes)
            result = OPS[call.name](*args, **kwargs)
            for piece in getattr(result, "pieces", ()):
                pieces.channel_axis(piece)
            return result

        if not self.eager:
            try:
                return attempt(self.values.__getitem__)
            except Unmappable:
                pass
        return attempt(self._in_memory)

    def _in_memory(self, index: int) -> Any:
        """Write a value out. Any one op can read a contiguous tensor through a map."""
        if isinstance(value := self.values[index], Lazy):
            self._keep(index, range(len(value.shape)))
            for piece in self.values[index].pieces:
                self._write(piece.term.option)
            self.values[index] = Lazy(value.shape, [pieces.load(self.allocations[-1])])
        return self.values[index]

    def _keep(self, index: int, order: Sequence[int]) -> None:
        value, slot = self.values[index], self.arguments + len(self.allocations)
        if 0 in value.shape:
            raise Unmappable
        strides = layout.strides_in(tuple(order), value.shape)
        self.allocations.append(Signature(value.shape, strides, self.dtypes[index], slot=slot))
        buffers = {
            Buffer(self.allocations[-1], next(self.numbers)): piece for piece in value.pieces
        }
        kept = {b: piece.wrapped(Term("keep", (), b), strides) for b, piece in buffers.items()}
        self.values[index] = Lazy(value.shape, kept.values())
        self.unwritten |= kept

    def _write(self, buffer: Buffer) -> None:
        """Add the pass for one piece. It also stores each inner value that it sees whole."""
        piece = self._with_loads(self.unwritten[buffer])
        for row, term in list(enumerate(piece.term.accesses(), 1))[1:]:
            inner = self.unwritten.get(term.option) if term.op == "keep" else None
            if inner and (
                _reach(piece, row) != inner.size
                or piece.size > max(MAX_STORES * inner.size, SHORT_PASS)
            ):
                self._write(term.option)
        piece = self._with_loads(piece)
        for term in piece.term.accesses():
            self.unwritten.pop(term.option, None)
        self.passes += axes.passes(piece)

    def _with_loads(self, piece: Piece) -> Piece:
        """Load each inner value that has been written, in place of computing it again."""
        rows, numbers = [0], itertools.count(1)

        def skip(terms: Iterator[Term]) -> None:
            for _ in terms:
                next(numbers)

        def replaced(term: Term) -> Term:
            if term.has_access:
                rows.append(next(numbers))
            if term.op == "keep" and term.option not in self.unwritten:
                skip(term.operands[0].accesses())
                return Term("load", (), term.option.tensor)
            return term._replace(operands=tuple(map(replaced, term.operands)))

        term = replaced(piece.term)
        return Piece(term, piece.origins[rows], tuple(table[rows] for table in piece.tables))


def _reach(piece: Piece, row: int) -> int:
    """Count the distinct offsets of an access. Return 0 if two axes might lead to the same one."""
    offsets = [each for table in piece.tables if len(each := np.unique(table[row])) > 1]
    count, extent = 1, 0
    for each in sorted(offsets, key=np.ptp):
        if np.diff(each).min() <= extent:
            return 0
        count, extent = count * len(each), extent + int(np.ptp(each))
    return count
