"""Inputs that have broken published norm kernels, for all three norms and both layouts."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

from tools import reference
from tools.memory import LAYOUTS, arrange
from tools.trial import Trial, assert_accurate, forced

from ..common import (
    DEVICE,
    ON_GPU,
    OPS,
    SCHEDULES,
    crossed,
    enabled,
    groups_for,
    layer,
    needs_gpu,
    on_schedules,
    randn,
    usage,
)

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64

each_op = pytest.mark.parametrize("op", OPS)
each_layout = pytest.mark.parametrize("layout", ["first", "last"])


def trial(op, shape, groups, layout, **fields):
    route = "keep_layout" if layout == "last" else "default"
    return Trial(op, shape, groups_for(op, groups), layout=layout, **{"route": route} | fields)


def run(op, x, groups, weight=None, bias=None):
    if op == "group":
        return F.group_norm(x, groups, weight, bias)
    return (F.batch_norm if op == "batch" else F.instance_norm)(x, None, None, weight, bias, True)


@each_layout
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 320, 8, 8), 32), ((1, 48, 32, 32), 16), ((1, 34, 5), 2)]
)
def test_group_width_not_a_power_of_two(shape, groups, layout):
    trial("group", shape, groups, layout, dtype=BF16).check(DEVICE)


@each_op
@each_layout
@pytest.mark.parametrize("size", [3, 17, 1025])
def test_ragged_last_tile(op, layout, size):
    trial(op, (2, 4, size), 2, layout).check(DEVICE)


@each_op
@each_layout
@pytest.mark.parametrize(("dtype", "mean"), [(F32, 1e4), (BF16, 100.25)])
@pytest.mark.parametrize("schedule", ["looped", "three_stage"])
def test_cancellation(op, layout, dtype, mean, schedule):
    case = trial(op, (2, 4, 600), 2, layout, dtype=dtype, mean=mean, choice=SCHEDULES[schedule])
    ones, zeros = (torch.full((4,), value, dtype=dtype, device=DEVICE) for value in (1, 0))
    y = case.check(DEVICE, weight=ones, bias=zeros)["y"]
    assert (
        reference.as_sets(op, y.double(), case.groups).std(2, correction=0) - 1
    ).abs().max() < 5e-3


@each_op
@pytest.mark.parametrize("schedule", ["looped", "three_stage"])
def test_own_backward_has_the_means_low_bits(op, schedule):
    case = trial(
        op, (2, 4, 600), 2, "last", route="functional", mean=1e4, choice=SCHEDULES[schedule]
    )
    exact = case.exact_results(case.inputs(DEVICE))
    for name, result in case.check(DEVICE).items():
        assert_accurate(name, result, exact[name], exact[name], case.scale(name))


@on_schedules({"group": Trial("group", (2, 4, 1024), 2, BF16, mean=100.25)}, parameter="case")
def test_rounded_saved_mean_is_corrected(case):
    tensors = case.inputs(DEVICE)
    dy = tensors["dy"] + 1  # an error in the mean reaches dweight through the sum of dy
    exact = (reference.norm("group", tensors["x"], 2) * dy).sum((0, 2))
    error = case.check(DEVICE, dy=dy)["dweight"] - exact
    assert error.abs().max() < 0.01 * exact.abs().max()


def large_mean(op, dtype):
    return trial(op, (2, 4, 600), 2, "first", dtype=dtype, mean=1e4, running=False)


@on_schedules(
    crossed(large_mean, ["group", "batch"], [F32, F64]),
    ["looped", "cluster", "two_stage", "three_stage"],
    "case",
)
def test_native_backward_recovers_the_means_low_bits(case):
    exact = case.exact_results(case.inputs(DEVICE))
    for name, result in case.check(DEVICE).items():
        assert_accurate(name, result, exact[name], exact[name], case.scale(name))


def mixed(layout):
    return Trial("batch", (6, 4, 7, 15), dtype=F16, layout=layout, parameter_dtype=F32, mean=1000.0)


@on_schedules(crossed(mixed, ["first", "last"]), parameter="case")
def test_fp32_dweight_of_16_bit_input_has_the_means_low_bits(case):
    exact = case.exact_results(case.inputs(DEVICE))["dweight"]
    dweight = case.check(DEVICE)["dweight"]
    assert_accurate("dweight", dweight, exact, exact, case.scale("dweight"))


def test_a_mean_of_the_callers_choice_is_kept():
    x, dy = randn(2, 2, 4, 6, dtype=F64)
    args = dy, x, None, None, None, randn(4, dtype=F64), randn(4, dtype=F64).exp(), True, 1e-5
    expected = torch.ops.aten.native_batch_norm_backward(*args, [True, False, False])[0]
    with enabled():
        dx = torch.ops.aten.native_batch_norm_backward(*args, [True, False, False])[0]
    torch.testing.assert_close(dx, expected)
    assert usage() == {"batch": (0, 1, {})}


@pytest.mark.parametrize("activation", ["silu", "hardswish"])
def test_activations_derivative_sees_the_means_low_bits(activation):
    case = Trial(
        "group", (2, 4, 2000), 2, F16, route="functional", parameter_dtype=F32,
        activation=activation, mean=1000.0,
    )  # fmt: skip
    tensors = case.inputs(DEVICE)
    z = reference.norm("group", tensors["x"], 2, tensors["weight"], tensors["bias"])
    tensors["dy"].masked_fill_(reference.near_kink(z, activation), 0)
    exact = case.exact_results(tensors)["dbias"]
    dbias = case.check(DEVICE, dy=tensors["dy"])["dbias"]
    assert_accurate("dbias", dbias, exact, exact, case.scale("dbias"))


@each_op
@pytest.mark.parametrize("schedule", ["looped", "two_stage"])
def test_outlier_in_first_place(op, schedule):
    case = trial(op, (2, 4, 600), 2, "first", choice=SCHEDULES[schedule])
    x = case.inputs(DEVICE)["x"]
    x[0, :, 0] = 1e4
    case.check(DEVICE, x=x)


@each_op
@each_layout
@pytest.mark.parametrize("schedule", [None, "two_stage"])
def test_constant_input_gives_the_bias(op, layout, schedule):
    x = arrange(torch.full((3, 10, 120), 1000.1, device=DEVICE), layout).requires_grad_()
    weight, bias = randn(10, grad=True), randn(10, grad=True)
    with enabled(keep_layout=True), forced(SCHEDULES.get(schedule)):
        y = run(op, x, 2, weight, bias)
        gradients = torch.autograd.grad(y, (x, weight, bias), torch.randn_like(y))
    assert torch.equal(y, bias[:, None].expand_as(y))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert usage() == {op: (1, 1, {})}


@each_op
@each_layout
def test_fp16_extremes(op, layout):
    x = arrange((randn(2, 4, 40).sign() * 60000).half(), layout)
    trial(op, x.shape, 2, layout, dtype=F16, running=False).check(DEVICE, x=x)


@each_op
@each_layout
def test_sums_do_not_stall_in_16_bits(op, layout):
    shape = (4096, 32, 4, 4) if ON_GPU else (4, 2, 128, 128)
    ones = torch.ones(shape, dtype=BF16, device=DEVICE)
    assert (trial(op, shape, 2, layout, dtype=BF16).check(DEVICE, dy=ones)["dbias"] == 65536).all()


@each_op
@each_layout
@pytest.mark.parametrize("schedule", [None, "two_stage"])
@pytest.mark.parametrize("poisoned", ["x", "dy"])
def test_inf_stays_in_its_set(op, layout, schedule, poisoned):
    tensors = {name: arrange(randn(2, 24, 21, dtype=F16), layout) for name in ("x", "dy")}
    tensors[poisoned][1, 5, -1] = torch.inf
    x = tensors["x"].requires_grad_()
    with enabled(keep_layout=True), forced(SCHEDULES.get(schedule)):
        y = run(op, x, 8)
        (dx,) = torch.autograd.grad(y, x, tensors["dy"])
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[{"group": (1, slice(3, 6)), "batch": (slice(None), 5), "instance": (1, 5)}[op]] = True
    assert torch.equal(~dx.isfinite(), expected)
    assert torch.equal(~y.isfinite(), expected & (poisoned == "x"))
    assert usage() == {op: (1, 1, {})}


@pytest.mark.parametrize("schedule", ["registers", "three_stage"])
def test_inf_stays_in_its_channel_of_a_shared_vector(schedule):
    x, dy, bias = randn(2, 16, 49, dtype=F16), randn(2, 16, 49, dtype=F16), randn(16, dtype=F16)
    dy[0, 3, 0] = dy[1, 9, -1] = torch.inf
    with enabled(), forced(SCHEDULES[schedule]):
        (dbias,) = torch.autograd.grad(F.group_norm(x, 2, None, bias.requires_grad_()), bias, dy)
    assert torch.equal(dbias.isfinite(), dy.sum((0, 2)).isfinite())
    assert usage() == {"group": (1, 1, {})}


@each_op
@each_layout
def test_fp64_scalars_keep_their_precision(op, layout):
    trial(op, (2, 4, 30), 2, layout, dtype=F64, eps=0.1, momentum=0.3).check(DEVICE)


@each_op
@each_layout
@pytest.mark.parametrize("shape", [(5, 6), (2, 6, 3, 5), (2, 6, 3, 5, 7)])
def test_ranks(op, layout, shape):
    if op == "instance" and len(shape) == 2:
        shape = (*shape, 7)
    trial(op, shape, 2, layout).check(DEVICE)


@each_layout
@pytest.mark.parametrize("op", ["group", "batch"])
def test_rank_6(op, layout):
    trial(op, (2, 6, 2, 3, 2, 3), 2, layout, dtype=BF16).check(DEVICE)


@each_op
@each_layout
@pytest.mark.parametrize("parameters", ["weight", "bias", "none"])
def test_optional_parameters(op, layout, parameters):
    trial(op, (2, 4, 3, 4), 2, layout, parameters=parameters).check(DEVICE)


@on_schedules(crossed(lambda op: trial(op, (2, 4, 600), 2, "first", input_gradient=False), OPS))
def test_input_that_needs_no_gradient(trial):
    trial.check(DEVICE)


@each_op
def test_zero_weight_has_a_gradient(op):
    results = trial(op, (2, 4, 12), 2, "first").check(DEVICE, weight=torch.zeros(4, device=DEVICE))
    assert results["dweight"].ne(0).all()


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(op, layout):
    Trial(op, (2, 4, 3, 8), groups_for(op, 2), layout=layout).check(DEVICE)


@each_op
def test_unaligned_call_after_an_aligned_one(op):
    values, parameters = randn(2, 4, 64), randn(9)
    with enabled():
        for layout, start in (("first", 0), ("offset", 0), ("first", 1)):
            weight = parameters[start : start + 4]
            y = run(op, arrange(values, layout), 2, weight, weight)
            exact = reference.norm(op, values, groups_for(op, 2), weight, weight)
            assert_accurate(layout, y, exact, exact)
    assert usage() == {op: (3, 0, {})}


@each_op
def test_strided_parameters_and_buffers(op):
    case = trial(op, (2, 4, 12), 2, "first")
    vectors = {
        name: arrange(t, "sliced") for name, t in case.inputs(DEVICE).items() if t.dim() == 1
    }
    case.check(DEVICE, **vectors)


@each_op
@each_layout
@pytest.mark.parametrize("dy_layout", ["first", "last", "reversed", "expanded"])
def test_gradient_layouts(op, layout, dy_layout):
    trial(op, (2, 4, 3, 8), 2, layout, dy_layout=dy_layout).check(DEVICE)


@each_op
@pytest.mark.parametrize("route", ["default", "keep_layout"])
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((4, 8, 1, 1), (8, 1, 8, 8)),
        ((2, 1, 4, 6), (24, 1, 6, 1)),
        ((1, 32, 4, 6), (32, 1, 192, 32)),
    ],
)
def test_ambiguous_layouts(op, route, shape, strides):
    case = Trial(op, shape, groups_for(op, 1), route=route)
    if op == "instance" and shape[2:] == (1, 1):
        case = dataclasses.replace(case, training=False)
    x = torch.empty_strided(shape, strides, device=DEVICE).copy_(case.inputs(DEVICE)["x"])
    y = case.check(DEVICE, x=x)["y"]
    if route == "keep_layout" and op != "batch":
        assert y.stride() == torch.empty(shape, memory_format=torch.channels_last).stride()


@each_op
@each_layout
def test_output_may_be_changed_in_place(op, layout):
    module, x = layer(op, dtype=F64), arrange(randn(2, 4, 3, 4, dtype=F64), layout).requires_grad_()

    def gradient():
        y = module(x)
        y += 0.5
        return torch.autograd.grad(y.relu_().square().sum(), x)

    expected = gradient()
    with enabled(keep_layout=True):
        torch.testing.assert_close(gradient(), expected)
    assert usage() == {op: (1, 1, {})}


@pytest.mark.parametrize("shape", [(1, 64, 27), (4096, 1, 9)])
def test_batch_norm_without_parameters_or_buffers(shape):
    Trial("batch", shape, parameters="none", running=False, momentum=0.0).check(DEVICE)


@pytest.mark.parametrize("op", ["batch", "instance"])
@each_layout
@pytest.mark.parametrize("training", [True, False])
def test_running_statistics(op, layout, training):
    trial(op, (3, 4, 2, 3), None, layout, eps=0.1, momentum=1.0, training=training).check(DEVICE)


def test_cumulative_average():
    modules = [layer("batch", momentum=None, affine=False, dtype=F64) for _ in range(2)]
    for x in randn(3, 2, 4, 3, 3, dtype=F64):
        modules[0](x)
        with enabled():
            modules[1](x)
    torch.testing.assert_close(
        modules[1].state_dict(), modules[0].state_dict(), rtol=1e-14, atol=1e-15
    )
    assert usage() == {"batch": (3, 0, {})}


@each_op
@each_layout
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_mixed_precision(op, layout, dtype):
    """Whatever stock accepts, the kernels serve."""
    served = 0
    for weight, buffers in itertools.product([None, F32, dtype], [F32, dtype]):
        case = trial(
            op, (2, 4, 3, 4), 2, layout, dtype=dtype, parameter_dtype=weight, buffer_dtype=buffers
        )
        case = dataclasses.replace(case, parameters="both" if weight else "none")
        try:
            case.stock_results(case.inputs(DEVICE))
        except RuntimeError:
            continue
        case.check(DEVICE)
        served += 1
    assert served >= 3


@each_op
def test_one_module_called_twice(op):
    module, x = layer(op, dtype=F64), randn(2, 2, 4, 3, 3, dtype=F64)

    def gradients():
        return torch.autograd.grad((module(x[0]) * module(x[1])).sum(), list(module.parameters()))

    expected = gradients()
    with enabled():
        torch.testing.assert_close(gradients(), expected)
    assert usage() == {op: (2, 2, {})}


def test_unbatched_instance_norm():
    module, x = layer("instance"), randn(4, 3, 5)
    with enabled():
        y = module(x)
    torch.testing.assert_close(y, module(x))
    assert usage() == {"instance": (1, 0, {})}


@needs_gpu
@pytest.mark.parametrize(
    "case",
    [
        Trial("batch", (1048576, 4)),
        Trial("group", (70000, 4, 2), 2),
        Trial("instance", (2, 70000, 4)),
        trial("group", (512, 640, 16, 16), 32, "last", dtype=BF16),
        *(trial(op, (n, 64, 16, 16), 32, "last", dtype=BF16) for op in OPS for n in (1, 255, 257)),
    ],
    ids=repr,
)
def test_grid_limits_and_work_splits(case):
    case.check(DEVICE)
