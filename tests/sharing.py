"""Ranks that share a norm's statistics, over gloo: `python -m tests.sharing DIRECTORY RANKS`."""

import gc
import sys
from unittest import mock

import torch
import torch.distributed as dist

import normops
from tools.trial import Trial

from .common import DEVICE, OPS, enabled, groups_for, usage


def norm(rank, sizes, op, mask, compiled):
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
        return case.call(normops.functional, t, **fusion, process_group=dist.group.WORLD)

    tensors = case.inputs(DEVICE)
    with enabled():
        if compiled:
            ours = case._results(
                torch.compile(function, fullgraph=True, backend="aot_eager"), own(tensors)
            )
        else:
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
                ours = case._results(function, own(tensors))
            assert collective.call_count == 2
    for name in ("dweight", "dbias"):
        ours[name] = ours[name].contiguous()
        dist.all_reduce(ours[name])
    torch.testing.assert_close(ours, own(case.exact_results(tensors)))
    assert bool(usage()) == bool(sizes[rank])


def module(rank, sizes):
    """Tracing the module must not reach the collective."""
    case = Trial("group", (3, 4, sum(sizes)), 2, torch.float64)
    x, options = case.inputs(DEVICE)["x"], {"device": DEVICE, "dtype": case.dtype}
    layer = normops.nn.GroupNorm(2, 4, process_group=dist.group.WORLD, **options)
    expected = torch.nn.functional.group_norm(x, 2).split(sizes, -1)[rank]
    with enabled():
        model = normops.fuse(torch.nn.Sequential(layer))
        torch.testing.assert_close(model(x.split(sizes, -1)[rank]), expected)


def main(rank, directory, ranks):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=ranks)
    sizes = {2: [5, 2], 3: [6, 0, 1]}[ranks]
    checks = [(norm, op, mask, False) for op in OPS for mask in (None, "holes")]
    checks += [(norm, "batch", "holes", True), (module,)]
    for check, *args in checks:
        normops.reset_stats()
        check(rank, sizes, *args)
    print("passed", flush=True)
    gc.collect()  # A gloo thread that frees a tensor while Python exits aborts the process.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[2])
    torch.multiprocessing.spawn(main, (sys.argv[1], ranks), nprocs=ranks)
