"""`backend="normops"`: what it fuses, what it must leave alone, and that results stay stock's."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normops
from normops._fused import schemas
from normops._graph.rewrite import rewrite
from normops.compiler import backend
from tools import programs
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


def written_by_out(m, x):
    with torch.no_grad():
        y = F.silu(m.inorm(x))
        torch.add(x, x, out=y)
    return m.conv(y)


def changes_the_state_later(m, x):
    state = x.detach().exp()
    y = F.relu(m.bn(x) + state)
    state.copy_(y.detach())
    return y + state


def switches_grad_mode(m, x):
    y = m.gn(x)
    with torch.no_grad():
        y = F.silu(y)
    return y * x


def embedding(x):
    return x.sin().mean((2, 3), keepdim=True)


def used_twice(m, x):
    y = m.gn(x)
    return F.relu(y) * y


# The fused ops that each graph should end up with.
CASES = {
    "function": (lambda m, x: F.silu(F.group_norm(x, 2, eps=0.1)), ["group+silu"]),
    "in place by position": (lambda m, x: m.leaky(m.inorm(x)), ["instance+leaky_relu"]),
    "in place by keyword": (lambda m, x: F.relu(m.bn(x), inplace=True), ["batch+relu"]),
    "method": (lambda m, x: (x.sin() + m.gn(x)).relu_(), ["group+add+relu"]),
    "the caller's residual": (lambda m, x: (x + m.gn(x)).relu_(), ["group+add"]),
    "keywords": (
        lambda m, x: F.conv2d(input=F.silu(input=m.gn(x)), weight=m.conv.weight),
        ["group+silu"],
    ),
    "builtin": (lambda m, x: torch.relu(torch.group_norm(x, 2)), ["group+relu"]),
    "written by out": (written_by_out, ["instance"]),
    "state changed later": (changes_the_state_later, ["batch+add"]),
    "shape changed in place": (lambda m, x: m.bn(x).unsqueeze_(2), []),
    "frozen": (lambda m, x: F.batch_norm(x, m.bn.running_mean, m.bn.running_var), []),
    "grad mode switches": (switches_grad_mode, ["group"]),
    "checkpoint": (
        lambda m, x: checkpoint(lambda x: F.silu(m.gn(x)), x, use_reentrant=False),
        ["group+silu"],
    ),
    "relu6 module": (lambda m, x: m.relu6(m.bn(x)), ["batch+relu6"]),
    "two norms": (resnet, ["batch+add+relu", "batch"]),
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
    "input changes": (changes_the_input_first, []),
    "residual changes": (changes_the_residual_first, ["group+add"]),
    "output changes": (changes_the_output_afterwards, ["group+silu"]),
    "convolution's bias": (lambda m, x: F.silu(m.bn(m.conv(x))), ["batch+shift+silu"]),
    "time embedding": (lambda m, x: m.gn(m.conv(x) + embedding(x)), ["group+shift"]),
    "shift by sample, statistics of the batch": (
        lambda m, x: m.bn(2 * x + embedding(x)),
        ["batch"],
    ),
    "shared convolution": (lambda m, x: m.gn(h := m.conv(x)) + h, ["group+add"]),
    "unbatched convolution": (lambda m, x: F.group_norm(m.conv(x[0]), 3), ["group"]),
    "the caller's shifted input": (lambda m, x: m.gn(x + embedding(x)), ["group"]),
    "scale and shift": (
        lambda m, x: F.silu(m.gn(x) * (1 + embedding(x)) + embedding(x.exp())),
        ["group+scale+silu"],
    ),
    "AdaIN": (lambda m, x: embedding(x) * F.instance_norm(x), ["instance+scale"]),
    "prelu": (lambda m, x: F.prelu(m.bn(x) + x.sin(), m.gn.weight), ["batch+add+prelu"]),
    "one slope": (lambda m, x: F.prelu(m.inorm(x), m.gn.weight[:1]), ["instance+prelu"]),
}


def recording(found):
    def compiler(module, example_inputs):
        for match in rewrite(module):
            found.append("+".join([match.name.removesuffix("_norm"), *match.parts]))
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
    calls = sum(forward for forward, _, _ in usage().values())
    # Newer torch really recomputes a checkpoint in a graph that runs eagerly.
    assert calls == len(fusions) or (name, calls) == ("checkpoint", 2)


def test_fp32_residual_beside_bf16_input():
    module, found = Block(lambda m, x: F.relu(m.bn(x.bfloat16()) + 2 * x), torch.float32), []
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


def block(x):
    return F.silu(F.group_norm(x, 2))


def rewritten(function, *args, **options):
    """Its result with the rewritten graph run as it is, and what was fused."""
    found = []
    with enabled(ops=[]):
        return torch.compile(function, backend=recording(found), fullgraph=True, **options)(
            *args
        ), found


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.func.jvp(block, (x,), (x.cos(),))[1],
        lambda x: torch.vmap(block)(torch.stack([x, x.exp()])),
        lambda x: torch.func.grad(lambda x: block(x).sum())(x),
    ],
)
def test_transforms_are_left_alone(transform):
    x = randn(2, 4, 9, dtype=F64)
    y, found = rewritten(transform, x)
    torch.testing.assert_close(y, transform(x))
    assert found == []


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_known_only_at_run_time():
    def picked(x, mask):
        rows = x[mask]
        torch._check(rows.shape[0] > 1)
        return block(rows), block(x)

    args = randn(3, 4, 9, dtype=F64), torch.tensor([True, False, True], device=DEVICE)
    y, found = rewritten(picked, *args)
    torch.testing.assert_close(y, picked(*args))
    assert found == ["group+silu"]


def test_the_caller_may_change_what_stock_does_not_save():
    def function(x, weight, bias):
        return F.silu(F.instance_norm(x, weight=weight, bias=bias))

    leaves = [sample(2, 4, 3, 2), randn(4, dtype=F64, grad=True), randn(4, dtype=F64, grad=True)]
    expected = torch.autograd.grad(function(*leaves).sum(), leaves)
    y, found = rewritten(function, *(inputs := [t.clone() for t in leaves]))
    for tensor in inputs:
        tensor.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaves), expected)
    assert found == ["instance+silu"]


@pytest.mark.parametrize("norm", ["group", "batch", "instance"])
@pytest.mark.parametrize("add", ["add", "add_"])
def test_the_caller_may_change_the_inputs_of_a_norm_that_needs_no_gradient(norm, add):
    def function(x, weight, residual):
        arguments = {"group": [2], "batch": [None, None], "instance": [None, None]}[norm]
        training = {"training": True} if norm == "batch" else {}
        y = getattr(F, f"{norm}_norm")(x, *arguments, weight, **training)
        return F.silu(getattr(y, add)(residual.sin()))

    x, weight = randn(2, 4, 6, dtype=F64), randn(4, dtype=F64)
    residual = randn(2, 4, 6, dtype=F64, grad=True)
    expected = torch.autograd.grad(function(x, weight, residual).sum(), residual)
    y, found = rewritten(function, x, weight, residual)
    x.zero_()
    weight.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), residual), expected)
    assert found == [f"{norm}+add+silu"]


def test_channels_last_is_kept_only_where_no_consumer_can_tell():
    module = Block(lambda m, x: (m.conv(y := F.silu(m.inorm(x.sin()))), y.view(2, -1)))
    graphs, x = [], sample(2, 4, 3, 2)

    def compiler(graph, _):
        rewrite(graph)
        graphs.append(graph.graph)
        return graph

    with enabled(ops=[]):
        ours = torch.compile(module, backend=compiler, fullgraph=True)(x)
    torch.testing.assert_close(ours, module(x), check_stride=True)
    (fused,) = graphs[0].find_nodes(op="call_function", target=schemas.fused_norm.op)
    assert {user.target for user in fused.users} == {torch.conv2d, "contiguous"}


def test_a_norm_that_copies_its_input_gets_stocks_layout():
    """The caller could write to y, so the second norm saves a copy."""

    def function(x, residual):
        y = residual + F.instance_norm(x)
        return y, F.group_norm(y, 2)

    inputs = randn(2, 4, 3, 2, dtype=F64, grad=True), sample(2, 4, 3, 2)
    ours, found = rewritten(function, *inputs)
    torch.testing.assert_close(ours, function(*inputs), check_stride=True)
    assert found == ["instance+add", "group"]


# Plain torch.compile


def gradient_of(function, x):
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x)


SUBGRAPHS = {
    "checkpoint": lambda x: checkpoint(block, x.sin(), use_reentrant=False),
    "cond": lambda x: torch.cond(x.sum() > -1e9, block, torch.sin, (x,)),
    "region": lambda x: REGION(REGION(x)),
}
REGION = torch.compiler.nested_compile_region(lambda x: block(x))


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_subgraphs_are_fused(name):
    x = randn(2, 4, 9, dtype=F64, grad=True)
    expected = gradient_of(block if name == "cond" else SUBGRAPHS[name], x)
    with enabled():
        torch.testing.assert_close(
            gradient_of(torch.compile(SUBGRAPHS[name], fullgraph=True), x), expected
        )
    assert usage().keys() == {"group"}
    assert usage()["group"][1] == (2 if name == "region" else 1)


def test_channels_first_convnet():
    def body(m, x):
        h = m.relu(m.bn(m.conv(x)))
        return m.relu(m.other(m.conv(F.silu(m.gn(m.conv(h))))) + h).view(2, -1)

    stock, x = (
        Block(body).to(memory_format=torch.contiguous_format),
        randn(2, 4, 3, 5, dtype=F64, grad=True),
    )
    ours = copy.deepcopy(stock)
    expected = results(stock, stock, x)
    with enabled():
        compiled = torch.compile(ours, fullgraph=True, options={"force_layout_optimization": True})
        torch.testing.assert_close(results(ours, compiled, x), expected)
    assert usage() == {"batch": (2, 2, {}), "group": (1, 1, {})}


@pytest.mark.parametrize(
    ("settings", "served"),
    [({}, 1), ({"compile": False}, 0), ({"ops": ["batch_norm"]}, 0), (None, 0)],
)
def test_the_switch_reaches_plain_compile_in_any_thread(settings, served):
    """Each case finds the disk caches as the ones before it left them."""
    x, ys = randn(2, 4, 9, dtype=F64), []
    thread = threading.Thread(target=lambda: ys.append(torch.compile(block)(x)))
    with normops.disabled() if settings is None else enabled(**settings):
        thread.start()
        thread.join()
    torch.testing.assert_close(ys, [block(x)])
    assert normops.stats()["group_norm"].forward == served


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    x = randn(2, 4, 9, dtype=F64, grad=True)
    expected, compiled = gradient_of(block, x), torch.compile(block, mode=mode)
    with enabled():
        for _ in range(3):
            torch.testing.assert_close(gradient_of(compiled, x), expected)
    assert min(usage()["group"][:2]) >= 1


def test_a_users_pass_still_runs():
    seen, x = [], randn(2, 4, 9, dtype=F64)
    patches = {"pre_grad_custom_pass": seen.append, "force_disable_caches": True}
    with torch._inductor.config.patch(patches), enabled():
        y = torch.compile(block)(x)
    torch.testing.assert_close(y, block(x))
    assert (len(seen), usage()) == (1, {"group": (1, 0, {})})


def test_a_compiled_function_keeps_its_side_of_the_switch():
    x, compiled = randn(2, 4, 9, dtype=F64), torch.compile(block)
    with enabled():
        compiled(x)
    torch.testing.assert_close(compiled(x), block(x))
    assert usage() == {"group": (2, 0, {})}


def test_explain_lists_what_a_graph_left_alone():
    module = Block(lambda m, x: F.batch_norm(F.silu(m.gn(x)), m.bn.running_mean, m.bn.running_var))
    with normops.explain() as report:
        rewritten(module, sample(2, 4, 3, 2))
    assert [row.outcome for row in report.rows if row.direction == "compile"] == [
        "compiled as our norm + silu",
        "left to the compiler: with frozen statistics it is pointwise, and fuses with its neighbours",
    ]


@pytest.mark.parametrize("first", range(0, 48, 8))
def test_random_programs_agree_with_eager(first):
    outcomes = [programs.check(seed, DEVICE) for seed in range(first, first + 8)]
    assert sum(outcomes) > 0.6 * len(outcomes)
