"""Shapes, dtypes, strides, version counters and errors are stock's."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import normops
from tools.memory import arrange

from ..common import DEVICE, ON_GPU, OPS, enabled, layer, randn, saved_by, usage

aten = torch.ops.aten
MASKS = [list(mask) for mask in itertools.product([True, False], repeat=3)]


def metadata(tensors):
    return [None if t is None else (t.shape, t.dtype, t.stride()) for t in tensors]


def assert_as_stock(op, *args, mask=None):
    expected = op(*copy.deepcopy(args))
    with enabled():
        results = op(*args)
    if mask:
        expected = [t if wanted else None for t, wanted in zip(expected, mask, strict=True)]
    assert metadata(results) == metadata(expected)
    if args[0].dtype == torch.float32:
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_group_norm_leaves(dtype):
    x, dy, weight = randn(2, 4, 6, dtype=dtype), randn(2, 4, 6, dtype=dtype), randn(4, dtype=dtype)
    _, mean, rstd = assert_as_stock(aten.native_group_norm, x, weight, weight, 2, 4, 6, 2, 1e-5)
    for mask in MASKS:
        args = dy, x, mean, rstd, weight, 2, 4, 6, 2, mask
        assert_as_stock(aten.native_group_norm_backward, *args, mask=mask)
    assert usage() == {"group": (1, 8, {})}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_leaves(dtype, training):
    x, dy, weight = randn(2, 4, 6, dtype=dtype), randn(2, 4, 6, dtype=dtype), randn(4, dtype=dtype)
    running = randn(4, dtype=dtype), randn(4, dtype=dtype).exp()
    _, *saved = assert_as_stock(
        aten.native_batch_norm, x, weight, weight, *running, training, 0.1, 1e-5
    )
    for mask in MASKS:
        args = dy, x, weight, *running, *saved, training, 1e-5, mask
        assert_as_stock(aten.native_batch_norm_backward, *args, mask=mask)
    assert usage() == {"batch": (1, 8, {})}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strides(op, training, dtype):
    module = layer(op, dtype=dtype).train(training)
    for layout, dy_layout in itertools.product(
        ["first", "last", "video", "sliced"], ["first", "last"]
    ):
        x = arrange(randn(2, 4, 3, 8, dtype=dtype), layout).requires_grad_()
        dy = arrange(randn(2, 4, 3, 8, dtype=dtype), dy_layout)

        def outputs(x=x, dy=dy):
            y = module(x)
            return metadata([y, *torch.autograd.grad(y, x, dy)])

        expected = outputs()
        with enabled():
            assert outputs() == expected, (layout, dy_layout)
    assert usage() == {op: (8, 8, {})}


def test_group_norm_strides_on_cuda_match_this_torch():
    """CI has no GPU, but tracing knows what each release's CUDA kernel returns."""
    from normops._aten.group_norm import stock_strides
    from normops._runtime.signature import describe

    with FakeTensorMode():
        x = torch.empty(2, 4, 3, 5, device="cuda", memory_format=torch.channels_last)
        expected = F.group_norm(x, 2).stride()
    assert stock_strides(describe(x)) == expected


@pytest.mark.parametrize("op", ["group", "instance"])
@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 4, 3, 2), (2, 4, 3, 2, 2)])
def test_keep_layout_makes_no_copy(op, shape):
    x, dy = (arrange(randn(*shape), "last").requires_grad_() for _ in range(2))
    with enabled(keep_layout=True):
        y, saved = saved_by(F.group_norm, x, 2) if op == "group" else saved_by(F.instance_norm, x)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert y.stride() == dx.stride() == x.stride()
    assert saved[0].data_ptr() == x.data_ptr()
    assert usage() == {op: (1, 1, {})}


@pytest.mark.parametrize("op", OPS)
def test_autocast_dtypes(op):
    module, x = layer(op), randn(2, 4, 3, 4, dtype=torch.float16)
    with torch.autocast(DEVICE, torch.float16):
        expected = module(x)
        with enabled():
            torch.testing.assert_close(module(x), expected, rtol=2e-3, atol=2e-3)
    assert usage() == {op: (1, 0, {})}


@pytest.mark.skipif(not ON_GPU, reason="only CUDA's autocast casts GroupNorm")
@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16])
def test_keep_dtype(parameter_dtype):
    module = layer("group", dtype=parameter_dtype)
    x = randn(2, 4, 3, 4, dtype=torch.float16, grad=True)
    with torch.autocast(DEVICE, torch.float16):
        expected = module(x)
        with enabled(keep_dtype=True):
            y = module(x)
            under_vmap = torch.vmap(module)(x[None])
        assert module(x).dtype == expected.dtype == under_vmap.dtype == torch.float32
    torch.testing.assert_close(y, expected.half())
    inputs, dy = (x, *module.parameters()), torch.randn_like(y)
    # The backward pass runs after disabling, and still handles the mixed types.
    gradients = torch.autograd.grad(y, inputs, dy)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, inputs, dy.float()), rtol=8e-3, atol=1e-3
    )
    assert usage() == {"group": (2, 1, {})}


@pytest.mark.parametrize("op", ["batch", "instance"])
def test_version_counters_of_buffers(op):
    def bumped():
        module = layer(op, track_running_stats=True)
        before = module.running_mean._version
        module(randn(2, 4, 3, 4))
        return module.running_mean._version > before

    expected = bumped()
    with enabled():
        assert bumped() == expected
    assert usage() == {op: (1, 0, {})}


def test_batch_norm_takes_a_row_as_its_weight():
    x, weight = randn(2, 4, 6, dtype=torch.bfloat16), randn(1, 4, grad=True)
    with enabled():
        F.batch_norm(x, None, None, weight, None, True).square().sum().backward()
    assert weight.grad.shape == (1, 4)
    assert usage() == {"batch": (1, 1, {})}


@pytest.mark.parametrize("name", ["cudnn_batch_norm", "miopen_batch_norm"])
@pytest.mark.parametrize("grad", [True, False])
def test_vendor_ops_are_redirected(name, grad):
    x, weight = randn(2, 4, 6, grad=grad), randn(4)
    with enabled():
        y, *_ = getattr(torch, name)(x, weight, weight, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(y, F.batch_norm(x, None, None, weight, weight, True))
    assert not grad or y.grad_fn.name() == "NativeBatchNormBackward0"
    assert usage() == {"batch": (1, 0, {})}
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("shape", [(2, 1, 9), (1, 1, 9), (3, 4, 1)])
def test_the_redirect_resets_the_stride_of_a_dimension_of_size_one(shape):
    x, weight = arrange(randn(*shape), "last").requires_grad_(), randn(shape[1])
    expected = F.batch_norm(x, None, None, weight, weight, True)
    with enabled():
        y, *_ = torch.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)
        (dx,) = torch.autograd.grad(y, x, x.sin())
    torch.testing.assert_close((y, dx), (expected, *torch.autograd.grad(expected, x, x.sin())))
    assert y.stride() == dx.stride() == torch.empty(shape).stride() != x.stride()
    assert usage() == {"batch": (1, 1, {})}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("forward_inside", [True, False])
def test_backward_on_the_other_side_of_the_switch(op, forward_inside):
    module = layer(op, dtype=torch.float64)
    x = arrange(randn(2, 4, 3, 4, dtype=torch.float64), "last").requires_grad_()
    expected = torch.autograd.grad(module(x).exp().sum(), x)
    scopes = [enabled(), normops.disabled()][:: 1 if forward_inside else -1]
    with scopes[0]:
        loss = module(x).exp().sum()
    with scopes[1]:
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    assert not forward_inside or usage()[op][0] == 1


@pytest.mark.parametrize("op", ["group", "batch"])
def test_checkpoint_recomputes_outside_the_scope(op):
    module, x = layer(op, dtype=torch.bfloat16), randn(2, 4, 3, 4, dtype=torch.bfloat16, grad=True)
    with enabled():
        y = checkpoint(module, x, use_reentrant=False)
    expected = torch.autograd.grad(module(x), x, x.sin())
    torch.testing.assert_close(torch.autograd.grad(y, x, x.sin()), expected, rtol=0.02, atol=0.02)
    assert usage() == {op: (1, 0, {})}


BAD_CALLS = {
    "indivisible groups": lambda: F.group_norm(randn(2, 5, 3), 2),
    "no groups": lambda: torch.group_norm(randn(2, 4, 3), -1),
    "rank 1": lambda: torch.group_norm(randn(4), 2),
    "short weight": lambda: F.group_norm(randn(2, 4, 3), 2, randn(3)),
    "short bias": lambda: F.group_norm(randn(2, 4, 3), 2, randn(4), randn(3)),
    "per-sample weight": lambda: F.group_norm(randn(2, 4, 3), 2, randn(2, 4)),
    "wider weight": lambda: F.group_norm(randn(2, 4, 3), 2, randn(4, dtype=torch.float64)),
    "integers": lambda: F.group_norm(randn(2, 4, 3).long(), 2),
    "wrong extents": lambda: aten.native_group_norm(randn(2, 4, 3), None, None, 2, 4, 5, 2, 1e-5),
    "batch: short buffers": lambda: F.batch_norm(randn(2, 4, 3), randn(3), randn(3)),
    "batch: eval without buffers": lambda: F.batch_norm(randn(2, 4, 3), None, None),
    "batch: wider weight": lambda: F.batch_norm(
        randn(2, 4, 3), None, None, randn(4).double(), None, True
    ),
    "batch: integers": lambda: F.batch_norm(randn(2, 4, 3).long(), None, None, training=True),
    "batch: one value": lambda: F.batch_norm(randn(1, 4), None, None, training=True),
    "instance: short weight": lambda: F.instance_norm(randn(2, 4, 3), weight=randn(3)),
    "instance: eval without buffers": lambda: F.instance_norm(
        randn(2, 4, 3), use_input_stats=False
    ),
    "instance: integers": lambda: F.instance_norm(randn(2, 4, 3).long()),
    "instance: empty and affine": lambda: F.instance_norm(randn(0, 4, 3), weight=randn(4)),
}
if ON_GPU:
    BAD_CALLS |= {
        "cuDNN: rank 6": lambda: F.batch_norm(
            randn(*[2] * 6), None, None, randn(2), randn(2), True
        ),
        "two devices": lambda: F.group_norm(randn(2, 4, 3), 2, torch.ones(4)),
        "fp16 with fp32": lambda: F.group_norm(randn(2, 4, 3).half(), 2, randn(4)),
        "batch: two devices": lambda: F.batch_norm(
            randn(2, 4, 3), None, None, torch.ones(4), None, True
        ),
        "instance: two devices": lambda: F.instance_norm(randn(2, 4, 3), weight=torch.ones(4)),
    }


def outcome(call):
    try:
        return call().shape
    except Exception as error:
        return type(error), str(error).splitlines()[0]


@pytest.mark.parametrize("keep_layout", [False, True])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_errors_are_stocks(name, keep_layout):
    expected = outcome(BAD_CALLS[name])
    assert "empty" in name or not isinstance(expected, torch.Size)
    with enabled(keep_layout=keep_layout):
        assert outcome(BAD_CALLS[name]) == expected
    assert not any(forward for forward, _, _ in usage().values())


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)])
def test_empty_input_is_left_to_stock(op, shape):
    module = layer(op, affine=op != "instance")
    expected = outcome(lambda: module(randn(*shape)))
    with enabled():
        assert outcome(lambda: module(randn(*shape))) == expected
    assert all(row[:2] == (0, 0) and row[2].keys() == {"empty"} for row in usage().values())


def test_fallbacks_are_counted_by_reason():
    with enabled():
        F.group_norm(randn(0, 4, 3), 2)
        with pytest.raises(RuntimeError):
            F.group_norm(randn(2, 4, 3), 2, randn(4).double())
    assert usage() == {"group": (0, 0, {"empty": 1, "arguments": 1})}
