"""A model with fused norms deploys like a stock one: tools record stock ops."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import normops
from normops import functional

from .common import DEVICE, enabled, output_of, randn, usage

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.group = normops.nn.GroupNorm(2, 4, activation="leaky_relu", negative_slope=0.2)
        self.batch, self.embed = nn.BatchNorm2d(4), nn.Linear(4, 4)
        for tensor in (*self.parameters(), self.batch.running_mean):
            nn.init.normal_(tensor)

    def forward(self, x):
        norm, scale = self.batch, self.embed(x.mean((2, 3)))
        y = functional.batch_norm(
            self.group(x), norm.running_mean, norm.running_var, norm.weight, norm.bias,
            activation="relu", residual=x,
        )  # fmt: skip
        y = functional.group_norm(y, 2, scale, norm.bias, activation="swish")
        return functional.instance_norm(y, weight=norm.weight, bias=norm.bias, activation="gelu")


@pytest.fixture
def case():
    """A model, an input, and what the kernels make of them."""
    model, x = Net().to(DEVICE).eval(), randn(2, 4, 3, 5)
    with enabled():
        y = model(x).detach()
        assert sum(forward for forward, _, _ in usage().values()) == 4
        yield model, x, y


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_saved_programs_run_without_normops(case, tmp_path):
    model, x, y = case
    torch.save((x, y), tmp_path / "case.pt")
    torch.save(torch.fx.symbolic_trace(model), tmp_path / "fx.pt")
    if HAS_TORCHSCRIPT:
        torch.jit.script(model).save(tmp_path / "script.jit")
        torch.jit.trace(model, x).save(tmp_path / "trace.jit")
    for strict in (False, True):
        torch.export.save(
            torch.export.export(model, (x,), strict=strict), tmp_path / f"{strict}.pt2"
        )
    script = """
import os, sys; sys.modules["normops"] = None
import torch; os.chdir(sys.argv[1])
x, y = torch.load("case.pt")
models = [torch.load("fx.pt", weights_only=False)]
models += [torch.jit.load(name) for name in os.listdir() if name.endswith(".jit")]
models += [torch.export.load(f"{strict}.pt2").module() for strict in (False, True)]
for model in models:
    torch.testing.assert_close(model(x), y, rtol=1e-4, atol=1e-4)
print(len(models))
"""
    assert output_of("-c", script, str(tmp_path)) == f"{3 + 2 * HAS_TORCHSCRIPT}\n"
    assert type(model.group) is normops.nn.GroupNorm


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(case, tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    model, x, y = case
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo, input_names=["x"])
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert_close(torch.tensor(session.run(None, {"x": x.cpu().numpy()})[0]), y.cpu())


def test_aot_inductor(case, tmp_path):
    model, x, y = case
    program = torch.export.export(model, (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    normops.reset_stats()
    assert_close(torch._inductor.aoti_load_package(path)(x), y)
    assert usage() == {}


@pytest.mark.parametrize("options", [{}, {"affine": False, "activation": "relu6"}])
def test_a_lone_module(options):
    module, x = normops.nn.GroupNorm(2, 4, device=DEVICE, **options), randn(2, 4, 9)
    tools = [torch.fx.symbolic_trace] + ([torch.jit.script] if HAS_TORCHSCRIPT else [])
    for tool in tools:
        assert_close(tool(module)(x), module(x))


def test_expanded_weights():
    ours = normops.nn.GroupNorm(2, 4, activation="silu", device=DEVICE)
    stock, x = nn.Sequential(nn.GroupNorm(2, 4, device=DEVICE), nn.SiLU()), randn(3, 4, 9)
    call_for_per_sample_grads(stock)(x).sum().backward()
    with enabled():
        call_for_per_sample_grads(ours)(x).sum().backward()
    assert_close(*([p.grad_sample for p in module.parameters()] for module in (ours, stock)))


def test_forward_ad_under_compile():
    def tangent(x):
        fused = lambda x: functional.group_norm(x, 2, activation="silu")  # noqa: E731
        return torch.func.jvp(fused, (x,), (x.cos(),))[1]

    x = randn(2, 4, 9)
    expected = torch.func.jvp(
        nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.SiLU()), (x,), (x.cos(),)
    )[1]
    torch.compiler.reset()
    with enabled():
        assert_close(torch.compile(tangent, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize("name", ["instance", "fused"])
def test_compiled_autograd(name):
    modules = {
        "instance": nn.InstanceNorm1d(4, affine=True),
        "fused": normops.nn.GroupNorm(2, 4, activation="silu"),
    }
    module, x = modules[name].to(DEVICE), randn(2, 4, 9, grad=True)
    expected = torch.autograd.grad(copy.deepcopy(module)(x).sin().sum(), x)[0]
    torch.compiler.reset()
    normops.reset_stats()
    with enabled():
        loss = module(x).sin().sum()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            loss.backward()
    assert_close(x.grad, expected)
    assert list(usage().values()) == [(1, 1, {})]
