"""Follow calls into Python functions and modules, from one call of a module's `forward`."""

import functools
import inspect
import sys
import types
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from .. import _compat
from . import library
from .bytecode import Frame
from .guards import ARGUMENTS
from .operators import Operators
from .values import DESCRIPTORS, Raised, Refusal, name_of

MAX_STEPS = 2_000_000  # This bounds the instructions of one trace.
# A float's value cannot change the shape, dtype or strides of these ops' results.
ARITHMETIC = {
    prefix + name for name in ("add", "sub", "mul", "div", "truediv") for prefix in ("", "i")
}
HASHABLE = (
    types.FunctionType, types.BuiltinFunctionType, types.ClassMethodDescriptorType, type,
    *DESCRIPTORS, np.ufunc,
)  # fmt: skip


class Tracer(Operators):
    """Args:
    own_override: the type of `fuse`'s replacement for a module's call, which a trace looks past.
    """

    def __init__(self, history: dict[str, Any], own_override: type) -> None:
        super().__init__(history)
        self.own_override, self.grad_mode = own_override, torch.is_grad_enabled()
        self.frames: list[Frame] = []
        self.steps = 0
        self.paths: dict[int, str] = {}  # of the modules, by their `id`
        self.entry = ""  # the place where `forward` returns
        self.handler = ""  # the place of a `try` that an op's error would reach

    def trace(self, *arguments: Any, unwrapped: bool = False) -> fx.GraphModule:
        """Take a module, its arguments and its keyword arguments.

        Args:
            unwrapped: trace the class's `forward`, whatever the module itself has in its place.
        """
        try:
            module, args, kwargs = map(self.adopt, arguments, ARGUMENTS)
            self.guards.require("{}() == {}".format(*map(self.guards.constant, (_state, _state()))))
            self.paths = {id(each): path for path, each in module.named_modules()}
            forward = (
                self.special(module, "forward") if unwrapped else self.getattr(module, "forward")
            )
            result = self.call(forward, *args, **self.contents(kwargs))
            return self.recorder.close(self.export(result))
        except Refusal as refusal:
            refusal.place = refusal.place or self.entry
            raise
        finally:
            torch.set_grad_enabled(self.grad_mode)

    def op(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        for frame in self.frames:
            if "try" in frame.handlers:
                self.handler = self.handler or frame.place
        if torch.is_grad_enabled() != self.grad_mode and not any(
            "with" in frame.handlers for frame in self.frames
        ):
            raise Refusal("it switches the grad mode outside a with block")
        kwargs = {name: self.as_arguments(value) for name, value in kwargs.items()}
        args = self.as_arguments(args)
        if getattr(target, "__name__", target).strip("_") not in ARITHMETIC:
            args, kwargs = fx.node.map_aggregate((args, kwargs), self.fixed_number)  # type: ignore[assignment, misc]
        return self.recorder.op(target, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is types.MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is functools.partial:
            inner, first, more = (self.field(function, n) for n in ("func", "args", "keywords"))
            return self.call(inner, *first, *args, **(self.contents(more) | kwargs))
        if issubclass(kind, HASHABLE) and (handler := self._handler(function)):
            self.pin(function)
            return handler(*args, **kwargs)
        if kind is types.FunctionType:
            frame = Frame(self, function, args, kwargs)
            is_generator = frame.code.co_flags & inspect.CO_GENERATOR
            return self._generate(frame) if is_generator else self._run(frame)[1]
        if kind in DESCRIPTORS and function.__name__ != "__call__":
            return self.method(function.__objclass__, function.__name__, *args, **kwargs)
        if _compat.is_aten_op(function):
            return self.op(function, *args, **kwargs)
        method = self.lookup(kind, "__call__")
        if method is type.__call__ or type(method) is types.FunctionType:
            return self.call(method, function, *args, **kwargs)
        raise Refusal(f"it calls {name_of(function)}")

    def _handler(self, function: Any) -> Any:
        """Return what stands for a function that is not to be interpreted."""
        if function is _compat.MODULE_CALL:
            return self._call_module
        if _compat.is_dynamos_tag(function):
            return lambda *_: None
        if function in library.FUNCTIONS:
            return functools.partial(library.FUNCTIONS[function], self)
        if function in library.TENSOR_FUNCTIONS or function in library.TENSOR_METHODS:
            if type(function) is types.FunctionType:  # The rewrite relies on what these compute.
                self.field(function, "__code__")
                self.field(function, "__defaults__")
            target = library.TENSOR_METHODS.get(function, function)
            return functools.partial(library.tensor_op, self, target)
        return None

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Without hooks, a module's call is its `forward`."""
        own = self.namespace(module)
        for name in _compat.HOOKS:
            if not (variable := self.variable(own)):
                hooked = bool(own[name])
            elif not (hooked := bool(own[name])):
                self.guards.require(f"not {variable}[{name!r}]")
            if hooked:
                raise Refusal(f"it calls {name_of(module)} that has hooks")
        override = self.getattr(module, _compat.CALL_OVERRIDE)
        inner = self.getattr(module, _compat.STOCK_CALL.__name__)
        is_stock = type(inner) is types.MethodType and inner.__func__ is _compat.STOCK_CALL
        if not (is_stock and (override is None or type(override) is self.own_override)):
            raise Refusal(f"it calls {name_of(module)} that is compiled, or whose call is replaced")
        self.pin(inner.__func__)
        outer = self.recorder.layer
        self.recorder.layer = self.paths.get(id(module), outer)
        result = self.call(self.getattr(module, "forward"), *args, **kwargs)
        self.recorder.layer = outer
        return result

    def _generate(self, frame: Frame) -> Generator[Any, None, Any]:
        while True:
            returned, value = self._run(frame)
            if returned:
                return value
            yield value

    def _run(self, frame: Frame) -> tuple[bool, Any]:
        self.frames.append(frame)
        frame.outcome = None
        try:
            while frame.outcome is None:
                if (steps := self.steps + 1) > MAX_STEPS:
                    raise Refusal("it runs too much Python to be worth a trace")
                self.steps = steps
                frame.step()
            return frame.outcome
        except Exception as error:
            refusal = self._placed(error, frame)
            raise refusal from (error.__cause__ if refusal is error else error)
        finally:
            if len(self.frames) == 1:
                self.entry = frame.place
            self.frames.pop()

    def _placed(self, error: Exception, frame: Frame) -> Refusal:
        """Return the refusal for an error in this frame."""
        refusal = error
        if not isinstance(
            refusal, Refusal
        ):  # The model's own code will meet it too, if it is real.
            refusal = Refusal(f"tracing it raises {error!r:.100}")
        elif type(refusal) is Raised and frame.handlers:
            refusal = Refusal(f"{error.args[0]}, and handles that")
        if not refusal.place:
            # The model's own line is of more use than one deep inside a library.
            own = [each for each in self.frames if not _is_library(each)] or self.frames[-1:]
            refusal.place = own[-1].place
            if own[-1] is not frame:
                callee = self.frames[self.frames.index(own[-1]) + 1]
                refusal.args = (f"{refusal.args[0]}, inside {callee.function.__name__}",)
        return refusal


def _is_library(frame: Frame) -> bool:
    package = str(frame.globals.get("__name__")).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _state() -> tuple[Any, ...]:
    """Return the settings on which the dtypes, devices and strides of ops' results depend."""
    return torch.is_grad_enabled(), torch.get_default_dtype(), *_compat.op_settings()
