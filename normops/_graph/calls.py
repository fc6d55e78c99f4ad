"""The ops that a gather can stand for, as they are spelled in a traced graph.

Each entry of CALLS takes a node's arguments, and returns them for the recipe's op of a given name.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._fused import gather
from .._planner.gather import spellings
from .._planner.gather.passes import OPS
from .._planner.spec import ITEMSIZE, accumulation_type
from .._runtime.signature import name_of
from . import patterns, strides
from .effects import Effects, consumers, is_in_place, nodes_in, storages, value
from .patterns import Table, read


class Spelled(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _call(name: str, *args: Any, **kwargs: Any) -> Spelled:
    return Spelled(name, args, kwargs)


def _as(name: str) -> Callable[..., Spelled]:
    return lambda input, *args, **kwargs: _call(name, input, *args, **kwargs)


def _index(input: Any, index: Any) -> Any:
    entries = list(index) if isinstance(index, tuple) else [index]
    if ... in entries:
        named = sum(each is not None for each in entries) - 1
        place = entries.index(...)
        entries[place : place + 1] = [slice(None)] * (value(input).dim() - named)
    kinds = int, slice, type(None), torch.SymInt
    return all(type(value(each)) in kinds for each in entries) and _call("index", input, *entries)


def _arithmetic(name: str) -> Callable[..., Any]:
    def call(input: Any, other: Any, alpha: Any = 1) -> Any:
        is_number = [type(each) in (int, float) for each in (input, other)]
        known = all(map(operator.or_, is_number, map(_is_tensor, (input, other))))
        divides = name != "truediv" or (is_number[1] and other != 0)
        return alpha == 1 and known and divides and _call(name, input, other)

    return call


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: Any = False,
) -> Any:  # fmt: skip
    is_nearest = mode in ("nearest", "nearest-exact") and not recompute_scale_factor
    return is_nearest and _call("interpolate", input, size, scale_factor, mode)


def _activation(target: Any) -> Callable[..., Any]:
    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        activation = patterns.FUSED_ACTIVATIONS[target](input, *args, **kwargs)
        return activation and _call("activate", input, *activation)

    return call


def _cast(input: Any, *_: Any, **__: Any) -> Spelled:
    return _call("cast", input)


def _cat(tensors: Any, dim: Any = 0, *, name: str = "cat") -> Spelled:
    return _call(name, tensors, dim)


def _dropout(input: Any, *args: Any, **kwargs: Any) -> Any:
    return patterns.DROPOUTS[F.dropout](input, *args, **kwargs) and _call("cast", input)


# Only `surgery.py` puts these in a graph, and it counts on a gather to replace them.
NORM_STEPS = (
    spellings.affine, spellings.normalize, spellings.normalize_frozen, gather.normalize_channels,
)  # fmt: skip
# Stock's kernels for these are many times slower than memory in channels last.
SLOW_MOVES = {"pad", "interpolate", "pixel_shuffle", "pixel_unshuffle"}
MOVES = {*SLOW_MOVES, "cat", "stack", "repeat", "tile", "repeat_interleave", "flip", "reshape"}
_SAME_NAME = (
    "reshape", "permute", "expand", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose",
    "movedim", "narrow", "select", "split", "chunk", "unbind", "repeat", "tile", "flip",
    "repeat_interleave", "pixel_shuffle", "pixel_unshuffle", "sigmoid", "zeros_like",
)  # fmt: skip
_CASTS = "clone", "contiguous", "to", "float", "half", "bfloat16", "double", torch.clone

CALLS: Table = {
    **{target: _as(name) for name in _SAME_NAME for target in (name, getattr(torch, name, name))},
    **{function: _as(function.__name__) for function in NORM_STEPS},
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(patterns.DROPOUTS, _dropout),
    **dict.fromkeys(patterns.ADDS, _arithmetic("add")),
    **dict.fromkeys(patterns.MULTIPLIES, _arithmetic("mul")),
    **dict.fromkeys(patterns.DIVIDES, _arithmetic("truediv")),
    **dict.fromkeys([operator.sub, torch.sub, "sub", operator.isub, "sub_"], _arithmetic("sub")),
    **{target: _activation(target) for target in patterns.FUSED_ACTIVATIONS},
    **dict.fromkeys(
        [torch.cat, torch.concat, torch.concatenate], _cat
    ),
    torch.stack: functools.partial(_cat, name="stack"),
    operator.getitem: _index,
    "view": _as("reshape"),
    F.pad: _as("pad"),
    F.interpolate: _interpolate,
    F.sigmoid: _as("sigmoid"),
}  # fmt: skip


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def tensors_of(node: Node) -> list[Any]:
    return list(result) if isinstance(result := value(node), list | tuple) else [result]


def operands(call: Spelled) -> list[Node]:
    """Return the nodes that give the call a tensor, or several of them."""
    return [node for node in nodes_in(call) if any(isinstance(t, Tensor) for t in tensors_of(node))]


def encoded(argument: Any, reference: Callable[[Node], Any]) -> Any:
    """Return an argument as a recipe has it. Raise TypeError if a recipe cannot hold it."""
    if isinstance(argument, Node):
        return reference(argument)
    if isinstance(argument, slice):
        return {"slice": encoded([argument.start, argument.stop, argument.step], reference)}
    if isinstance(argument, list | tuple):
        return [encoded(each, reference) for each in argument]
    if argument is None or type(argument) in (bool, int, float, str):
        return argument
    raise TypeError(argument)


def is_view(node: Node) -> bool:
    source = node.args[0] if node.args else None
    shares = isinstance(source, Node) and storages([node]) <= storages([source])
    return shares and not is_in_place(node)


def call_of(node: Node, effects: Effects) -> Spelled | None:
    """Return the node's call, if a gather could take its place."""
    call = None if node.meta.get("is_operand") else read(CALLS, node)
    if not (call and _fits(call) and _has_plain_tensors(node, call, effects)):
        return None
    if any(_is_tensor(each) and each not in operands(call) for each in node.all_input_nodes):
        return None
    if not all(_is_tensor(each) or call_of(each, effects) for each in operands(call)):
        return None  # It picks one of the results of an op that no recipe has.
    if not is_view(node):
        if is_in_place(node) and not effects.takes_over(node):
            return None
        if not strides.order_of(value(node)):
            return None
        # Dynamo's fake dropout makes a copy, where the real one returns its input.
        pair = node, *operands(call)
        is_told = any(map(effects.is_changed, pair)) or all(map(effects.is_exposed, pair))
        if node.target in patterns.DROPOUTS and is_told:
            return None
    return call


def spelled(node: Node) -> Spelled:
    """Return the call of a node that `call_of` has accepted, with its arguments as they are now."""
    call = read(CALLS, node)
    if call.name == "cast":
        old, new = (name_of(value(each).dtype) for each in (call.args[0], node))
        if old != new and ITEMSIZE[new] <= ITEMSIZE[old]:
            return _call("cast", call.args[0], new)
    return call


def _fits(call: Spelled) -> bool:
    def check(node: Node) -> None:
        if not (isinstance(value(node), int | torch.SymInt) or node in operands(call)):
            raise TypeError(node)

    try:
        inspect.signature(OPS[call.name]).bind(*call.args, **call.kwargs)
        encoded([call.args, list(call.kwargs.values())], check)
    except TypeError:
        return False
    return True


def _has_plain_tensors(node: Node, call: Spelled, effects: Effects) -> bool:
    nodes = [node, *operands(call)]
    tensors = [tensor for each in nodes for tensor in tensors_of(each)]
    if not (nodes[1:] and all(effects.is_reliable(tensor) for tensor in tensors)):
        return False
    dtypes = {name_of(tensor.dtype) for tensor in tensors}
    return (
        not any(tensor.requires_grad for tensor in tensors_of(node))
        and dtypes <= ITEMSIZE.keys()
        and len({*map(accumulation_type, dtypes)}) == len({t.device for t in tensors}) == 1
        and not has_free_unbacked_symbols([value(each) for each in nodes_in([node, call])])
        and not any(type(size) is int and size == 0 for t in tensors for size in t.shape)
    )


def readers(node: Node, effects: Effects) -> list[Node]:
    """Return the nodes that read this one, directly or through views that a gather can follow."""
    return [
        reader
        for user in consumers(node)
        for reader in (readers(user, effects) if is_followed(user, effects) else [user])
    ]


def is_followed(node: Node, effects: Effects) -> bool:
    return call_of(node, effects) is not None and is_view(node)
