import normops.__main__ as self_check
from normops._runtime.run import Call

from .common import ON_GPU, output_of


def test_self_check_passes():
    output = output_of("-m", "normops", TRITON_INTERPRET=None)
    assert ("speed-up" if ON_GPU else "Triton's interpreter") in output
    assert output.count("forward=3, backward=3, fallbacks={}") == 3
    assert output.endswith("OK\n")


def test_self_check_fails_when_no_kernel_ran(monkeypatch, capsys):
    monkeypatch.setenv("NORMOPS_DISABLE", "1")
    assert self_check.main() == 1
    assert "did not run" in capsys.readouterr().err


def test_self_check_fails_on_a_disagreement(monkeypatch, capsys):
    right = Call.__call__
    monkeypatch.setattr(
        Call, "__call__", lambda call, inputs, _=None: right(call, inputs, (0.01, 0.1, 0.0))
    )
    assert self_check.main() == 1
    assert "disagrees" in capsys.readouterr().err
