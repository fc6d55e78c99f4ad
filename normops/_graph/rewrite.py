"""Replace matched norms by the custom op, and keep the dtypes and strides that stock gives."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from .._fused import ops, route, schemas, spec
from .._kernels.arguments import Tensors
from .._runtime.signature import name_of
from .patterns import ADDS, Match, match, value

CONVOLUTIONS = [
    getattr(torch, f"{kind}{rank}d") for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)
]
# Users that neither write to their arguments nor return a view of them.
READERS = (*CONVOLUTIONS, *ADDS, torch.cat, F.max_pool2d, F.adaptive_avg_pool2d, F.interpolate)


def rewrite(module: GraphModule) -> int:
    """Returns how many norms were replaced."""
    nodes, count = list(module.graph.nodes), 0
    convolves = any(node.target is torch.conv2d for node in nodes)
    for node in nodes:
        found = match(node)
        if found and _is_supported(found) and _is_faster(found, convolves):
            _replace(found)
            count += 1
    module.recompile()
    return count


def _format_of(tensor: Tensor) -> torch.memory_format | None:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    formats = filter(None, (torch.contiguous_format, last))
    return next((each for each in formats if tensor.is_contiguous(memory_format=each)), None)


def _is_supported(found: Match) -> bool:
    x, *others = map(value, found.tensors)
    result = value(found.nodes[-1])
    norm = spec.norm_of(*found.layer[:3], found.layer.activation, *others[:2])
    return (
        route.serves(x)
        and ops.kernels_take(norm, Tensors(x, None, None, *others), name_of(result.dtype))
        and _format_of(result) is not None
    )


def _is_faster(found: Match, convolves: bool) -> bool:
    x = value(found.tensors[0])
    # Inductor turns a 2D ConvNet channels last, which an op with fixed strides would undo.
    if convolves and x.dim() == 4 and _format_of(x) == torch.contiguous_format:
        return False
    # With frozen statistics the norm is pointwise, and Inductor fuses it with all around it.
    return found.layer.training


def fused_norm(layer: tuple[Any, ...], dtype: torch.dtype, x: Tensor, *others: Any) -> Tensor:
    *parameters, residual = others
    if residual is not None and residual.dtype != x.dtype:
        residual = residual.to(torch.promote_types(x.dtype, torch.float32))
    return schemas.fused_norm(x, *parameters, residual, *layer, name_of(dtype))


def in_stock_layout(y: Tensor, memory_format: torch.memory_format) -> Tensor:
    return y.contiguous(memory_format=memory_format)


def _only_read(node: Node) -> bool:
    return all(
        user.target in (*READERS, fused_norm)
        or (user.target is operator.iadd and user.args[0] is not node)
        for user in node.users
    )


def _as_computed(node: Any) -> Any:
    """Our own op takes any layout, so it skips the copy that others need."""
    copied = isinstance(node, Node) and node.target is in_stock_layout
    return node.args[0] if copied and _only_read(node) else node


def _replace(found: Match) -> None:
    last, x = found.nodes[-1], value(found.tensors[0])
    graph, stock = last.graph, value(last)
    # A convolution that gives x's layout, or under autocast x's dtype, would convert to it anyway.
    convolutions = [u for u in last.users if u.target in CONVOLUTIONS and u.args[0] is last]
    narrows = len(convolutions) == len(last.users) > 0
    narrows = narrows and all(value(user).dtype == x.dtype for user in convolutions)
    if _only_read(last):
        direct = [user for user in convolutions if _format_of(value(user)) == _format_of(x)]
    else:
        direct = []

    tensors = [_as_computed(node) for node in (*found.tensors, found.residual)]
    with graph.inserting_before(last):
        dtype = x.dtype if narrows else stock.dtype
        computed = graph.call_function(fused_norm, (tuple(found.layer), dtype, *tensors))
        converted = graph.call_function(in_stock_layout, (computed, _format_of(stock)))
    computed.meta, converted.meta = dict(last.meta), dict(last.meta)
    for user in list(last.users):
        user.replace_input_with(last, computed if user in direct else converted)
    for node in reversed(found.nodes):
        graph.erase_node(node)
