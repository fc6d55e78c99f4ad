"""A masked norm is the norm of the valid positions alone, whatever the padding holds."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import normops
from normops import functional
from normops._fused import schemas
from normops._kernels.arguments import Scalars
from normops._operands import Tensors
from normops._planner.spec import Norm
from tools import masks
from tools.trial import Trial

from .common import DEVICE, OPS, enabled, groups_for, on_schedules, randn, usage

F64 = torch.float64
each_op = pytest.mark.parametrize("op", OPS)


def trial(op, shape=(3, 4, 9), **changes):
    defaults = {"mask": "holes", "running": op == "batch" or changes.get("training") is False}
    return Trial(op, shape, groups_for(op, 2), route="functional", **defaults | changes)


@on_schedules(
    {
        "group": trial("group", (3, 6, 301), mask="left", mean=1e4, activation="silu"),
        "group-last": trial("group", (3, 6, 9, 20), layout="last", residual="last"),
        "batch": trial("batch", (5, 2, 136), dtype=torch.bfloat16, activation="relu", residual="first"),
        "batch-last": trial("batch", (3, 3, 150), layout="last", mask="left", mean=1e4),
        "frozen": trial("batch", (3, 4, 75), training=False, activation="gelu"),
    }
)  # fmt: skip
def test_every_schedule(trial):
    trial.check(DEVICE)


@each_op
@pytest.mark.parametrize("layout", ["video", "reversed", "sliced"])
def test_strides(op, layout):
    trial(op, (3, 4, 2, 3, 5), layout=layout, dtype=torch.float16, mask="right").check(DEVICE)


@pytest.mark.parametrize("op", ["group", "instance"])
def test_parameters_for_each_sample(op):
    trial(op, parameters="per_sample", eps=0.0, dtype=F64).check(DEVICE)


@each_op
@pytest.mark.parametrize("compiled", [False, True])
def test_stock_ops_where_there_are_no_kernels(op, compiled):
    case = trial(op, dtype=F64, activation="silu", residual="first")
    tensors = case.inputs(DEVICE)
    function = torch.compile(case._ours, fullgraph=True, backend="aot_eager", disable=not compiled)
    with normops.disabled():
        torch.testing.assert_close(case._results(function, tensors), case.exact_results(tensors))
    assert not usage()


def arguments(op, **changes):
    """Return a function of x, the weight, the bias and the residual, and those four."""
    case = trial(op, (3, 2, 6), dtype=F64, activation="silu", residual="first", **changes)
    tensors, names = case.inputs(DEVICE), ("x", "weight", "bias", "residual")

    def function(*args):
        return case._ours(tensors | dict(zip(names, args, strict=True)))

    return function, [tensors[name].requires_grad_() for name in names]


def derivatives(function, args, order=1):
    results = [function(*args)]
    for _ in range(order):
        loss = sum(each.sin().sum() for each in results[-len(args) :])
        results += torch.autograd.grad(loss, args, create_graph=order > 1)
    return results


@each_op
def test_double_backward(op):
    function, args = arguments(op)
    with normops.disabled():
        expected = derivatives(function, args, 2)
    with enabled():
        torch.testing.assert_close(derivatives(function, args, 2), expected)
    assert usage()[op][0] == 1


@pytest.mark.parametrize("op", ["group", "batch"])
@pytest.mark.parametrize("way", ["compile", "checkpoint", "autocast"])
def test_wrapped_calls(op, way):
    case = trial(op, dtype=F64, activation="relu", residual="first")
    tensors = case.inputs(DEVICE)
    function = {
        "compile": torch.compile(case._ours, fullgraph=True, backend="aot_eager"),
        "checkpoint": lambda t: checkpoint(case._ours, t, use_reentrant=False),
        "autocast": torch.autocast(DEVICE)(case._ours),
    }[way]
    with enabled():
        ours, exact = case._results(function, tensors), case.exact_results(tensors)
    # A checkpoint runs forward twice, as in stock.
    names = [name for name in exact if way != "checkpoint" or "running" not in name]
    torch.testing.assert_close([ours[name] for name in names], [exact[name] for name in names])
    assert usage()[op][1] == 1


def test_opcheck():
    x, mask = randn(3, 4, 6, grad=True), masks.drawn("holes", randn(3, 1, 6))
    norm, others = Norm("group_norm", 2, activation="silu"), {"tracks": False, "applies": True}
    call = schemas.Call(Tensors(x, mask=mask), norm, Scalars(1e-5, 0.1, 0.0, 1.0), others)
    with enabled():
        torch.library.opcheck(schemas.forward.op, schemas.forward.arguments(call))
    assert usage()["group"][1]


@pytest.mark.parametrize("scope", [enabled, normops.disabled])
@pytest.mark.parametrize("valid", [0, 1])
@pytest.mark.parametrize("function", [functional.batch_norm, functional.instance_norm])
def test_too_few_values_leave_the_running_statistics(function, valid, scope):
    x, bias, buffers = randn(2, 4, 5, grad=True), randn(4, grad=True), randn(2, 4).abs()
    mask, before = (torch.arange(10, device=DEVICE) < valid).view(2, 1, 5), buffers.clone()
    with scope():
        y = function(x, *buffers, None, bias, True, mask=mask)
        dx, dbias = torch.autograd.grad(y.sum(), (x, bias))
    torch.testing.assert_close(y, (mask * bias[:, None]).detach())
    torch.testing.assert_close((dx, dbias), (torch.zeros_like(x), torch.full_like(bias, valid)))
    assert torch.equal(buffers, before)


def test_instance_norms_running_statistics_skip_empty_samples():
    x, mask = randn(3, 4, 9, dtype=F64), masks.drawn("holes", randn(3, 1, 9))
    buffers = randn(2, 4, dtype=F64).abs()
    parts = [x[sample][:, mask[sample, 0]] for sample in (0, 1)]
    terms = sum(torch.stack([part.mean(1), part.var(1)]) for part in parts) / 2
    expected = 0.9 * buffers + 0.1 * terms
    with enabled():
        y = functional.instance_norm(x, *buffers, mask=mask)
        torch.testing.assert_close(y, functional.instance_norm(x, mask=mask))
    torch.testing.assert_close(buffers, expected)
    assert usage()["instance"][0] == 3


@pytest.mark.parametrize("shape", [(1, 1, 3, 5), (2, 1, 1, 5), (2, 1, 1, 1)])
def test_a_mask_broadcasts(shape):
    x, mask = randn(2, 4, 3, 5), randn(*shape) > -0.5
    with enabled():
        full = functional.group_norm(x, 2, mask=mask.expand(2, 1, 3, 5))
        assert torch.equal(functional.group_norm(x, 2, mask=mask), full)
    assert usage() == {"group": (2, 0, {})}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": torch.ones(2, 1, 5)}, TypeError, "torch.bool, not torch.float32"),
        ({"mask": torch.ones(2, 5) > 0}, ValueError, r"shape \(2, 1, 5\).* not \(2, 5\)"),
        ({"mask": torch.ones(2, 4, 5) > 0}, ValueError, r"shape \(2, 1, 5\)"),
        ({"weight": torch.ones(3)}, ValueError, r"weight must have the shape \(4,\)"),
        ({"residual": torch.ones(2, 4, 1)}, ValueError, "residual must have"),
    ],
)
def test_bad_input_changes_nothing(changes, error, message):
    x, buffers = randn(2, 4, 5), torch.ones(2, 4, device=DEVICE)
    given = {"mask": x[:, :1] > 0} | {name: t.to(DEVICE) for name, t in changes.items()}
    with enabled(), pytest.raises(error, match=message):
        functional.batch_norm(x, *buffers, training=True, **given)
    assert (buffers == 1).all()


@pytest.mark.parametrize("way", ["eager", "pickle", "fuse", "fx", "export"])
def test_the_module(way):
    module = normops.nn.GroupNorm(2, 4, activation="silu", device=DEVICE)
    x, mask = randn(3, 4, 9), masks.drawn("holes", randn(3, 1, 9))
    expected = masks.on_valid(lambda t: module(t["x"]), False, {"x": x, "mask": mask})
    with enabled():
        made = {
            "eager": lambda: module,
            "pickle": lambda: pickle.loads(pickle.dumps(module)),
            "fuse": lambda: normops.fuse(module),
            "fx": lambda: torch.fx.symbolic_trace(module),
            "export": lambda: torch.export.export(module, (x, mask)).module(),
        }[way]()
        normops.reset_stats()
        torch.testing.assert_close(made(x, mask), expected)
    assert usage() == ({} if way == "export" else {"group": (1, 0, {})})
