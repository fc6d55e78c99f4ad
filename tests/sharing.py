"""Ranks that share a norm's statistics, over gloo: `python -m tests.sharing DIRECTORY RANKS`."""

import contextlib
import copy
import gc
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import normops
from normops import _compat
from tools.trial import Trial

from .common import DEVICE, ON_GPU, OPS, enabled, groups_for, layer, randn, usage


@contextlib.contextmanager
def collectives():
    calls = []

    def noted(name):
        function = getattr(_compat, name)
        return mock.patch.object(_compat, name, lambda *args: calls.append(name) or function(*args))

    with noted("all_gather"), noted("all_reduce"):
        yield calls


def norm(rank, sizes, op, mask, way):
    """BatchNorm is split along the batch, and the others along the last side."""
    shape, dim = ((sum(sizes), 4, 6), 0) if op == "batch" else ((3, 4, sum(sizes)), -1)
    case = Trial(
        op, shape, groups_for(op, 2), torch.float64, route="functional", mask=mask,
        running=op == "batch", activation="silu", residual="first",
    )  # fmt: skip

    def own(tensors):
        return {n: t.split(sizes, dim)[rank] if t.dim() == 3 else t for n, t in tensors.items()}

    def function(t):
        fusion = {"activation": "silu", "residual": t["residual"], "mask": t.get("mask")}
        if way == "moments":
            options = {"over_batch": op == "batch", "mask": t.get("mask")}
            fusion["moments"] = normops.functional.moments(t["x"], case.groups, **options)
        return case.call(normops.functional, t, **fusion, process_group=dist.group.WORLD)

    tensors = case.inputs(DEVICE)
    with enabled():
        if way == "compiled":
            ours = case._results(
                torch.compile(function, fullgraph=True, backend="aot_eager"), own(tensors)
            )
        else:
            with collectives() as calls:
                ours = case._results(function, own(tensors))
            assert calls == ["all_gather", "all_reduce"]
    for name in ("dweight", "dbias"):
        ours[name] = ours[name].contiguous()
        dist.all_reduce(ours[name])
    torch.testing.assert_close(ours, own(case.exact_results(tensors)))
    assert not sizes[rank] or (usage()[op][0] >= 2 and not usage()[op][2])


def double_backward(rank, sizes):
    x, weight = (randn(*shape, dtype=torch.float64) for shape in [(2, 4, sum(sizes)), (4,)])

    def second(x, **group):
        x = x.detach().requires_grad_()
        y = normops.functional.group_norm(x, 2, weight, activation="silu", **group)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with normops.disabled():
        expected = second(x).split(sizes, -1)[rank]
    with enabled():
        ours = second(x.split(sizes, -1)[rank], process_group=dist.group.WORLD)
    torch.testing.assert_close(ours, expected)
    assert not sizes[rank] or usage()["group"][0] == 2


class Block(nn.Module):
    """The second norm must not move past the third one's collective to reach the add."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(layer("batch", dtype=torch.float64) for _ in range(3))
        self.conv = nn.Conv2d(4, 4, 1).to(DEVICE, torch.float64)

    def forward(self, x):
        y = self.norms[1](self.conv(self.norms[0](x).relu()))
        return (y + self.norms[2](x.sin())).relu()


def sync_batch_norm(rank, sizes, way):
    """With "mixed", the first rank runs stock's Function and the others are fused."""
    joined = Block()
    model = ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(joined))
    x, dy = (randn(sum(sizes), 4, 3, 5, dtype=torch.float64) + 3 for _ in range(2))
    (expected := joined(x.requires_grad_())).backward(dy)
    own = x.detach().split(sizes)[rank].requires_grad_()
    if way == "compile":
        ours = torch.compile(model, fullgraph=True)
    elif rank or way == "fuse":
        ours = normops.fuse(model)
    with enabled(), normops.explain() as report:
        (y := ours(own)).backward(dy.split(sizes)[rank])
    dx = own if own.grad is None else own.grad  # Stock gives an empty input no gradient.
    torch.testing.assert_close([y, dx], [t.split(sizes)[rank] for t in (expected, x.grad)])
    torch.testing.assert_close(model.state_dict(), joined.state_dict())
    for mine, whole in zip(model.parameters(), joined.parameters(), strict=True):
        dist.all_reduce(total := torch.zeros_like(mine) if mine.grad is None else mine.grad)
        torch.testing.assert_close(total, whole.grad)
    if sizes[rank] and (rank or way != "mixed"):
        outcomes = {
            row.outcome.partition("norm")[2]
            for row in report.rows
            if "our norm" in row.outcome or "fused: norm" in row.outcome
        }
        assert outcomes == {"", " + relu", " + add + relu"}, report
        assert usage() == {"sync_batch": (6, 6, {})}


def module(rank, sizes):
    """Tracing the module must not reach the collective."""
    case = Trial("group", (3, 4, sum(sizes)), 2, torch.float64)
    x, options = case.inputs(DEVICE)["x"], {"device": DEVICE, "dtype": case.dtype}
    layer = normops.nn.GroupNorm(2, 4, process_group=dist.group.WORLD, **options)
    expected = torch.nn.functional.group_norm(x, 2).split(sizes, -1)[rank]
    with enabled():
        model = normops.fuse(torch.nn.Sequential(layer))
        torch.testing.assert_close(model(x.split(sizes, -1)[rank]), expected)


def let_sync_batch_norm_take_the_cpu():
    """Its module gets a copy of `torch` in which the CPU has the name of a PrivateUse1 backend."""
    names = types.SimpleNamespace(_get_privateuse1_backend_name=lambda: "cpu")
    nn.modules.batchnorm.torch = stand_in = types.ModuleType("stand_in")
    vars(stand_in).update(_C=names)
    vars(stand_in).update({n: v for n, v in vars(torch).items() if not n.startswith("_")})


def main(rank, directory, ranks):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=ranks)
    sizes = {2: [5, 2], 3: [6, 0, 1]}[ranks]
    if not ON_GPU:
        let_sync_batch_norm_take_the_cpu()
    checks = [(norm, op, mask, "eager") for op in OPS for mask in (None, "holes")]
    checks += [(norm, "batch", "holes", "compiled"), (norm, "group", "holes", "moments")]
    checks += [(module,), (double_backward,), (sync_batch_norm, "fuse"), (sync_batch_norm, "mixed")]
    checks += [(sync_batch_norm, "compile")] * (ranks == 2)
    for check, *args in checks:
        torch.manual_seed(0)
        normops.reset_stats()
        check(rank, sizes, *args)
    print("passed", flush=True)
    gc.collect()  # A gloo thread that frees a tensor while Python exits aborts the process.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[2])
    torch.multiprocessing.spawn(main, (sys.argv[1], ranks), nprocs=ranks)
