"""Zero padding goes into the convolution, and nothing outside the graph can tell."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops
from normops._graph.padding import Axis
from tools.memory import arrange

from .common import DEVICE, randn, usage

pytestmark = pytest.mark.usefixtures("served")

F64 = torch.float64


class Padded(nn.Module):
    """`between` gets the pad's input and result, and returns a second result of the module."""

    def __init__(self, conv, amounts, between=lambda h, padded: None, **options):
        super().__init__()
        self.conv, self.amounts = conv.to(DEVICE, F64), amounts
        self.between, self.options = between, options

    def forward(self, x):
        padded = F.pad(h := F.relu(F.group_norm(x, 1)), self.amounts, **self.options)
        extra = self.between(h, padded)
        return self.conv(padded), extra


def ran(stock, *inputs, grad=False):
    """Compare the fused model with stock.

    Return whether the last call's convolution read a padded tensor, and its weight's shape.
    """
    ours = normops.fuse(copy.deepcopy(stock))
    for x in inputs:
        with torch.set_grad_enabled(grad):
            expected = stock(x)
            normops.reset_stats()
            torch.testing.assert_close(ours(x), expected, check_stride=True, rtol=1e-11, atol=1e-11)
            # A lone position has no clear layout at rank 3, so that norm is left to stock.
            assert usage().get("group") == (1, 0, {}) or x.shape[2:] == (1,)
    with torch.set_grad_enabled(grad), torch.profiler.profile(record_shapes=True) as profile:
        ours(inputs[-1])
    (conv,) = (event for event in profile.events() if event.name == "aten::convolution")
    return math.prod(conv.input_shapes[0]) != inputs[-1].numel(), conv.input_shapes[1]


def causal(**options):
    return Padded(nn.Conv3d(2, 3, 3), (1, 1, 1, 1, 2, 0), **options)


def video(frames, side=3):
    return randn(2, 2, frames, side, 4, dtype=F64)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_frames_of_zeros_are_not_convolved(layout):
    is_padded, weight = ran(causal(), arrange(video(1), layout))
    assert (is_padded, math.prod(weight)) == (False, 3 * 2 * 3 * 3)


def test_one_trace_serves_other_sizes():
    assert ran(causal(), *(video(1, side) for side in (3, 5, 6)))[0] is False
    assert ran(causal(), video(1), video(2), video(3)) == (True, [3, 2, 3, 3, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"value": 1.0},
        {"mode": "replicate"},
        {"between": lambda h, padded: padded},
        {"between": lambda h, padded: h.mul_(2)},
        {"between": lambda h, padded: padded.mul_(2).sum()},
    ],
    ids=["ones", "replicate", "second reader", "input changes", "result changes"],
)
def test_a_pad_that_is_needed_stays(options):
    assert ran(causal(**options), video(1))[0]


def test_with_gradients_the_pad_stays():
    assert ran(causal(), video(1), grad=True)[0]


def test_every_small_axis():
    folded = 0
    for numbers in itertools.product((1, 2, 3, 4), *[range(4)] * 2, (1, 2, 3), (1, 2), (1, 2)):
        if (axis := Axis(*numbers)).outputs > 0 and (even := axis.evened()):
            x, weight = randn(1, axis.size, dtype=F64), randn(1, 1, axis.taps, dtype=F64)
            padded = F.pad(x, (axis.before, axis.after))
            torch.testing.assert_close(
                F.conv1d(x, weight[..., even[0]], None, axis.stride, even[1], axis.dilation),
                F.conv1d(padded, weight, None, axis.stride, 0, axis.dilation),
            )
            folded += axis.before != axis.after
    assert folded > 100


def test_random_convolutions_agree_with_stock():
    rng, folded = random.Random(0), 0
    for _ in range(40):
        rank, channels = rng.randint(1, 3), rng.choice([1, 2, 4])

        def draw(*values, rank=rank):
            return [rng.choice(values) for _ in range(rank)]

        sides = draw((0, 0), (1, 1), (1, 1), (2, 0), (0, 1), (1, -1))[: rng.randint(1, rank)]
        conv = getattr(nn, f"Conv{rank}d")(
            channels, 4, draw(1, 2, 3), draw(1, 1, 2), draw(0, 1, 2), draw(1, 1, 2),
            groups=rng.choice([1, channels]),
        )  # fmt: skip
        model = Padded(conv, list(itertools.chain(*sides)))
        conv.weight.data = arrange(conv.weight.data, rng.choice(["first", "last"]))
        x = randn(rng.randint(1, 2), channels, *draw(1, 2, 5), dtype=F64)
        try:
            model(x := arrange(x, rng.choice(["first", "last"])))
        except (RuntimeError, ValueError):  # The kernel is larger than the input.
            continue
        folded += not ran(model, x)[0]
    assert folded >= 10
