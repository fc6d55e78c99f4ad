"""A recipe lists the stock ops that a gather stands for. The op takes it as a string of JSON.

It has no sizes of its own, so one recipe serves a graph with dynamic shapes.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_INPUTS, MAX_OUTPUTS = 16, 4


class Call(NamedTuple):
    """In the arguments, {"value": i} is an input, or past the inputs an earlier call's result.

    {"size": i} is one of the op's integers, and {"slice": [start, stop, step]} a slice.
    """

    name: str
    args: Any
    kwargs: dict[str, Any]
    dtype: str  # of stock's result


class Output(NamedTuple):
    value: int
    order: Sequence[int]  # Its dimensions lie in memory in this order, outermost first.


class Recipe(NamedTuple):
    inputs: int
    calls: Sequence[Call]
    outputs: Sequence[Output]

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@functools.lru_cache(1024)
def parse(text: str) -> Recipe:
    inputs, calls, outputs = json.loads(text)
    return Recipe(inputs, [Call(*each) for each in calls], [Output(*each) for each in outputs])


def bind(call: Call, value: Callable[[int], Any], sizes: Sequence[Any]) -> tuple[Any, Any]:
    """Return the call's arguments and keyword arguments, with its references filled in."""

    def fill(argument: Any) -> Any:
        match argument:
            case {"value": index}:
                return value(index)
            case {"size": index}:
                return sizes[index]
            case {"slice": bounds}:
                return slice(*fill(bounds))
            case list():
                return [fill(each) for each in argument]
        return argument

    return fill(call.args), {name: fill(each) for name, each in call.kwargs.items()}
