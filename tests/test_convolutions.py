"""Convolutions run in channels last where that pays, and nothing outside the graph can tell."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops
from normops._graph import blindness, layouts
from normops._graph.rewrite import rewrite, rewrite_for_eager
from normops.compiler import backend
from tools import programs

from .common import DEVICE, enabled, needs_gpu, randn, usage

F64 = torch.float64


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def gains(monkeypatch):
    """Lifts the limits on the device and the dtype."""
    monkeypatch.setattr(blindness, "_gains", always := mock.Mock())
    return always


def network(x, skip, weight, groups=1, between=lambda h: h):
    conv, transposed = (F.conv2d, F.conv_transpose2d)
    if x.dim() == 5:
        conv, transposed = (F.conv3d, F.conv_transpose3d)

    def block(h):
        h = between(F.relu(F.group_norm(h, 2) + skip))
        return conv(h, weight[:, : 4 // groups] if groups > 1 else weight, padding=1, groups=groups)

    h = conv(x, weight=weight, padding=1)
    y = block(block(h))
    y += h
    return transposed(block(y), weight).view(2, -1)


def rewritten_targets(rank, eager, **options):
    """Checks the results and the gradients, with their strides."""
    shapes = [(2, 4, *[2, 3, 2][:rank])] * 2 + [(4, 4, *[3] * rank)]
    inputs, targets = [randn(*shape, dtype=F64, grad=True) for shape in shapes], []

    def compiler(graph, _):
        rewrite_for_eager(graph, False) if eager else rewrite(graph)
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    def run(function):
        y = function(*inputs, **options)
        return y, torch.autograd.grad(y.sin().sum(), inputs)

    with enabled(ops=[]):
        ours = run(torch.compile(network, backend=compiler, fullgraph=True))
    torch.testing.assert_close(ours, run(network), check_stride=True)
    assert usage() == {"group": (3, 3, {})}
    return targets


@pytest.mark.parametrize(
    ("rank", "eager", "groups", "turned"),
    [(3, False, 1, 5), (3, False, 2, 0), (2, False, 1, 0), (2, True, 1, 5)],
)
def test_which_convolutions_turn(rank, eager, groups, turned, gains):
    targets = rewritten_targets(rank, eager, groups=groups)
    assert (targets.count("to"), targets.count("contiguous")) == (turned, bool(turned))


@pytest.mark.parametrize(
    ("between", "turned"),
    [
        (lambda h: F.interpolate(h, scale_factor=1), 5),
        (lambda h: F.interpolate(h, scale_factor=1, mode="bicubic"), 0),
        (lambda h: F.pad(h, (1, -1, 0, 0), mode="replicate"), 0),
    ],
)
def test_ops_made_for_channels_first_count_as_copies(between, turned, gains):
    assert rewritten_targets(2, True, between=between).count("to") == turned


@pytest.mark.parametrize("limit", [4 * 2 * 6 * 4, 4 * 2 * 6 * 4 + 1])
def test_a_huge_tensor_reaches_an_upsample_in_stocks_layout(limit, monkeypatch):
    monkeypatch.setattr(blindness, "INT32_MAX", limit)
    x, inputs = randn(2, 4, 2, 3, dtype=F64).to(memory_format=torch.channels_last), []

    def compiler(graph, _):
        rewrite(graph)
        (upsample,) = graph.graph.find_nodes(op="call_function", target=F.interpolate)
        inputs.append(upsample.args[0].target)
        return graph

    def function(x):
        return F.interpolate(F.instance_norm(x), scale_factor=2)

    with enabled(ops=[]):
        y = torch.compile(function, backend=compiler, fullgraph=True)(x)
    torch.testing.assert_close(y, function(x), check_stride=True)
    assert (inputs == ["contiguous"]) == (y.numel() >= limit)


@needs_gpu
@pytest.mark.parametrize(("mode", "rank"), [("backend", 3), ("fuse", 3), ("fuse", 2)])
def test_under_autocast(mode, rank):
    conv = getattr(nn, f"Conv{rank}d")
    stock = nn.Sequential(*(m for _ in range(3) for m in (conv(8, 8, 3), nn.GroupNorm(2, 8))))
    ours, x = copy.deepcopy(stock.to(DEVICE)), randn(2, 8, *[9, 10, 11][:rank], grad=True)
    function = normops.fuse(ours) if mode == "fuse" else torch.compile(ours, backend=backend)
    with torch.autocast(DEVICE, torch.float16), normops.explain() as report:
        y, expected = function(x), stock(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *ours.parameters()])
    torch.testing.assert_close(y, expected, rtol=2**-7, atol=2**-6, check_stride=True)
    assert all(gradient.is_contiguous() for gradient in gradients)
    assert {row.layout for row in report.rows if row.direction == "forward"} == {"channels last"}


def test_random_programs_agree_with_their_convolutions_turned(gains, monkeypatch):
    monkeypatch.setattr(layouts, "CONVOLUTIONS_PER_COPY", 0)
    monkeypatch.setattr(programs, "SHIFTS", [code for code in programs.SHIFTS if "conv" in code])
    monkeypatch.setattr(programs, "arrange", lambda values, _: values)
    assert sum(programs.check(seed, DEVICE, "fuse") for seed in range(138, 150)) > 4
    assert gains.called
