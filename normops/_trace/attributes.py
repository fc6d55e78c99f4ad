"""Python's rules for reading and setting attributes, applied to traced values."""

import abc
import collections
import functools
import types
from typing import Any

from torch import Tensor

from .. import _compat
from . import values
from .heap import IMMUTABLE_TYPE, Heap, instance_dict
from .values import DESCRIPTORS, MISSING, Refusal, Traced, is_a, is_constant, name_of, type_of

# A fake tensor has the real one's value of these attributes, and the guards cover them.
METADATA = {
    "shape", "ndim", "dtype", "device", "layout", "requires_grad", "itemsize", "is_cuda", "is_cpu",
    "is_meta", "is_mps", "is_xpu", "is_sparse", "is_quantized", "is_nested", "is_mkldnn",
}  # fmt: skip
VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}

FIELDS = types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
# The properties of these classes are written in C, and only read a field.
SIMPLE = object, type, types.FunctionType, types.MethodType, types.BuiltinFunctionType
# These classes find attributes in the standard way.
ORDINARY = {
    *SIMPLE, types.ModuleType, types.SimpleNamespace, dict, list, tuple, set, frozenset, str, int,
    float, range, slice, property, collections.defaultdict, collections.deque, functools.partial,
}  # fmt: skip


class Attributes(Heap, abc.ABC):
    @abc.abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a value, as the traced code would."""

    @abc.abstractmethod
    def op(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a function on tensors, or the tensor method of this name."""

    def getattr(self, value: Any, name: str, default: Any = MISSING) -> Any:
        try:
            found = self._find(value, name)
        except values.Raised as raised:
            if not issubclass(raised.kind, AttributeError):
                raise
            found = MISSING
        try:
            if found is MISSING:
                found = self._fall_back(value, name)
        except values.Raised as raised:
            if default is MISSING or not issubclass(raised.kind, AttributeError):
                raise
            return default
        return found

    def _fall_back(self, value: Any, name: str) -> Any:
        if type(value) is types.ModuleType:
            hook = self.item(self.namespace(value), "__getattr__")
        else:
            hook = self.special(value, "__getattr__")
        if hook is MISSING:
            raise values.Raised(AttributeError)
        return self.call(hook, name)

    def special(self, value: Any, name: str) -> Any:
        """Return a special method, which Python looks up on the class alone, or MISSING."""
        found = self.lookup(type_of(value), name)
        return found if found is MISSING else self._bind(found, name, value, type_of(value))

    def namespace(self, value: Any) -> dict[str, Any]:
        """Return an object's `__dict__`."""
        return self.field(value, "__dict__") if self.variable(value) else instance_dict(value)

    def _find(self, value: Any, name: str) -> Any:
        kind = type_of(value)
        if type(value) is Traced:
            return self._of_tensor(value, name)
        if kind is super:
            owner = value.__self_class__
            found = self.lookup(owner, name, after=value.__thisclass__)
            instance = MISSING if value.__self__ is owner else value.__self__
            return found if found is MISSING else self._bind(found, name, instance, owner)
        if is_a(value, _compat.OP_TYPES) and not name.startswith("_"):
            # `torch.ops` makes its attributes on demand, and never replaces one.
            found = getattr(value, name, MISSING)
            return found if found is MISSING else self.fixed(found)
        hook = self.lookup(kind, "__getattribute__")
        if type(hook) not in DESCRIPTORS:
            return self.call(hook, value, name)
        if hook.__objclass__ not in ORDINARY and not is_constant(value):
            raise Refusal(f"it reads an attribute of {name_of(value)}")
        return self.find_in_the_standard_way(value, name)

    def find_in_the_standard_way(self, value: Any, name: str) -> Any:
        """This is `object.__getattribute__`, but it returns MISSING where that would raise."""
        kind = type_of(value)
        inherited = self.lookup(kind, name)
        if inherited is MISSING or not self._takes_priority(inherited):
            if is_a(value, type):
                if (own := self.lookup(value, name)) is not MISSING:
                    return self._bind(own, name, MISSING, value)
            elif kind.__dictoffset__:
                if is_constant(value):  # an enum's member
                    self.fixed(value)
                if (own := self.item(self.namespace(value), name)) is not MISSING:
                    return own
        return inherited if inherited is MISSING else self._bind(inherited, name, value, kind)

    def _takes_priority(self, found: Any) -> bool:
        """Return whether a class's attribute is a data descriptor, which hides an instance's."""
        kind = type_of(found)
        return any(self.lookup(kind, name) is not MISSING for name in ("__set__", "__delete__"))

    def _bind(self, found: Any, name: str, instance: Any, owner: type) -> Any:
        """Apply the descriptor protocol. `instance` is MISSING where the class itself is asked."""
        kind = type_of(found)
        if kind is staticmethod:
            return self.field(found, "__func__")
        if kind is classmethod:
            return types.MethodType(self.field(found, "__func__"), owner)
        if (getter := self.lookup(kind, "__get__")) is MISSING:
            return found
        if type(getter) not in DESCRIPTORS:
            return self.call(getter, found, None if instance is MISSING else instance, owner)
        if kind is types.ClassMethodDescriptorType:
            return types.MethodType(found, owner)
        if kind in (types.FunctionType, *DESCRIPTORS):
            return found if instance is MISSING else types.MethodType(found, instance)
        if issubclass(kind, property):
            return found if instance is MISSING else self.call(self.field(found, "fget"), instance)
        if name == "__class__":
            return owner
        if instance is not MISSING and type(instance) not in values.SYMBOLIC:
            if name == "__dict__" and not is_a(instance, type):
                return self.namespace(instance)
            if kind in FIELDS or is_constant(instance) or _reads_a_field(found, name):
                return self.field(instance, name)
        raise Refusal(f"it reads {owner.__name__}.{name}")

    def _of_tensor(self, tensor: Traced, name: str) -> Any:
        found = self.lookup(tensor.kind, name)
        if found is not MISSING and found is vars(Tensor.__base__).get(name):
            if name in METADATA:
                return getattr(tensor.fake, name)
            if name in VIEWS:
                return self.op(getattr, tensor, name)
        if found is MISSING:
            # An in-place op returns its input, together with the attributes that were set on that.
            for variable, (real, fake) in list(self.recorder.tensors.items()):
                if fake is tensor.fake:
                    own = self.adopt(vars(real), self.guards.let("{}.__dict__", variable))
                    return self.item(own, name)
            if tensor.kind is self.recorder.subclass:
                raise Refusal(f"it reads {name} of {name_of(tensor)} that it computed")
        return found if found is MISSING else self._bind(found, name, tensor, tensor.kind)

    def setattr(self, value: Any, name: str, item: Any) -> None:
        if type(value) is Traced or is_a(value, type):
            raise Refusal(f"it sets an attribute of {name_of(value)}")
        self.call(self.special(value, "__setattr__"), name, item)

    def set_in_the_standard_way(self, value: Any, name: str, item: Any) -> None:
        """This is `object.__setattr__`."""
        kind = type_of(value)
        found = self.lookup(kind, name)
        if type(found) is property:
            self.call(self.field(found, "fset"), value, item)
        elif (found is not MISSING and self._takes_priority(found)) or not _is_open_to_writes(
            value
        ):
            raise Refusal(f"it sets {kind.__name__}.{name}")
        else:
            self.change(self.namespace(value), "__setitem__", name, item, owner=value)


def _reads_a_field(descriptor: Any, name: str) -> bool:
    is_getter = type(descriptor) is types.GetSetDescriptorType
    return is_getter and descriptor.__objclass__ in SIMPLE and name != "__dict__"


def _is_open_to_writes(value: Any) -> bool:
    kind = type(value)
    made_in_python = not kind.__flags__ & IMMUTABLE_TYPE and not is_a(value, (Traced, type))
    return bool(kind.__dictoffset__) and (made_in_python or kind is types.SimpleNamespace)
