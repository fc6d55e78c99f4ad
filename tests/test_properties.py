"""Random norms, shapes, strides, dtypes, options and schedules, against fp64."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import normops
from normops._activations import ACTIVATIONS
from tools import extended, reference, stress
from tools.memory import arrange
from tools.trial import SLOPE, ULPS, Trial, assert_accurate, forced

from .common import (
    DEVICE,
    ON_GPU,
    SCHEDULES,
    crossed,
    enabled,
    groups_for,
    layer,
    on_schedules,
    output_of,
    randn,
    usage,
)


@pytest.mark.parametrize("part", range(4))
@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_call_matches_fp64(part, data):
    rng = data.draw(st.randoms(use_true_random=True))
    rng.seed(rng.getrandbits(32) + part)
    stress.runnable(stress.draw(rng, 2**16 if ON_GPU else 2**10), DEVICE).check(DEVICE)


def batch_of_three(op, layout):
    return Trial(op, (3, 4, 9, 35), groups_for(op, 2), layout=layout, route="keep_layout")


@on_schedules(crossed(batch_of_three, ["group", "instance"], ["first", "last"]))
def test_a_sample_has_the_same_bits_in_any_batch(trial):
    same_bits_in_any_batch(trial.op, trial.layout, trial.choice)


@pytest.mark.parametrize("op", ["group", "instance"])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_planner_gives_a_sample_the_same_bits_in_any_batch(op, layout):
    same_bits_in_any_batch(op, layout, None)


def same_bits_in_any_batch(op, layout, choice):
    module, x = layer(op), arrange(randn(3, 4, 9, 35) + 3, layout)
    with enabled(keep_layout=True), forced(choice), torch.no_grad():
        together = module(x)
        assert torch.equal(module(x[2:]), together[2:])
        assert torch.equal(module(x), together)
    assert usage() == {op: (3, 0, {})}


def test_a_reproduction_line_runs():
    trial = Trial("batch", (2, 3, 5), dtype=torch.float16, choice=SCHEDULES["two_stage"])
    command = stress.reproduction(trial, DEVICE).removeprefix('python -c "').removesuffix('"')
    assert output_of("-c", f"{command}; print('checked')") == "checked\n"


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize(
    "trial",
    [
        Trial("group", (2, 6, 5, 3), 2, parameters="per_sample", residual="last"),
        Trial("batch", (2, 6, 15), parameters="none"),
        Trial("instance", (2, 6, 15), training=False),
    ],
    ids=repr,
)
def test_the_two_references_agree(trial, activation):
    trial = dataclasses.replace(trial, dtype=torch.float64, activation=activation)
    tensors = trial.inputs(DEVICE)
    exact, longer = trial.exact_results(tensors), extended.results(trial, tensors, SLOPE, 1.0)
    torch.testing.assert_close(
        exact | {name: longer[name] for name in exact.keys() & longer}, exact, rtol=0, atol=1e-13
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_wrong_result_is_caught(monkeypatch, dtype):
    from normops._runtime import launcher

    compiled = launcher.launcher_for

    def launching_nothing(plan, device):  # which leaves the outputs poisoned
        return compiled(plan._replace(launches=()), device)

    monkeypatch.setattr(launcher, "launcher_for", launching_nothing)
    with pytest.raises(AssertionError, match="y is off by nan"):
        Trial("group", (2, 4, 5), 2, dtype).check(DEVICE)


def test_a_gradient_too_large_for_fp16_is_infinite():
    trial = Trial("group", (1, 2, 64), 1, torch.float16)
    dy = torch.tensor([2000, -2000], dtype=torch.float16, device=DEVICE)[:, None].repeat(1, 1, 64)
    assert trial.check(DEVICE, dy=dy)["dbias"].tolist() == [torch.inf, -torch.inf]


@pytest.mark.parametrize(("ours", "exact"), [(torch.inf, 6e4), (torch.inf, -7e4), (65504, 7e4)])
def test_a_wrong_overflow_is_caught(ours, exact):
    ours, exact = torch.tensor(ours, dtype=torch.float16), torch.tensor(exact, dtype=torch.float64)
    with pytest.raises(AssertionError, match="off by"):
        assert_accurate("y", ours, exact, exact)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("op", ["batch", "instance"])
def test_the_gradient_of_a_sum_cancels(op, dtype, layout):
    """dx is a difference of two equal terms, so their last place is the measure of its error."""
    trial = Trial(op, (3, 8, 1, 1070), dtype=dtype, layout=layout, route="functional")
    t = trial.inputs(DEVICE)
    x = t["x"].requires_grad_()
    with enabled():
        (dx,) = torch.autograd.grad(trial.call(normops.functional, t).sum(), x)
    assert usage() == {op: (1, 1, {})}
    terms = t["weight"].abs().max() / reference.as_sets(op, x.double(), None).std(2).min()
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    assert dx.abs().max() <= ULPS * eps * terms


def test_an_expanded_gradient_spares_the_kinks():
    trial = Trial(
        "batch", (1, 2, 4), dy_layout="expanded", route="functional", parameters="none",
        training=False, activation="relu",
    )  # fmt: skip
    x = torch.tensor([[[1, 1, 1e-7, 1], [1, 1, 1, 1]]], device=DEVICE)
    dx = trial.check(DEVICE, x=x, running_mean=torch.zeros(2, device=DEVICE))["dx"]
    assert (dx != 0).sum(2).tolist() == [[0, 4]]
