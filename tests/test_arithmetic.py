"""`fuse` finds the norms that a model writes out, by what they compute."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops
import normops.compiler
from tools.memory import arrange

from .common import DEVICE, enabled, randn, saved_by, usage

F64 = torch.float64


class Spelled(nn.Module):
    def __init__(self, body, dtype=F64):
        super().__init__()
        self.body, self.conv = body, nn.Conv2d(4, 4, 1)
        self.weight, self.bias = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))
        self.gamma = nn.Parameter(torch.randn(4, 1, 1))
        for name in ("mean", "var", "scale", "shift"):
            self.register_buffer(name, torch.rand(4) + 0.5)
        self.to(DEVICE, dtype)

    def forward(self, x):
        return self.body(self, x)


def along(vector):
    return vector[:, None, None]


def detectron(m, x):
    scale = m.scale * (m.var + 1e-3).rsqrt()
    shift = m.shift - m.mean * scale
    return x * scale.reshape(1, -1, 1, 1).to(x.dtype) + shift.reshape(1, -1, 1, 1).to(x.dtype)


def by_hand(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return along(m.weight) * ((x - mean) / torch.sqrt(variance + 1e-6)) + along(m.bias)


def var_mean(m, x):
    variance, mean = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 0.1)


def shares_its_rstd(m, x):
    rstd = (x.square().mean(1, True) + 1e-5).rsqrt()
    return x * rstd + rstd


def changes_x_midway(m, x):
    h = x.detach().clone()
    rstd = (h.square().mean(1, True) + 1e-5).rsqrt()
    h.add_(1)
    return h * rstd * x


def changes_a_vector_midway(m, x):
    rstd = along(m.var + 1e-3).rsqrt()
    m.var.mul_(2)
    return (x - along(m.mean)) * rstd


def variance_along_the_width(m, x):
    h = x[:, :, :, :1].expand(-1, -1, -1, 4)
    return (h - along(m.mean)) * (along(m.scale).type_as(h) * (m.var + 1e-3).rsqrt())


def scales_before_it_squares(m, x):
    return x * ((x * 2**-20).square().mean(1, True) * 2**40 + 1e-5).rsqrt()


def constant_rstd(m, x):
    with torch.no_grad():
        rstd = (x.square().mean(1, True) + 1e-5).rsqrt()
    return x * rstd


def rms(x, dim=1, eps=1e-5):
    return x / torch.sqrt(torch.mean(x**2, dim=dim, keepdim=True) + eps)


def last(function):
    return lambda m, x: function(m, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(m, x):
    h = F.layer_norm(m.conv(x).permute(0, 2, 3, 1), (4,), m.weight, m.bias)
    return F.linear(h, m.conv.weight.flatten(1)).permute(0, 3, 1, 2)


def whole_sample(mean):
    def body(m, x):
        centre = mean(x)
        return m.gamma * (x - centre) / (mean((x - centre) ** 2) + 1e-8).pow(0.5) + along(m.bias)

    return body


def gain_between_transposes(m, x):
    dims = list(range(1, x.dim()))
    variance = torch.var(x, dim=dims, keepdim=True, unbiased=False)
    z = (x - x.mean(dim=dims, keepdim=True)) / torch.sqrt(variance + 1e-8)
    return (m.weight * z.transpose(1, -1) + m.bias).transpose(1, -1)


FROZEN, CHANNEL, GROUP = "batch_norm", "channel_norm", "group_norm"
CASES = {
    "whole sample": (whole_sample(lambda x: x.mean((1, 2, 3), True)), [GROUP]),
    "whole sample, in steps": (whole_sample(lambda x: x.mean(1, True).mean((3, 2), True)), [GROUP]),
    "whole sample, by sums": (whole_sample(lambda x: x.sum((1, 2, 3), True) / 64), [GROUP]),
    "whole sample, with var": (
        lambda m, x: F.relu(gain_between_transposes(m, m.conv(x))),
        [f"{GROUP} + shift + relu"],
    ),
    "part of a sample": (whole_sample(lambda x: x.mean(1, True).mean(2, True)), []),
    "whole batch": (whole_sample(lambda x: x.mean((0, 1, 2, 3), True)), []),
    "mean of squared means": (
        lambda m, x: (
            (x - x.mean((1, 2, 3), True))
            * (
                (x - x.mean((1, 2, 3), True)).mean(1, True).square().mean((2, 3), True) + 0.1
            ).rsqrt()
        ),
        [],
    ),
    "sum of a moment": (
        lambda m, x: x * (x.square().mean(1, True).sum(1, True) / 4 + 0.1).rsqrt(),
        [],
    ),
    "detectron": (lambda m, x: F.relu(detectron(m, x) + x.sin()), [f"{FROZEN} + add + relu"]),
    "frozen, centred first": (
        lambda m, x: (x - along(m.mean)) / along((m.var + 0.1).sqrt()) * m.gamma + along(m.bias),
        [FROZEN],
    ),
    "frozen, then silu": (lambda m, x: F.silu(detectron(m, x)), [f"{FROZEN} + silu"]),
    "normalize": (lambda m, x: F.silu(F.normalize(x) * 2.0 * m.gamma + 0.0), [f"{CHANNEL} + silu"]),
    "normalize, large eps": (lambda m, x: F.normalize(x, eps=2.0) * m.gamma, [CHANNEL]),
    "normalize alone": (lambda m, x: F.normalize(x, dim=-3), [CHANNEL]),
    "sqrt": (lambda m, x: rms(x) + x.cos(), [f"{CHANNEL} + add"]),
    "sum and power": (lambda m, x: x * ((x * x).sum(1, True) / 4 + 0.1) ** -0.5, [CHANNEL]),
    "by hand": (lambda m, x: F.gelu(by_hand(m, x)), [f"{CHANNEL} + gelu"]),
    "var_mean": (var_mean, [CHANNEL]),
    "layer_norm": (last(lambda m, x: F.layer_norm(x, (4,), m.weight, m.bias)), [CHANNEL]),
    "rms_norm": (last(lambda m, x: F.rms_norm(x, (4,), m.weight)), [CHANNEL]),
    "movedim": (lambda m, x: (rms(x.movedim(1, -1), -1) * m.weight).movedim(-1, 1), [CHANNEL]),
    "before a linear layer": (convnext, [f"{CHANNEL} + shift"]),
    "returned permuted": (lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (4,)), []),
    "1 + weight": (lambda m, x: rms(x) * (1 + m.gamma), [CHANNEL]),
    "two in a row": (lambda m, x: rms(by_hand(m, x)), [CHANNEL] * 2),
    "weights along the width": (lambda m, x: rms(x) * m.weight, [CHANNEL]),
    "over the last dimension": (lambda m, x: F.layer_norm(rms(x, -1), (4,)), []),
    "over the height": (lambda m, x: rms(x, 2), []),
    "over two dimensions": (lambda m, x: rms(x, (1, 2)), []),
    "other permutation back": (
        lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 2, 1),
        [],
    ),
    "eps outside the root": (lambda m, x: x / (x.square().mean(1, True).sqrt() + 0.1), []),
    "unbiased": (lambda m, x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 0.1).sqrt(), []),
    "not centred": (lambda m, x: x / (x.var(1, False, True) + 0.1).sqrt(), []),
    "l1": (lambda m, x: F.normalize(x, p=1), []),
    "mean with a gradient": (lambda m, x: (x - m.gamma) * along(m.var + 0.1).rsqrt(), []),
    "shares its rstd": (shares_its_rstd, []),
    "x changes": (changes_x_midway, []),
    "a vector changes": (changes_a_vector_midway, []),
    "constant rstd": (constant_rstd, []),
    "variance along the width": (variance_along_the_width, []),
    "scaled before it is squared": (scales_before_it_squares, []),
    "blended with zero": (
        lambda m, x: 1.0 * rms(x) + (1 - 1.0) * (x * m.gamma),
        [f"{CHANNEL} + add"],
    ),
    "a bias that cancels": (lambda m, x: rms(x) + m.gamma - m.gamma, [CHANNEL]),
    "a weight that cancels": (lambda m, x: rms(x) * m.gamma / m.gamma, [CHANNEL]),
}


def results(model, x):
    y = model(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True)
    return y, y.stride(), gradients, model.state_dict()


def fusions(stock, x, **tolerances):
    ours = normops.fuse(copy.deepcopy(stock))
    with enabled(ops=[]), normops.explain() as report:
        torch.testing.assert_close(results(ours, x), results(stock, x), **tolerances)
    rows = [row for row in report.rows.elements() if row.outcome.startswith("fused")]
    assert sum(forward for forward, _, _ in usage().values()) == len(rows)
    return [row.outcome.replace("fused: norm", row.op) for row in rows]


def sample(layout, *shape, dtype=F64):
    return arrange(randn(*shape, dtype=dtype) + 1, layout).requires_grad_()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", CASES)
def test_spelling(name, layout):
    body, expected = CASES[name]
    assert fusions(Spelled(body), sample(layout, 2, 4, 4, 4)) == expected


@pytest.mark.parametrize("name", ["normalize", "sqrt", "by hand", "rms_norm"])
def test_all_zero_input(name):
    x = torch.zeros(1, 4, 2, 3, dtype=F64, device=DEVICE, requires_grad=True)
    assert len(fusions(Spelled(CASES[name][0]), x)) == 1


def test_a_norm_in_fp64_keeps_its_range():
    stock, x = Spelled(lambda m, x: rms(x.double()).float(), torch.float32), randn(2, 4, 3, 3)
    assert fusions(stock, (x * 1e25).requires_grad_()) == [CHANNEL]


def test_double_backward_through_a_clamped_norm():
    stock, x, seconds = Spelled(CASES["normalize, large eps"][0]), sample("first", 2, 4, 3, 3), []
    for model in (stock, normops.fuse(copy.deepcopy(stock))):
        with enabled(ops=[]):
            (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        seconds.append(torch.autograd.grad(dx.square().sum(), [x, model.gamma]))
    torch.testing.assert_close(*seconds)
    assert usage()["channel"][0] == 1


VAES = "diffusers.models.autoencoders.autoencoder_"
MODULES = [
    ("torchvision.ops.FrozenBatchNorm2d", [6], 4, FROZEN),
    ("timm.layers.norm_act.FrozenBatchNormAct2d", [6], 4, f"{FROZEN} + relu"),
    ("timm.layers.LayerNorm2d", [6], 4, CHANNEL),
    ("timm.layers.norm.LayerNormExp2d", [6], 4, CHANNEL),
    ("timm.layers.RmsNorm2d", [6], 4, CHANNEL),
    ("torchvision.models.convnext.LayerNorm2d", [6], 4, CHANNEL),
    ("torchvision.models.convnext.CNBlock", [6, 1.0, 0.0], 4, CHANNEL),
    ("timm.models.convnext.ConvNeXtBlock", [6], 4, CHANNEL),
    (f"{VAES}kl_wan.WanResidualBlock", [6, 6], 5, f"{CHANNEL} + silu"),
    (f"{VAES}kl_qwenimage.QwenImageRMS_norm", [6, True, False, True], 5, CHANNEL),
    (f"{VAES}kl_hunyuanvideo15.HunyuanVideo15ResnetBlock", [6], 5, f"{CHANNEL} + silu"),
    (f"{VAES}kl_ltx.LTXVideoResnetBlock3d", [6], 5, f"{CHANNEL} + silu"),
    (f"{VAES}kl_ltx2.PerChannelRMSNorm", [], 5, CHANNEL),
    (f"{VAES}dc.ResBlock", [6, 6, "rms_norm", "silu"], 4, f"{CHANNEL} + add"),
]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("path", "args", "rank", "expected"), MODULES)
def test_real_modules(path, args, rank, expected, layout):
    package, _, name = path.rpartition(".")
    pytest.importorskip(package.partition(".")[0])
    module = getattr(importlib.import_module(package), name)(*args).to(DEVICE)
    for name, tensor in module.state_dict().items():
        if "conv" not in name and tensor.dim() != 2:
            tensor.uniform_(0.5, 1.5)
    x = sample(layout, *(2, 6, 3, 4, 2)[:rank], dtype=torch.float32)  # some of them round to fp32
    found = fusions(module, x, rtol=1e-4, atol=1e-4)
    assert {each.replace(" + shift", "") for each in found} == {expected}


def backbone(m, x):
    h = m.conv(x)
    h = F.max_pool2d(F.relu(frozen(m, h)), 1)
    for _ in range(2):
        h = F.relu(frozen(m, m.conv(F.relu(frozen(m, m.conv(h))))) + h)
    return h, h.view_as(h).sum()


def frozen(m, x):
    scale = along(m.scale * (m.var + 1e-5).rsqrt())
    return x * scale + (along(m.shift) - along(m.mean) * scale)


@pytest.mark.parametrize(("keep_dtype", "wide"), [(False, 3), (True, 1)])
def test_autocast(keep_dtype, wide):
    stock, x = Spelled(backbone, torch.float32), sample("last", 2, 4, 4, 4, dtype=torch.float32)
    ours = normops.fuse(copy.deepcopy(stock), keep_dtype=keep_dtype)
    with enabled(ops=[]), torch.autocast(DEVICE, torch.bfloat16):
        (y, saved), (expected, saved_by_stock) = saved_by(ours, x), saved_by(stock, x)
    y[1].backward()
    torch.testing.assert_close(y, expected, rtol=2**-6, atol=2**-6, check_stride=True)
    full = {t.data_ptr(): t for t in saved if t.shape == x.shape}.values()
    assert sum(t.dtype == torch.float32 for t in full) == wide
    assert len(full) <= len({t.data_ptr() for t in saved_by_stock if t.shape == x.shape})
    assert usage() == {"batch": (5, 5, {})}


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_linear_layer_gets_16_bits(layout):
    stock, x = Spelled(convnext, torch.float32), sample(layout, 2, 4, 4, 4, dtype=torch.float32)
    with enabled(ops=[]), torch.autocast(DEVICE, torch.bfloat16):
        y, saved = saved_by(normops.fuse(copy.deepcopy(stock)), x)
        torch.testing.assert_close(y, stock(x), rtol=2**-5, atol=2**-5, check_stride=True)
    assert {t.dtype for t in saved if t.numel() == x.numel()} == {torch.bfloat16}
    assert usage() == {"channel": (1, 0, {})}


def test_a_compiler_keeps_them_and_says_so():
    with enabled(), normops.explain() as report:
        torch.compile(Spelled(by_hand), backend=normops.compiler.backend)(
            sample("first", 2, 4, 3, 3)
        )
    ((op, outcome),) = [(row.op, row.outcome) for row in report.rows]
    assert (op, outcome.partition(":")[0]) == (CHANNEL, "left to the compiler")
