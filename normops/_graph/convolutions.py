"""Run a graph's convolutions in channels last, for which cuDNN would transpose every tensor."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._runtime.device import is_nvidia
from . import strides
from .consumers import Restorations, can_deviate, match_of_node, relayouts
from .effects import Effects, value
from .patterns import CONVOLUTIONS, UNGROUPED_CONVOLUTIONS, Match, Table, read

# cuDNN transposes a channels-first convolution's input and output. A channels-last one avoids
# both. A copy into channels last and one back take as long as six such transposes.
CONVOLUTIONS_PER_COPY = 3
# Each gives whether stock's kernel is made for channels first, and so costs as much as a copy.
CHANNELS_FIRST_KERNELS: Table = {
    F.pad: lambda input, pad, mode="constant", value=None: mode != "constant",
    F.interpolate: lambda input, size=None, scale_factor=None, mode="nearest", *_, **__: (
        mode != "nearest"
    ),
}


class Layouts(NamedTuple):
    weights: dict[Node, Node]  # of each convolution that turns to channels last
    relayouts: Restorations
    entries: list[tuple[Node, Node]]  # a tensor whose gradient would turn too, and its consumer


def layouts(matches: list[Match], effects: Effects) -> Layouts:
    """Turn all convolutions or none, or the copies would only move.

    Inductor turns 2D ones itself.
    """
    ranks = (4, 5) if matches[0].eager else (5,)
    weights = {
        conv: read(UNGROUPED_CONVOLUTIONS, conv)
        for conv in effects.position
        if conv.target in UNGROUPED_CONVOLUTIONS
        and effects.is_reliable(conv)
        and value(conv).dim() in ranks
        and strides.format_of(value(conv)) == torch.contiguous_format
    }
    if any(found.tensors.x in weights for found in matches) and all(
        weight
        and can_deviate(conv, effects)
        and effects.is_reliable(weight)
        and value(conv).dim() == value(weight).dim()
        and _gains_from_channels_last(conv, weight)
        for conv, weight in weights.items()
    ):
        turned = relayouts(matches, effects, weights)
        copies = sum(bool(users or read(CHANNELS_FIRST_KERNELS, n)) for n, users in turned.items())
        if copies * CONVOLUTIONS_PER_COPY <= len(weights):
            return Layouts(weights, turned, _entries(matches, effects, turned))
    deviating = relayouts(matches, effects)
    entries = _entries(matches, effects, deviating) if matches[0].eager else []
    return Layouts({}, deviating, [entry for entry in entries if _is_weight(*entry)])


def _is_weight(source: Node, user: Node) -> bool:
    """Return whether `source` is the weight of a convolution that stock runs in channels first."""
    weight, _ = read(CONVOLUTIONS, user) or (None, None)
    return source is weight and strides.format_of(value(user)) == torch.contiguous_format


def _gains_from_channels_last(conv: Node, weight: Node) -> bool:
    result = value(conv)
    return (
        is_nvidia(result.device)
        and torch.backends.cudnn.enabled
        and result.dtype in (torch.float16, torch.bfloat16)
        # Backward would hold a second copy of the weight, unless autocast makes one anyway.
        and not (result.requires_grad and value(weight).dtype == result.dtype)
    )


def _entries(
    matches: list[Match], effects: Effects, turned: Restorations
) -> list[tuple[Node, Node]]:
    """Find the tensors whose gradients must stay contiguous, because a caller may `view` them."""
    by_node = match_of_node(matches)

    def sources(user: Node) -> list[Node]:
        found = by_node.get(user)  # A fused norm gives x's gradient x's layout.
        return list(filter(None, [found.tensors.residual])) if found else user.all_input_nodes

    return [
        (source, user)
        for user in turned
        for source in sources(user)
        if source not in turned
        and effects.is_reliable(source)
        and (tensor := value(source)).requires_grad
        and strides.format_of(tensor) == torch.contiguous_format
        # DDP compares a parameter's strides even in dimensions of size one.
        and (
            _is_weight(source, user)
            or not strides.are_equal(tensor.shape[2:], [1] * (tensor.dim() - 2))
        )
    ]
