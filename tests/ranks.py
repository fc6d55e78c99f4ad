"""Two ranks over gloo, on one device and one cold compile cache: `python -m tests.ranks DIRECTORY`."""

import copy
import gc
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import normops

from .common import DEVICE, ON_GPU, OPS, enabled, layer, randn, usage

F64 = torch.float64


def network(dtype):
    return nn.Sequential(nn.Conv2d(4, 4, 1), *map(layer, OPS)).to(DEVICE, dtype)


def gradients(model, x):
    model(x).float().sin().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def ddp(rank):
    model, x = network(F64), randn(2, 3, 4, 3, 5, dtype=F64)[rank]
    expected = gradients(DistributedDataParallel(copy.deepcopy(model)), x)
    with enabled():
        torch.testing.assert_close(gradients(DistributedDataParallel(model), x), expected)
    assert usage() == dict.fromkeys(OPS, (1, 1, {}))


def fsdp(rank):
    model, x = network(torch.float32), randn(2, 8, 4, 16, 16)[rank]
    exact = torch.cat([t.flatten() for t in gradients(copy.deepcopy(model).double(), x.double())])
    dist.all_reduce(exact)
    mesh, errors = dist.init_device_mesh(DEVICE, (2,)), []
    for scope in (normops.disabled(), enabled()):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        sharded = fully_shard(copy.deepcopy(model), mesh=mesh, mp_policy=policy)
        for buffer in filter(torch.is_floating_point, sharded.buffers() if not errors else []):
            buffer.data = (
                buffer.data.bfloat16()
            )  # stock's backward rejects bf16 weights with fp32 buffers
        with scope:
            shards = [t.to_local().flatten() for t in gradients(sharded, x)]
        own = [t.chunk(2)[rank] for t in (exact / 2).split([2 * len(shard) for shard in shards])]
        errors.append(((torch.cat(shards) - torch.cat(own)).norm() / torch.cat(own).norm()).item())
    assert errors[1] <= max(1.5 * errors[0], 4 * torch.finfo(torch.bfloat16).eps), errors
    assert usage() == dict.fromkeys(OPS, (1, 1, {}))


def fused(rank):
    """Under DDP, and with each block sharded."""
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), layer("group"), nn.SiLU()) for _ in range(2)]
    model, x = nn.Sequential(*blocks).to(DEVICE, F64), randn(2, 3, 4, 3, 5, dtype=F64)[rank]
    mesh = dist.init_device_mesh(DEVICE, (2,))

    def sharded(module):
        for part in (*module, module):
            fully_shard(part, mesh=mesh)
        return module

    for wrap in (DistributedDataParallel, sharded):
        stock, ours = wrap(copy.deepcopy(model)), wrap(normops.fuse(copy.deepcopy(model)))
        with enabled(ops=[]), normops.explain() as report:
            for _ in range(2):
                pair = [gradients(each, x) for each in (ours, stock)]
                local = [[t.to_local() if wrap is sharded else t for t in each] for each in pair]
                torch.testing.assert_close(*local)
        assert (
            sum(n for row, n in report.rows.items() if row.outcome == "fused: norm + shift + silu")
            == 4
        )


def sync_batch_norm(rank, sizes, layout):
    joined = layer("batch", dtype=torch.float32)
    module = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(joined))
    x, dy = ((randn(sum(sizes), 4, 5, 7) + 3).to(memory_format=layout) for _ in range(2))
    expected = joined.double()(x_joined := x.double().requires_grad_())
    expected.backward(dy.double())
    own = x.split(sizes)[rank].requires_grad_()
    with enabled():
        y = module(own)
        y.backward(dy.split(sizes)[rank])
    dweight = module.weight.grad if sizes[rank] else torch.zeros_like(module.weight)
    dist.all_reduce(dweight)
    pairs = [(y, expected.split(sizes)[rank]), (dweight, joined.weight.grad)]
    pairs += [(module.running_mean, joined.running_mean), (module.running_var, joined.running_var)]
    pairs += [(own.grad, x_joined.grad.split(sizes)[rank])] if sizes[rank] else []
    for ours, exact in pairs:
        assert not exact.numel() or (ours - exact).abs().max() <= 1e-5 * exact.abs().max()
    assert usage() == {"sync_batch": (3, 2, {}) if sizes[rank] else (1, 0, {})}


def main(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    checks = [(ddp,), (fused,)]
    if ON_GPU:
        torch.cuda.set_device(0)
        layouts = torch.contiguous_format, torch.channels_last
        checks += [
            (sync_batch_norm, sizes, layout) for sizes in ([3, 0], [2, 5]) for layout in layouts
        ]
        checks.append((fsdp,))
    for check, *args in checks:
        torch.manual_seed(0)
        normops.reset_stats()
        check(rank, *args)
        if rank == 0:
            print(check.__name__, flush=True)
    # A gloo thread that frees a tensor while Python exits aborts the process. FSDP's cycles would
    # keep the group's threads alive until then.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
