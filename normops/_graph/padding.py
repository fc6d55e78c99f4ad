"""Let a convolution pad for itself, where a graph pads its input with zeros.

A causal video convolution pads only before the first frame, which no convolution can. But on a lone
frame, the kernel's earlier taps meet only zeros. Without those taps the padding is even again.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from . import edits, strides
from .effects import Effects, value
from .patterns import Table, read

ALIGNED_CHANNELS = 8  # Tensor cores take multiples of this.
# This gives the input and the amounts, if the padding is zeros.
ZERO_PADS: Table = {
    F.pad: lambda input, pad, mode="constant", value=None: (
        mode == "constant" and value in (None, 0) and (input, pad)
    )
}
CONVOLUTION_ARGUMENTS: Table = dict.fromkeys(
    [torch.conv1d, torch.conv2d, torch.conv3d],
    lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: (
        input, weight, bias, stride, padding, dilation, groups
    ),
)  # fmt: skip


class Axis(NamedTuple):
    """One spatial axis of a convolution, with all the zeros on each side of its input."""

    size: int
    before: int
    after: int
    taps: int
    stride: int
    dilation: int

    @property
    def outputs(self) -> int:
        reach = self.dilation * (self.taps - 1) + 1
        return (self.before + self.size + self.after - reach) // self.stride + 1

    def evened(self) -> tuple[slice, int] | None:
        """Return the taps to keep and the padding on both sides that give the same outputs."""
        if self.before == self.after:
            return slice(None), self.before
        if type(self.size) is not int:  # The answer would tie the trace to this size.
            return None
        travel = (self.outputs - 1) * self.stride
        starts = [tap * self.dilation - self.before for tap in range(self.taps)]
        live = [tap for tap, start in enumerate(starts) if -travel <= start < self.size]
        if not live or (padding := -starts[live[0]]) < 0:
            return None
        even = self._replace(before=padding, after=padding, taps=len(live))
        if even.outputs != self.outputs:
            return None
        return slice(None) if len(live) == self.taps else slice(live[0], live[-1] + 1), padding


def fold_pads(graph: Graph, serves: Callable[[torch.Tensor], bool]) -> None:
    effects = Effects(graph)
    for conv in effects.position:
        arguments = read(CONVOLUTION_ARGUMENTS, conv)
        pad = arguments and read(ZERO_PADS, arguments[0])
        if (
            pad
            and _can_read_directly(conv, pad[0], arguments[0], arguments[1], effects)
            and serves(value(conv))
        ):
            _fold(conv, *pad, *arguments)


def _can_read_directly(conv: Node, x: Node, padded: Node, weight: Node, effects: Effects) -> bool:
    if not all(map(effects.is_reliable, (conv, x, padded, weight))):
        return False
    if value(conv).requires_grad:  # Backward would save x, which the caller may yet change.
        return False
    # The result's layout follows those of the input and the weight, so they must stay clear.
    layout, kernel = strides.format_of(value(x)), strides.format_of(value(weight))
    return (
        bool(layout and kernel)
        and 0 not in (size for size in value(x).shape if type(size) is int)
        and layout == strides.format_of(value(padded))
        and (kernel == torch.contiguous_format or value(weight).shape[1] > 1)
        and list(padded.users) == [conv]
        and padded is not weight
        and effects.region[padded] == effects.region[conv]
        and not effects.is_written([x], padded, conv)
    )


def _fold(
    conv: Node, x: Node, amounts: Any, padded: Node, weight: Node, bias: Node | None,
    stride: Any, padding: Any, dilation: Any, groups: Any,
) -> None:  # fmt: skip
    """Take from the pad each axis that can do without it."""
    kernels, kernel = weight, value(weight).shape[2:]
    rank = len(kernel)
    if not isinstance(amounts, list | tuple) or len(amounts) > 2 * rank:
        return
    amounts = [*amounts, *[0] * (2 * rank - len(amounts))]  # They begin with the last axis.
    own, steps, gaps = (_per_axis(each, rank) for each in (padding, stride, dilation))
    if not all(type(n) is int and n >= 0 for n in (*own, *steps, *gaps, *kernel)):
        return
    taps, even, shape = [slice(None)] * rank, list(own), list(value(padded).shape)
    for axis, size in enumerate(value(x).shape[-rank:]):
        sides = amounts[(place := slice(2 * (rank - 1 - axis), 2 * (rank - axis)))]
        if all(type(n) is int and n >= 0 for n in sides):
            before, after = (n + own[axis] for n in sides)
            if evened := Axis(size, before, after, kernel[axis], steps[axis], gaps[axis]).evened():
                (taps[axis], even[axis]), amounts[place], shape[axis - rank] = evened, (0, 0), size
    if any(amounts):
        x = edits.refake(edits.insert(padded, padded, F.pad, x, amounts), shape)
        layout = strides.format_of(value(padded))
        x.meta["example_value"] = value(x).contiguous(memory_format=layout)
    if any(each != slice(None) for each in taps):
        index = slice(None), slice(None), *taps
        kept = value(weight).detach()[index]
        with conv.graph.inserting_before(conv):
            weight = conv.graph.call_function(operator.getitem, (weight, index))
        weight.meta["example_value"] = kept
    conv.args, conv.kwargs = (x, weight, bias, stride, tuple(even), dilation, groups), {}
    conv.graph.erase_node(padded)
    is_flat = rank == 3 and strides.are_equal(
        [shape[-3], value(weight).shape[2], even[0]], [1, 1, 0]
    )
    # In channels last, a 2D convolution's result might have another layout than a 3D one's.
    if is_flat and all(
        strides.format_of(value(each)) == torch.contiguous_format for each in (padded, kernels)
    ):
        _drop_depth(conv, steps[1:], gaps[1:])


def _drop_depth(conv: Any, stride: Any, dilation: Any) -> None:
    """On one frame with one tap, cuDNN has only a slow 3D kernel for odd numbers of channels."""
    x, weight, bias, _, padding, _, groups = conv.args
    if all(type(size) is int and size % ALIGNED_CHANNELS == 0 for size in value(weight).shape[:2]):
        return
    planes = [edits.insert(conv, each, "select", each, -3, 0) for each in (x, weight)]  # type: ignore[arg-type]
    flat = edits.insert(
        conv, conv, torch.conv2d, *planes, bias, stride, padding[1:], dilation, groups
    )  # type: ignore[index]
    for node in (*planes, flat):
        node.meta["example_value"] = value(node).detach().select(-3, 0)
    edits.replace(conv, edits.insert(conv, conv, "unsqueeze", flat, -3))


def _per_axis(argument: Any, rank: int) -> list[Any]:
    given = list(argument) if isinstance(argument, list | tuple) else [argument]
    return given * (rank // len(given))
