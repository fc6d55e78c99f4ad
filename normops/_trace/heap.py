"""Read and write Python objects on behalf of traced code.

An *outside* object existed before the call, and has a variable in the guards. Reading from it adds
a guard. Writing to it leaves it untouched: the write goes to a private copy of its contents, and
becomes a node of the graph. A *local* object was made by the traced code, which changes it freely.
Once a local object is *exported* to the graph, its later changes become nodes too.

The graph runs these nodes in Python's order. So after an error, the same changes stand.
"""

import sys
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, fx

from .. import _compat
from . import values
from .guards import Guards
from .recorder import Recorder, in_python
from .values import (
    DESCRIPTORS,
    MISSING,
    SYMBOLIC,
    Number,
    Refusal,
    Traced,
    is_a,
    is_constant,
    name_of,
)

CONTAINERS = OrderedDict, dict, list, set
# These are guarded by identity. They belong to the program, and not to one model.
PINNED = (
    type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, *DESCRIPTORS,
    types.GetSetDescriptorType, types.MemberDescriptorType, *_compat.OP_TYPES,
)  # fmt: skip
# A hook is too much Python to check. These are known to run each op as it is, and then to copy
# their attributes from its first argument.
METADATA_CARRIERS = {"monai.data.meta_tensor.MetaTensor"}
HARMLESS_OVERRIDES = {
    "__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__firstlineno__",
    "__static_attributes__", "__new__", "__init__", "__repr__", "__str__",
}  # fmt: skip
IMMUTABLE_TYPE = 1 << 8  # in a class's `__flags__`


def container_type(value: Any) -> Any:
    return next((kind for kind in CONTAINERS if is_a(value, kind)), None)


def only_carries_metadata(kind: type, hook: Any) -> bool:
    """Return whether every op is known to compute on this subclass what it does on a Tensor."""
    if f"{kind.__module__}.{kind.__qualname__}" in METADATA_CARRIERS:
        return True
    names = {name for base in kind.__mro__[: kind.__mro__.index(Tensor)] for name in vars(base)}
    overrides = {name for name in names if hasattr(Tensor, name)} - HARMLESS_OVERRIDES
    return not overrides and hook is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


def instance_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


class Heap:
    def __init__(self, history: dict[str, Any]) -> None:
        self.guards = Guards()
        self.recorder = Recorder(self.guards, history)
        self.changes = False  # whether the graph changes an outside object
        # These tables are indexed by `id`, so `_alive` holds their objects.
        self._alive: list[Any] = []
        self._variables: dict[int, str] = {}  # of the outside objects
        self._adopted: dict[int, Any] = {}
        self._contents: dict[int, Any] = {}
        self._unread: dict[int, Any] = {}  # what was added to a container that has no copy yet
        self._exported: dict[int, fx.Node] = {}
        self._namespaces: dict[type, list[Any]] = {}
        self._compared: set[type] = set()  # the types whose objects' identities matter

    def variable(self, value: Any) -> str | None:
        """Return the variable of an outside object, and None for any other value."""
        return self._variables.get(id(value))

    def _remember(self, value: Any, variable: str) -> Any:
        self._alive.append(value)
        self._variables.setdefault(id(value), variable)
        return value

    def fixed(self, value: Any) -> Any:
        """Make an outside object of one that every call finds in the same place."""
        return self._remember(value, self.guards.constant(value))

    def pin(self, value: Any) -> None:
        """Guard that an outside object stays this very object."""
        if (variable := self.variable(value)) not in (
            None,
            constant := self.guards.constant(value),
        ):
            self.guards.require(f"{variable} is {constant}")

    def adopt(self, value: Any, variable: str) -> Any:
        """Guard a value that was read from outside, and return what traced code sees of it."""
        guards, kind = self.guards, type(value)
        if is_constant(value) and not self._varies(value, variable):
            guards.require_same(variable, value)
            return value
        if is_a(value, PINNED):
            guards.require(f"{variable} is {guards.constant(value)}")
            return self.fixed(value)
        if id(value) in self._adopted:
            if variable != (first := self.variable(self._adopted[id(value)])):
                guards.require(f"{variable} is {first}")
            return self._adopted[id(value)]
        if kind in SYMBOLIC:
            raise Refusal("it uses a symbolic number of another tracer")
        guards.require(f"type({variable}) is {guards.constant(kind)}")
        if kind is int:
            return self.recorder.symbol(variable, value)
        if kind is float:
            return Number(variable, value)
        if issubclass(kind, Tensor) and kind not in (Tensor, torch.nn.Parameter):
            self._check_subclass(kind)
        self._alive.append(value)
        if kind is types.MethodType:
            parts = [self._read(value, variable, name) for name in ("__func__", "__self__")]
            return self._remember(types.MethodType(*parts), variable)
        if issubclass(kind, tuple):
            return self._adopt_tuple(value, variable)
        seen = self.recorder.tensor(value, variable) if issubclass(kind, Tensor) else value
        self._adopted[id(value)] = self._remember(seen, variable)
        return seen

    def _check_subclass(self, kind: type) -> None:
        """The graph runs on the subclass itself, which then sees our ops in place of stock's."""
        hook = self.lookup(kind, "__torch_function__")
        if self.recorder.subclass or not only_carries_metadata(
            kind, getattr(hook, "__func__", hook)
        ):
            raise Refusal(f"it uses a {kind.__name__}, which is a tensor subclass")
        self.recorder.subclass = kind

    def fixed_number(self, value: Any) -> Any:
        """Return a Number's value, and guard it. Return any other value as it is."""
        if type(value) is not Number:
            return value
        self.guards.require_same(value.variable, value.value)
        return value.value

    def _varies(self, value: Any, variable: str) -> bool:
        """Return whether it is a number, or a tuple of integers, that differed in another trace."""
        path = self.guards.paths.get(variable, variable)
        if type(value) in (tuple, torch.Size):
            indexed = [(f"{path}[{i}]", each) for i, each in enumerate(value) if type(each) is int]
            return bool(sum(self.recorder.varies(*each) for each in indexed))
        return type(value) in (int, float) and self.recorder.varies(path, value)

    def _adopt_tuple(self, value: Any, variable: str) -> Any:
        kind = type(value)
        if kind.__dictoffset__ or type(kind.__getitem__) not in DESCRIPTORS:
            raise Refusal(f"it uses {name_of(value)}, which is more than a tuple")
        items = values.rebuilt(kind, self._adopt_items(tuple, value, variable))
        return self._remember(items, variable) if items else items

    def _adopt_items(self, kind: Any, value: Any, variable: str) -> list[Any]:
        self.guards.require(f"{kind.__name__}.__len__({variable}) == {kind.__len__(value)}")
        template = "{}[{}]" if kind is tuple else "list.__getitem__({}, {})"
        return [
            self.adopt(each, self.guards.let(template, variable, str(index)))
            for index, each in enumerate(kind.__iter__(value))
        ]

    def _read(self, value: Any, variable: str, name: str) -> Any:
        return self.adopt(getattr(value, name), self.guards.let(f"{{}}.{name}", variable))

    def field(self, value: Any, name: str) -> Any:
        """Read an attribute that is a field of a C structure, so that reading runs no code."""
        variable = self.variable(value)
        if variable and not is_a(value, (tuple, types.MethodType)):  # These are copies already.
            return self._read(value, variable, name)
        return getattr(value, name)

    # Classes

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        """Find a name in a class or its bases, as Python does. `after` is for `super`."""
        if kind not in self._namespaces:
            self._namespaces[kind] = [self.fixed(vars(base)) for base in kind.__mro__]
            if not kind.__flags__ & IMMUTABLE_TYPE:
                names = map(self.guards.constant, (kind, kind.__mro__))
                self.guards.require("{}.__mro__ is {}".format(*names))
        start = kind.__mro__.index(after) + 1 if after else 0
        for base, namespace in zip(
            kind.__mro__[start:], self._namespaces[kind][start:], strict=True
        ):
            if base.__flags__ & IMMUTABLE_TYPE:
                found = namespace.get(name, MISSING)
                found = found if found is MISSING or is_constant(found) else self.fixed(found)
            else:
                found = self.item(namespace, name, f"{self.guards.constant(base)}.{name}")
            if found is not MISSING:
                return found
        return MISSING

    # Containers

    def key(self, value: Any) -> str:
        """Return the guards' expression for a key of an outside dict."""
        if is_constant(value) or is_a(value, PINNED):
            return self.guards.constant(value)
        raise Refusal(f"it uses {name_of(value)} as the key of a dict that outlives the call")

    def item(self, mapping: Any, key: Any, path: str | None = None) -> Any:
        """Return a dict's value, or MISSING. The dict's other entries stay unguarded."""
        variable = self.variable(mapping)
        if not variable or id(mapping) in self._contents:
            return self.contents(mapping).get(key, MISSING)
        if key in (unread := self._unread.get(id(mapping), {})):
            return unread[key]
        return self._outside_item(mapping, variable, key, path)

    def _outside_item(self, mapping: Any, variable: str, key: Any, path: str | None = None) -> Any:
        # A subclass's own methods must not run here, or in the guards.
        exact = type(mapping) in (dict, OrderedDict, types.MappingProxyType)
        value = mapping.get(key, MISSING) if exact else dict.get(mapping, key, MISSING)
        names = variable, self.key(key)
        if value is MISSING:
            absent = "{1} not in {0}" if exact else "not dict.__contains__({0}, {1})"
            self.guards.require(absent.format(*names))
            return MISSING
        found = self.guards.let("{}[{}]" if exact else "dict.get({}, {}, MISSING)", *names)
        if path:
            self.guards.paths[found] = path
        return self.adopt(value, found)

    def contents(self, container: Any) -> Any:
        """Return a builtin list, dict or set that holds what traced code sees in this one."""
        kind, variable = container_type(container), self.variable(container)
        if not variable and type(container) is kind:
            return container
        if id(container) not in self._contents:
            self._alive.append(container)
            self._contents[id(container)] = self._copy(container, variable) if variable else kind()
        return self._contents[id(container)]

    def _copy(self, container: Any, variable: str) -> Any:
        kind, guards = container_type(container), self.guards
        unread = self._unread.pop(id(container), ())
        if kind is list:
            return [*self._adopt_items(list, container, variable), *unread]
        keys = tuple(kind.__iter__(container))
        listed = guards.let("tuple({}.__iter__({}))", guards.constant(kind), variable)
        if not all(is_constant(key) or is_a(key, PINNED) for key in keys):
            raise Refusal(f"it reads all of {name_of(container)} whose keys are objects")
        if all(type(key) is str for key in keys):
            guards.require(f"{listed} == {guards.constant(keys)}")
        else:
            guards.require(f"len({listed}) == {len(keys)}")
            for index, key in enumerate(keys):
                guards.require_same(f"{listed}[{index}]", key)
        if kind is set:
            return set.copy(container)
        entries = kind((key, self._outside_item(container, variable, key)) for key in keys)
        entries.update(unread)
        return entries

    def change(self, container: Any, name: str, *args: Any, owner: Any = None) -> Any:
        """Call a method that changes a list, a dict or a set.

        Args:
            owner: the object whose `__dict__` the container is.
        """
        kind, outside = container_type(container), self.variable(container)
        if outside or id(container) in self._exported:
            self._record(getattr(kind, name), *map(self.export, (container, *args)))
        if outside:
            self.changes = True
            self.compare_identities(container if owner is None else owner)
            if id(container) not in self._contents:
                # These two need no guards on the contents, so a log that grows is traced once.
                if name == "append":
                    return self._unread.setdefault(id(container), []).append(*args)
                if name == "__setitem__" and kind is not list:
                    return self._unread.setdefault(id(container), {}).__setitem__(*args)
        return getattr(self.contents(container), name)(*args)

    def compare_identities(self, value: Any) -> None:
        """Note that the trace is wrong if this outside object turns out to be another one too."""
        if self.variable(value) and not is_a(value, (Traced, *PINNED)):
            self._compared.add(type(value))

    def guard_identities(self) -> None:
        """The guards on tensors already fail if one tensor stands in two places."""
        for kind in self._compared:
            names = {self.variable(each) for each in self._alive if type(each) is kind} - {None}
            if len(names) > 1:
                listed = ", ".join(sorted(names))  # type: ignore[type-var, arg-type]
                self.guards.require(f"len(set(map(id, ({listed})))) == {len(names)}")

    # Export

    def _record(self, function: Any, *args: Any) -> fx.Node:
        return self.recorder.node(in_python, (self.recorder.argument(function), *args))

    def export(self, value: Any) -> Any:
        """Return the graph's argument for a value that outlives the call."""
        kind = type(value)
        if kind in (Traced, Number, *SYMBOLIC) or is_constant(value):
            return self.recorder.argument(value)
        if variable := self.variable(value):
            return self.recorder.input(variable)
        if id(value) not in self._exported:
            self._alive.append(value)
            self._build(value)
        return self._exported[id(value)]

    def _build(self, value: Any) -> None:
        kind, base = type(value), container_type(value)
        if issubclass(kind, tuple) and not kind.__dictoffset__:
            items = tuple(map(self.export, tuple.__iter__(value)))
            self._exported[id(value)] = self._record(
                values.rebuilt, self.recorder.argument(kind), items
            )
            return
        if kind is not base and not is_instantiable(kind):
            raise Refusal(f"it returns or stores {name_of(value)}")
        # The empty object comes first, because its contents may refer to it.
        node = self._record((base or object).__new__, self.recorder.argument(kind))
        self._exported[id(value)] = node
        if base in (list, set):
            fill = list.extend if base is list else set.update
            self._record(fill, node, tuple(map(self.export, self.contents(value))))
        elif base:
            for entry in self.contents(value).items():
                self._record(base.__setitem__, node, *map(self.export, entry))
        if kind is not base:
            attributes = self._record(instance_dict, node)
            self._exported[id(instance_dict(value))] = attributes
            for entry in instance_dict(value).items():
                self._record(dict.__setitem__, attributes, *map(self.export, entry))

    def imported(self, name: str) -> Any:
        __import__(name)
        return self.item(self.fixed(sys.modules), name)


def is_instantiable(kind: type) -> bool:
    """Return whether all of an instance's state is in its `__dict__` and a builtin container."""
    builtin = [base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE]
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    simple = set(builtin) <= {*CONTAINERS, object} and kind not in builtin
    return simple and bool(kind.__dictoffset__) and not (has_slots or hasattr(kind, "__del__"))
