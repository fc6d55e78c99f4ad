"""Norms over channels, and other very many short sets."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normops
from normops._activations import ACTIVATIONS
from normops._planner import short_sets
from normops.functional import channel_norm
from tools import reference
from tools.memory import LAYOUTS, arrange
from tools.trial import Trial

from .common import DEVICE, crossed, enabled, on_schedules, randn, usage

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
each_form = pytest.mark.parametrize("op", ["channel", "rms"])
each_layout = pytest.mark.parametrize("layout", ["first", "last"])


def trial(op, shape, **changes):
    return Trial(op, shape, route="functional", **changes)


def exact(op, x, weight=None, bias=None):
    return reference.norm(op, x, None, weight, bias)


@each_form
@each_layout
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((300, 5), F32),
        ((2, 3, 1025), BF16),
        ((2, 96, 8, 20), F16),
        ((3, 64, 7, 7), BF16),
        ((2, 6, 3, 5, 7), F64),
        ((1, 1536, 3, 8), BF16),
        ((2, 8, 1, 1), F32),
        ((1, short_sets.MAX_SET + 8, 3), F32),
    ],
)
def test_against_fp64(op, layout, shape, dtype):
    trial(op, shape, dtype=dtype, layout=layout, activation="silu", residual=layout).check(DEVICE)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation):
    trial("rms", (2, 12, 4, 8), activation=activation).check(DEVICE)


@on_schedules(crossed(lambda op: trial(op, (2, 300, 2), layout="last"), ["channel", "rms"]))
def test_wide_sets_on_every_schedule(trial):
    trial.check(DEVICE)


@on_schedules(
    {
        "channel": trial("channel", (2, 150, 20), mean=1e4, activation="silu", shift="shared"),
        "rms": trial("rms", (2, 150, 21), dtype=BF16, activation="relu", residual="first"),
    }
)
def test_channel_rows_on_every_schedule(trial):
    trial.check(DEVICE)


@pytest.mark.parametrize("layout", sorted({*LAYOUTS} - {"expanded"}))
@pytest.mark.parametrize("dy_layout", ["first", "last", "expanded"])
def test_strides(layout, dy_layout):
    trial("channel", (2, 6, 3, 4, 5), layout=layout, dy_layout=dy_layout).check(DEVICE)


@each_form
@pytest.mark.parametrize("shape", [(3, 4, 5, 2), (70, 6)])
def test_channels_outside_the_batch(op, shape):
    x = randn(shape[1], shape[0], *shape[2:]).transpose(0, 1)
    trial(op, shape, activation="silu").check(DEVICE, x=x)
    trial(op, shape, shift="shared").check(DEVICE, x=x)


@each_form
@pytest.mark.parametrize("parameters", ["weight", "bias", "none"])
@pytest.mark.parametrize("input_gradient", [False, True])
def test_optional_parameters(op, parameters, input_gradient):
    trial(op, (2, 6, 9), parameters=parameters, input_gradient=input_gradient).check(DEVICE)


@each_form
@each_layout
def test_cancellation_and_overflow(op, layout):
    trial(op, (2, 24, 9), layout=layout, mean=1e4).check(DEVICE)
    x = arrange((randn(2, 24, 9).sign() * 60000).half(), layout)
    trial(op, x.shape, dtype=F16, parameter_dtype=F32).check(DEVICE, x=x)


@each_layout
def test_constant_and_non_finite_input(layout):
    x, bias = arrange(torch.full((2, 10, 12), 1000.1, device=DEVICE), layout), randn(10)
    x[1, 3, 5] = torch.inf
    with enabled():
        y = channel_norm(x, randn(10), bias)
    assert not y[1, :, 5].isfinite().any()
    y[1, :, 5] = bias
    assert torch.equal(y, bias[:, None].expand_as(y))
    assert usage() == {"channel": (1, 0, {})}


def test_one_channel_and_no_samples():
    x, bias = randn(3, 1, 5), randn(1)
    with enabled():
        assert torch.equal(channel_norm(x, None, bias), bias.expand_as(x))
        assert channel_norm(randn(0, 4, 3), rms=True).shape == (0, 4, 3)
    assert usage() == {"channel": (1, 0, {"empty": 1})}


@each_layout
def test_16_bit_accumulation(layout):
    shape = (64, 4, 32, 32)
    ones = torch.ones(shape, dtype=BF16, device=DEVICE)
    results = trial("rms", shape, dtype=BF16, layout=layout).check(DEVICE, dy=ones)
    assert results["dbias"].tolist() == [65536] * 4


@each_form
def test_higher_derivatives_and_transforms(op):
    x, weight = randn(2, 4, 3, dtype=F64, grad=True), randn(4, dtype=F64, grad=True)

    def derivatives(function):
        (dx,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return (
            torch.autograd.grad(dx.square().sum(), (x, weight)),
            torch.func.jvp(function, (x,), (x.cos(),)),
            torch.vmap(torch.func.grad(lambda t: function(t).sum()))(torch.stack([x, x.exp()])),
        )

    def plain(t):
        return F.silu(reference.standardize(op, t, None, 1e-5) * weight[:, None])

    with enabled():
        ours = derivatives(lambda t: channel_norm(t, weight, rms=op == "rms", activation="silu"))
    torch.testing.assert_close(ours, derivatives(plain))
    assert usage()["channel"][0] == 1


@each_form
def test_checkpointing_with_a_mode_on_forward_alone(op):
    x = randn(2, 4, 3, dtype=F64, grad=True)
    with enabled():
        with FlopCounterMode(display=False):
            y = checkpoint(channel_norm, x, rms=op == "rms", use_reentrant=False)
        ours = torch.autograd.grad(y.relu_().sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad(exact(op, x).relu().sum(), x))
    assert usage() == {"channel": (2, 1, {})}


class Layer(torch.nn.Module):
    def __init__(self, rms):
        super().__init__()
        self.rms, self.weight = rms, torch.nn.Parameter(randn(4, dtype=F64))

    def forward(self, x):
        return normops.functional.channel_norm(x, self.weight, rms=self.rms, activation="relu")


@each_form
@pytest.mark.parametrize("tool", ["compile", "export", "fx", "script", "disabled"])
def test_tools_that_read_a_model(op, tool):
    layer, x = Layer(op == "rms"), randn(2, 4, 3, 5, dtype=F64)
    if tool == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    tools = {
        "compile": lambda: torch.compile(layer, fullgraph=True, dynamic=True),
        "export": lambda: torch.export.export(layer, (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(layer),
        "script": lambda: torch.jit.script(layer),
        "disabled": lambda: lambda x: layer.cpu()(x.cpu()).to(DEVICE),
    }
    expected = exact(op, x, layer.weight).relu()
    with normops.disabled() if tool == "disabled" else enabled():
        torch.testing.assert_close(tools[tool]()(x), expected)
    assert usage() == ({"channel": (1, 0, {})} if tool == "compile" else {})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: [randn(4)], ValueError, r"shape \(N, C, ...\), not \(4,\)"),
        (lambda: [randn(2, 4).long()], TypeError, "floating-point"),
        (lambda: [randn(2, 4, 3), randn(3)], ValueError, r"weight must have the shape \(4,\)"),
        (lambda: [randn(2, 4, 3), None, randn(1)], ValueError, r"bias must have the shape \(4,\)"),
    ],
)
def test_bad_input(arguments, error, message):
    with enabled(), pytest.raises(error, match=message):
        channel_norm(*arguments())


@pytest.mark.parametrize("route", ["default", "functional"])
@pytest.mark.parametrize(
    ("op", "shape", "groups", "layout"),
    [
        ("group", (700, 16), 4, "first"),  # A matrix has only one layout.
        ("group", (260, 80), 1, "first"),
        ("group", (256, 1200), 40, "first"),
        ("group", (300, 6, 5), 2, "first"),
        ("group", (300, 6, 5), 2, "last"),
        ("instance", (600, 4, 6), None, "first"),
        ("instance", (600, 4, 6), None, "last"),
    ],
)
def test_many_small_samples(op, shape, groups, route, layout):
    with normops.explain() as report:
        Trial(op, shape, groups, layout=layout, route=route, mean=100.0).check(DEVICE)
    assert {row.outcome.split(",")[0] for row in report.rows if "launch" in row.outcome} == {
        "short_sets"
    }
