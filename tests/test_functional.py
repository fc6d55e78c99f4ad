import copy

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import normops
from normops import functional
from normops._fused import schemas
from normops._kernels.arguments import Scalars
from normops._operands import Tensors
from normops._planner.spec import Norm
from tools.memory import arrange
from tools.trial import Trial

from .common import DEVICE, OPS, enabled, groups_for, needs_gpu, randn, saved_by, usage

F64 = torch.float64

each_op = pytest.mark.parametrize("op", OPS)


def call(library, op, x, weight, bias, running=(None, None), training=True, **fusion):
    if op == "group":
        return library.group_norm(x, 2, weight, bias, **fusion)
    function = library.batch_norm if op == "batch" else library.instance_norm
    return function(x, *running, weight, bias, training, **fusion)


def leaves(layout="first", dtype=F64):
    x, residual = (arrange(randn(2, 4, 2, 3, dtype=dtype), layout) for _ in range(2))
    return [t.requires_grad_() for t in (x, randn(4, dtype=dtype), randn(4, dtype=dtype), residual)]


def fused(op, activation="silu"):
    return lambda x, weight, bias, residual, *rest: call(
        functional, op, x, weight, bias, *rest, activation=activation, residual=residual
    )


def unfused(op):
    return lambda x, weight, bias, residual, *rest: F.silu(
        call(F, op, x, weight, bias, *rest) + residual
    )


def with_gradients(function, inputs, *rest):
    y = function(*inputs, *rest)
    return y, torch.autograd.grad(y.sin().sum(), inputs)


@each_op
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(("layout", "dtype"), [("first", torch.float32), ("sliced", torch.float16)])
def test_residual_of_another_dtype_and_layout(op, activation, layout, dtype):
    case = Trial(
        op, (2, 4, 4, 8), groups_for(op, 2), torch.bfloat16, "last", route="functional",
        activation=activation, residual=layout, residual_dtype=dtype,
    )  # fmt: skip
    assert case.check(DEVICE)["y"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("op", ["batch", "instance"])
def test_frozen_statistics(op):
    Trial(
        op, (2, 4, 12), route="functional", training=False, activation="silu", residual="first"
    ).check(DEVICE)


@pytest.mark.parametrize("per_sample", ["weight", "bias"])
def test_one_parameter_per_sample(per_sample):
    case = Trial("group", (3, 4, 12), 2, route="functional", activation="silu")
    case.check(DEVICE, **{per_sample: randn(3, 4)})


def test_no_pre_activation_tensor_is_saved():
    x, weight, bias, _ = leaves()
    with enabled():
        _, saved = saved_by(functional.group_norm, x, 2, weight, bias, activation="silu")
    big = [t for t in saved if t.shape == x.shape]
    assert [t.data_ptr() for t in big] == [x.data_ptr()]


@each_op
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_relu_behind_a_residual_saves_a_bit_for_each_value(op, layout):
    x, residual = (arrange(randn(2, 16, 4, 8, dtype=torch.float16), layout) for _ in range(2))
    with enabled():
        _, saved = saved_by(fused(op, "relu"), x.requires_grad_(), None, None, residual)
    assert [t.nbytes for t in saved if t.dtype != torch.float32] == [x.nbytes, x.numel() // 8]


@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_bit_mask_outlasts_hooks_that_change_strides_and_writes_to_the_output(layout):
    def stock(x, weight, bias, residual):
        return F.relu(F.group_norm(x, 2, weight, bias) + residual) * 2

    def swap(t):
        return arrange(t, "first" if layout == "last" else "last") if t.dim() == 4 else t

    inputs = leaves(layout)
    with enabled(), torch.autograd.graph.saved_tensors_hooks(swap, lambda t: t):
        ours = with_gradients(lambda *args: fused("group", "relu")(*args).mul_(2), inputs)
    torch.testing.assert_close(ours, with_gradients(stock, inputs))
    assert usage() == {"group": (1, 1, {})}


@each_op
@pytest.mark.parametrize("activation", [None, "silu", "relu"])
def test_double_backward(op, activation):
    def block(x, weight, bias, _):
        return fused(op, activation)(x.square(), weight, bias, x)  # the residual feeds the input

    inputs = leaves("last")
    with enabled():
        assert torch.autograd.gradgradcheck(block, inputs, fast_mode=True)
        plain, graphed = (
            torch.autograd.grad(block(*inputs).sin().sum(), inputs[:3], create_graph=flag)
            for flag in (False, True)
        )
    torch.testing.assert_close(graphed, plain)
    assert usage()[op][1] > 0


@each_op
def test_autocast_keeps_the_dtype(op):
    x, weight, bias, residual = leaves(dtype=torch.float32)
    with enabled(), torch.autocast(DEVICE, torch.bfloat16):
        y, gradients = with_gradients(fused(op), [x.bfloat16(), weight, bias, residual])
    torch.testing.assert_close(
        y, unfused(op)(x.bfloat16().float(), weight, bias, residual).bfloat16()
    )
    assert [t.dtype for t in gradients] == [torch.bfloat16] + [torch.float32] * 3
    assert usage() == {op: (1, 1, {})}


@each_op
@pytest.mark.parametrize("layout", ["first", "last"])
def test_other_devices_use_stock_ops(op, layout):
    inputs = [t.detach().cpu().requires_grad_() for t in leaves(layout)]
    buffers = [[torch.zeros(4, dtype=F64), torch.ones(4, dtype=F64)] for _ in range(2)]
    y, gradients = with_gradients(fused(op), inputs, buffers[0])
    torch.testing.assert_close((y, gradients), with_gradients(unfused(op), inputs, buffers[1]))
    torch.testing.assert_close(*buffers)
    assert y.stride() == inputs[0].stride()
    assert usage() == {}


@needs_gpu
@each_op
def test_cuda_needs_no_enable(op):
    with_gradients(fused(op), leaves())
    assert usage() == {op: (1, 1, {})}


@each_op
def test_torch_func(op):
    inputs = leaves()
    with enabled():
        ours = torch.func.grad(lambda *args: fused(op)(*args).sin().sum(), (0, 1, 2, 3))(*inputs)
    torch.testing.assert_close(ours, with_gradients(unfused(op), inputs)[1])


@each_op
@pytest.mark.parametrize(("backend", "training"), [("inductor", True), ("aot_eager", False)])
def test_fullgraph_compile(op, backend, training):
    buffers = [[randn(4, dtype=F64), randn(4, dtype=F64).exp()]]
    buffers.append(copy.deepcopy(buffers[0]))
    inputs = leaves("last")
    expected = with_gradients(unfused(op), inputs, buffers[0], training)
    torch.compiler.reset()
    with enabled():
        compiled = torch.compile(fused(op), backend=backend, fullgraph=True, dynamic=not training)
        torch.testing.assert_close(with_gradients(compiled, inputs, buffers[1], training), expected)
    torch.testing.assert_close(*buffers)
    assert usage() == {op: (1, 1, {})}


@each_op
@pytest.mark.parametrize("layout", ["first", "last"])
def test_opcheck(op, layout):
    x, weight, bias, residual = leaves(layout, torch.float32)
    norm, scalars = (
        Norm(f"{op}_norm", 2 * (op == "group"), activation="silu"),
        Scalars(1e-5, 0, 0.0, 0.5),
    )
    tensors = Tensors(x, weight, bias, residual=residual)
    if layout == "last":
        tensors = tensors._replace(
            skip=randn(*x.shape, grad=True), scale=randn(*x.shape, grad=True)
        )
    call = schemas.Call(tensors, norm, scalars, {"tracks": op != "group", "applies": True})
    torch.library.opcheck(schemas.forward.op, schemas.forward.arguments(call))
    tensors = tensors._replace(dy=randn(*x.shape), mean=schemas.forward(call)[2])
    tensors = Tensors(*(t if t is None else t.detach() for t in tensors))
    others = {"bias_dtype": "float32", "residual_dtype": "float32", "wanted": 0b1101}
    call = schemas.Call(tensors, norm, scalars, others)
    torch.library.opcheck(schemas.backward.op, schemas.backward.arguments(call))
    assert min(usage()[op][:2]) > 0


def test_messages():
    x, messages = randn(2, 4, 3), []
    for fusion in ({"activation": "swoosh"}, {"residual": randn(2, 4, 1)}, {"residual": x.long()}):
        with pytest.raises((ValueError, TypeError)) as caught:
            functional.group_norm(x, 2, **fusion)
        messages.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: unknown activation 'swoosh': choose from silu, relu, relu6, leaky_relu, gelu, hardswish, mish
ValueError: residual must have the input's shape (2, 4, 3), not (2, 4, 1)
TypeError: residual must have a floating-point dtype, not torch.int64""",
    )


def test_bad_arguments_raise_stocks_error_and_keep_the_buffers():
    running = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
    with enabled():
        with pytest.raises(RuntimeError, match="weight should contain 4 elements"):
            functional.batch_norm(randn(2, 4, 3), *running, randn(3), training=True)
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            functional.batch_norm(randn(1, 4), *running, training=True)
        with pytest.raises(RuntimeError, match="divisible by num_groups"):
            functional.group_norm(randn(2, 4, 3), 3)
        assert functional.group_norm(randn(0, 4, 3), 2, activation="relu").shape == (0, 4, 3)
    assert not running[0].any()


def test_module_has_stocks_state():
    stock = torch.nn.GroupNorm(2, 4, eps=0.1, device=DEVICE)
    torch.nn.init.normal_(stock.weight)
    module = normops.nn.GroupNorm(2, 4, eps=0.1, device=DEVICE, activation="silu")
    module.load_state_dict(stock.state_dict())
    x = randn(2, 4, 3)
    with enabled():
        y = module(x)
    torch.testing.assert_close(y, F.silu(stock(x)))
    assert isinstance(module, torch.nn.GroupNorm)
    assert repr(module).endswith("activation='silu')")
    assert usage() == {"group": (1, 0, {})}
    with pytest.raises(ValueError, match="unknown activation"):
        normops.nn.GroupNorm(2, 4, activation="swoosh")


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hardswish"])
def test_derivative_exactly_at_a_kink_is_stocks(activation):
    kinks = torch.tensor([-3.0, 0, 3, 6], device=DEVICE, requires_grad=True)
    x, weight = randn(1, 4, 8), torch.zeros_like(kinks)
    with enabled():
        y = functional.group_norm(x, 2, weight, kinks, activation=activation)
        (ours,) = torch.autograd.grad(y.sum(), kinks)
    (stock,) = torch.autograd.grad(8 * getattr(F, activation)(kinks).sum(), kinks)
    torch.testing.assert_close(ours, stock)
    assert usage() == {"group": (1, 1, {})}
