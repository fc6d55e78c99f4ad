"""Streams, threads and graphs give the bits of a lone call, and nothing hangs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from normops._planner.choice import Choice
from normops._planner.tuning import Tile
from normops._runtime import cache
from tools.memory import arrange
from tools.trial import forced

from ..common import OPS, enabled, hardware, layer, needs_gpu, randn, usage

pytestmark = needs_gpu

CHOICES = {
    name: Choice(name, Tile(4, 2), steps=2, prefetch=2)
    for name in ("single", "two_stage", "three_stage", "pipelined")
}
if hardware().cluster >= 8:
    CHOICES["cluster"] = Choice("cluster", Tile(4, 2, 32), prefetch=2, cluster=8, resident=True)
CHOICES["team"] = Choice("team", Tile(4, 2, 32), prefetch=2, cluster=8, resident=True)
each_schedule = pytest.mark.parametrize("schedule", sorted(CHOICES))


class Work:
    """GroupNorm and BatchNorm steps on rotating inputs, so that stale scratch cannot look right."""

    def __init__(self):
        self.layers = layer("group", 32), layer("batch", 32)
        self.inputs = [
            (arrange(randn(4, 32, 64, 64) + shift, layout), arrange(randn(4, 32, 64, 64), layout))
            for shift, layout in enumerate(["first", "last"] * 2)
        ]
        self.expected = [self.step(index) for index in range(8)]
        torch.cuda.synchronize()

    def step(self, index):
        module, (x, dy) = self.layers[index // 4], self.inputs[index % 4]
        x = x.detach().requires_grad_()
        parameters = {name: p.detach().requires_grad_() for name, p in module.named_parameters()}
        if index < 4:
            y = torch.group_norm(x, 2, *parameters.values())
        else:
            y = torch.batch_norm(x, *parameters.values(), None, None, True, 0.1, 1e-5, False)
        results = y, *torch.autograd.grad(y, (x, *parameters.values()), dy)
        return torch.cat([t.detach().flatten() for t in results])

    def mismatches(self, rounds):
        indices = [index % 8 for index in range(rounds)]
        return sum((self.step(index) != self.expected[index]).any() for index in indices)


@each_schedule
def test_four_threads_on_four_streams(schedule):
    start = threading.Barrier(4)

    def thread(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            return int(work.mismatches(256))

    with enabled(keep_layout=True), forced(CHOICES[schedule]), ThreadPoolExecutor(4) as pool:
        work = Work()
        cache.forget()
        assert list(pool.map(thread, range(4))) == [0] * 4
    assert usage().keys() == {"group", "batch"}


@each_schedule
def test_two_graphs_at_once(schedule):
    streams, graphs, totals = [torch.cuda.Stream() for _ in range(2)], [], []
    with enabled(keep_layout=True), forced(CHOICES[schedule]):
        work = Work()
        for stream in streams:
            graphs.append(torch.cuda.CUDAGraph())
            totals.append(torch.zeros(2, dtype=torch.int64, device="cuda"))
            with torch.cuda.graph(graphs[-1], stream=stream):
                totals[-1][0] += work.mismatches(8)
                totals[-1][1] += 1
    for _ in range(200):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [total.tolist() for total in totals] == [[0, 200]] * 2
    assert usage() == dict.fromkeys(["group", "batch"], (12, 12, {}))


@each_schedule
def test_beside_a_kernel_that_fills_the_card(schedule):
    side, matrix, wrong = torch.cuda.Stream(), randn(8192, 8192, dtype=torch.bfloat16), 0
    with enabled(keep_layout=True), forced(CHOICES[schedule]):
        work = Work()
        for _ in range(128):
            with torch.cuda.stream(side):
                for _ in range(3):
                    matrix @ matrix
            wrong += work.mismatches(8)
    torch.cuda.synchronize()
    assert wrong == 0
    assert usage()["group"] == (516, 516, {})


def test_a_team_that_cannot_run_at_once_keeps_its_bits():
    """Eight multiprocessors have room for 24 of these 64 programs."""
    x = randn(1, 4, 1024, 1024, dtype=torch.bfloat16)
    green = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
    with enabled(), forced(Choice("team", Tile(4, 4), prefetch=6, cluster=64, resident=True)):
        expected = torch.group_norm(x, 2)
        torch.cuda.synchronize()
        with torch.cuda.stream(green.Stream()):
            y = torch.group_norm(x, 2)
            torch.cuda.current_stream().synchronize()
    assert torch.equal(y, expected)
    assert usage() == {"group": (2, 0, {})}


@pytest.mark.parametrize("op", OPS)
@each_schedule
def test_first_call_inside_graph_capture(op, schedule):
    tracked = {} if op == "group" else {"track_running_stats": True}
    dtype = torch.float32 if schedule in ("cluster", "team") else torch.float64  # It is resident.
    ours, stock = (layer(op, 6, dtype, affine=False, **tracked) for _ in range(2))
    x, graph = randn(3, 6, 137, 141, dtype=dtype), torch.cuda.CUDAGraph()
    with enabled(), forced(CHOICES[schedule]), torch.cuda.graph(graph):
        y = ours(x)
    for _ in range(3):
        x.normal_(2, 3)
        graph.replay()
        torch.testing.assert_close(y, stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert usage() == {op: (1, 0, {})}


@pytest.mark.parametrize("op", OPS)
def test_no_host_sync(op):
    module, x = layer(op), randn(2, 4, 3, 4, grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with enabled():
            module(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert usage() == {op: (1, 1, {})}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_device_that_is_not_current(op):
    module, x = layer(op).to("cuda:1"), randn(2, 4, 3, 4).to("cuda:1")
    with enabled():
        ys = [module(x) for _ in range(2)]
    torch.testing.assert_close(ys, [module(x)] * 2)
    assert torch.cuda.current_device() == 0
    assert usage() == {op: (2, 0, {})}
