"""What backward reads, and how often buffers change, are as in stock."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normops

from .common import DEVICE, enabled, layer, randn, usage

F64 = torch.float64


class Block(nn.Module):
    def __init__(self, op, body, **options):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(4, 4, 1), layer(op, **options), body
        self.vector = nn.Parameter(torch.randn(4, 1, 1))
        self.to(DEVICE, F64)

    def forward(self, x):
        return self.body(self, x)


BODIES = {
    "activation": lambda m, x: F.silu(m.norm(m.conv(x))),
    "shift": lambda m, x: F.silu(m.norm(x.sin() + m.vector)),
    "two shifts": lambda m, x: m.norm(m.conv(x) + m.vector),
    "offset": lambda m, x: F.gelu(m.norm(x) + m.vector),
    "scale": lambda m, x: F.silu(m.norm(m.conv(x)) * x.mean((2, 3), True)),
}


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("op", ["group", "batch", "instance"])
def test_what_stock_does_not_save_may_change_before_backward(op, body, through_data):
    stock, x, results = Block(op, BODIES[body]), randn(2, 4, 3, 2, dtype=F64, grad=True), []
    with enabled(ops=[]):
        for model in (stock, normops.fuse(copy.deepcopy(stock))):
            loss, inputs = model(x).sin().sum(), [x, *model.parameters()]
            unsaved = [model.conv.bias, model.norm.bias, model.vector]
            for parameter in unsaved + [model.norm.weight] * (op == "instance"):
                (parameter.data if through_data else parameter.detach()).add_(1)
            first = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
            (dx,) = torch.autograd.grad(loss, x, create_graph=True)
            second = torch.autograd.grad(dx.square().sum(), inputs, materialize_grads=True)
            results.append((first, second))
    torch.testing.assert_close(*results)
    assert usage()[op][0] == 1


@pytest.mark.parametrize("watched", [False, True])
def test_instance_norms_weight_may_change_before_backward(watched):
    module, x, results = layer("instance", dtype=F64), randn(2, 4, 3, 2, dtype=F64, grad=True), []
    for scope in (normops.disabled(), enabled()):
        model = copy.deepcopy(module)
        with scope, FlopCounterMode(display=False) if watched else torch.enable_grad():
            loss = model(x).sin().sum()
            model.weight.detach().mul_(3)
            loss.backward()
            results.append(model.weight.grad)
            results.append(x.grad)
            x.grad = None
    torch.testing.assert_close(results[:2], results[2:])
    assert usage() == {"instance": (1, 1, {})}


ENDINGS = {
    "norm": lambda m, x: m.norm(m.conv(x)),
    "activation": lambda m, x: F.silu(m.norm(x)),
    "add": lambda m, x: m.norm(x) + x,
    "scale": lambda m, x: m.norm(x) * m.vector,
    "branch": lambda m, x: m.norm(x) + m.conv(x),
    "no gradient": lambda m, x: m.norm(x.detach()) + m.conv(x),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("op", ["batch", "instance"])
def test_a_checkpoint_updates_buffers_as_often_as_stock(op, ending, fused):
    stock = Block(op, ENDINGS[ending], track_running_stats=True)
    stock.norm.requires_grad_(ending != "no gradient")
    ours, x = copy.deepcopy(stock), randn(2, 4, 3, 2, dtype=F64, grad=True)
    checkpoint(stock, x, use_reentrant=False).sum().backward()
    with enabled(ops=[] if fused else None):
        checkpoint(normops.fuse(ours) if fused else ours, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert usage()[op][0] == 2


def test_buffers_are_updated_before_a_later_op_fails():
    def body(m, x):
        return m.norm(x) + torch.linalg.cholesky(-x.square()[..., :1, :1]).expand_as(x)

    stock, x = Block("batch", body), randn(2, 4, 3, 2, dtype=F64)
    with enabled(ops=[]):
        for model in (ours := normops.fuse(copy.deepcopy(stock)), stock):
            with pytest.raises(torch.linalg.LinAlgError):
                model(x)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert usage() == {"batch": (1, 0, {})}
