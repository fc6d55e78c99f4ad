"""Python's operators, iteration and the methods of its builtin containers, on traced values."""

import contextlib
import operator
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat
from . import values
from .attributes import Attributes
from .heap import IMMUTABLE_TYPE, container_type
from .values import (
    DESCRIPTORS,
    MISSING,
    Number,
    Refusal,
    Traced,
    is_a,
    is_constant,
    name_of,
    type_of,
)

VIEWERS = "keys", "values", "items"
VIEWS = tuple(type(getattr(d(), v)()) for d in (dict, OrderedDict) for v in VIEWERS)
# After an error these only restore the grad mode, and a graph's caller does that for them.
MANAGERS = torch.no_grad, torch.enable_grad, torch.set_grad_enabled, contextlib.nullcontext
UNIONS = type, types.UnionType, types.NoneType
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# SymPy may reorder float arithmetic. So only these stay symbolic, and only on integer operands.
SYMBOLIC_OPERATORS = {"add", "sub", "mul", "floordiv", "mod", "truediv", "neg", "pos"}
FLOAT_OPERATORS = {*COMPARISONS, "add", "sub", "mul", "truediv", "neg", "abs"}

# These tables give the kind of each argument of a container's methods. "any" is not looked into.
READS = {
    "__getitem__": ["key"], "get": ["key", "any"], "__len__": [], "__iter__": [], "copy": [],
    "__reversed__": [], "keys": [], "values": [], "items": [], "numel": [],
}  # fmt: skip
IN_PLACE: dict[Any, str] = {(list, "add"): "extend", (dict, "or_"): "update"}
CHANGES = {
    "__setitem__": ["key", "any"], "__delitem__": ["key"], "append": ["any"], "add": ["key"],
    "insert": ["key", "any"], "pop": ["key", "any"], "setdefault": ["key", "any"], "clear": [],
    "extend": ["items"], "update": ["entries"], "reverse": [], "discard": ["key"],
}  # fmt: skip


class Operators(Attributes):
    # These turn a traced value into one that Python's own C code can be given.

    def plain(self, value: Any, symbolic: bool = False, objects: bool = False) -> Any:
        """Return a value that has only builtin types.

        Args:
            symbolic: keep symbolic numbers. Otherwise the guards fix their values.
            objects: accept objects that are compared and hashed by identity.
        """
        kind = type(value)
        if is_constant(value):
            return value
        if kind is Number:
            return self.fixed_number(value)
        if kind in values.SYMBOLIC:
            return value if symbolic else values.SYMBOLIC[kind](value)
        if kind is slice:
            return slice(*self.plain((value.start, value.stop, value.step), symbolic, objects))
        if kind in (dict, OrderedDict):
            items = self.contents(value).items()
            return kind((key, self.plain(item, symbolic, objects)) for key, item in items)
        if kind in (tuple, torch.Size, list, set, frozenset, *VIEWS):
            items = self.contents(value) if kind in (list, set) else value
            items = [self.plain(item, symbolic, objects) for item in items]
            if kind not in VIEWS:
                return kind(items)
            if kind.__name__.endswith("keys"):
                return dict.fromkeys(items).keys()
        elif objects and kind not in (Traced, types.MethodType):
            standard = all(
                self.lookup(kind, name) is vars(object)[name]
                or (kind.__flags__ & IMMUTABLE_TYPE and callable(value))
                for name in ("__eq__", "__ne__", "__hash__")
            )
            if standard:
                self.compare_identities(value)
                return value
        raise Refusal(f"it compares, hashes, formats or converts {name_of(value)}")

    def as_key(self, value: Any) -> Any:
        if type(value) is Traced and self.variable(value):  # An input has one `Traced`.
            return value
        return self.plain(value, objects=True)

    def as_items(self, value: Any) -> list[Any]:
        return list(self.iterate(value))

    def as_entries(self, value: Any) -> dict[Any, Any]:
        if type(value) in (dict, OrderedDict):
            return dict(self.contents(value))
        if (keys := self.getattr(value, "keys", None)) is not None:
            return {key: self.getitem(value, key) for key in self.as_items(self.call(keys))}
        return {self.as_key(key): item for key, item in map(self.as_items, self.iterate(value))}

    def as_arguments(self, value: Any) -> Any:
        """Return the argument of a tensor op."""
        kind = type(value)
        if (
            kind in (Traced, Number)
            or kind in values.SYMBOLIC
            or value in (bool, int, float) * (kind is type)
        ):
            return value
        if kind is slice:
            return slice(*self.as_arguments((value.start, value.stop, value.step)))
        if kind is list:
            return list(map(self.as_arguments, self.contents(value)))
        if issubclass(kind, tuple):
            return tuple(map(self.as_arguments, tuple.__iter__(value)))
        if not is_constant(value):
            raise Refusal(f"it passes {name_of(value)} to a tensor op")
        return value

    # Protocols

    def invoke(self, value: Any, name: str, *args: Any) -> Any:
        if (method := self.special(value, name)) is MISSING:
            raise values.Raised(TypeError)
        return self.call(method, *args)

    def manager_method(self, manager: Any, name: str) -> Any:
        if type(manager) not in MANAGERS:
            raise Refusal(f"it enters {name_of(manager)}")
        return self.special(manager, name)

    def truth(self, value: Any) -> bool:
        if type(value) is Traced:
            raise Refusal("it branches on a tensor's value")
        if type(value) is Number:
            return self._on_numbers("ne", value, 0)
        if type(value) in values.SYMBOLIC or is_constant(value):
            return bool(value)
        for name in ("__bool__", "__len__"):
            if (method := self.special(value, name)) is not MISSING:
                return self.truth(self.call(method))
        return True

    def iterate(self, value: Any) -> Iterator[Any]:
        """Return an iterator of Python's own, over traced values."""
        if type(value) is Traced:
            return iter(self.op("unbind", value))
        if type(self.lookup(type(value), "__next__")) in DESCRIPTORS and not self.variable(value):
            return value
        if self.lookup(type(value), "__next__") is not MISSING:
            raise Refusal(f"it advances {name_of(value)}")
        return self.iterate(self.invoke(value, "__iter__"))

    def getitem(self, value: Any, key: Any) -> Any:
        if type(value) is Traced:
            return self.op(operator.getitem, value, key)
        return self.invoke(value, "__getitem__", key)

    def setitem(self, value: Any, key: Any, item: Any) -> None:
        if type(value) is Traced:
            self.op(operator.setitem, value, key, item)
        else:
            self.invoke(value, "__setitem__", key, item)

    def contains(self, container: Any, item: Any) -> bool:
        if type(container) is Traced:
            raise Refusal("it branches on a tensor's value")
        if (method := self.special(container, "__contains__")) is not MISSING:
            return self.truth(self.call(method, item))
        return self._search(self.iterate(container), item)

    def _search(self, items: Any, item: Any) -> bool:
        def matches(each: Any) -> bool:
            same = type(each) is Traced and self.is_(each, item)
            return same or self.truth(self.operate("eq", each, item))

        return any(map(matches, items))

    def is_(self, first: Any, second: Any) -> bool:
        if type(first) is type(second) is Traced:
            return first.fake is second.fake
        if type_of(first) is type_of(second):
            # The guards compare these by value.
            if type_of(first) in (int, float, str, types.MethodType) or is_a(first, tuple):
                raise Refusal(f"it tests the identity of {name_of(first)}")
            if first is not second and self.variable(second):
                self.compare_identities(first)
        return first is second

    def operate(self, name: str, *operands: Any, in_place: bool = False) -> Any:
        """Apply the function of this name in `operator`."""
        function, kinds = getattr(operator, name), set(map(type, operands))
        if Traced in kinds:
            return self._on_tensors(name, operands, in_place)
        if Number in kinds and kinds <= {Number, int, float} and name in FLOAT_OPERATORS:
            return self._on_numbers(name, *operands)
        if name in COMPARISONS:
            return bool(function(*(self.plain(each, True, True) for each in operands)))
        if name == "or_" and all(issubclass(kind, UNIONS) for kind in kinds):
            return function(*operands)
        first, *others = operands
        for special in [f"__i{name.rstrip('_')}__"] * in_place + [f"__{name.rstrip('_')}__"]:
            method = self.lookup(type_of(first), special)
            if type(method) is types.FunctionType and not is_constant(first):
                return self._overloaded(method, first, *others)
        if in_place and container_type(first):
            method = IN_PLACE.get((type(first), name))
            if not method:
                raise Refusal(f"it applies {name} to {name_of(first)} in place")
            self.method(type(first), method, first, *others)
            return first
        if name in ("add", "mul", "or_") and kinds & {tuple, torch.Size, list, dict}:
            return function(*map(self._shallow, operands))  # These only copy the elements.
        symbolic = name in SYMBOLIC_OPERATORS and kinds <= {int, float, torch.SymInt}
        return function(*(self.plain(each, symbolic) for each in operands))

    def _on_numbers(self, name: str, *operands: Any) -> Any:
        function, guards = getattr(operator, name), self.guards
        names = [n.variable if type(n) is Number else guards.constant(n) for n in operands]
        result = function(*(n.value if type(n) is Number else n for n in operands))
        variable = guards.let(
            f"{{}}({', '.join(['{}'] * len(names))})", guards.constant(function), *names
        )
        if name in COMPARISONS:
            guards.require_same(variable, result)
        return result if name in COMPARISONS else Number(variable, result)

    def _on_tensors(self, name: str, operands: Any, in_place: bool) -> Any:
        if not all(is_a(each, (Traced, Number, *values.NUMBERS)) for each in operands):
            if name in ("eq", "ne") and any(is_a(each, (str, types.NoneType)) for each in operands):
                return name == "ne"
            raise Refusal(f"it applies {name} to a tensor and an object")
        on_tensor = type(operands[0]) is Traced
        if name == "pow" and not on_tensor:  # FX would print (-2) ** x without the parentheses.
            return self.op("__rpow__", *reversed(operands))
        in_place = in_place and on_tensor and name != "matmul"  # A tensor has no `@=`.
        special = f"__{'i' * in_place}{name.rstrip('_')}__"
        if type(method := self.lookup(torch.Tensor, special)) is types.FunctionType and not (
            _compat.is_torchs(method)
        ):
            raise Refusal(f"Tensor.{special} has been replaced")
        return self.op(getattr(operator, special.strip("_") if in_place else name), *operands)

    def _overloaded(self, method: Any, first: Any, *others: Any) -> Any:
        # Python would turn to the right operand's method in either of these cases.
        if not any(type(each) is not type(first) and is_a(each, type(first)) for each in others):
            result = self.call(method, first, *others)
            if result is not NotImplemented:
                return result
        raise Refusal(f"it needs the reflection of {name_of(method)}")

    def _shallow(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return self.contents(value)
        return value if type(value) in (tuple, torch.Size) else self.plain(value)

    # Methods of builtin types

    def method(self, owner: type, name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method that the builtin type `owner` defines."""
        kind = container_type(value)
        if not issubclass(type_of(value), owner):
            raise values.Raised(TypeError)
        if not (kind or is_a(value, (tuple, *VIEWS))):
            if name == "join":
                args = (self.as_items(*args),)
            return getattr(owner, name)(self.plain(value), *self.plain(args), **self.plain(kwargs))
        if kwargs or (kind and owner not in kind.__mro__):
            raise Refusal(f"it calls {owner.__name__}.{name}")
        if name in CHANGES and kind:
            return self._change(value, name, self._converted(CHANGES[name], args))
        if kind in (dict, OrderedDict) and name in ("__getitem__", "get", "__contains__"):
            found = self.item(value, self.as_key(args[0]))
            if name == "__contains__":
                return found is not MISSING
            if found is MISSING and name == "__getitem__":
                raise (
                    values.Raised(KeyError)
                    if type(value) is kind
                    else Refusal("it reads a missing key")
                )
            return (*args, None)[1] if found is MISSING else found
        if name == "__contains__" and kind is not set:
            return self._search(self.method(owner, "__iter__", value), *args)
        items = self._items_of(value, name)
        if name in READS:
            return getattr(items, name)(*self._converted(READS[name], args))
        if name == "__contains__":
            return self.as_key(*args) in items
        if name in ("index", "count", "union", "intersection", "difference", "issubset"):
            return getattr(self.plain(items, objects=True), name)(*self.plain(args, objects=True))
        raise Refusal(f"it calls {owner.__name__}.{name}")

    def _items_of(self, value: Any, name: str) -> Any:
        kind = container_type(value)
        if kind and name == "copy" and type(value) is not kind:
            raise Refusal(f"it copies {name_of(value)}")
        if kind is set and name == "__iter__" and self.variable(value):
            raise Refusal("it depends on the order of a set")
        if kind:
            return self.contents(value)
        if self.variable(value) and not is_a(value, tuple):
            raise Refusal("it reads a view of a dict that was made before the call")
        is_subclass = is_a(value, tuple) and type(value) is not torch.Size
        return values.rebuilt(tuple, tuple.__iter__(value)) if is_subclass else value

    def _converted(self, kinds: list[str], args: Any) -> list[Any]:
        if len(args) > len(kinds):
            raise values.Raised(TypeError)
        pairs = zip(kinds, args, strict=False)
        return [arg if kind == "any" else getattr(self, f"as_{kind}")(arg) for kind, arg in pairs]

    def _change(self, container: Any, name: str, args: list[Any]) -> Any:
        # OrderedDict's other methods call a subclass's `__setitem__`, which would not be traced.
        if type(container) is not container_type(container) and name not in (
            "__setitem__",
            "append",
        ):
            raise Refusal(f"it calls {name} on {name_of(container)}")
        if name == "__setitem__" and type(args[0]) is slice:
            args[1] = self.as_items(args[1])
        return self.change(container, name, *args)
