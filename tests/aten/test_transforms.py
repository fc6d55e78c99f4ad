"""Higher derivatives, torch.func, checkpointing and compilers see what they see with stock."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normops
from tools.memory import arrange

from ..common import DEVICE, OPS, enabled, layer, randn, usage

F64 = torch.float64

pytestmark = [pytest.mark.parametrize("op", OPS)]
each_setting = pytest.mark.parametrize("options", [False, True])


def stateless(op):
    return layer(op, dtype=F64, **({} if op == "group" else {"track_running_stats": False}))


def sample(layout="first"):
    return arrange(randn(2, 4, 2, 3, dtype=F64) + 2, layout).requires_grad_()


def loss(module, x):
    return module(x).sin().sum()


def gradient(module, x):
    return torch.autograd.grad(loss(module, x), x)


def penalty(module, x):
    (dx,) = torch.autograd.grad(loss(module, x), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), (x, *module.parameters()))


def dual(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


def batched_gradients(module, x):
    dys = torch.stack([x.sin(), x.cos()]).detach()
    return torch.autograd.grad(module(x), x, dys, is_grads_batched=True)


def inference(module, x):
    with torch.inference_mode():
        return module(x)


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def under_a_mode(module, x):
    with PassThrough():
        return gradient(module, x)


def offloaded(module, x):
    with torch.autograd.graph.save_on_cpu():
        return gradient(module, x)


TRANSFORMS = {
    "gradient penalty": penalty,
    "forward AD": dual,
    "batched gradients": batched_gradients,
    "func.grad": lambda module, x: torch.func.grad(lambda x: loss(module, x))(x),
    "func.jvp": lambda module, x: torch.func.jvp(module, (x,), (x.cos(),)),
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, x.exp()])),
    "vmap(grad)": lambda module, x: torch.vmap(torch.func.grad(lambda x: loss(module, x)))(x[None]),
    "inference mode": inference,
    "dispatch mode": under_a_mode,
    "subclass": lambda module, x: module(TwoTensor(x.detach(), x.detach().exp())).b,
    "negated view": lambda module, x: module(torch._neg_view(x)),
    "checkpoint": lambda module, x: gradient(
        lambda x: checkpoint(module, x, use_reentrant=False), x
    ),
    "offloading": offloaded,
}


@each_setting
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(op, options, name):
    module, x = stateless(op), sample()
    expected = TRANSFORMS[name](module, x)
    with enabled(keep_layout=options, keep_dtype=options):
        torch.testing.assert_close(TRANSFORMS[name](module, x), expected, rtol=1e-11, atol=1e-11)
    assert any(forward for forward, _, _ in usage().values())
    assert not any(fallbacks for _, _, fallbacks in usage().values())


def test_reentrant_checkpoint(op):
    module, x = stateless(op), sample("last")
    with enabled(keep_layout=True):
        checkpoint(module, x, use_reentrant=True).sin().sum().backward()
    torch.testing.assert_close((x.grad,), gradient(module, x))
    assert usage() == {op: (2, 1, {})}


@each_setting
def test_gradcheck(op, options):
    module = stateless(op)

    def function(x, weight, bias):
        return torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)

    inputs = sample("last" if options else "first"), module.weight, module.bias
    with enabled(keep_layout=options):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert usage()[op][1] > 0


def test_tracing_records_stock_ops(op):
    """Compile caches ignore the dispatcher's state, so a trace must not depend on it."""
    module, x = layer(op, dtype=torch.bfloat16), sample("last").detach().bfloat16()
    expected = make_fx(copy.deepcopy(module))(x).code
    with enabled(keep_layout=True, keep_dtype=True):
        assert make_fx(module)(x).code == expected


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_while_enabled_and_after(op, backend):
    module, x = stateless(op), sample()
    expected = gradient(module, x)
    for scope in (enabled(keep_layout=True, keep_dtype=True), normops.disabled()):
        torch.compiler.reset()
        with scope:
            compiled = torch.compile(module, backend=backend, fullgraph=True)
            torch.testing.assert_close(gradient(compiled, x), expected)


def test_kernels_are_hidden_from_dynamo(op):
    module, x = stateless(op), sample()

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return torch.instance_norm(x, *[None] * 4, True, 0.1, 1e-5, False) + module(x)

    graphs = []
    torch.compiler.reset()
    with enabled():
        y = torch.compile(lambda x: skipped(x), backend=lambda gm, _: graphs.append(gm) or gm)(x)
    torch.testing.assert_close(y, skipped(x))
    assert len(graphs) <= 1  # the module's own forward, and nothing of ours
    assert usage()["instance"][0] >= 1


def test_export_while_enabled_and_after(op):
    module, x = layer(op).eval(), randn(2, 4, 2, 3)
    with enabled(keep_layout=True):
        inside = torch.export.export(module, (x,))
    outside = torch.export.export(module, (x,))
    assert inside.graph_module.code == outside.graph_module.code
    with normops.enabled(device=DEVICE):
        y = inside.module()(x)
    torch.testing.assert_close(y, module(x))
    assert usage() == {op: (1, 0, {})}
