"""Programs that work on stock, and have broken norm libraries."""

import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import normops
from normops import functional
from normops._activations import ACTIVATIONS
from tools.memory import arrange
from tools.trial import Trial

from .common import (
    DEVICE,
    ON_GPU,
    OPS,
    enabled,
    import_monai,
    layer,
    needs_gpu,
    output_of,
    python,
    randn,
    usage,
)

F64 = torch.float64
aten = torch.ops.aten

each_op = pytest.mark.parametrize("op", OPS)
each_setting = pytest.mark.parametrize("options", [False, True])


def with_options(on):
    return enabled(keep_layout=on, keep_dtype=on)


def tracked(op, **kwargs):
    return layer(op, **kwargs, **({} if op == "group" else {"track_running_stats": True}))


def gradients(module, y, x):
    return torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


# Subclasses


class Watched(torch.Tensor):
    """Logs what reaches its hook, and replaces methods as MONAI's MetaTensor does."""

    seen = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(getattr(function, "__name__", function))
        return super().__torch_function__(function, types, args, kwargs)

    def refuse(self, *args, **kwargs):
        raise AssertionError("a replaced method was called")

    new_empty = contiguous = data_ptr = stride = untyped_storage = copy_ = refuse


@each_op
@each_setting
@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
def test_a_subclass_sees_only_the_callers_own_calls(op, options, layout):
    module = tracked(op)
    x = arrange(randn(2, 4, 3, 4), layout).as_subclass(Watched).requires_grad_()

    def run(module):
        Watched.seen.clear()
        y = module(x)
        results = y, *gradients(module, y, x)
        seen = Watched.seen.copy()
        return type(y), seen, [t.as_subclass(torch.Tensor) for t in results], module.state_dict()

    expected = run(copy.deepcopy(module))
    with with_options(options):
        ours = run(module)
    assert ours[:2] == expected[:2]
    torch.testing.assert_close(ours[2:], expected[2:], rtol=1e-4, atol=1e-4)
    assert usage() == {op: (1, 1, {})}


def test_a_subclass_sees_a_fused_norm_as_one_call():
    x, weight = randn(2, 4, 6).as_subclass(Watched), randn(4)
    Watched.seen.clear()
    with enabled():
        y = functional.group_norm(x, 2, weight, weight, activation="relu", residual=x)
    assert (type(y), len(Watched.seen)) == (Watched, 1)
    assert usage() == {"group": (1, 0, {})}


def test_a_subclass_through_the_cudnn_redirect():
    x, weight = randn(2, 4, 6).as_subclass(Watched), randn(4)
    with enabled():
        y, *_ = torch.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)
    assert type(y) is Watched
    assert usage() == {"batch": (1, 0, {})}


@pytest.mark.parametrize("name", [*OPS, "fused"])
def test_meta_tensor_gets_the_options_and_keeps_its_metadata(name):
    monai = import_monai()
    module = normops.nn.GroupNorm(2, 4, device=DEVICE) if name == "fused" else tracked(name)
    values = arrange(randn(2, 4, 3, 4), "last")
    x = monai.data.MetaTensor(values, meta={"patient": 7})
    with with_options(True), normops.explain() as report:
        y = module(x)
    assert (type(y), y.meta["patient"], y.stride()) == (type(x), 7, values.stride())
    assert [(row.layout, row.copies) for row in report.rows] == [("channels last", 0)]
    torch.testing.assert_close(y.as_tensor(), module(values))


@needs_gpu
def test_keep_dtype_on_a_subclass():
    x = randn(2, 4, 3, 4, dtype=torch.float16).as_subclass(Watched)
    with enabled(keep_dtype=True), torch.autocast("cuda"):
        y = layer("group")(x)
    assert (type(y), y.dtype) == (Watched, torch.float16)


@each_op
def test_a_torch_function_mode_sees_only_the_callers_own_calls(op):
    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    module, x, logs = layer(op), randn(2, 4, 3, 4, grad=True), []
    for scope in (contextlib.nullcontext(), with_options(True)):
        logs.append(seen := [])
        with scope, Log():
            gradients(module, module(x), x)
    assert logs[0] == logs[1]
    assert usage() == {op: (1, 1, {})}


# Two passes that see different modes


class Fused(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.norm = op, tracked(op, dtype=F64)

    def forward(self, x):
        norm, fusion = self.norm, {"activation": "silu", "residual": x.cos()}
        if self.op == "group":
            return functional.group_norm(x, 2, norm.weight, norm.bias, **fusion)
        buffers = norm.running_mean, norm.running_var
        function = getattr(functional, f"{self.op}_norm")
        return function(x, *buffers, norm.weight, norm.bias, self.training, **fusion)


def counting():
    return FlopCounterMode(display=False)


@each_op
@pytest.mark.parametrize("route", ["default", "options", "fused"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (counting, contextlib.nullcontext),
        (contextlib.nullcontext, counting),
        (forward_ad.dual_level, contextlib.nullcontext),
    ],
)
def test_checkpoint_with_a_mode_on_one_pass(op, route, training, forward, backward):
    module = (Fused(op) if route == "fused" else tracked(op, dtype=F64)).train(training)
    x, stock = arrange(randn(2, 4, 3, 4, dtype=F64), "last").requires_grad_(), copy.deepcopy(module)

    def run(module):
        x.grad = None
        with forward():
            y = checkpoint(lambda x: module(x).exp(), x, use_reentrant=False)
        with backward():
            y.sum().backward()
        return y, x.grad, [p.grad for p in module.parameters()], module.state_dict()

    expected = run(stock)
    normops.reset_stats()
    with with_options(route == "options"):
        torch.testing.assert_close(run(module), expected)
    # The counter itself decomposes BatchNorm's own ops.
    assert usage() == {op: (2, 1, {})} or (op == "batch" and route != "fused")


@each_op
@pytest.mark.parametrize("route", ["default", "options", "fused"])
@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(op, route, policy):
    module = Fused(op) if route == "fused" else tracked(op, dtype=F64)
    x = arrange(randn(2, 4, 3, 4, dtype=F64), "last").requires_grad_()
    expected = gradients(module, module(x), x)

    def of_norms(ctx, function, *args, **kwargs):
        return policy if "norm" in str(function) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, of_norms)
    normops.reset_stats()
    with with_options(route == "options"):
        y = checkpoint(module, x, use_reentrant=False, context_fn=contexts)
        torch.testing.assert_close(gradients(module, y, x), expected)
    assert route == "default" or y.stride() == x.stride()
    assert usage() == {op: (1 if policy == CheckpointPolicy.MUST_SAVE else 2, 1, {})}


@each_op
@pytest.mark.parametrize("training", [True, False])
def test_a_mode_sees_every_value_being_made(op, training):
    class Check(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **kwargs or {})
            made.extend(t for t in torch.utils._pytree.tree_leaves(results) if t is not None)
            return results

    module, x, made = Fused(op).train(training), randn(2, 4, 3, 4, dtype=F64), []
    with enabled(), Check():
        y = module(x)
    assert y.data_ptr() in {t.data_ptr() for t in made}
    assert all(t.isfinite().all() for t in made)


# Machines where Triton cannot work

WITHOUT_TRITON = """
import warnings, torch, normops, torch.nn.functional as F
from tests.common import DEVICE, randn, usage
{damage}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    normops.enable(device=DEVICE)
    x = randn(2, 4, 9, grad=True)
    for _ in range(2):
        ys = F.silu(F.group_norm(x, 2)), normops.functional.group_norm(x, 2, activation="silu")
        torch.testing.assert_close(*ys)
        (sum(ys) + F.instance_norm(x)).sum().backward()
assert not any(forward or backward for forward, backward, _ in usage().values())
print(*(warning.message for warning in caught if "normops" in str(warning.message)), sep="\\n")
"""
NO_SOURCES = "import inspect, triton\ndef lost(*args): raise OSError('no source')\ninspect.getsourcelines = lost"
UNKNOWN_GPU = (
    "import triton; from triton.backends.compiler import GPUTarget\n"
    "triton.runtime.driver.active.get_current_target = lambda: GPUTarget('other', 1, 32)"
)
ANCIENT_GPU = "torch.cuda.get_device_capability = lambda device=None: (6, 1)"


@pytest.mark.parametrize(
    ("damage", "environment", "cure"),
    [
        (NO_SOURCES, {}, ".py files"),
        pytest.param("", {"PATH": "", "CC": None}, "Install gcc", marks=needs_gpu),
        pytest.param("", {"CC": "/bin/false"}, "Python's headers", marks=needs_gpu),
        pytest.param("", {"TRITON_CACHE_DIR": "/proc/no"}, "TRITON_CACHE_DIR", marks=needs_gpu),
        pytest.param(UNKNOWN_GPU, {}, "knows this GPU", marks=needs_gpu),
        pytest.param(ANCIENT_GPU, {}, "Volta", marks=needs_gpu),
    ],
    ids=["no sources", "no compiler", "broken compiler", "no cache", "new GPU", "old GPU"],
)
def test_where_triton_cannot_work_stock_runs(damage, environment, cure, tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | environment
    (warning,) = output_of("-c", WITHOUT_TRITON.format(damage=damage), **environment).splitlines()
    assert cure in warning


@pytest.mark.parametrize(
    ("environment", "cure"),
    [({"PATH": "", "CC": None}, "Install gcc"), ({"TRITON_CACHE_DIR": "/proc/no"}, "TRITON_CACHE")],
)
def test_enable_checks_the_host_without_a_device(environment, cure):
    script = (
        "import torch, normops; torch.cuda.device_count = lambda: 1; normops.enable(); "
        "print(normops.is_enabled())"
    )
    result = python("-c", script, TRITON_INTERPRET=None, **environment)
    assert result.stdout == "False\n"
    assert cure in result.stderr


@needs_gpu
def test_enable_does_not_start_cuda():
    script = (
        "import os, torch, normops; normops.enable(); assert not torch.cuda.is_initialized()\n"
        "if os.fork(): os.wait()\n"
        "else: torch.nn.functional.group_norm(torch.ones(2, 4).cuda(), 2); "
        "print(normops.stats()['group_norm'].forward, flush=True); os._exit(0)"
    )
    assert output_of("-c", script) == "1\n"


# Another library


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, PassThrough])
@pytest.mark.parametrize(("name", "key"), [("native_group_norm", ""), ("group_norm", "Autograd")])
def test_another_librarys_kernel_comes_back(name, key, mode):
    key, calls, x = key + DEVICE.upper(), [], randn(2, 4, 9)
    expected, stock = F.group_norm(x, 2), torch.library.get_kernel(f"aten::{name}", key)

    def theirs(keyset, *args):
        calls.append(args[0].shape[0])
        return stock.call_boxed(keyset, *args)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, theirs, key, with_keyset=True)
        with enabled(keep_layout=True), mode():
            torch.testing.assert_close(F.group_norm(x, 2), expected)
            F.group_norm(x[:0], 2)  # a fallback is theirs
        with mode():
            torch.testing.assert_close(F.group_norm(x, 2), expected)
    assert calls == [0, 2]
    assert usage()["group"][0] == 1


# Scalars, spellings and ranges


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


VALUES = [
    np.int64(2), np.float32(0.25), 1, 2.0, True, None, "2", torch.tensor(2), torch.tensor(0.25),
    torch.tensor([0.25, 0.5]), -1, 0,
]  # fmt: skip


@pytest.mark.parametrize("value", VALUES, ids=repr)
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("group", "num_groups"), ("group", "eps"), ("batch", "eps"), ("batch", "momentum"),
        ("batch", "training"), ("instance", "eps"), ("instance", "momentum"),
        ("instance", "use_input_stats"),
    ],
)  # fmt: skip
def test_scalars_of_other_types(op, name, value):
    x, results = 3 * randn(2, 4, 9, dtype=F64), []
    for library, scope in ((F, contextlib.nullcontext()), (functional, enabled())):
        buffers = {"running_mean": x[0, :, 0].clone(), "running_var": x[0, :, 0].exp() + 2}
        usual = {"group": {"num_groups": 2}, "batch": buffers | {"training": True}}.get(op, buffers)
        with scope:
            y = outcome(getattr(library, f"{op}_norm"), x, **usual | {name: value})
        results.append((y, buffers))
    (expected, expected_buffers), (ours, buffers) = results
    if isinstance(expected, type):
        assert ours is expected
    else:
        torch.testing.assert_close(ours, expected, equal_nan=True)
        assert usage()[op][0] == 1
    torch.testing.assert_close(buffers, expected_buffers, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, F64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_at_the_ends_of_the_range(activation, dtype):
    most = torch.finfo(dtype).max
    ends = torch.tensor([-most, -most / 3, -1e20, -200, 200, 1e20, most / 7, most], dtype=dtype)
    bias = ends.to(DEVICE).requires_grad_()
    with enabled():
        y = functional.group_norm(
            randn(1, 8, 1, dtype=dtype), 1, 0 * bias.detach(), bias, activation=activation
        )
        (dbias,) = torch.autograd.grad(y, bias, torch.ones_like(y))
    slope = 0.01 if activation == "leaky_relu" else 0.0
    derivative = torch.tensor([slope] * 4 + [float(activation != "relu6")] * 4, dtype=F64)
    exact = ends.double().clamp(0, 6) if activation == "relu6" else ends.double() * derivative
    torch.testing.assert_close(
        (y.flatten().cpu(), dbias.cpu()), (exact.to(dtype), derivative.to(dtype))
    )
    assert usage() == {"group": (1, 1, {})}


def test_swish_and_the_modules_slope():
    x = randn(2, 4, 9)
    with enabled():
        swish = normops.nn.GroupNorm(2, 4, activation="swish", device=DEVICE)(x)
        leaky = normops.nn.GroupNorm(
            2, 4, activation="leaky_relu", negative_slope=0.2, device=DEVICE
        )(x)
    z = F.group_norm(x, 2)
    torch.testing.assert_close((swish, leaky), (F.silu(z), F.leaky_relu(z, 0.2)))
    assert usage() == {"group": (2, 0, {})}


@pytest.mark.parametrize("layout", ["first", "last"])
def test_instance_norm_with_parameters_per_sample(layout):
    case = Trial("instance", (3, 4, 5, 8), layout=layout, route="functional", activation="relu")
    case.check(DEVICE, weight=randn(3, 4), bias=randn(3, 4))
    case.check(DEVICE, weight=randn(3, 4))


def test_frozen_instance_norm_with_parameters_per_sample():
    x, scale, mean = randn(3, 4, 5), randn(3, 4), randn(4)
    with enabled():
        y = functional.instance_norm(x, mean, mean.exp(), scale, use_input_stats=False)
    torch.testing.assert_close(y, F.batch_norm(x, mean, mean.exp()) * scale[..., None])


# Eval-mode BatchNorm


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("mask", [[True] * 3, [True, False, False], [False, True, True]])
@pytest.mark.parametrize("given", ["both", "running", "saved"])
def test_which_statistics_eval_backward_reads(layout, mask, given):
    x, dy = (arrange(randn(2, 4, 3, 4, dtype=F64), layout) for _ in range(2))
    weight, *means = randn(3, 4, dtype=F64)
    variance, rstd = randn(2, 4, dtype=F64).exp()
    running = (None, None) if given == "saved" else (means[0], variance)
    saved = (x.new_empty(0),) * 2 if given == "running" else (means[1], rstd)
    args = dy, x, weight, *running, *saved, False, 1e-5, mask
    with enabled():
        ours = aten.native_batch_norm_backward(*args)
    one_kernel = all(mask) and layout == "first"
    if given == "running" or (given == "both" and one_kernel):
        saved = means[0], (variance + 1e-5).rsqrt()
    mean, rstd = (t[:, None, None] for t in saved)
    exact = (
        dy * weight[:, None, None] * rstd,
        (dy * (x - mean) * rstd).sum((0, 2, 3)),
        dy.sum((0, 2, 3)),
    )
    torch.testing.assert_close(
        ours, [t if wanted else None for t, wanted in zip(exact, mask, strict=True)]
    )
    if ON_GPU and not (given == "saved" and one_kernel):  # where stock reads a null pointer
        pairs = zip(aten.native_batch_norm_backward(*args), mask, strict=True)
        torch.testing.assert_close(ours, [t if wanted else None for t, wanted in pairs])
    assert usage() == {"batch": (0, 1, {})}


@each_op
def test_make_fx_records_stock_ops(op):
    with enabled():
        assert "normops" not in make_fx(Fused(op))(randn(2, 4, 3, 4, dtype=F64)).code
