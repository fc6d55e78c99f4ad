import logging
import re
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import normops
from normops import _compat, _progress, _report
from normops._graph.rewrite import rewrite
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
    norm = layer("instance")
    with enabled(), normops.explain() as report:
        for _ in range(3):
            norm(x).backward(torch.ones(x.shape, device=DEVICE))
        normops.functional.batch_norm(x, None, None, training=True, activation="relu")
        F.group_norm(randn(0, 4, 3), 2)
        torch.func.jvp(F.instance_norm, (randn(1, 2, 4),), (randn(1, 2, 4),))
    assert_expected_inline(
        neutral(report),
        """\
0 of 4 norms were fused; 3 ran our kernels alone; 1 stayed with PyTorch.
The change that would help most: enable(keep_layout=True) would spare 3 copies between layouts.

stock: the input is empty
    in group_norm

op             direction  shape         dtype    layout          calls  copies  layers  what ran
instance_norm  forward    (2, 4, 3, 8)  float32  channels last   3      3               short_sets, ...
instance_norm  backward   (2, 4, 3, 8)  float32  channels first  3      0               single, ...
batch_norm     forward    (2, 4, 3, 8)  float32  channels last   1      0               single with relu, ...
group_norm     forward    (0, 4, 3)     float32  channels first  1      0               stock: the input is empty
instance_norm  forward    (1, 2, 4)     float32  channels first  1      0               the direct path lapsed: an input has a forward-mode tangent
batch_norm     forward    (1, 2, 4)     float32  channels first  1      0               single, ...""",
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


def test_layers_causes_and_the_best_change():
    class Block(nn.Sequential):
        def forward(self, x):
            print(end="")
            return super().forward(x)

    blocks = [kind(layer("group"), nn.SiLU()) for kind in (Block, Block, Block, nn.Sequential)]
    model = nn.ModuleDict({"body": nn.Sequential(*blocks)})
    with enabled(ops=[]), normops.explain() as report:
        normops.fuse(model).body(randn(2, 4, 3, 8))
    assert_expected_inline(
        re.sub(r"\S*test_explain.py:\d+", "here)", neutral(report)),
        """\
4 of 4 norms were fused.
The change that would help most: remove what stops body, body.0 and 2 more: it calls print here)).

runs its own code: it calls print here))
    in body, body.0 and 2 more

op          direction  shape         dtype    layout          calls  copies  layers                         what ran
group_norm  fuse       (2, 4, 3, 8)  float32  channels first  3      0       body.0.0, body.1.0 and 1 more  fused: norm
group_norm  forward    (2, 4, 3, 8)  float32  channels first  3      0                                      short_sets, ...
group_norm  fuse       (2, 4, 3, 8)  float32  channels first  1      0       body.3.0                       fused: norm + silu
group_norm  forward    (2, 4, 3, 8)  float32  channels first  1      0                                      short_sets with silu, ...""",
    )


def test_enable_alone_names_layers_and_advises_fuse():
    model = nn.Sequential(nn.Identity(), nn.Sequential(layer("group"), layer("batch")))
    with enabled(), normops.explain() as report:
        model(randn(2, 4, 3, 8))
    assert [list(layers) for layers in report.layers.values()] == [["1.0"], ["1.1"]]
    assert "would help most: fuse(model)" in str(report)


def test_compiled_norms_have_their_paths():
    torch.compiler.reset()
    model = nn.Sequential(nn.Sequential(nn.Identity(), layer("group")))
    with enabled(), normops.explain() as report:
        torch.compile(model, backend=lambda graph, _: (rewrite(graph), graph)[1])(randn(2, 4, 3))
    assert any(path.endswith("0.1") for path in next(iter(report.layers.values())))


@pytest.mark.parametrize("prepare", [normops.fuse, lambda model: model])
def test_it_says_when_a_model_has_nothing_to_gain(prepare):
    model = prepare(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(DEVICE))
    with enabled(), normops.explain() as report:
        model(randn(2, 4))
    assert "This model has nothing to gain" in str(report)


def test_a_long_wait_is_announced_once_and_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_said", set())
    monkeypatch.setattr(_progress, "PATIENCE", 0)
    for is_terminal in (False, True, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        with _progress.waiting("compiling kernels"):
            for timer in (t for t in threading.enumerate() if isinstance(t, threading.Timer)):
                timer.join()
    assert capsys.readouterr().err.count("normops is compiling kernels") == 1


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
