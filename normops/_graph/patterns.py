"""The ops that a fused norm is made of, as they stand in a traced graph.

Each table has a function with the signature of an op that it knows. So arguments are read as Python
would bind them, and a call with any other argument, such as `out`, matches nothing.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._activations import ACTIVATIONS
from .._fused import schemas
from .._kernels.arguments import Form, Scalars
from .._operands import Tensors, present
from .._planner.spec import Norm, source_of
from .effects import Effects

Table = dict[Any, Callable[..., Any]]


@dataclass(frozen=True)
class Match:
    """A match is the formula in `_operands.py`, in nodes. A gain and an offset follow the bias."""

    name: str
    tensors: Tensors
    groups: Any = 0
    training: Any = True
    form: Form = "centred"
    momentum: Any = 0.0
    eps: Any = 1e-5
    activation: str | None = None
    negative_slope: Any = 0.0
    nodes: tuple[Node, ...] = ()  # from the norm to the last node that it absorbs
    # What comes before the first of `nodes`: the ops of a norm that is written out, and a shift's
    # add. `inner` are those among them that depend on x.
    spelling: tuple[Node, ...] = ()
    inner: tuple[Node, ...] = ()
    factor: float = 1.0  # of the weight
    permutation: tuple[int, ...] = ()  # of x's dimensions, if the result's channels come last
    # These have a value for each channel, or for each channel of each sample.
    shift: Node | None = None
    conv_bias: Node | None = None  # a second shift, taken from the convolution that makes x
    gain: Node | None = None
    offset: Node | None = None
    # Where x is a sum with a skip, or has other readers, these nodes compute that total.
    summing: tuple[Node, ...] = ()
    total_factor: float = 1.0
    skip_bias: Node | None = None  # This is the bias of the convolution that makes the skip.
    group: str | None = None  # This process group shares the statistics.
    gathered: bool = False  # A gather will normalize, and take over what follows.
    eager: bool = False  # No compiler will choose what to save for backward.
    saves_output: bool = False  # Backward reads y, and does not recompute the activation's input.

    @property
    def norm(self) -> Norm:
        return Norm(self.name, self.groups, source_of(self.training), self.form, self.activation)

    @property
    def is_spelled(self) -> bool:
        """Whether the model writes the norm out, and calls none of stock's three."""
        return self.nodes[0].target not in NORMS

    @property
    def scalars(self) -> Scalars:
        return Scalars(self.eps, self.momentum, self.negative_slope, self.total_factor)

    @property
    def operands(self) -> dict[str, Node]:
        """Return every node that the fused op reads, by name."""
        names = "shift", "conv_bias", "skip_bias", "gain", "offset"
        vectors = {name: getattr(self, name) for name in names}
        return present(self.tensors) | {name: node for name, node in vectors.items() if node}

    @property
    def parts(self) -> list[str]:
        """Name the parts that the norm has absorbed."""
        absorbed = [
            (self.shift or self.conv_bias) and "shift",
            self.tensors.skip and "skip",
            (self.gain or self.offset or self.tensors.scale) and "scale",
            self.tensors.residual and "add",
            "prelu" if self.tensors.prelu else self.activation,
            self.gathered and "gather",
        ]
        return [part for part in absorbed if isinstance(part, str)]


class Skipped(Exception):
    """The norm stays as it is. The argument says why."""


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> Match:  # fmt: skip
    return Match("group_norm", Tensors(x=input, weight=weight, bias=bias), num_groups, eps=eps)


def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: Any = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Match:  # fmt: skip
    tensors = Tensors(input, weight, bias, running_mean, running_var)
    return Match("batch_norm", tensors, 0, training, momentum=momentum, eps=eps)


def _instance_norm(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: Any = True, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Match:  # fmt: skip
    tensors = Tensors(input, weight, bias, running_mean, running_var)
    return Match("instance_norm", tensors, 0, use_input_stats, momentum=momentum, eps=eps)


def _sync_batch_norm(*args: Any) -> Match | None:
    tensors, norm, scalars, others = schemas.shared_norm.parse(args)
    if norm.name != "sync_batch_norm" or norm.activation or tensors.residual:
        return None
    momentum, eps = scalars.momentum, scalars.eps
    return Match(norm.name, tensors, momentum=momentum, eps=eps, group=others["group"])


def _as_builtin(read: Callable[..., Match]) -> Callable[..., Match]:
    """`torch.batch_norm` and `torch.instance_norm` take the parameters first."""

    def reordered(input: Any, weight: Any, bias: Any, *rest: Any) -> Match:
        running_mean, running_var, training, momentum, eps, _cudnn_enabled = rest
        return read(input, running_mean, running_var, weight, bias, training, momentum, eps)

    return reordered


STOCK_NORMS: Table = {
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch.group_norm: _group_norm,
    torch.batch_norm: _as_builtin(_batch_norm),
    torch.instance_norm: _as_builtin(_instance_norm),
}
NORMS: Table = STOCK_NORMS | {schemas.shared_norm.op: _sync_batch_norm}


def _activation(name: str) -> Callable[..., Any]:
    if ACTIVATIONS[name].has_slope:
        return lambda input, negative_slope=0.01, inplace=False: (name, negative_slope)
    return lambda input, inplace=False: (name, 0.0)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Any:
    return (min_val, max_val) == (0, 6) and ("relu6", 0.0)


# Each gives the activation's name and slope.
FUSED_ACTIVATIONS: Table = {getattr(F, name): _activation(name) for name in ACTIVATIONS} | {
    **dict.fromkeys([torch.relu, torch.relu_, "relu", "relu_"], _activation("relu")),
    F.leaky_relu_: _activation("leaky_relu"),
    F.hardtanh: _hardtanh,
    F.hardtanh_: _hardtanh,
    F.gelu: lambda input, approximate="none": approximate == "none" and ("gelu", 0.0),
}
# Each gives the two operands. The in-place ones write to the first.
ADDS: Table = dict.fromkeys(
    [operator.add, torch.add, "add", operator.iadd, "add_"],
    lambda input, other, alpha=1: alpha == 1 and (input, other),
)
MULTIPLIES: Table = dict.fromkeys(
    [operator.mul, torch.mul, "mul", operator.imul, "mul_"], lambda input, other: (input, other)
)
DIVIDES: Table = dict.fromkeys(
    [operator.truediv, torch.div, "div", operator.itruediv, "div_"],
    lambda input, other: (input, other),
)
PRELUS: Table = dict.fromkeys(
    [F.prelu, torch.prelu, "prelu"], lambda input, weight: (input, weight)
)
RANKS = "1d", "2d", "3d"
MEANS = {torch.mean, "mean", *(getattr(F, f"adaptive_avg_pool{rank}") for rank in RANKS)}
# Each gives the weight and the bias.
CONVOLUTIONS: Table = dict.fromkeys(
    [getattr(torch, kind + rank) for kind in ("conv", "conv_transpose") for rank in RANKS],
    lambda input, weight, bias=None, *_, **__: (weight, bias),
)
# Each gives the weight, unless the channels are in groups.
UNGROUPED_CONVOLUTIONS: Table = dict.fromkeys(
    [torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d],
    lambda input, weight, bias=None, _=1, __=0, ___=1, groups=1, *rest, **others: (
        groups == 1 and weight
    ),
)
# Each gives whether it returns its input.
DROPOUTS: Table = dict.fromkeys(
    [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d],
    lambda input, p=0.5, training=True, inplace=False: p == 0 or training is False,
)

POOLS = {  # Each has the rank of its batched input.
    getattr(F, f"{kind}_pool{rank}"): 2 + int(rank[0])
    for kind in ("max", "avg", "adaptive_avg")
    for rank in RANKS
}
# Each returns one tensor, and cannot fail once it has taken fake tensors, unless memory runs out.
INFALLIBLE = {
    *STOCK_NORMS, *FUSED_ACTIVATIONS, *ADDS, *MULTIPLIES, *PRELUS, *CONVOLUTIONS, *DROPOUTS, *MEANS,
    *POOLS, F.interpolate, F.linear, F.pad, torch.cat, "contiguous", "to", "reshape", "view",
}  # fmt: skip


def read(table: Table, node: Node) -> Any:
    if node.op not in ("call_function", "call_method") or node.target not in table:
        return None
    try:
        return table[node.target](*node.args, **node.kwargs)
    except (TypeError, ValueError):
        return None


def norms(effects: Effects) -> Iterator[Match]:
    """Yield the norms that the graph calls by name."""
    for node in effects.position:
        if found := read(NORMS, node):
            yield replace(found, nodes=(node,))
