"""`compare` measures copies, and leaves everything as it was."""

import copy
import random

import pytest
import torch
from torch import nn

import normops
from normops import _compare
from normops._graph.fuser import fuser_of
from normops._runtime import cache, executor

from .common import DEVICE, ON_GPU, randn, usage

F64 = torch.float64


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.calls = 0

    def forward(self, x, gain=1.0):
        self.calls += 1
        return {"y": super().forward(x.mul_(gain))}

    def decode(self, x):
        return self(x)["y"] * random.random()


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(_compare, "MAX_ROUNDS", 3)


@pytest.mark.parametrize("training", [True, False])
def test_it_leaves_the_model_the_inputs_and_the_generators_alone(training):
    model, x = Model().to(DEVICE, F64).train(training), randn(2, 4, 3, 3, dtype=F64)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    draws = random.getstate(), torch.cuda.get_rng_state() if ON_GPU else torch.zeros(0)
    comparison = normops.compare(model, x, gain=2.0)

    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert random.getstate() == draws[0]
    assert not ON_GPU or torch.equal(torch.cuda.get_rng_state(), draws[1])
    assert (model.calls, fuser_of(model), normops.is_enabled()) == (0, None, False)
    assert all(each.grad is None for each in model.parameters())
    assert list(comparison) == ["stock", "enable", "fuse"]
    for each in comparison.values():
        assert each.difference < 1e-12
        assert each.gradient_difference < 1e-9 if training else each.gradient_difference is None
        assert (each.peak_bytes is not None) == ON_GPU
    assert usage()["batch"][0] == 2 * (5 + ON_GPU)
    assert ("in gradients" in str(comparison)) == training


def test_a_method_of_a_fused_model():
    model = normops.fuse(Model().to(DEVICE, F64))
    comparison = normops.compare(model.decode, randn(2, 4, 3, 3, dtype=F64))
    assert comparison["fuse"].difference < 1e-12
    assert not fuser_of(model).traces
    assert [line.split()[0] for line in str(comparison).splitlines()] == ["mode", *comparison]


def test_it_shows_a_wrong_result(monkeypatch):
    right = executor.plan
    monkeypatch.setattr(executor, "plan", lambda *args: right(*args)._replace(scalars=(-1,) * 4))
    model = nn.GroupNorm(2, 4, eps=1.0).to(DEVICE)
    with cache.forced(None):
        comparison = normops.compare(model, randn(2, 4, 5))
    assert [each.difference > 0.1 for each in comparison.values()] == [False, True, True]


def test_a_function_is_an_error():
    with pytest.raises(TypeError, match="a module or a module's method, not function"):
        normops.compare(lambda x: x, randn(1))
