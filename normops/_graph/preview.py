"""Run a rewritten graph on fake tensors, to learn which kernels it needs before it runs."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._fused import ops
from .._planner.gather.passes import Gather
from .._planner.spec import Scalar
from .._runtime import ahead, signature, support
from .._runtime.validation import Declined
from .effects import may_switch_state, value

log = logging.getLogger("normops")


def compile_ahead(forward: Callable[..., Any], inputs: list[Any]) -> None:
    """`forward` is a trace's, which takes a list of its inputs and a list for its counters."""
    devices = {each.device for each in inputs if isinstance(each, Tensor)}
    for device in filter(ahead.can_help, devices):
        if not support.obstacle(device):
            specs = [spec for where, spec in specs_of(forward, inputs) if where == device]
            ahead.compile_all(specs, device)


def compile_for_inductor(module: fx.GraphModule) -> None:
    """Inductor calls our ops one by one, and mostly keeps the layouts that the graph gives them."""
    inputs = [value(node) for node in module.graph.find_nodes(op="placeholder")]
    if not any(map(may_switch_state, module.graph.nodes)):
        compile_ahead(lambda fakes, _: module.forward(*fakes), inputs)


def specs_of(forward: Callable[..., Any], inputs: list[Any]) -> list[tuple[torch.device, Any]]:
    preview = _Preview()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)  # type: ignore[arg-type, return-value]
    with torch.set_grad_enabled(torch.is_grad_enabled()), hooks, _compat.fake_mode():
        try:
            with preview:
                forward(list(map(_stand_in, inputs)), [])
        except Exception:  # The real run will raise this too, or else needs no help here.
            log.debug("a preview ended early", exc_info=True)
    return preview.specs


def _stand_in(real: Any) -> Any:
    """The functions among a graph's inputs are those that change Python objects."""
    if isinstance(real, Tensor):
        like = signature.describe(real)
        shape, strides = (tuple(map(_compat.hint, each)) for each in like[:2])
        return _fake(like._replace(shape=shape, strides=strides), real.device, real.requires_grad)
    return (lambda *_: None) if callable(real) else _compat.hint(real)


def _fake(like: Any, device: torch.device, requires_grad: bool) -> Tensor:
    dtype = getattr(torch, like.dtype)
    fake = torch.empty_strided(like.shape, like.strides, dtype=dtype, device=device)
    with torch.enable_grad():  # It is no leaf, so that it may be written to.
        return fake.requires_grad_().clone() if requires_grad else fake


class _Preview(TorchFunctionMode):
    """This answers each of our ops with the tensors that its plan would allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.specs: list[tuple[torch.device, Any]] = []
        self.known: dict[Any, Any] = {}

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (override := ops.OVERRIDES.get(op)):
            return op(*args, **(kwargs or {}))
        described = tuple(map(_describe, range(99), (*args, *override.defaults[len(args) :])))
        records, device = (
            torch.is_grad_enabled() and _compat.any_requires_grad(*args),
            args[0].device,
        )
        if (op, described) not in self.known:
            try:
                spec = self.known[op, described] = override.describe(*described)
            except Declined:
                return op(*args)
            self.specs += [(device, each) for each in (spec, *ahead.backward_of([spec] * records))]
        spec = self.known[op, described]
        if isinstance(spec, Gather):
            likes = [spec.allocations[slot - len(described)] for slot in spec.results]
        else:
            likes = [name and getattr(spec.outputs, name) for name in spec.returns]
        results = [like and _fake(like, device, records) for like in likes]
        return results if isinstance(spec, Gather) or results[1:] else results[0]


def _describe(slot: int, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return signature.describe(argument)._replace(slot=slot)
    return (
        Scalar(slot)
        if type(argument) is float
        else tuple(argument)
        if type(argument) is list
        else argument
    )
