"""The C++ executor runs no Python, and agrees with the Python one to the bit."""

import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import normops
from normops._runtime import cache
from tools import reference
from tools.memory import arrange
from tools.trial import assert_accurate

from .common import DEVICE, NATIVE, ON_GPU, OPS, enabled, layer, needs_gpu, output_of, randn, usage

needs_native = pytest.mark.skipif(not NATIVE, reason="NORMOPS_NATIVE=0")


def synchronized(x, weight):
    x, weight = x.detach(), weight.detach()
    mean, rstd = torch.batch_norm_stats(x, 1e-5)
    counts = torch.full((1,), 24, device=DEVICE)
    saved = torch.batch_norm_gather_stats_with_counts(
        x, mean[None], rstd[None], None, None, 0.1, 1e-5, counts.float()
    )
    sums = torch.batch_norm_backward_reduce(x, x, *saved, weight, True, False, False)[:2]
    dx = torch.batch_norm_backward_elemt(x, x, *saved, weight, *sums, counts.int())
    return dx + torch.batch_norm_elemt(x, weight, None, *saved, 1e-5)


def under_autocast(x, weight):
    with torch.autocast(DEVICE):
        return F.group_norm(x.half() if ON_GPU else x, 2, weight)


CALLS = {
    "group": lambda x, weight: F.group_norm(x, 2, weight),
    "batch": lambda x, weight: F.batch_norm(x, None, None, weight, None, True),
    "cudnn": lambda x, w: torch.cudnn_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)[0],
    "instance": lambda x, weight: F.instance_norm(x, weight=weight),
    "autocast": under_autocast,
    "sync": synchronized,
    "functional": lambda x, w: normops.functional.group_norm(
        x, 2, w, activation="silu", residual=x
    ),
    "compiled": torch.compile(
        lambda x, weight: normops.functional.instance_norm(x, weight=weight, activation="relu"),
        backend="aot_eager",
    ),
}


def step(name, x, weight):
    y = CALLS[name](x, weight)
    return [y, *torch.autograd.grad(y.sin().sum(), (x, weight))] if y.requires_grad else [y]


@needs_native
@pytest.mark.parametrize("options", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_runs_no_python(name, options):
    x, weight, files = arrange(randn(2, 4, 3, 4), "last").requires_grad_(), randn(4, grad=True), []

    def note(frame, event, _):
        if event == "call" and "/normops/_" in frame.f_code.co_filename:
            files.append(frame.f_code.co_filename.rpartition("/normops/")[2])

    # Backward stays on this thread, where the profile function sees it.
    with (
        enabled(keep_layout=options, keep_dtype=options),
        torch.autograd.set_multithreading_enabled(False),
    ):
        step(name, x, weight)
        normops.reset_stats()
        sys.setprofile(note)
        try:
            step(name, x, weight)
        finally:
            sys.setprofile(None)
    routing = {"_fused/route.py", "_fused/errors.py", "_activations.py", "_compat.py"}
    allowed = routing if name == "functional" else set()
    if not ON_GPU:  # the interpreter is Python
        allowed |= {
            "_runtime/native.py",
            "_runtime/launcher.py",
            "_runtime/compilation.py",
            "_compat.py",
        }
        files = [file for file in files if not file.startswith("_kernels")]
    assert set(files) <= allowed
    ((forward, backward, fallbacks),) = usage().values()
    assert (forward, backward, fallbacks) == ((3, 2, {}) if name == "sync" else (1, 1, {}))


def results_of_all():
    torch.manual_seed(0)
    results = []
    for options in (False, True):
        with enabled(keep_layout=options, keep_dtype=options):
            for name in sorted(CALLS.keys() - {"compiled"}):
                for layout in ("first", "last", "sliced"):
                    x = arrange(randn(2, 4, 3, 4) + 3, layout).requires_grad_()
                    results += [(t, t.stride()) for t in step(name, x, randn(4, grad=True))]
            F.group_norm(randn(0, 4), 2)
    return results, usage()


@needs_native
def test_both_give_the_same_bits_and_counts(tmp_path):
    script = (
        "import sys, torch, tests.test_executors as t, tools.interpreter as i; i.tune()\n"
        "torch.save(t.results_of_all(), sys.argv[1])"
    )
    for native in "01":
        output_of("-c", script, str(tmp_path / native), NORMOPS_NATIVE=native)
    python, native = (torch.load(tmp_path / name) for name in "01")
    torch.testing.assert_close(native[0], python[0], rtol=0, atol=0)
    assert native[1] == python[1]


def test_plans_are_evicted_while_one_runs():
    x, weight = randn(2, 4, 6, grad=True), randn(4, grad=True)

    def evict(tensor):  # runs inside the call, which goes on with its plan afterwards
        cache.forget()
        return tensor

    with enabled(), torch.autograd.graph.saved_tensors_hooks(evict, evict):
        ours = step("instance", x, weight)
    torch.testing.assert_close(ours, step("instance", x, weight))
    assert usage() == {"instance": (1, 1, {})}


def test_eviction_from_another_thread():
    x, done = randn(2, 4, 6), threading.Event()

    def evict():
        while not done.wait(0.001):
            cache.forget()

    thread, exact = threading.Thread(target=evict), reference.norm("group", x, 2)
    with enabled():
        thread.start()
        try:
            ys = [F.group_norm(x, 2) for _ in range(2000 if ON_GPU else 10)]
        finally:
            done.set()
            thread.join()
    assert_accurate("y", torch.stack(ys), exact, exact)
    assert usage() == {"group": (len(ys), 0, {})}


@pytest.mark.parametrize("op", ["batch", "instance"])
def test_buffers_that_are_copied_on_write(op):
    module = layer(op, track_running_stats=True)
    before = torch._lazy_clone(module.running_mean)
    with enabled():
        module(randn(2, 4, 3, 4) + 5)
    assert not before.any()
    assert module.running_mean.all()
    assert usage() == {op: (1, 0, {})}


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_a_thread_that_has_made_no_cuda_call(op):
    module, x, results = layer(op), randn(2, 4, 3, 4), []
    with enabled():
        expected = module(x)
        module(x)  # leaves cached memory for the thread
        thread = threading.Thread(target=lambda: results.append(module(x)))
        thread.start()
        thread.join()
    assert torch.equal(results[0], expected)
    assert usage() == {op: (3, 0, {})}


def test_exit_with_a_live_graph():
    script = (
        "import normops; from tests.common import *; normops.enable(device=DEVICE)\n"
        "y = layer('instance')(randn(2, 4, 3, 4)); print(y.grad_fn is not None)"
    )
    assert output_of("-c", script) == "True\n"
