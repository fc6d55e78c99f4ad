import sys
import threading
import warnings

import pytest
import torch
from expecttest import assert_expected_inline

import normops
from normops import _compat
from normops._runtime import cache, support

from .common import DEVICE, ON_GPU, OPS, enabled, layer, output_of, randn, usage


def tables():
    names = [name for name in torch._C._dispatch_get_all_op_names() if "_norm" in name]
    return {name: torch._C._dispatch_dump_table(name) for name in names if name.startswith("aten")}


def run_all():
    normops.reset_stats()
    for op in OPS:
        layer(op)(randn(2, 4, 2, 2))
    return {op: forward for op, (forward, _, _) in usage().items()}


def test_disable_restores_the_dispatch_tables():
    stock = tables()
    normops.enable(device=DEVICE)
    normops.enable(device=DEVICE, keep_layout=True, keep_dtype=True)
    assert normops.is_enabled()
    assert tables() != stock
    normops.disable()
    normops.disable()
    assert not normops.is_enabled()
    assert tables() == stock
    assert run_all() == {}


def test_stocks_kernels_do_not_pass_for_another_librarys():
    records = set(torch.library._impls)
    for name in ("group_norm", "native_group_norm", "cudnn_batch_norm"):
        op = getattr(torch.ops.aten, name).default
        for key in ("CPU", "CUDA", "AutogradCUDA", "AutocastCUDA"):
            assert not _compat.python_registration(op, key), (name, key)
    with enabled(keep_layout=True, keep_dtype=True):
        pass
    assert torch.library._impls == records


def test_enable_again_replaces_the_settings():
    normops.enable(device=DEVICE)
    assert run_all() == {"group": 1, "batch": 1, "instance": 1}
    normops.enable(device=DEVICE, ops=["batch_norm"])
    assert run_all() == {"batch": 2}  # stock's InstanceNorm is built on BatchNorm
    normops.enable(device=DEVICE, ops="instance_norm")
    assert run_all() == {"instance": 1}


def test_scopes_nest_and_survive_exceptions():
    stock = tables()
    with enabled(ops=["group_norm"]):
        with pytest.raises(KeyError), enabled(ops=["instance_norm"]):  # noqa: PT012
            with normops.disabled():
                assert run_all() == {}
            assert run_all() == {"instance": 1}
            raise KeyError
        assert run_all() == {"group": 1}
    assert tables() == stock


def test_scopes_decorate():
    @enabled()
    def depth(levels):
        assert normops.is_enabled()
        return levels and 1 + depth(levels - 1)

    assert depth(2) == depth(2) == 2
    assert not normops.is_enabled()


def test_the_switch_reaches_other_threads():
    with enabled():
        thread = threading.Thread(target=run_all)
        thread.start()
        thread.join()
    assert usage().keys() == set(OPS)


def test_enabling_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        normops.enable(device=DEVICE, keep_layout=True, keep_dtype=True)
    assert normops.is_enabled()


def test_stats_is_a_snapshot():
    assert list(normops.stats()) == [
        "group_norm",
        "batch_norm",
        "instance_norm",
        "sync_batch_norm",
        "channel_norm",
        "gather",
    ]
    with enabled():
        before = normops.stats()
        layer("group")(randn(0, 4, 2, 2))
        layer("group")(randn(2, 4, 2, 2))
    assert before["group_norm"] == normops.OpStats(0, 0, {})
    assert normops.stats()["group_norm"] == normops.OpStats(1, 0, {"empty": 1})


def test_wrong_arguments_raise_and_change_nothing():
    normops.enable(device=DEVICE, ops=["group_norm"])
    before, messages = tables(), []
    for wrong in ({"ops": ["layer_norm"]}, {"device": "gpu"}, {"keep_layout": "yes"}):
        for function in (normops.enabled, normops.enable):
            with pytest.raises((ValueError, TypeError)) as caught:
                function(**wrong)
        messages.append(f"{caught.typename}: {caught.value}")
    assert tables() == before
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: unknown op 'layer_norm': choose from group_norm, batch_norm, instance_norm, sync_batch_norm, channel_norm, gather
ValueError: device must be 'cuda', 'cpu' or the name of the PrivateUse1 backend, not 'gpu'
TypeError: keep_layout must be True or False, not 'yes'""",
    )


def test_a_failed_registration_is_rolled_back(monkeypatch):
    from normops._aten import instance_norm

    normops.enable(device=DEVICE, ops=["group_norm"])
    before = tables()
    monkeypatch.setattr(instance_norm, "register", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        normops.enable(device=DEVICE)
    assert tables() == before
    assert run_all() == {"group": 1}


@pytest.mark.parametrize("step", ["compilation", "launcher"])
def test_a_kernel_error_is_not_swallowed(monkeypatch, step):
    if step == "launcher" and ON_GPU:
        pytest.skip("a direct launch does not go through Triton")
    module = layer("batch")
    cache.forget()
    monkeypatch.setattr(f"normops._runtime.{step}.run_kernel", lambda *args: 1 / 0)
    with enabled(), pytest.raises(ZeroDivisionError):
        module(randn(2, 4, 2, 2))
    cache.forget()
    assert usage() == {}
    assert not module.running_mean.any()


@pytest.mark.parametrize("missing", ["GPU", "Triton"])
def test_without_gpu_or_triton_it_warns_once(monkeypatch, missing):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(support, "warned", "")
    if missing == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    message = f"leaving PyTorch's own norms in place: .*{missing}"
    with pytest.warns(UserWarning, match=message) as caught:  # noqa: PT031
        normops.enable()
        with normops.enabled():
            assert not normops.is_enabled()
    assert [warning.filename for warning in caught] == [__file__]


def test_other_spellings_of_the_device():
    for device in (torch.device(DEVICE), f"{DEVICE}:0"):
        with normops.enabled(device=device):
            assert run_all() == {"group": 1, "batch": 1, "instance": 1}


def test_environment_variable_disables_silently(monkeypatch):
    monkeypatch.setenv("NORMOPS_DISABLE", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        normops.enable()
    assert not normops.is_enabled()


def test_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(RuntimeError, match="set TRITON_INTERPRET=1"):
        normops.enable(device="cpu")
    assert not normops.is_enabled()


def test_import_is_light():
    script = (
        "import sys, normops; print([m for m in ('triton', 'torch._dynamo') if m in sys.modules])"
    )
    assert output_of("-c", script) == "[]\n"


def test_functional_works_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import torch, normops; "
        "print(normops.nn.GroupNorm(1, 2, activation='relu')(torch.tensor([[0., 2.]])).round().tolist())"
    )
    assert output_of("-c", script) == "[[0.0, 1.0]]\n"


@pytest.mark.parametrize("version", ["2.15.0.dev20260901+cu130", "2.15.0a0+git1234", "2.15.1"])
def test_a_nightly_counts_as_its_release(version):
    assert _compat.release_of(version) == (2, 15)


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), "Update the driver"),
        (FileNotFoundError("Python.h"), "C compiler"),
    ],
)
def test_a_failed_probe_names_its_cure(error, cure, monkeypatch):
    def fail(gpu):
        raise error

    monkeypatch.setattr("normops._runtime.launcher.probe", fail)
    monkeypatch.setattr(support, "is_interpreted", lambda: False)
    assert cure in support._device_obstacle(torch.device("cpu"))


def test_disable_gives_inductor_its_own_backend_back(monkeypatch):
    backend = torch._TorchCompileInductorWrapper
    stock = backend.__call__
    with enabled():
        assert backend.__call__ is not stock
    assert backend.__call__ is stock
    monkeypatch.setattr(backend, "__call__", stock)
    with enabled():
        backend.__call__ = theirs = lambda *args: None
    assert backend.__call__ is theirs
