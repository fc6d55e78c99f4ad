import logging

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import normops
from normops import _compat, _report
from normops._runtime import cache
from tools.memory import arrange

from .common import DEVICE, NATIVE, ON_GPU, enabled, layer, needs_gpu, randn


def neutral(report):
    """Without what depends on the device and the executor."""
    ran = f"""{"direct" if ON_GPU else "Triton's"} launch from {"C++" if NATIVE else "Python"}"""
    off = "" if NATIVE else "The C++ executor is not in use: NORMOPS_NATIVE=0 turns it off.\n"
    assert off in str(report) + "\n"
    return (str(report) + "\n").replace(ran, "...").replace(off, "").strip()


def test_rows_and_advice():
    x = arrange(randn(2, 4, 3, 8), "last").requires_grad_()
    with enabled(), normops.explain() as report:
        for _ in range(3):
            layer("instance")(x).backward(torch.ones(x.shape, device=DEVICE))
        normops.functional.batch_norm(x, None, None, training=True, activation="relu")
        F.group_norm(randn(0, 4, 3), 2)
        torch.func.jvp(F.instance_norm, (randn(1, 2, 4),), (randn(1, 2, 4),))
    assert_expected_inline(
        neutral(report),
        """\
op             direction  shape         dtype    layout          calls  copies  what ran
instance_norm  forward    (2, 4, 3, 8)  float32  channels last   3      3       short_sets, ...
instance_norm  backward   (2, 4, 3, 8)  float32  channels first  3      0       single, ...
batch_norm     forward    (2, 4, 3, 8)  float32  channels last   1      0       single with relu, ...
group_norm     forward    (0, 4, 3)     float32  channels first  1      0       stock: the input is empty
instance_norm  forward    (1, 2, 4)     float32  channels first  1      0       the direct path lapsed: an input has a forward-mode tangent
batch_norm     forward    (1, 2, 4)     float32  channels first  1      0       single, ...

enable(keep_layout=True) would spare 3 copies between layouts.""",
    )


def test_an_option_spares_what_was_promised():
    x = arrange(randn(2, 4, 3, 8), "last")
    with normops.explain() as report, enabled(keep_layout=True):
        layer("instance")(x)
        layer("group")(x)
    assert [row.copies for row in report.rows] == [0, 0]
    assert "would spare" not in str(report)


@needs_gpu
def test_copies_and_casts_that_stock_makes_before_our_kernels():
    x = arrange(randn(2, 4, 3, 8, dtype=torch.float16), "last")
    with enabled(), normops.explain() as report, torch.autocast("cuda"):
        for _ in range(2):
            layer("group")(x)
    assert "keep_dtype=True) would spare 2 casts" in str(report)
    assert ("keep_layout=True) would spare 2" in str(report)) != _compat.GROUP_NORM_KEEPS_LAYOUT


def test_it_leaves_nothing_behind():
    with enabled():
        table = torch._C._dispatch_dump_table("aten::group_norm")
        with pytest.raises(KeyError), normops.explain() as outer:  # noqa: PT012
            with normops.explain() as inner:
                layer("batch")(randn(2, 4, 2, 2))
            layer("batch")(randn(2, 4, 2, 2))
            raise KeyError
        layer("batch")(randn(2, 4, 2, 2))
        assert torch._C._dispatch_dump_table("aten::group_norm") == table
    assert [sum(report.rows.values()) for report in (inner, outer)] == [1, 2]
    assert not _report.active


def test_it_says_when_nothing_is_enabled():
    with normops.explain() as report:
        layer("batch")(randn(2, 4, 2, 2))
    assert "No norm reached normops" in str(report)
    assert "enable() is not in effect" in str(report)


def test_logging(caplog, monkeypatch):
    monkeypatch.setattr("normops._runtime.compilation._compiled", set())
    cache.forget()
    with caplog.at_level(logging.DEBUG, "normops"), enabled():
        for _ in range(2):
            F.group_norm(randn(1, 2, 3 * 2**10, dtype=torch.float64), 1)
    plans = [message for message in caplog.messages if message.startswith("planned")]
    assert len(plans) == 1
    assert "group_norm forward of float64 (1, 2, 3072)" in plans[0]
    assert not ON_GPU or any("compiled normops_group_norm_fwd" in each for each in caplog.messages)
