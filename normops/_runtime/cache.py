"""Look a plan up by an op's arguments. Every call pays for this, so it is kept short."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _compat
from .._planner.choice import Choice
from .._planner.spec import Scalar
from .._planner.tuning import VECTOR_BYTES
from .device import context_id
from .signature import signature_of

MAX_ENTRIES = 1024
MAX_ALIKE = 32  # entries that only their guards tell apart

choice: Choice | None = None  # what the planner takes in place of its rules
clearers: list[Callable[[], None]] = []


def forget() -> None:
    """Drop every plan, in both executors. Compiled kernels stay."""
    for clear in clearers:
        clear()


@contextlib.contextmanager
def forced(wanted: Choice | None) -> Iterator[None]:
    """Plan with this choice in place of the rules. A call that cannot run it raises Illegal."""
    global choice
    outer, choice = choice, wanted
    forget()
    try:
        yield
    finally:
        choice = outer
        forget()


class Cache:
    """The cache calls `make(*described)` once for each distinct call of an op.

    In `described`, a Signature stands for each tensor, a Scalar for each float, and a tuple for
    each list.
    """

    def __init__(self, op: Any, make: Callable[..., Any]) -> None:
        kinds = [str(argument.type) for argument in _compat.arguments_of(op)]
        self._floats = [slot for slot, kind in enumerate(kinds) if kind == "float"]
        tensors = [slot for slot, kind in enumerate(kinds) if "Tensor" in kind]
        self._lists = [slot for slot, kind in enumerate(kinds) if kind.startswith("List")]
        others = sorted({*range(len(kinds))} - {*self._floats, *tensors, *self._lists})
        self.tensors_of, self._constants_of = _getter(tensors), _getter(others)
        self._made = functools.lru_cache(MAX_ENTRIES)(lambda _, *described: make(*described))
        self._alike: Any = functools.lru_cache(MAX_ENTRIES)(lambda *key: [])
        clearers.extend((self._made.cache_clear, self._alike.cache_clear))

    def find(self, args: Sequence[Any]) -> Any:
        """Reading the signatures takes longer than a launch. So a repeated call is known by its
        first tensor's shape and then by Dynamo's guards, which compare all the rest in C++.
        """
        tensors, address = self.tensors_of(args), Tensor.data_ptr
        # A tensor without memory has the address 0, which must not pass for an aligned one.
        key = [None if t is None else (address(t) or 1) % VECTOR_BYTES for t in tensors]
        for slot in self._lists:
            key += args[slot]
        context = context_id(tensors[0].device)
        entries = self._alike(context, Tensor.size(tensors[0]), self._constants_of(args), *key)
        present = [t for t in tensors if t is not None]
        for matches, found in entries:
            if matches(*present):
                return found
        with _compat.unobserved():
            found = self._made(context, *map(self._describe, range(len(args)), args))
        matches = _compat.tensor_guards(present)
        if matches(*present):  # The guards never pass a tensor that is given twice.
            entries[:] = (matches, found), *entries[: MAX_ALIKE - 1]
        return found

    def _describe(self, slot: int, value: Any) -> Any:
        if isinstance(value, Tensor):
            return signature_of(value, slot)
        if slot in self._floats:
            return Scalar(slot)
        return tuple(value) if slot in self._lists else value


def _getter(slots: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return lambda args: tuple([args[slot] for slot in slots])
