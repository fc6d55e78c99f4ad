"""Scratch, tensors past 2³¹ values, running out of memory, and long runs."""

import contextlib
import gc
import itertools
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tools import reference
from tools.memory import arrange
from tools.trial import Trial, assert_accurate

from ..common import OPS, enabled, groups_for, layer, needs_gpu, randn, usage

pytestmark = needs_gpu

each_op = pytest.mark.parametrize("op", OPS)
each_layout = pytest.mark.parametrize("layout", ["first", "last"])


@each_op
@each_layout
@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (64, 512, 7, 7), (1, 64, 700, 701)])
def test_planned_schedules_and_their_scratch(op, layout, shape):
    case = Trial(op, shape, groups_for(op, 32), torch.bfloat16, layout, route="keep_layout")
    case.check("cuda")
    module, x = layer(op, shape[1], torch.bfloat16), case.inputs("cuda")["x"].requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with enabled(keep_layout=True):
        torch.autograd.grad(module(x), (x, *module.parameters()), x)
    scratch = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - 2 * x.nbytes
    assert scratch < x.nbytes / 10 + 16 * shape[0] * shape[1] + 2**20


@pytest.mark.xdist_group("huge")
@each_layout
@pytest.mark.parametrize(
    ("op", "tile", "repeats"),
    [
        ("group", (1, 128, 126, 1200), (1, 1, 128, 1)),
        ("instance", (1, 128, 126, 1200), (1, 1, 128, 1)),
        ("batch", (1, 32, 100, 100, 100), (70, 1, 1, 1, 1)),
        ("batch", (1, 2, 1009, 1000), (1, 1, 2200, 1)),  # one plane passes 2³¹
    ],
)
def test_offsets_past_31_bits(op, tile, repeats, layout):
    """Repeating a tensor keeps its statistics, so a small reference serves for all of it."""
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free GPU memory")
    case = Trial(op, tile, groups_for(op, 32), torch.bfloat16, running=False)
    small, count = case.inputs("cuda"), max(repeats)
    exact, dim = case.exact_results(small), repeats.index(count)
    x, dy = (arrange(small[name].repeat(repeats), layout) for name in ("x", "dy"))
    leaves = [t.requires_grad_() for t in (x, small["weight"], small["bias"])]
    with enabled(keep_layout=True):
        y = case.call(F, small | {"x": x})
        dx, dweight, dbias = torch.autograd.grad(y, leaves, dy)
    for name, result in (("y", y.detach()), ("dx", dx)):
        first, *others = result.split(tile[dim], dim)
        assert_accurate(name, others[-1], exact[name], exact[name])
        assert torch.stack([(other == first).all() for other in others]).all()
    for name, result in (("dweight", dweight), ("dbias", dbias)):
        assert_accurate(name, result, exact[name] * count, exact[name] * count)
    assert usage() == {op: (1, 1, {})}
    del x, dy, y, dx, leaves, result, first, others
    torch.cuda.empty_cache()


@each_op
def test_the_call_after_running_out_of_memory(op):
    module = layer(op, 8, **({} if op == "group" else {"track_running_stats": True}))
    x, taken = randn(4, 8, 1024, 1024), []
    gc.collect()  # earlier tests' garbage, or a gap that they left, could make room for the result
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + x.nbytes // 2) / torch.cuda.mem_get_info()[1]
    with enabled(), torch.no_grad():
        torch.cuda.set_per_process_memory_fraction(limit)
        try:
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    taken.append(torch.empty_like(x))
            with pytest.raises(torch.OutOfMemoryError):
                module(x)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert op == "group" or not module.running_mean.any()
        y = module(x)
        exact = reference.norm(op, x, groups_for(op, 2), module.weight, module.bias)
    assert_accurate("y", y, exact, exact)
    assert usage() == {op: (1, 0, {})}


def test_memory_is_flat_over_changing_shapes():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    pool = randn(2**22)
    shapes = itertools.product(range(1, 51), range(1, 51), range(132, 212, 4))
    marks = []
    with enabled():
        for index, (samples, groups, size) in enumerate(shapes):
            x = pool[: samples * 8 * groups * size].view(samples, 8 * groups, size)
            for _ in range(4):
                F.group_norm(x, groups)
            if index in (7500, 25000 - 1):
                marks.append((resident_bytes(), torch.cuda.memory_allocated()))
            if len(marks) == 2:
                break
    assert marks[1][0] - marks[0][0] < 16 * 2**20
    assert marks[1][1] == marks[0][1]
    assert usage() == {"group": (100_000, 0, {})}
