"""SyncBatchNorm's five ops, called as its ranks call them, against BatchNorm of the joined batch."""

import pytest
import torch

import normops
from tools import reference
from tools.memory import arrange, guarded
from tools.trial import Trial, assert_accurate, forced

from ..common import DEVICE, ON_GPU, SCHEDULES, enabled, randn, usage


def synchronized(t, sizes, layout):
    xs, dys = ([arrange(part, layout) for part in t[name].split(sizes)] for name in ("x", "dy"))
    weight, wide = t["weight"], torch.promote_types(t["x"].dtype, torch.float32)
    zeros = torch.zeros_like(weight, dtype=wide)
    local = [torch.batch_norm_stats(x, 1e-5) if len(x) else (zeros, zeros) for x in xs]
    counts = torch.tensor([x.numel() // x.shape[1] for x in xs], device=DEVICE)
    # Under graph capture, stock passes strided views and keeps the empty ranks.
    means, rstds = torch.stack([torch.cat(pair) for pair in local]).chunk(2, dim=1)
    running = t["running_mean"].clone(), t["running_var"].clone()
    saved = torch.batch_norm_gather_stats_with_counts(
        xs[-1], means, rstds, *running, 0.1, 1e-5, counts.to(running[0].dtype)
    )
    ranks = [(dy, x, *saved, weight) for dy, x in zip(dys, xs, strict=True) if len(x)]
    ys = [torch.batch_norm_elemt(x, weight, t["bias"], *saved, 1e-5) for _, x, *_ in ranks]
    local = [torch.batch_norm_backward_reduce(*rank, True, True, True) for rank in ranks]
    *sums, dweight, dbias = (sum(parts) for parts in zip(*local, strict=True))
    dxs = [torch.batch_norm_backward_elemt(*rank, *sums, counts.int()[:, None]) for rank in ranks]
    assert all(
        y.stride() == dx.stride() == r[1].stride() for y, dx, r in zip(ys, dxs, ranks, strict=True)
    )
    results = {"y": torch.cat(ys), "dx": torch.cat(dxs), "dweight": dweight, "dbias": dbias}
    return results | {"running_mean": running[0], "running_var": running[1]}


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("sizes", "dtype", "schedule"),
    [
        ([3, 0], torch.float32, None),
        ([2, 3, 1], torch.float64, "looped"),
        ([4, 0, 2], torch.bfloat16, "three_stage"),
        ([2, 2], torch.float16, "elementwise"),
        ([4, 2], torch.float16, "columns"),
    ],
)
def test_equals_batch_norm_of_the_joined_batch(sizes, dtype, schedule, layout):
    wide = torch.promote_types(dtype, torch.float32)
    case = Trial("batch", (sum(sizes), 4, 9, 17), dtype=dtype, parameter_dtype=wide)
    tensors = case.inputs(DEVICE)
    exact, stock = case.exact_results(tensors), case.stock_results(tensors)
    with enabled(), forced(SCHEDULES.get(schedule)), guarded(DEVICE):
        ours = synchronized(tensors, sizes, layout)
    for name, result in ours.items():
        assert result.dtype == stock[name].dtype
        assert_accurate(name, result, exact[name], stock[name], case.scale(name))
    busy = sum(map(bool, sizes))
    assert usage() == {"sync_batch": (2 * busy + 1, 2 * busy, {})}


def test_many_ranks():
    x = randn(300, 4, 5, dtype=torch.float64) + randn(300, 1, 1, dtype=torch.float64)
    variances, means = torch.var_mean(x, 2, correction=0)
    counts = torch.full((300,), 5, device=DEVICE)
    with enabled():
        mean, rstd = torch.batch_norm_gather_stats_with_counts(
            x, means, (variances + 1e-5).rsqrt(), None, None, 0.1, 1e-5, counts.double()
        )
        y = torch.batch_norm_elemt(x, None, None, mean, rstd, 1e-5)
        ones = torch.ones_like(mean)
        dx = torch.batch_norm_backward_elemt(
            0 * x, x, mean, rstd, None, ones, 0 * ones, counts.int()
        )
    torch.testing.assert_close(y, reference.norm("batch", x), rtol=1e-13, atol=1e-13)
    torch.testing.assert_close(dx, (-rstd / 1500)[:, None].expand_as(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rank_does_not_pull_the_mean_towards_its_own(dtype):
    mean = torch.ones(4, dtype=dtype, device=DEVICE)
    step = torch.finfo(dtype).eps
    x = torch.full((2, 4, 8), 1 + step, dtype=dtype, device=DEVICE)
    with enabled():
        sums = torch.batch_norm_backward_reduce(
            torch.ones_like(x), x, mean, mean, None, True, False, False
        )
    assert sums[1].tolist() == [16 * step] * 4
    assert usage() == {"sync_batch": (0, 1, {})}


def test_masked_gradients_are_none():
    x, mean = randn(2, 4, 3), randn(4)
    with enabled():
        results = torch.batch_norm_backward_reduce(x, x, mean, mean, mean, False, False, True)
    assert results[:3] == (None, None, None)
    torch.testing.assert_close(results[3], x.sum((0, 2)))


def test_bad_arguments_go_to_stock():
    x, mean = randn(2, 4, 3), randn(4).double()
    with enabled(), pytest.raises(RuntimeError, match=None if ON_GPU else "no kernel of its own"):
        torch.batch_norm_elemt(x, None, None, mean, mean, 1e-5)
    assert normops.stats()["sync_batch_norm"].fallbacks == {"arguments": 1}
