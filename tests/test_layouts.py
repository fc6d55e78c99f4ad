"""No op can tell that normops has left a tensor in channels last."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops
from normops import _compat
from normops._aten import channels_first
from normops._graph import blindness
from tools import layouts
from tools.memory import arrange

from .common import DEVICE, enabled, needs_gpu, randn, usage

F64 = torch.float64
# OpInfo's names, where they are not the function's.
NAMES = {"truediv": "true_divide", "iadd": "add", "imul": "mul"}
SAMPLES = 40  # of an op, evenly spaced


def infos_of(target):
    name = target if isinstance(target, str) else target.__name__
    name = NAMES.get(name, name.removesuffix("_"))
    found = [
        n for n, op in layouts.op_infos().items() if op.name in (name, f"nn.functional.{name}")
    ]
    assert found, name
    return found


def as_node(name, arguments, result):
    """Enough of a graph's node for `_is_batched`."""
    graph, function = torch.fx.Graph(), name.removeprefix("nn.functional.").partition(".")[0]

    def node(target, value, args=(), kwargs=None):
        made = graph.call_function(target, args, kwargs)
        made.meta["example_value"] = value
        return made

    args, kwargs = torch.fx.node.map_aggregate(
        arguments, lambda a: node(id, a) if torch.is_tensor(a) else a
    )
    return node(getattr(F, function, id), result, args, dict(kwargs))


@pytest.mark.filterwarnings("ignore")
def test_every_listed_op_is_blind_to_the_layout():
    for name in sorted({name for target in blindness.LAYOUT_BLIND for name in infos_of(target)}):
        op, checked = layouts.op_infos()[name], 0
        drawn = list(layouts.samples(name, DEVICE, F64))
        # Some pointwise ops have no sample with channels and positions.
        if not drawn and F64 not in op.supported_dtypes(DEVICE):
            continue  # It is a variant for another device.
        drawn = drawn or [((randn(2, 3, 4, 5, dtype=F64, grad=True),), {})]
        for args, kwargs in drawn[:: 1 + len(drawn) // SAMPLES]:
            if blindness._is_batched(as_node(name, (args, kwargs), first_of(op(*args, **kwargs)))):
                assert layouts.mismatch(op, (args, kwargs)) is None, name
                checked += 1
        assert checked, name


def first_of(result):
    return result[0] if isinstance(result, tuple) else result


HAZARDS = {
    "padded pool": lambda h: F.avg_pool2d(h, 3, 1, 1),
    "padded 1D pool": lambda h: F.avg_pool1d(h.flatten(2), 3, 1, 1),
    "unbatched pool": lambda h: F.max_pool3d(h, 2),
    "unbatched pad": lambda h: F.pad(h, (1, 1) * 3, "replicate"),
    "loss": lambda h: F.nll_loss(h, torch.ones_like(h[:, 0], dtype=torch.long)),
}


class After(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(F.instance_norm(x))


@pytest.mark.parametrize("mode", ["fuse", "keep_layout"])
@pytest.mark.parametrize("name", HAZARDS)
def test_ops_that_can_tell_get_channels_first(name, mode):
    x, model = arrange(randn(2, 4, 5, 6, dtype=F64), "last").requires_grad_(), After(HAZARDS[name])

    def step():
        return (y := model(x)), torch.autograd.grad(y.sin().sum(), x)

    expected = step()
    if mode == "fuse":
        normops.fuse(model)
    with enabled(ops=[]) if mode == "fuse" else enabled(keep_layout=True):
        torch.testing.assert_close(step(), expected)
    assert usage() == {"instance": (1, 1, {})}


@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (2, 1, 2, 3), (2, 4, 1, 1, 1)])
@pytest.mark.parametrize("activation", [F.relu, F.silu, lambda h: h.tanh() * 2])
def test_a_tensor_that_fits_both_formats_hands_on_stocks(shape, activation):
    """A fake activation keeps channels-last strides here, and a real one drops them."""

    class Branch(nn.Module):
        def forward(self, x):
            h = activation(F.group_norm(x, 1))
            return F.pad(h, (1, 1)), F.interpolate(h, scale_factor=2)

    x = arrange(randn(*shape, dtype=F64), "last")
    with enabled(ops=[]):
        torch.testing.assert_close(normops.fuse(Branch())(x), Branch()(x), check_stride=True)
    assert usage()["group"] == (1, 0, {})


@pytest.mark.parametrize("between", [lambda h: h, lambda h: h + 1])
def test_a_write_under_no_grad_keeps_the_gradient(between):
    def write(h):
        h = between(h)
        with torch.no_grad():
            return h.add_(1)

    x, results = arrange(randn(2, 4, 3, 5, dtype=F64), "last").requires_grad_(), []
    for model in (After(write), normops.fuse(After(write))):
        with enabled(ops=[]):
            results.append(((y := model(x)), y.stride(), torch.autograd.grad(y.sin().sum(), x)))
    torch.testing.assert_close(*results)
    assert usage() == {"instance": (1, 1, {})}


def test_keep_layout_gives_cudnns_1d_batch_norm_channels_first():
    x = arrange(randn(2, 4, 6), "last").requires_grad_()
    with enabled(keep_layout=True):
        y, *_ = torch.ops.aten._batch_norm_with_update(x, *torch.ones(4, 4, device=DEVICE), 0.1, 1)
        (dx,) = torch.autograd.grad(y, x, x.detach())
    assert y.is_contiguous()
    assert dx.is_contiguous()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_keep_layout_gives_a_huge_upsampling_channels_first(mode, monkeypatch):
    x = arrange(randn(2, 4, 2, 3), "last")
    with enabled(keep_layout=True):
        for limit, last in [(4 * x.numel() + 1, True), (4 * x.numel(), False)]:
            monkeypatch.setattr(channels_first, "INT32_MAX", limit)
            assert F.interpolate(x, scale_factor=2, mode=mode).is_contiguous() != last


@pytest.mark.parametrize("kind", ["turned", "reached", pytest.param("autocast", marks=needs_gpu)])
def test_parameters_gradients_have_stocks_strides(kind, monkeypatch):
    if kind == "turned":
        monkeypatch.setattr(blindness, "_gains", lambda *_: True)
    layers = [(nn.InstanceNorm2d(8), nn.Conv2d(8, 8, size, padding=1)) for size in (1, 3, 1, 3)]
    stock = nn.Sequential(*itertools.chain(*layers)).to(DEVICE)
    x, strides = arrange(randn(2, 8, 3, 4), "last" if kind == "reached" else "first"), []
    for model in (stock, normops.fuse(copy.deepcopy(stock))):
        with enabled(ops=[]), normops.explain() as report:
            with torch.autocast(DEVICE, torch.float16, enabled=kind == "autocast"):
                y = model(x)
            gradients = torch.autograd.grad(y.float().sin().sum(), list(model.parameters()))
        strides.append([gradient.stride() for gradient in gradients])
    assert strides[0] == strides[1]
    assert "channels last" in {row.layout for row in report.rows if row.direction == "backward"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.prelu(x, x.new_ones(4)),
        lambda x: x // 2,
        F.leaky_relu,
        F.hardswish,
        F.logsigmoid,
        F.glu,
        F.silu,
    ],
)
def test_a_fake_activation_has_real_strides_in_a_dimension_of_one(function):
    for strides in (16, 4, 16, 1), (16, 1, 4, 4), (16, 4, 4, 1):
        real = function(torch.empty_strided((3, 4, 1, 4), strides, device=DEVICE).fill_(1))
        with _compat.fake_mode(), _compat.watching_ops(lambda *_: None):
            fake = function(torch.empty_strided((3, 4, 1, 4), strides, device=DEVICE))
        assert fake.stride() == real.stride()
