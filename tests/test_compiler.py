"""`backend="normops"`: what it fuses, what it must leave alone, and that results stay stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normops._graph.rewrite import fused_norm, rewrite
from normops.compiler import backend
from tools.memory import arrange

from .common import DEVICE, ROOT, enabled, layer, needs_gpu, randn, usage

F64 = torch.float64


class Block(nn.Module):
    def __init__(self, body, dtype=F64):
        super().__init__()
        self.body, self.conv = body, nn.Conv2d(4, 4, 1).to(memory_format=torch.channels_last)
        self.gn, self.bn, self.other, self.inorm = map(
            layer, ["group", "batch", "batch", "instance"]
        )
        self.relu, self.leaky, self.relu6 = nn.ReLU(True), nn.LeakyReLU(0.2, True), nn.ReLU6()
        self.to(DEVICE, dtype)

    def forward(self, x):
        return self.body(self, x)


def resnet(m, x):
    y = m.bn(x.sin())
    y += m.other(x.cos())
    return m.relu(y)


def accumulates_into_the_residual(m, x):
    total = x.exp().clone()
    total += m.gn(x)
    return total


def changes_the_input_first(m, x):
    h = x * 2
    y = m.gn(h)
    h.view(-1)[:5].zero_() if h.is_contiguous() else h[0].zero_()
    return F.silu(y) + h


def changes_the_residual_first(m, x):
    h = x * 2
    y = m.gn(x) + h
    h[0].zero_()
    return F.silu(y) * h


def changes_the_output_afterwards(m, x):
    y = F.silu(m.gn(x))
    y[0].mul_(2)
    return m.conv(y)


def used_twice(m, x):
    y = m.gn(x)
    return F.relu(y) * y


# The fused ops that each graph should end up with.
CASES = {
    "function": (lambda m, x: F.silu(F.group_norm(x, 2, eps=0.1)), ["group+silu"]),
    "in place by position": (lambda m, x: m.leaky(m.inorm(x)), ["instance+leaky_relu"]),
    "in place by keyword": (lambda m, x: F.relu(m.bn(x), inplace=True), ["batch+relu"]),
    "method": (lambda m, x: (x + m.gn(x)).relu_(), ["group+add+relu"]),
    "relu6 module": (lambda m, x: m.relu6(m.bn(x)), ["batch+relu6"]),
    "two norms": (resnet, ["batch", "batch+add+relu"]),
    "idle dropout": (lambda m, x: F.mish(F.dropout(m.inorm(x), 0.0)), ["instance+mish"]),
    "exact gelu": (lambda m, x: F.gelu(m.gn(x)), ["group+gelu"]),
    "tanh gelu": (lambda m, x: F.gelu(m.gn(x), approximate="tanh"), ["group"]),
    "other hardtanh": (lambda m, x: F.hardtanh(m.gn(x)), ["group"]),
    "scaled add": (lambda m, x: torch.add(m.gn(x), x, alpha=2), ["group"]),
    "broadcast add": (lambda m, x: F.relu(m.gn(x) + x[:1]), ["group"]),
    "add after activation": (lambda m, x: F.silu(m.gn(x)) + x, ["group+silu"]),
    "view of the output": (lambda m, x: F.relu(m.inorm(x)).view(2, -1), ["instance+relu"]),
    "used twice": (used_twice, ["group"]),
    "accumulates": (accumulates_into_the_residual, ["group"]),
    "input changes": (changes_the_input_first, ["group"]),
    "residual changes": (changes_the_residual_first, ["group+add"]),
    "output changes": (changes_the_output_afterwards, ["group+silu"]),
}


def recording(found):
    def compiler(module, example_inputs):
        rewrite(module)
        for node in module.graph.find_nodes(op="call_function", target=fused_norm):
            op, activation = node.args[0][0].removesuffix("_norm"), node.args[0][5]
            found.append("+".join(filter(None, [op, node.args[-1] and "add", activation])))
        return module

    return compiler


def results(module, function, x, differentiate=True):
    y = function(x)
    inputs = [x, *module.parameters()]
    gradients = (
        torch.autograd.grad(y.sin().sum(), inputs, allow_unused=True) if differentiate else ()
    )
    return y, y.stride(), gradients, module.state_dict()


def sample(*shape, dtype=F64):
    return arrange(randn(*shape, dtype=dtype), "last").requires_grad_()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_rewrite(name):
    body, fusions = CASES[name]
    stock, x, found = Block(body), sample(2, 4, 3, 2), []
    ours, differentiate = copy.deepcopy(stock), "changes" not in name
    expected = results(stock, stock, x, differentiate)
    with enabled(ops=[]):
        compiled = torch.compile(ours, backend=recording(found), fullgraph=True)
        torch.testing.assert_close(results(ours, compiled, x, differentiate), expected)
    assert found == fusions
    assert sum(forward for forward, _, _ in usage().values()) == len(fusions)


def test_fp32_residual_beside_bf16_input():
    module, found = Block(lambda m, x: F.relu(m.bn(x.bfloat16()) + x), torch.float32), []
    x = sample(2, 4, 3, 2, dtype=torch.float32)
    with enabled(ops=[]):
        y = torch.compile(module, backend=recording(found))(x)
        y.sum().backward()
    torch.testing.assert_close(y, module(x), rtol=2**-7, atol=2**-6)  # stock rounds before the add
    assert found == ["batch+add+relu"]


@needs_gpu
def test_autocast_keeps_stocks_dtypes():
    module = Block(lambda m, x: F.relu(m.gn(m.conv(F.silu(m.gn(m.conv(x)))))), torch.float32)
    x = sample(2, 4, 8, 8, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        y, expected = torch.compile(module, backend=backend)(x), module(x)
    torch.testing.assert_close(y, expected, rtol=2**-8, atol=2**-7, check_stride=True)
    assert usage() == {"group": (2, 0, {})}


def test_inductor_with_dynamic_shapes_and_then_plain_compile():
    stock = Block(resnet)
    ours = copy.deepcopy(stock)
    with enabled(ops=[]):
        compiled = torch.compile(ours, backend=backend, dynamic=True, fullgraph=True)
        for x in (sample(2, 4, 3, 5), sample(3, 4, 6, 7)):
            torch.testing.assert_close(results(ours, compiled, x), results(stock, stock, x))
        assert usage() == {"batch": (4, 4, {})}
        torch.compiler.reset()
        plain = torch.compile(ours, dynamic=True, fullgraph=True)
        torch.testing.assert_close(results(ours, plain, x), results(stock, stock, x))
    assert usage() == {"batch": (4, 4, {})}


def test_inductor_updates_16_bit_buffers_on_each_call_of_a_module():
    stock = Block(lambda m, x: m.bn(x) * m.bn(x.exp()), torch.bfloat16)
    ours, x = copy.deepcopy(stock), sample(2, 4, 3, 5, dtype=torch.bfloat16)
    stock(x)
    with enabled(ops=[]):
        torch.compile(ours, backend=backend, fullgraph=True)(x)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert usage() == {"batch": (2, 0, {})}


def test_found_by_name():
    if "normops" not in torch.compiler.list_backends():
        assert 'normops = "normops.compiler:backend"' in (ROOT / "pyproject.toml").read_text()
        pytest.skip("entry points exist only once the package is installed")
    with enabled(ops=[]):
        y = torch.compile(lambda x: F.silu(F.group_norm(x, 2)), backend="normops")(
            x := randn(2, 4, 6)
        )
    torch.testing.assert_close(y, F.silu(F.group_norm(x, 2)))
    assert usage() == {"group": (1, 0, {})}
