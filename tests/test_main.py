import torch

import normops.__main__ as self_check
from normops._planner.spec import ABSENT
from normops._runtime import cache, executor

from .common import NATIVE, ON_GPU, output_of


def test_self_check_passes():
    output = output_of("-m", "normops", TRITON_INTERPRET=None)
    assert ("speed-up" if ON_GPU else "Triton's interpreter") in output
    assert output.count("forward=3, backward=3, fallbacks={}") == 3
    assert ("direct launch" if ON_GPU else "Triton's launch") in output
    assert (": cluster," in output) == (ON_GPU and torch.cuda.get_device_capability() >= (9, 0))
    assert f"executor: {'C++' if NATIVE else 'Python'}" in output
    assert output.endswith("OK\n")


def test_self_check_fails_when_no_kernel_ran(monkeypatch, capsys):
    monkeypatch.setenv("NORMOPS_DISABLE", "1")
    assert self_check.main() == 1
    assert "did not run" in capsys.readouterr().err


def test_self_check_fails_on_a_disagreement(monkeypatch, capsys):
    right = executor.plan

    def without_eps(*args):
        plan = right(*args)
        return plan._replace(scalars=(ABSENT, *plan.scalars[1:]))

    monkeypatch.setattr(executor, "plan", without_eps)
    with cache.forced(None):  # which keeps the wrong plans from other tests
        assert self_check.main() == 1
    assert "disagrees" in capsys.readouterr().err
