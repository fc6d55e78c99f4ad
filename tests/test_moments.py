"""A norm that runs tile by tile, on merged moments, is the norm of the whole tensor."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normops
from normops import _compat, functional
from normops._fused import schemas, steps, sync
from normops.functional import Moments, merge_moments, moments
from tools import masks, parts, reference
from tools.memory import guarded
from tools.trial import Trial

from .common import DEVICE, OPS, enabled, groups_for, randn, usage

F64 = torch.float64
TILES = [1, 0, 12, 4]
each_op = pytest.mark.parametrize("op", OPS)


def trial(op, samples=3, **changes):
    defaults = {"activation": "silu", "residual": "first", "running": op == "batch"}
    shape = samples, 4, 2, sum(TILES)
    return Trial(op, shape, groups_for(op, 2), route="functional", **defaults | changes)


def in_tiles(case):
    def norm(t, **given):
        return case.call(functional, t, **case.fusion(t), **given)

    return lambda t: parts.in_tiles(norm, t, TILES, **case.kind)


@each_op
@pytest.mark.parametrize(
    "changes",
    [
        {"mean": 1e4},
        {"mean": 1e4, "mask": "left", "layout": "last"},
        {"samples": 1, "mask": "holes", "dtype": torch.bfloat16, "parameter_dtype": torch.float32},
    ],
)
def test_tiles_are_as_accurate_as_one_call(op, changes):
    case = trial(op, **changes)
    tensors = case.inputs(DEVICE)
    with enabled():
        one_call = case._results(case._ours, tensors)
        normops.reset_stats()
        ours = case._results(in_tiles(case), tensors)
    # Each of the three tiles with values takes two steps each way, and there is one merge.
    assert [sum(row[direction] for row in usage().values()) for direction in (0, 1)] == [7, 6]
    case._compare(ours, case.exact_results(tensors), one_call)


@each_op
@pytest.mark.parametrize("way", ["disabled", "compile", "checkpoint", "autocast"])
def test_wrapped_tiles(op, way):
    case = trial(op, dtype=F64, mask="holes", running=False)
    tensors, plain = case.inputs(DEVICE), in_tiles(case)
    function = {
        "disabled": normops.disabled()(plain),
        "compile": torch.compile(plain, fullgraph=True, backend="aot_eager"),
        "checkpoint": lambda t: checkpoint(plain, t, use_reentrant=False),
        "autocast": torch.autocast(DEVICE)(plain),
    }[way]
    torch.compiler.reset()
    with normops.disabled() if way == "disabled" else enabled():
        torch.testing.assert_close(case._results(function, tensors), case.exact_results(tensors))
    assert bool(usage()) == (way != "disabled")


@each_op
def test_double_backward(op):
    case = trial(op, dtype=F64, mask="right", running=False)
    tensors, results = case.inputs(DEVICE), []
    leaves = [tensors[name].requires_grad_() for name in ("x", "weight", "bias")]
    for scope, function in (enabled, in_tiles(case)), (normops.disabled, case._ours):
        with scope():
            first = torch.autograd.grad(function(tensors).sin().sum(), leaves, create_graph=True)
            results.append(torch.autograd.grad(sum(t.square().sum() for t in first), leaves))
    torch.testing.assert_close(*results)
    assert usage()


@pytest.mark.parametrize("scope", [enabled, normops.disabled])
@pytest.mark.parametrize(
    ("groups", "over_batch"), [(None, False), (2, False), (None, True), (2, True)]
)
@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4)])
def test_the_moments_and_their_gradient(shape, groups, over_batch, scope):
    x = randn(*shape, dtype=F64, grad=True)
    sets = reference.as_sets("group", x, groups)
    sets = sets.transpose(0, 1).flatten(1) if over_batch else sets
    var, mean = torch.var_mean(sets, -1, correction=0)
    expected = Moments(torch.full_like(mean, sets.shape[-1]), mean, var)
    with scope():
        ours = moments(x, groups, over_batch=over_batch)
        gradients = [
            torch.autograd.grad((m.mean * m.var + m.mean).sum(), x) for m in (ours, expected)
        ]
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*gradients)
    assert bool(usage()) == (scope is enabled)


@pytest.mark.parametrize("scope", [enabled, normops.disabled])
def test_an_empty_set_has_zeros(scope):
    x, mask = randn(3, 4, 9), masks.drawn("holes", randn(3, 1, 9))
    with scope():
        assert not torch.stack(moments(x, 2, mask=mask))[:, 2].any()


def test_a_transform_of_the_weight_alone():
    x, weight = randn(2, 4, 6, dtype=F64), randn(4, dtype=F64)
    expected = torch.func.grad(lambda w: F.group_norm(x, 2, w).sin().sum())(weight)
    with enabled():
        ours = torch.func.grad(
            lambda w: functional.group_norm(x, 2, w, moments=moments(x, 2)).sin().sum()
        )(weight)
    torch.testing.assert_close(ours, expected)


def test_a_fused_model_that_takes_moments():
    class Tiled(torch.nn.Module):
        def forward(self, x):
            whole = merge_moments([moments(tile, 2) for tile in x.chunk(2, -1)])
            return functional.group_norm(x, 2, moments=whole)

    x = randn(2, 4, 6, dtype=F64)
    with enabled():
        torch.testing.assert_close(normops.fuse(Tiled())(x), reference.norm("group", x, 2))
    assert usage()["group"][0] == 4


@each_op
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "changes",
    [
        {"tiles": (5, 12), "residual": None},
        {"tiles": (5, 12), "activation": None, "parameters": "none", "lone_rank": True},
        {"lone_rank": True, "mask": "holes", "mean": 1e4},
        {"lone_rank": True, "input_gradient": False, "parameters": "bias", "activation": None},
    ],
)
def test_against_fp64(op, layout, changes):
    trial(op, layout=layout, **changes).check(DEVICE)


@pytest.mark.parametrize("calls", [1, 2])
def test_dx_is_written_once_by_the_first_norm_that_takes_a_tile(calls):
    """An optimizer changes the parameters as soon as it can, which is before dx is written."""
    x, weight, bias = (randn(*shape, dtype=F64, grad=True) for shape in [(2, 4, 6), (4,), (4,)])
    (expected,) = torch.autograd.grad(F.silu(F.group_norm(x, 2, weight, bias)).sum() * calls, x)
    for parameter in (weight, bias):
        parameter.register_post_accumulate_grad_hook(lambda p: p.data.zero_() is None or None)
    with enabled(), mock.patch.object(steps, "sums", wraps=steps.sums) as sums:
        own = moments(x, 2)
        norm = [x, 2, weight, bias]
        ys = [functional.group_norm(*norm, activation="silu", moments=own) for _ in range(calls)]
        sum(ys).sum().backward()
    torch.testing.assert_close(x.grad, expected)
    assert sum("out" in call.args[0].others["wanted"] for call in sums.mock_calls) == calls - 1


def test_given_moments_need_no_count():
    x, given = randn(2, 4, 6, dtype=F64), Moments(*randn(3, 2, dtype=F64).abs())
    expected = (x.view(2, 2, -1) - given.mean[:, None]) * (given.var[:, None] + 1e-5).rsqrt()
    with enabled():
        y = functional.group_norm(x, 2, moments=given._replace(count=given.count * 0))
    torch.testing.assert_close(y, expected.view_as(x))
    assert usage() == {"group": (1, 0, {})}


def synchronized(x, weight=None, bias=None, running_mean=None, running_var=None, *, group):
    """This is SyncBatchNorm as a rewritten graph calls it."""
    operands = x, weight, bias, running_mean, running_var, 1e-5, 0.1
    return schemas.shared_norm.op(*sync.arguments(*operands, group.group_name))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((3, 5, 4, 3), "first", F64),
        ((16, 6, 7, 7), "first", torch.bfloat16),
        ((2, 3, 96, 128), "first", torch.float32),
        ((8, 18, 32, 32), "last", torch.float16),
    ],
)
def test_the_kernels_write_and_read_stocks_messages(shape, layout, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    case = Trial("batch", shape, dtype=dtype, layout=layout, parameter_dtype=wide)
    tensors, names = case.inputs(DEVICE), ("x", "weight", "bias", "running_mean", "running_var")
    exact, stock = case.exact_results(tensors), case.stock_results(tensors)
    gathers = mock.patch.object(_compat, "all_gather", wraps=_compat.all_gather)
    with enabled(), parts.lone_rank() as group, guarded(DEVICE), gathers as gather:
        ours = case._results(lambda t: synchronized(*map(t.get, names), group=group), tensors)
    case._compare(ours, exact, stock)
    assert usage() == {"sync_batch": (2, 2, {})}
    var, mean = torch.var_mean(tensors["x"].double(), (0, 2, 3), correction=0)
    count = mean.new_full((1,), tensors["x"][:, 0].numel())
    message = torch.cat([mean, (var + 1e-5).rsqrt(), count])
    torch.testing.assert_close(gather.call_args.args[0], message.to(wide))


def test_opcheck():
    calls = {}

    class Noted(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            if op.namespace == "normops" and args[0].numel():
                calls[op] = [a.detach() if torch.is_tensor(a) else a for a in args]
            return op(*args, **(kwargs or {}))

    case = trial("batch", dtype=F64, mask="holes")
    tensors = {name: t.nan_to_num() for name, t in case.inputs(DEVICE).items()}
    with enabled(), parts.lone_rank() as group:
        with Noted():
            synchronized(tensors["x"].clone().requires_grad_(), group=group).sum().backward()
        with_messages = list(calls.items())
        with Noted():
            case._results(in_tiles(case), tensors)
        assert len(calls) == len(steps.OVERRIDES)
        operands = case._operands(tensors)._replace(running_mean=None, running_var=None)
        operands.x.requires_grad_()
        call = steps.normalize.op.parse(calls[steps.normalize.op.op])
        for op, args in [*with_messages, *calls.items()]:
            torch.library.opcheck(op, args)
        given = call._replace(tensors=operands._replace(moments=call.tensors.moments[0]))
        op = schemas.shared_norm
        torch.library.opcheck(op.op, op.arguments(given._replace(others={"group": None})))
        shared = call._replace(tensors=operands, others={"group": group.group_name})
        # The schema of torch's own `wait_tensor` fails the remaining checks.
        checks = "test_autograd_registration", "test_aot_dispatch_dynamic"
        torch.library.opcheck(op.op, op.arguments(shared), test_utils=checks)


def test_messages():
    x = randn(2, 4, 5)
    with pytest.raises(ValueError, match=r"moments must have the shape \(4,\), not \(2, 4\)"):
        functional.batch_norm(x, None, None, training=True, moments=moments(x))
    with pytest.raises(ValueError, match="divide the 4 channels"):
        moments(x, 3)
    with pytest.raises(TypeError, match="expected Moments"):
        merge_moments(moments(x))
    for wrong in [], [moments(x), moments(x, 2)]:
        with pytest.raises(ValueError, match="one or more Moments of one shape"):
            merge_moments(wrong)
