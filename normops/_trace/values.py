"""The values that traced code works with.

Most are ordinary Python objects. A `Traced` stands for a tensor. A `SymInt` stands for an integer
that differs between calls, and a `Number` for such a float.
"""

import enum
import types
from typing import Any

import numpy as np
import torch
from torch import fx

MISSING: Any = object()  # an attribute or a key that does not exist

LITERALS = (
    types.NoneType, types.EllipsisType, bool, int, float, str,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
IMMUTABLE = {*LITERALS, complex, bytes, range, types.NotImplementedType, torch.finfo, torch.iinfo}
SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
NUMBERS = (int, float, complex, np.number, np.bool_, *SYMBOLIC)
DESCRIPTORS = types.MethodDescriptorType, types.WrapperDescriptorType  # methods written in C


class Refusal(Exception):
    """The code does something that a trace cannot guard or replay. The argument says what."""

    def __init__(self, reason: str, place: str = "") -> None:
        super().__init__(reason)
        self.place = place  # the file and line

    def __str__(self) -> str:
        return f"{self.args[0]} ({self.place})" if self.place else self.args[0]


class Raised(Refusal):
    """The code raises an exception. `hasattr` and `getattr` may expect that."""

    def __init__(self, kind: type) -> None:
        super().__init__(f"it raises {kind.__name__}")
        self.kind = kind


class Traced:
    """A tensor, as the graph node that computes it."""

    def __init__(self, node: fx.Node, kind: type = torch.Tensor) -> None:
        self.node, self.kind, self.fake = node, kind, node.meta["example_value"]


class Number:
    """A float, as the variable in which the guards compute it with the model's own arithmetic."""

    def __init__(self, variable: str, value: float) -> None:
        self.variable, self.value, self.kind = variable, value, float


def type_of(value: Any) -> Any:
    """Return the type that the value has when the model's own code runs."""
    kind = type(value)
    return value.kind if kind in (Traced, Number) else SYMBOLIC.get(kind, kind)


def is_a(value: Any, kinds: Any) -> bool:
    """Test the value's type. `isinstance` would also read `__class__`, which may run user code."""
    return issubclass(type(value), kinds)


def is_constant(value: Any) -> bool:
    """Return whether the value is immutable, with all that it contains."""
    kind = type(value)
    if kind in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return type(kind.__eq__) in DESCRIPTORS
    return kind in IMMUTABLE or (issubclass(kind, NUMBERS) and kind.__module__ == "numpy")


def is_same(value: Any, constant: Any) -> bool:
    """Compare more strictly than `==`, for which 1 is 1.0, 0.0 is -0.0 and NaN is not NaN."""
    return type(value) is type(constant) and is_constant(value) and repr(value) == repr(constant)


def rebuilt(kind: Any, items: Any) -> Any:
    """Make a tuple of this type without calling a constructor that is written in Python."""
    is_builtin = kind is torch.Size or hasattr(kind, "n_fields")
    return kind(items) if is_builtin else tuple.__new__(kind, items)


def name_of(value: Any) -> str:
    """Name a function, a class or the class of an object, for a refusal's reason."""
    named = (type, types.FunctionType, types.BuiltinFunctionType, *DESCRIPTORS)
    if not is_a(value, named):
        return f"a {type_of(value).__name__}"
    return value.__qualname__.removeprefix("_VariableFunctionsClass.")
