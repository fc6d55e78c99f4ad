"""The ops between two convolutions run as one gather, and nothing outside the graph can tell."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import normops
from normops._fused import gather
from normops._graph import blindness
from normops._graph.rewrite import rewrite
from normops._planner.gather.recipe import Call, Output, Recipe
from normops._runtime import executor
from tools import chains, programs
from tools.memory import arrange, guarded
from tools.trial import assert_accurate

from .common import DEVICE, enabled, needs_gpu, randn, usage

pytestmark = pytest.mark.usefixtures("served")

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
LAST = 0, 2, 3, 4, 1


@pytest.fixture(autouse=True)
def convolutions_turn(monkeypatch):
    """Lift the limits on the device and the dtype."""
    monkeypatch.setattr(blindness, "_gains", lambda *_: True)
    torch.compiler.reset()


def fused(function, *inputs, compiled=False):
    """Return the function's result, the stock ops that ran for it, and our launches' stages."""
    model, stages, run = programs.Program(function), [], executor.CompiledPlan.as_data
    if compiled:
        model.compile(backend=lambda graph, _: (rewrite(graph), graph)[1], fullgraph=True)
    (model if compiled else normops.fuse(model))(*map(torch.clone, inputs))

    def noted(method):
        def note(plan, *args):
            stages.extend(launch.config.launch.stage for launch in plan.plan.launches)
            return method(plan, *args)

        return note

    # While a report is open, the C++ executor asks for each call's plan.
    spies = {"as_data": noted(run), "__call__": noted(executor.CompiledPlan.__call__)}
    normops.reset_stats()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with mock.patch.multiple(executor.CompiledPlan, **spies), normops.explain(), profile:
        result = model(*inputs)
    assert not any(counts.fallbacks for counts in normops.stats().values())
    outermost = [e for e in profile.events() if not (e.cpu_parent and "::" in e.cpu_parent.name)]
    return result, {e.name[6:] for e in outermost if e.name.startswith("aten::")}, stages


def shuffled(x):
    n, _, t, h, w = x.shape
    return x.view(n, 2, 2, -1, t, h, w).permute(0, 3, 4, 5, 1, 6, 2).reshape(n, -1, t, 2 * h, 2 * w)


def padded(x, mode="reflect"):
    return F.pad(x, (2, 1, 1, 2, 1, 0), mode)


# Each has the number of passes that it takes.
MAPS = {
    "reflect": (1, lambda x, _: padded(x)),
    "replicate": (1, lambda x, _: padded(x, "replicate")),
    "circular": (1, lambda x, _: padded(x, "circular")),
    "constant": (3, lambda x, _: F.pad(x, (0, 0, -1, 1, 2, 0), value=0.25)),
    "cache": (2, lambda x, old: padded(torch.cat([old[:, :, -2:], x], 2), "replicate")),
    "first frame": (1, lambda x, _: F.pad(torch.cat([x[:, :, :1]] * 2 + [x], 2), (1,) * 4 + (0, 0), "reflect")),
    "nearest": (1, lambda x, _: F.interpolate(x, scale_factor=(1, 2, 3))),
    "nearest, odd": (1, lambda x, _: F.interpolate(x, (5, 9, 4), mode="nearest-exact")),
    "upsample and pad": (1, lambda x, _: padded(F.interpolate(x, scale_factor=2), "replicate")),
    "pad and upsample": (1, lambda x, _: F.interpolate(padded(x, "replicate"), scale_factor=2)),
    "shuffle": (1, lambda x, _: padded(shuffled(x.contiguous()).repeat_interleave(2, 1))),
    "pixel shuffle": (1, lambda x, _: F.pixel_shuffle(x.transpose(1, 2).flatten(0, 1), 2)),
    "unshuffle": (1, lambda x, _: F.pixel_unshuffle(x[:, :, 0, :4, 1:], 2).flip(1)),
    "repeated channels": (1, lambda x, _: padded(x.repeat_interleave(4, 1)).movedim(1, -1).contiguous()),
    "interleave": (1, lambda x, _: padded(torch.stack(x.chunk(2, 1), 3).flatten(2, 3))),
}  # fmt: skip


@pytest.mark.parametrize("layout", ["first", "last", "offset"])
@pytest.mark.parametrize("name", MAPS)
def test_an_index_map_moves_the_same_bits(name, layout):
    passes, function = MAPS[name]
    x, old = (arrange(randn(2, 8, frames, 5, 7, dtype=BF16), layout) for frames in (3, 4))
    with guarded(DEVICE):
        y, ops, stages = fused(function, x, old)
    assert (ops, stages) == (set(), ["gather"] * passes)
    torch.testing.assert_close(y, function(x, old), rtol=0, atol=0, check_stride=True)


def block(x, skip, old, gain):
    total = (x + skip) * 0.5
    h = F.silu(F.normalize(total, dim=1) * math.sqrt(x.shape[1]) * gain)
    return total, h[:, :, -1:].clone(), padded(torch.cat([old, h], 2), "replicate")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("channels", "dtype"), [(3, F32), (96, BF16), (130, torch.float16), (1024, BF16), (48, F64)]
)
def test_a_norm_writes_its_total_and_the_next_buffer_in_one_pass(channels, dtype, layout):
    inputs = [arrange(randn(2, channels, 2, 3, 5, dtype=dtype) + 2, layout) for _ in range(3)]
    inputs.append(randn(channels, 1, 1, 1, dtype=dtype))
    ours, ops, stages = fused(block, *inputs)
    assert (ops, stages, usage()) == (set(), ["gather"] * 3, {"channel": (1, 0, {})})
    for y, exact, stock in zip(
        ours, block(*(t.double() for t in inputs)), block(*inputs), strict=True
    ):
        assert y.stride() == stock.stride()
        assert_accurate("y", y, exact, stock)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.instance_norm(x),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.layer_norm(x.movedim(1, -1), (6,)).movedim(-1, 1),
    ],
    ids=["group", "instance", "batch", "channel"],
)
def test_a_large_mean_does_not_cancel(norm):
    x = randn(2, 6, 3, 4, 5) + 1e4
    y, ops, stages = fused(lambda x: padded(norm(x)), x)
    assert (ops, stages[-1]) == (set(), "gather")
    torch.testing.assert_close(y.double(), padded(norm(x.double())), rtol=0, atol=2e-6)


def spatial_norm(x, skip, latent, weight, bias):
    total = (F.conv3d(x, weight, bias) + skip) / 2
    large = F.interpolate(latent, x.shape[2:])
    scale, offset = F.conv3d(large, weight, bias), F.conv3d(large, weight * 2)
    return total, padded(F.silu(F.group_norm(total, 2, bias, bias) * scale + offset))


def spatial_inputs(grad):
    shapes = [(2, 4, 2, 4, 6)] * 2 + [(2, 4, 1, 2, 3), (4, 4, 1, 1, 1), (4,)]
    return [randn(*shape, dtype=F64, grad=grad) for shape in shapes]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_spatial_norm_convolves_its_latent_before_the_upsampling(compiled):
    inputs = spatial_inputs(grad=False)
    ours, ops, _ = fused(spatial_norm, *inputs, compiled=compiled)
    torch.testing.assert_close(ours, spatial_norm(*inputs), check_stride=True)
    assert not ops & {"upsample_nearest3d", "add", "div", "silu", "pad"}
    assert usage()["group"] == (1, 0, {})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_a_total_and_a_scale_have_a_backward(compiled, used):
    """A loss on the total alone must leave the norm's own inputs without a gradient."""

    def function(*inputs):
        total, y = spatial_norm(*inputs)
        return total * 2, y

    def results(outputs):
        loss = sum(outputs[index].sin().sum() for index in used)
        first = torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=True)
        (dx,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return outputs, first, torch.autograd.grad(dx.square().sum(), inputs, allow_unused=True)

    inputs = spatial_inputs(grad=True)
    ours, ops, _ = fused(function, *inputs, compiled=compiled)
    assert not ops & {"add", "div", "silu", "group_norm"}
    torch.testing.assert_close(results(ours), results(function(*inputs)))
    assert usage() == {"group": (1, 2 * (1 in used), {})}


def test_a_write_between_two_reads_splits_the_gather():
    def function(x):
        before = padded(x)
        x[:, 0] = 1
        return padded(before + padded(x))

    x = randn(1, 2, 3, 4, 5)
    assert torch.equal(fused(function, x.clone())[0], function(x))


def test_a_mask_that_is_filled_row_by_row_takes_a_launch_for_each_block():
    def function(x):
        mask = torch.zeros(12, 12, device=x.device)
        for row in range(12):
            mask[row, : row // 4 * 4 + 4] = 1
        return F.group_norm(x, 1), mask

    model, x = normops.fuse(programs.Program(function)), randn(1, 2, 3)
    torch.testing.assert_close(model(x), function(x))
    with torch.profiler.profile() as profile:
        model(x)
    assert sum(event.name == "aten::fill_" for event in profile.events()) in (3, 4)


def test_more_inputs_and_outputs_than_one_gather_takes():
    def function(*tensors):
        sums = [padded(tensors[0])]
        for each in tensors[1:]:
            sums.append(sums[-1] + padded(each))
        return tuple(sums[::3])

    inputs = [randn(1, 2, 2, 3, 4, dtype=F64) for _ in range(19)]
    torch.testing.assert_close(fused(function, *inputs)[0], function(*inputs))
    assert usage()["gather"][0] > 1


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_upsampling_picks_stocks_positions(mode):
    """Stock rounds the ratio of the sizes. Where that shows, its own op runs."""
    for old, size, factor in [(3, 7, None), (2, 82, None), (41, 1, None), (14, 46, None)] + [
        (old, None, factor) for old in (5, 10, 33) for factor in (1.1, 1.3, 0.3, 3.0)
    ]:
        x, args = randn(1, 1, old), [{"value": 0}, size, factor, mode]
        steps = Recipe(1, [Call("interpolate", args, {}, "float32")], [Output(1, (0, 1, 2))])
        assert torch.equal(gather.op(x, [], str(steps))[0], F.interpolate(x, size, factor, mode))
    ran, _, fallbacks = usage()["gather"]
    assert ran > fallbacks["map"] > 0


PAD = Call("pad", [{"value": 0}, [{"size": 0}, 1, 0, 0, 1, 0], "replicate"], {}, "float32")
PAD_RECIPE = str(Recipe(1, [PAD], [Output(1, LAST)]))


def test_the_op_under_modes_transforms_and_autograd():
    x = randn(2, 3, 2, 3, 4, grad=True)
    expected = F.pad(x, (2, 1, 0, 0, 1, 0), "replicate")
    torch.library.opcheck(gather.op, (x.detach(), [2], PAD_RECIPE))
    with FlopCounterMode(display=False):
        assert torch.equal(gather.op(x.detach(), [2], PAD_RECIPE)[0], expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), x)
        for y in (gather.op(x, [2], PAD_RECIPE)[0], expected)
    ]
    torch.testing.assert_close(*gradients)
    assert gather.op(x.detach()[:0], [2], PAD_RECIPE)[0].shape == (0, *expected.shape[1:])
    assert usage()["gather"][2] == {"empty": 1}


def test_enable_can_leave_gathers_out_of_torch_compile():
    model = nn.Sequential(nn.GroupNorm(1, 2), nn.ReplicationPad3d(1), nn.Conv3d(2, 2, 3)).to(DEVICE)
    x, targets = randn(1, 2, 2, 3, 4), []
    for ops in (["group_norm"], ["group_norm", "gather"]):
        torch.compiler.reset()

        def backend(graph, _, ops=ops):
            rewrite(graph, ops)
            targets.append({node.target for node in graph.graph.nodes})
            return graph

        with torch.no_grad():
            torch.testing.assert_close(
                torch.compile(copy.deepcopy(model), backend=backend)(x), model(x)
            )
    assert [gather.op in each for each in targets] == [False, True]


def test_inductor_runs_a_gather_at_dynamic_sizes():
    model = nn.Sequential(nn.Conv3d(2, 4, 1), nn.GroupNorm(2, 4), nn.ReplicationPad3d(1))
    model = model.to(DEVICE, F64)
    with torch.no_grad(), enabled(ops=["group_norm", "gather"]):
        compiled = torch.compile(model, dynamic=True)
        results = [(x := randn(2, 2, 3, side, 4, dtype=F64), compiled(x)) for side in (5, 7)]
        assert usage() == {"group": (2, 0, {}), "gather": (4, 0, {})}
    for x, y in results:
        torch.testing.assert_close(y, model(x), check_stride=True)


@pytest.mark.parametrize("start", range(0, 48, 12))
def test_random_chains_agree_with_stock(start):
    with programs._sturdy_stock():
        assert sum(chains.check(seed, DEVICE) for seed in range(start, start + 12)) > 6


@needs_gpu
def test_a_first_call_inside_a_cuda_graph():
    x, graph = randn(2, 3, 2, 3, 4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = gather.op(x, [3], PAD_RECIPE)[0]
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, F.pad(x, (3, 1, 0, 0, 1, 0), "replicate"))


@needs_gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(
    ("source", "target"), [("last", "last"), ("first", "last"), ("last", "first")]
)
def test_offsets_past_32_bits(source, target):
    x = torch.empty(1, 9, 1400, 1400, 128, device=DEVICE, dtype=BF16).normal_()
    x = x.movedim(-1, 1) if source == "last" else x.view(1, 128, 9, 1400, 1400)
    norm = Call("normalize_channels", [{"value": 0}, "rms", 1e-6], {}, "bfloat16")
    pad = Call("pad", [{"value": 1}, [1, 1, 1, 1, 2, 0], "replicate"], {}, "bfloat16")
    steps = Recipe(1, [norm, pad], [Output(2, LAST if target == "last" else tuple(range(5)))])
    y = gather.op(x, [], str(steps))[0]
    assert x.numel() > 2**31
    assert usage() == {"channel": (1, 0, {})}
    for frame in (0, 4, 8):
        corner = x[:, :, frame, -3:].double()
        exact = F.pad(
            corner * (corner.square().mean(1, True) + 1e-6).rsqrt(), (1, 1, 0, 1), "replicate"
        )
        torch.testing.assert_close(y[:, :, frame + 2, -4:].double(), exact, rtol=2**-8, atol=1e-6)
