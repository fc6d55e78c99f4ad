"""The allow-list of functions that are not interpreted. Traced code may call no other C function.

Each entry of FUNCTIONS takes the tracer, and then the arguments of the function that it stands for.
"""

import abc
import functools
import inspect
import itertools
import math
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat, functional
from .._fused import schemas, sync
from . import values
from .heap import container_type, is_instantiable
from .operators import Operators
from .values import DESCRIPTORS, MISSING, SYMBOLIC, Raised, Refusal, Traced, is_a, name_of, type_of

FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# The result of these depends on nothing but their arguments.
PURE = (
    round, pow, str, repr, format, chr, ord, range, complex, operator.index, torch.device,
    torch.finfo, torch.iinfo, torch.promote_types,
    *(each for module in (math, np) for each in vars(module).values()
      if is_a(each, np.ufunc) or (module is math and callable(each))),
)  # fmt: skip
# These read PyTorch's settings. The guards make the same call, and compare its result.
SETTINGS = (
    torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype,
    torch.is_inference_mode_enabled, torch.distributed.is_available, *_compat.SETTINGS,
)  # fmt: skip
# A fake tensor gives the same answer to these as the real one.
QUERIES = {
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point",
    "is_complex", "get_device", "result_type", "__len__",
}  # fmt: skip
# Only an input's fake is sure to have the real strides.
STRIDE_QUERIES = {"stride", "is_contiguous"}


def _public(*namespaces: Any) -> Iterator[tuple[str, Any]]:
    for namespace in namespaces:
        yield from ((n, getattr(namespace, n)) for n in dir(namespace) if not n.startswith("_"))


# These become nodes of the graph, which calls them as they are.
OP_MODULES = *_compat.OP_MODULES, F.__name__, torch.functional.__name__, functional.__name__
TENSOR_FUNCTIONS = {
    function
    for name, function in _public(*_compat.OP_NAMESPACES, F, torch.functional, functional)
    if is_a(function, (types.FunctionType, types.BuiltinFunctionType))
    # The max pools are wrapped by a function of another module.
    and (function.__module__ in OP_MODULES or "max_pool" in name)
} | {_compat.weight_norm}
TENSOR_METHODS = {
    method: name
    for kind in Tensor.__mro__[:-1]
    for name, method in vars(kind).items()
    if (not name.startswith("_") or name.endswith("__"))
    and (
        is_a(method, DESCRIPTORS)
        or (is_a(method, types.FunctionType) and _compat.is_torchs(method))
    )
}


def stands_for(*functions: Any) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def tensor_op(tracer: Operators, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a function, or the tensor method of this name, unless it only asks for metadata."""
    name = target if isinstance(target, str) else target.__name__
    if name in STRIDE_QUERIES and not tracer.variable(args[0]):
        raise Refusal("it asks for the strides of a tensor that it computed")
    if name not in QUERIES and name not in STRIDE_QUERIES:
        return tracer.op(target, *args, **kwargs)
    if name == "__len__":  # `len` would fix a symbolic size
        return args[0].fake.size(0)
    fakes = [each.fake if type(each) is Traced else tracer.plain(each) for each in args]
    function = getattr(Tensor, name) if isinstance(target, str) else target
    return function(*fakes, **tracer.plain(kwargs))


def _pure(function: Any, tracer: Operators, /, *args: Any, **kwargs: Any) -> Any:
    return function(*tracer.plain(args), **tracer.plain(kwargs))


def _setting(function: Any, tracer: Operators, /, *args: Any) -> Any:
    args, guards = tracer.plain(args), tracer.guards
    variable = guards.let("{}(*{})", guards.constant(function), repr(args))
    guards.require_same(variable, result := function(*args))
    return result


def _rounding(function: Any, symbolic: Any, tracer: Operators, /, *args: Any) -> Any:
    if function is float and [*map(type, args)] == [values.Number]:
        return args[0]
    if len(args) == 1 and type(args[0]) in SYMBOLIC:
        return symbolic(*args)
    return function(*tracer.plain(args))


def _operator(name: str, tracer: Operators, /, *args: Any) -> Any:
    return tracer.operate(name, *args)


def _iterating(function: Any, tracer: Operators, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(tracer.iterate, args), **tracer.plain(kwargs))


def _ordering(function: Any, tracer: Operators, /, *args: Any, key: Any = None, **rest: Any) -> Any:
    def rank(item: Any) -> Any:
        return tracer.plain(item if key is None else tracer.call(key, item), symbolic=True)

    return function(
        tracer.iterate(*args) if len(args) == 1 else args, key=rank, **tracer.plain(rest)
    )


FUNCTIONS |= {each: functools.partial(_pure, each) for each in PURE}
FUNCTIONS |= {each: functools.partial(_setting, each) for each in SETTINGS}
FUNCTIONS |= {each: functools.partial(_ordering, each) for each in (min, max, sorted)}
FUNCTIONS |= {
    each: functools.partial(_iterating, each) for each in (zip, itertools.chain, itertools.product)
}
FUNCTIONS |= {
    getattr(operator, name): functools.partial(_operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "eq", "ne")
}
FUNCTIONS |= {
    function: functools.partial(_rounding, function, symbolic)
    for function, symbolic in [
        (int, torch.sym_int), (float, torch.sym_float),
        (math.ceil, math.ceil), (math.floor, math.floor),
    ]
}  # fmt: skip
FUNCTIONS |= {
    bool: lambda tracer, value=False: tracer.truth(value),
    len: lambda tracer, value: tracer.invoke(value, "__len__"),
    iter: lambda tracer, value: tracer.iterate(value),
    list: lambda tracer, items=(): tracer.as_items(items),
    tuple: lambda tracer, items=(): tuple(tracer.iterate(items)),
    set: lambda tracer, items=(): set(map(tracer.as_key, tracer.iterate(items))),
    frozenset: lambda tracer, items=(): frozenset(map(tracer.as_key, tracer.iterate(items))),
    dict: lambda tracer, items=(), /, **more: tracer.as_entries(items) | more,
    OrderedDict: lambda tracer, items=(), /, **more: OrderedDict(tracer.as_entries(items) | more),
    slice: lambda tracer, *args: slice(*args),
    torch.Size: lambda tracer, items: torch.Size(tracer.plain(tracer.as_items(items), True)),
    any: lambda tracer, items: any(map(tracer.truth, tracer.iterate(items))),
    all: lambda tracer, items: all(map(tracer.truth, tracer.iterate(items))),
    enumerate: lambda tracer, items, start=0: enumerate(tracer.iterate(items), tracer.plain(start)),
    itertools.repeat: lambda tracer, item, times: itertools.repeat(item, tracer.plain(times)),
    divmod: lambda tracer, *args: (tracer.operate("floordiv", *args), tracer.operate("mod", *args)),
    callable: lambda tracer, value: tracer.lookup(type_of(value), "__call__") is not MISSING,
    type: lambda tracer, value: type_of(value),
    getattr: lambda tracer, value, name, *rest: tracer.getattr(value, tracer.plain(name), *rest),
    setattr: lambda tracer, value, name, item: tracer.setattr(value, tracer.plain(name), item),
    vars: lambda tracer, value: tracer.getattr(value, "__dict__"),
    super: lambda tracer, kind, value: super(kind, value),
    functools.partial: lambda tracer, f, /, *args, **more: functools.partial(f, *args, **more),
    operator.getitem: lambda tracer, value, key: tracer.getitem(value, key),
    object.__setattr__: lambda tracer, *args: tracer.set_in_the_standard_way(*args),
    torch.is_grad_enabled: lambda tracer: torch.is_grad_enabled(),
    _compat.log_api_usage: lambda tracer, name: None,
}  # fmt: skip


@stands_for(abs)
def _abs(tracer: Operators, value: Any) -> Any:
    return tracer.operate("abs", value)


@stands_for(hasattr)
def _hasattr(tracer: Operators, value: Any, name: str) -> bool:
    return tracer.getattr(value, tracer.plain(name), absent := object()) is not absent


@stands_for(itertools.islice)
def _islice(tracer: Operators, items: Any, *bounds: Any) -> Any:
    return itertools.islice(tracer.iterate(items), *tracer.plain(bounds))


@stands_for(next)
def _next(tracer: Operators, iterator: Any, default: Any = MISSING) -> Any:
    if tracer.iterate(iterator) is not iterator:
        raise Raised(TypeError)
    if (item := next(iterator, default)) is MISSING:
        raise Raised(StopIteration)
    return item


@stands_for(reversed)
def _reversed(tracer: Operators, items: Any) -> Any:
    if is_a(items, tuple):
        return reversed(tracer.as_items(items))
    if tracer.special(items, "__reversed__") is not MISSING:
        return tracer.invoke(items, "__reversed__")
    indices = range(tracer.plain(tracer.invoke(items, "__len__")))
    return (tracer.getitem(items, index) for index in reversed(indices))


@stands_for(map)
def _map(tracer: Operators, function: Any, *iterables: Any) -> Any:
    return map(functools.partial(tracer.call, function), *map(tracer.iterate, iterables))


@stands_for(filter)
def _filter(tracer: Operators, test: Any, items: Any) -> Any:
    test = bool if test is None else test
    return filter(lambda item: tracer.truth(tracer.call(test, item)), tracer.iterate(items))


@stands_for(functools.reduce)
def _reduce(tracer: Operators, function: Any, items: Any, *start: Any) -> Any:
    return functools.reduce(functools.partial(tracer.call, function), tracer.iterate(items), *start)


@stands_for(sum)
def _sum(tracer: Operators, items: Any, start: Any = 0) -> Any:
    items = tracer.as_items(items)
    if all(type(each) in (int, float) for each in (start, *items)):
        return sum(items, start)  # From Python 3.12 this is more exact than repeated addition.
    return _reduce(tracer, operator.add, items, start)


@stands_for(math.prod)
def _prod(tracer: Operators, items: Any, start: Any = 1) -> Any:
    return _reduce(tracer, operator.mul, items, start)


@stands_for(_compat.set_grad_enabled)
def _set_grad_enabled(tracer: Operators, mode: bool) -> None:
    torch.set_grad_enabled(mode := tracer.plain(mode))
    tracer.recorder.node(torch.set_grad_enabled, [mode])


@stands_for(*_compat.HAS_TORCH_FUNCTION)
def _has_torch_function(tracer: Operators, *args: Any) -> bool:
    """Another kind of object than a tensor may have the hook too."""
    leaves = _compat.tree_leaves(tracer.as_arguments(args))
    if any(type_of(each) is tracer.recorder.subclass for each in leaves):
        return True
    return _setting(_compat.has_function_mode, tracer)


@stands_for(_compat.FUNCTION_APPLY)
def _apply(tracer: Operators, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if kind is not _compat.SYNC_FUNCTION or not args[0].fake.numel():
        raise Refusal(f"it calls the autograd function {kind.__name__}")
    tracer.pin(kind)
    *operands, group, _ = args
    name = _of_group(operator.attrgetter("group_name"), tracer, group)
    return tracer.op(schemas.shared_norm.op, *sync.arguments(*operands, name))  # type: ignore[call-arg]


def _of_group(function: Any, tracer: Operators, group: Any = None) -> Any:
    guards, variable = tracer.guards, tracer.variable(group) or "None"
    guards.require_same(guards.let("{}({})", guards.constant(function), variable), function(group))
    return function(group)


if torch.distributed.is_available():
    _size = torch.distributed.get_world_size
    FUNCTIONS[_size] = functools.partial(_of_group, _size)


# Classes


@stands_for(isinstance)
def _isinstance(tracer: Operators, value: Any, kinds: Any) -> bool:
    if is_a(kinds, types.UnionType):
        tracer.pin(kinds)
        kinds = kinds.__args__
    if is_a(kinds, tuple):
        return any(_isinstance(tracer, value, kind) for kind in kinds)
    return type_of(value) is kinds or tracer.truth(tracer.invoke(kinds, "__instancecheck__", value))


@stands_for(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _instancecheck(tracer: Operators, kind: type, value: Any) -> bool:
    if tracer.lookup(type_of(value), "__class__") is not vars(object)["__class__"]:
        raise Refusal(f"it asks for the class of {name_of(value)}, which may pose as another")
    return _issubclass(tracer, type_of(value), kind)


@stands_for(issubclass)
def _issubclass(tracer: Operators, kind: type, bases: Any) -> bool:
    if is_a(bases, tuple):
        return any(_issubclass(tracer, kind, base) for base in bases)
    check = tracer.lookup(type(bases), "__subclasscheck__")
    if check not in (type.__subclasscheck__, abc.ABCMeta.__subclasscheck__):
        raise Refusal(f"it asks {name_of(bases)} about its subclasses")
    tracer.lookup(kind, "__class__")  # This guards the bases.
    result = issubclass(kind, bases)
    if check is not type.__subclasscheck__ and not result:  # A class may be registered later.
        tracer.guards.require(
            "not issubclass({}, {})".format(*map(tracer.guards.constant, (kind, bases)))
        )
    return result


@stands_for(object.__getattribute__)
def _getattribute(tracer: Operators, value: Any, name: str) -> Any:
    if (found := tracer.find_in_the_standard_way(value, tracer.plain(name))) is MISSING:
        raise Raised(AttributeError)
    return found


@stands_for(type.__call__)
def instantiate(tracer: Operators, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(kind, BaseException):  # It can only be raised, which ends the trace.
        return Raised(kind)
    value = tracer.call(tracer.getattr(kind, "__new__"), kind, *args, **kwargs)
    if issubclass(type_of(value), kind):
        initializer = tracer.lookup(type_of(value), "__init__")
        if initializer is not object.__init__ or kind.__new__ is object.__new__:
            tracer.call(initializer, value, *args, **kwargs)
    return value


@stands_for(object.__new__, dict.__new__, list.__new__)
def _new(tracer: Operators, kind: Any, /, *_: Any, **__: Any) -> Any:
    if not is_instantiable(kind):
        raise Refusal(f"it makes a {kind.__name__}")
    base = next((base for base in (dict, list) if issubclass(kind, base)), object)
    return base.__new__(kind)


@stands_for(tuple.__new__)
def _new_tuple(tracer: Operators, kind: Any, items: Any = ()) -> Any:
    return values.rebuilt(kind, tracer.as_items(items))


@stands_for(object.__init__, dict.__init__, OrderedDict.__init__, list.__init__)
def _init(tracer: Operators, value: Any, /, *args: Any, **kwargs: Any) -> None:
    if args or kwargs or (container_type(value) is list and tracer.contents(value)):
        raise Refusal(f"it fills {name_of(value)} through its base class")


class _Signature:
    """It has only the names of the parameters. Its slot keeps it from being exported."""

    __slots__ = ("parameters",)
    parameters: dict[str, object]

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError


@stands_for(inspect.signature)
def _signature(tracer: Operators, function: Any) -> _Signature:
    """diffusers asks for this in every attention layer, and `nn.Module` when a buffer is set."""
    bound = type(function) is types.MethodType
    inner = function.__func__ if bound else function
    if type(inner) is not types.FunctionType or tracer.truth(tracer.namespace(inner)):
        raise Refusal(f"it asks for the signature of {name_of(inner)}")
    tracer.field(inner, "__code__")
    signature = _Signature()
    signature.parameters = {name: _Signature() for name in inspect.signature(function).parameters}
    return signature
