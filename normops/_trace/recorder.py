"""Record tensor ops as an FX graph. Fake tensors give each result's shape, strides and dtype."""

import contextlib
import logging
import operator
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .. import _compat
from .guards import Guards
from .values import LITERALS, SYMBOLIC, Number, Refusal, Traced, is_a, is_same, rebuilt, type_of

VARIES = object()  # in a history, a number that has had several values


def in_python(function: Callable[..., Any], *args: Any) -> Any:
    """The target of a node that builds or changes a Python object, and runs no tensor op."""
    return function(*args)


class Recorder:
    """Args:
    history: the first value that earlier traces of the module saw at each path. Sizes and integers
        that differ from it become symbolic, so that many resolutions take few traces.
    """

    def __init__(self, guards: Guards, history: dict[str, Any]) -> None:
        self.guards, self.history = guards, history
        self.graph, self.mode = fx.Graph(), _compat.fake_mode()
        self.inputs: dict[str, fx.Node] = {}  # by the guards' expression for each
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {}  # the real and the fake, by variable
        self.symbols: dict[str, str] = {}  # the expression for each
        self.draws = False  # whether an op draws random numbers
        self.subclass: type | None = None  # At most one input may be of a subclass.
        self.layer = ""  # the path of the module that is being traced
        self._end_of_inputs = self.graph.placeholder("unused")

    # Inputs

    def input(self, expression: str, example: Any = None) -> fx.Node:
        if expression not in self.inputs:
            with self.graph.inserting_before(self._end_of_inputs):
                self.inputs[expression] = self.graph.placeholder(f"input{len(self.inputs)}")
            self.inputs[expression].meta["example_value"] = example
        return self.inputs[expression]

    def varies(self, path: str, value: Any) -> bool:
        if not is_same(self.history.setdefault(path, value), value):
            self.history[path] = VARIES
        return self.history[path] is VARIES

    def symbol(self, expression: str, value: int, is_size: bool = False) -> Any:
        """Return a symbolic integer. Ops treat a size of 0 or 1 specially, so it stays constant."""
        if is_size and value < 2:
            return value
        symbol = _compat.new_symbol(self.mode, f"symbol{len(self.symbols)}", value, is_size)
        self.symbols[name := _compat.printed(symbol)] = expression
        if is_size:
            self.symbols[f"{name} >= 2"] = ""
        return symbol

    def tensor(self, real: Tensor, variable: str) -> Traced:
        if not _compat.is_dense_backend(real):
            raise Refusal("it uses a sparse, nested, quantized or lazily negated tensor")
        path = self.guards.paths[variable]
        shape = [
            self.symbol(f"{variable}.size({dim})", size, is_size=True)
            if self.varies(f"{path}.size({dim})", size)
            else size
            for dim, size in enumerate(real.shape)
        ]
        strides = self._strides(real, variable, shape) if _is_symbolic(shape) else real.stride()
        with self.mode, torch.inference_mode(False), torch.enable_grad():
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            if real.requires_grad:
                # The fake is no leaf, so it may be written to. The real op will raise if it must.
                fake.copy_(torch.empty((), dtype=real.dtype, device=real.device).requires_grad_())
        self.tensors[variable] = real, fake
        return Traced(self.input(variable, fake), type(real))

    def _strides(self, real: Tensor, variable: str, shape: list[Any]) -> list[Any]:
        """Express each stride as a product of sizes where it is one."""
        known: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(real.dim()), key=real.stride):
            stride = real.stride(dim)
            if stride not in known:
                known[stride] = self.symbol(f"{variable}.stride({dim})", stride, is_size=True)
            known.setdefault(stride * real.size(dim), known[stride] * shape[dim])
        return [known[stride] for stride in real.stride()]

    def argument(self, value: Any) -> Any:
        """Return a tensor or a number as a node takes it."""
        if type(value) is Traced:
            return value.node
        if type(value) is Number:
            return self.input(value.variable)
        if type(value) in SYMBOLIC and (value := _compat.simplified(value)).__class__ in SYMBOLIC:
            return self.input(_compat.printed(value), value)
        return value if type(value) in LITERALS else self.input(self.guards.constant(value), value)

    # Ops

    def node(self, target: Any, args: Any, kwargs: Any = None, result: Any = None) -> fx.Node:
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, tuple(args), kwargs)
        node.meta |= {"example_value": result, "layer": self.layer}
        return node

    def op(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Record a function, or the tensor method of this name. Its result must be tensors."""
        name = target if isinstance(target, str) else target.__name__
        function = getattr(Tensor, target) if isinstance(target, str) else target
        kinds = set[type]()

        def example(argument: Any) -> Any:
            kinds.add(type_of(argument))
            if type(argument) is Traced:
                return argument.fake
            return argument.value if type(argument) is Number else argument

        fakes = fx.node.map_aggregate((args, kwargs), example)
        kind = self.subclass if self.subclass in kinds else Tensor
        try:
            result = self._run(name, function, *fakes)  # type: ignore[misc]
        except Exception as error:
            raise Refusal(f"{name} needs a tensor's values, or rejects its arguments") from error
        node = self.node(target, *fx.node.map_aggregate((args, kwargs), self.argument))  # type: ignore[misc]
        return None if target is operator.setitem else self._traced(name, node, result, kind)

    def _run(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        # The hooks keep fake tensors away from a checkpoint that is open around this call.
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)  # type: ignore[arg-type, return-value]
        with hooks, self.mode, _compat.watching_ops(self._note_draws), _quietly():
            if re.match("interpolate|upsample", name):
                return _compat.interpolated(function, args, kwargs)
            # In eval mode, dropout's Python form copies where the real op returns its input.
            if not self.symbols or "dropout" in name:
                return function(*args, **kwargs)
            with _compat.python_composites():
                return function(*args, **kwargs)

    def _note_draws(self, op: Any, arguments: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws |= arguments.get("dropout_p") != 0  # Attention has the tag in any case.

    def _traced(self, name: str, node: fx.Node, result: Any, kind: Any) -> Any:
        node.meta["example_value"] = result
        if type(result) is _compat.FakeTensor and _compat.is_dense_backend(result):
            return Traced(node, kind)
        if not is_a(result, (tuple, list)):
            raise Refusal(f"{name} returns something other than ordinary tensors")
        items = [
            each
            if each is None
            else self._traced(name, self.node(operator.getitem, (node, i)), each, kind)
            for i, each in enumerate(result)
        ]
        return items if type(result) is list else rebuilt(type(result), items)

    # The end

    def close(self, result: Any) -> fx.GraphModule:
        self.graph.erase_node(self._end_of_inputs)
        self.graph.output(result)
        return fx.GraphModule({}, self.graph)

    def guard_tensors(self) -> None:
        """Call this last, because rewriting the graph may compare symbolic sizes too."""
        guards, pairs = self.guards, self.tensors.values()
        shapes = [[_static(fake.shape), _static(fake.stride())] for _, fake in pairs]
        if pairs:
            check = _compat.tensor_guards([real for real, _ in pairs], *zip(*shapes, strict=True))
            guards.require(f"{guards.constant(check)}({', '.join(self.tensors)})")
        for name, expression in self.symbols.items():
            guards.define(name, expression) if expression else guards.require(name)
        for variable, (_, fake) in self.tensors.items():
            if _is_symbolic(fake.shape):
                for method, values in ("size", fake.shape), ("stride", fake.stride()):
                    expected = "".join(f"{_compat.printed(value)}, " for value in values)
                    guards.require(f"{variable}.{method}() == ({expected})")
        for condition in _compat.symbolic_guards(self.mode):
            guards.require(condition)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """An op that fails on fake tensors logs its error. The model's own code will raise that."""
    logger, thread = logging.getLogger(_compat.FakeTensor.__module__), threading.get_ident()
    logger.addFilter(is_elsewhere := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(is_elsewhere)


def _is_symbolic(sizes: Any) -> bool:
    return None in _static(sizes)


def _static(sizes: Any) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]
