import os
import sys

import pytest
import torch

from normops import __main__ as command_line
from normops import _check as self_check
from normops._planner.spec import ABSENT
from normops._runtime import cache, executor

from .common import DEVICE, NATIVE, ON_GPU, output_of, python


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


SCRIPT = f"""
import sys, torch, sibling
from torch import nn
model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2), nn.SiLU()).to({DEVICE!r})
model(torch.randn(1, 2, 3, 3, device={DEVICE!r}))
print(__name__, sys.argv[1:], sys.modules["normops"].stats()["group_norm"].forward)
sys.exit(int("fail" in sys.argv) * 7)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sibling.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_run_a_script_that_fails(script):
    result = python("-m", "normops", "run", "--explain", str(script), "--explain", "-m", "fail")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--explain', '-m', 'fail'] 1\n")
    assert "1 of 1 norms were fused." in result.stderr
    assert "fused: norm + shift + silu" in result.stderr


def test_run_a_module_under_torchrun(script):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    paths = os.pathsep.join(filter(None, [str(script.parent), os.environ.get("PYTHONPATH")]))
    result = python(
        *launcher, "-m", "normops", "run", "--explain", "-m", "train", "-h", PYTHONPATH=paths
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("__main__") == result.stdout.count("['-h']") == 2
    assert result.stderr.count("norms were fused") == 1


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "run a program"),
        (["run", "--help"], 0, "--explain"),
        (["run"], 2, "name a script"),
        (["run", "absent.py"], 2, "there is no file 'absent.py'"),
    ],
)
def test_help_and_errors(arguments, status, text, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["normops", *arguments])
    with pytest.raises(SystemExit) as stop:
        command_line.main()
    assert stop.value.code == status
    assert text in "".join(capsys.readouterr())
