"""A tensor that has not been computed yet, with the few ops that all others are spelled in."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import pieces
from .pieces import Piece, Term, Unmappable

MAX_ACCESSES = 20  # Each takes registers, and a formula that uses a value twice has it twice.
MAX_PIECES = 16  # Each takes a launch.


class Lazy:
    """The methods are those of a Tensor, so that one formula can serve both."""

    def __init__(self, shape: Sequence[int], parts: Iterable[Piece | None]) -> None:
        self.shape, self.pieces = tuple(shape), [part for part in parts if part]
        if len(self.pieces) > MAX_PIECES or any(len(p.origins) > MAX_ACCESSES for p in self.pieces):
            raise Unmappable

    @staticmethod
    def full(shape: Sequence[int], number: float) -> "Lazy":
        return Lazy(shape, [pieces.constant(number, shape)] * all(shape))

    def resized(self, dim: int, size: int) -> list[int]:
        return [size if axis == dim % len(self.shape) else n for axis, n in enumerate(self.shape)]

    # Ops that move values

    def take(self, dim: int, indices: Any) -> "Lazy":
        dim, indices = dim % len(self.shape), np.asarray(indices, np.int64)
        return Lazy(self.resized(dim, len(indices)), (p.take(dim, indices) for p in self.pieces))

    def reshape(self, *sizes: Any) -> "Lazy":
        shape = listed(sizes)
        if -1 in shape:
            shape[shape.index(-1)] = math.prod(self.shape) // -math.prod(shape)
        return Lazy(shape, (piece.reshaped(self.shape, shape) for piece in self.pieces))

    def permute(self, *dims: Any) -> "Lazy":
        order = listed(dims)
        moved = (p._replace(tables=tuple(p.tables[dim] for dim in order)) for p in self.pieces)
        return Lazy([self.shape[dim] for dim in order], moved)

    def expand(self, *sizes: Any) -> "Lazy":
        shape = listed(sizes)
        result = self.with_rank(len(shape))
        for dim, size in enumerate(shape):
            if size not in (-1, result.shape[dim]):
                result = result.take(dim, np.zeros(size))
        return result

    def with_rank(self, rank: int) -> "Lazy":
        missing = rank - len(self.shape)
        return self.reshape(*[1] * missing, *self.shape) if missing > 0 else self

    def repeat_interleave(self, repeats: int, dim: int) -> "Lazy":
        return self.take(dim, np.arange(self.shape[dim]).repeat(repeats))

    def __getitem__(self, index: Any) -> "Lazy":
        """The index has integers, slices and None, and no ellipsis."""
        result, dim, shape = self, 0, []
        for each in index if isinstance(index, tuple) else (index,):
            if each is None:
                shape.append(1)
                continue
            if each != slice(None):
                result = result.take(dim, np.atleast_1d(np.arange(self.shape[dim])[each]))
            shape += [result.shape[dim]] * isinstance(each, slice)
            dim += 1
        shape += result.shape[dim:]
        return result if tuple(shape) == result.shape else result.reshape(shape)

    # Pointwise ops

    def apply(self, op: str, option: Any = None) -> "Lazy":
        return Lazy(self.shape, (p._replace(term=Term(op, (p.term,), option)) for p in self.pieces))

    def combine(self, op: str, other: Any) -> "Lazy":
        other = other if isinstance(other, Lazy) else Lazy.full(self.shape, other)
        shape = np.broadcast_shapes(self.shape, other.shape)
        pairs = itertools.product(self.expand(shape).pieces, other.expand(shape).pieces)
        return Lazy(shape, (pieces.combined(op, *pair) for pair in pairs))

    def __add__(self, other: Any) -> "Lazy":
        return self.combine("add", other)

    def __sub__(self, other: Any) -> "Lazy":
        return self.combine("sub", other)

    def __rsub__(self, other: Any) -> "Lazy":
        return Lazy.full(self.shape, other) - self

    def __mul__(self, other: Any) -> "Lazy":
        return self if other == 1 else self.combine("mul", other)

    def __truediv__(self, number: float) -> "Lazy":
        return self * (1 / number)

    __radd__, __rmul__ = __add__, __mul__

    def rsqrt(self) -> "Lazy":
        return self.apply("rsqrt")


def cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    dim, start, parts = dim % len(tensors[0].shape), 0, list[Piece]()
    for tensor in tensors:
        for piece in tensor.pieces:
            table = piece.tables[dim].copy()
            table[0] += start
            parts.append(piece.with_table(dim, table))
            # Copies of the first frame before the frames themselves are still one piece.
            for index, earlier in enumerate(parts[:-1]):
                if both := pieces.merged(earlier, parts[-1], dim):
                    parts[index] = both
                    parts.pop()
                    break
        start += tensor.shape[dim]
    return Lazy(tensors[0].resized(dim, start), parts)


def listed(sizes: Sequence[Any]) -> list[int]:
    """Torch takes sizes one by one, or as one sequence."""
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
