"""Random norms, shapes, strides, dtypes, options and schedules, against fp64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tools import stress
from tools.memory import arrange
from tools.trial import Trial, forced

from .common import DEVICE, ON_GPU, SCHEDULES, enabled, layer, output_of, randn, usage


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
    stress.draw(rng, 2**16 if ON_GPU else 2**10).check(DEVICE)


@pytest.mark.parametrize("op", ["group", "instance"])
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_a_sample_has_the_same_bits_in_any_batch(op, layout, schedule):
    module, x = layer(op), arrange(randn(3, 4, 9, 35) + 3, layout)
    with enabled(keep_layout=True), forced(SCHEDULES.get(schedule)), torch.no_grad():
        together = module(x)
        assert torch.equal(module(x[2:]), together[2:])
        assert torch.equal(module(x), together)
    assert usage() == {op: (3, 0, {})}


def test_a_reproduction_line_runs():
    trial = Trial("batch", (2, 3, 5), dtype=torch.float16, choice=SCHEDULES["pair"])
    command = stress.reproduction(trial, DEVICE).removeprefix('python -c "').removesuffix('"')
    assert output_of("-c", f"{command}; print('checked')") == "checked\n"


def test_a_wrong_result_is_caught(monkeypatch):
    from normops.engine.launch import Launcher

    monkeypatch.setattr(Launcher, "__call__", lambda *args: None)  # leaves the outputs poisoned
    with pytest.raises(AssertionError, match="y is off by nan"):
        Trial("group", (2, 4, 5), 2).check(DEVICE)
