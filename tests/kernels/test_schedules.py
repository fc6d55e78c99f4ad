"""Every schedule, forced on small tensors, against fp64."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import normops
from normops import _compat
from normops._activations import ACTIVATIONS
from normops._planner.choice import Choice
from normops._planner.limits import Illegal
from normops._planner.plan import plan, transposed_in
from normops._planner.tuning import Tile
from normops._runtime import executor
from tools.trial import Trial, assert_accurate

from ..common import (
    DEVICE,
    OPS,
    SCHEDULES,
    crossed,
    enabled,
    groups_for,
    hardware,
    on_schedules,
    randn,
    shared_by,
)

F16, BF16, F64 = torch.float16, torch.bfloat16, torch.float64
LAYOUTS = "first", "last"

GEOMETRIES = {
    "even groups": Trial("group", (2, 8, 12, 16), 2),
    "uneven groups, odd planes": Trial("group", (2, 24, 7, 15), 4, BF16),
    "overhanging vectors": Trial("group", (2, 24, 7, 7), 3, BF16),
    "unaligned samples": Trial("group", (3, 3, 5, 31), 1, F16),
    "a group in pieces": Trial("group", (1, 136, 2, 3), 1, F64),
    "batch, odd planes": Trial("batch", (5, 4, 9, 17), dtype=F16, parameter_dtype=torch.float32),
    "batch, long planes": Trial("batch", (2, 2, 33, 40)),
    "batch, frozen": Trial("batch", (5, 8, 6, 8), training=False),
    "instance": Trial("instance", (3, 4, 5, 9, 7), dtype=F64),
}


def in_layout(geometry, layout):
    route = "keep_layout" if layout == "last" else "default"
    return dataclasses.replace(GEOMETRIES[geometry], layout=layout, route=route)


@on_schedules(crossed(in_layout, GEOMETRIES, LAYOUTS))
def test_schedule(trial):
    trial.check(DEVICE)


TRANSPOSED = {
    "group": Trial("group", (2, 12, 164), 2, BF16, "last"),
    "instance": Trial("instance", (2, 8, 9, 15), layout="last"),
    "dy alone": Trial("group", (2, 8, 12, 16), 2, F16, "last", "first", "keep_layout"),
    "all but dy": Trial("instance", (2, 6, 10, 16), None, F16, "first", "last"),
}


@on_schedules(TRANSPOSED)
def test_mixed_layouts_are_transposed_without_a_copy(trial):
    plans = trial.plans(DEVICE, hardware())
    assert not any(each.relayout or each.copies_out for each in plans)
    assert all(len(each.copies_in) == len(each.last_copies) for each in plans)
    assert any(launch.config.tile.transposed for each in plans for launch in each.launches)
    trial.check(DEVICE)


@pytest.mark.parametrize(
    "norm", [F.instance_norm, *[lambda x: F.group_norm(x, 2)] * _compat.GROUP_NORM_COPIES]
)
def test_x_may_change_where_stock_saves_a_copy(norm):
    """Apply stores that copy, and only for a call that has a backward."""
    leaf, results = randn(2, 160, 4, dtype=F64, grad=True), []
    for scope in normops.disabled, enabled:
        with scope():
            y = norm(x := leaf.clone().mT)
            x.zero_()
            (first,) = torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)
            results.append((y, y.stride(), first, torch.autograd.grad(first.square().sum(), leaf)))
    torch.testing.assert_close(*results)
    with enabled(), torch.no_grad(), mock.patch.object(executor, "plan", wraps=plan) as planner:
        torch.testing.assert_close(norm(leaf.mT), results[0][0])
    (spec,) = (call.args[0] for call in planner.mock_calls)
    assert transposed_in(spec) == ("out",)


def per_sample(layout):
    return Trial(
        "group", (2, 8, 7, 23), 2, BF16, layout, route="functional", parameters="per_sample",
        activation="silu", residual=layout,
    )  # fmt: skip


@on_schedules(crossed(per_sample, LAYOUTS))
def test_fusion_on_schedule(trial):
    trial.check(DEVICE)


FUSIONS = {
    "shift": {"shift": "shared", "activation": "silu"},
    "prelu": {"shift": "shared", "activation": "leaky_relu", "prelu": True},
    "bit mask": {"activation": "relu", "residual": "first"},
    "total and scale": {
        "skip": True, "shift": "shared", "scaled": True, "residual": "first", "activation": "silu",
    },
}  # fmt: skip


GENERAL = {
    "straddling": Trial("group", (2, 24, 7, 7), 3, BF16),
    "uneven": Trial("group", (2, 24, 3, 8), 4, layout="last"),
    "batch": Trial("batch", (5, 4, 6, 10), dtype=F16, parameter_dtype=torch.float32),
    "frozen": Trial("batch", (3, 8, 5, 5), layout="last", training=False),
}


def fused(trial, fusion):
    return dataclasses.replace(trial, route="functional", **FUSIONS[fusion]) if fusion else trial


@on_schedules(crossed(lambda name, fusion: fused(GENERAL[name], fusion), GENERAL, FUSIONS))
def test_general_form(trial):
    trial.check(DEVICE)


def joined(shape, fusion, training):
    return fused(Trial("batch", shape, dtype=F16, layout="last", training=training), fusion)


@on_schedules(
    crossed(joined, [(4, 3, 10, 12), (2, 20, 5, 7)], [None, *FUSIONS], [True, False]),
    ["columns", "elementwise_columns"],
)
def test_joined_rows(trial):
    """The first shape's rows join into whole lines. Only two of the second's can join."""
    trial.check(DEVICE)


@on_schedules(
    crossed(
        functools.partial(fused, Trial("group", (2, 32, 9, 11), 4, BF16, "last")),
        ["shift", "bit mask"],
    ),
    ["registers", "cluster", "three_stage", "columns"],
)
def test_half_vectors(trial):
    """A bit mask needs whole vectors, whatever the tile asks for."""
    choice = dataclasses.replace(
        trial.choice, tile=dataclasses.replace(trial.choice.tile, access=8)
    )
    dataclasses.replace(trial, choice=choice).check(DEVICE)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("width", "access"), [(10, 4), (20, 8), (30, 4)])
def test_a_tile_of_one_uneven_group(width, access, activation):
    tile = Tile(warps=4, vectors=4, line=2 * width, access=access)
    choice = shared_by(2, tile, prefetch=2, resident=access == 8, spans_batch=True)
    Trial(
        "group", (2, 4 * width, 15, 21), 4, BF16, "last", route="functional",
        activation=activation, choice=choice,
    ).check(DEVICE)  # fmt: skip


@pytest.mark.parametrize("plane", [(2, 2), (3, 3), (6, 4)])
def test_a_tall_tile_of_short_planes(plane):
    choice = shared_by(3, Tile(warps=4, vectors=4, line=32, window=128))
    Trial("batch", (300, 5, *plane), dtype=F16, choice=choice).check(DEVICE)


@on_schedules(
    {
        "channel": Trial("channel", (2, 1, 2, 3), route="functional"),
        "fp64": Trial("channel", (3, 1, 2), dtype=F64, route="functional"),
        "group": Trial("group", (9, 4), 4, route="functional"),
    }
)
def test_a_set_of_one_value_has_no_gradient(trial):
    """Once compiled, a fused multiply-add would leave its rounding there."""
    assert not trial.check(DEVICE)["dx"].any()


def test_a_choice_that_cannot_run_is_refused():
    with pytest.raises(Illegal, match="It would need schedule='three_stage'"):
        Trial("batch", (2, 4, 6), choice=SCHEDULES["short_sets"]).check(DEVICE)


def test_a_long_merge_loses_no_bits():
    """Each value of the plane is a partial. Being equal, they all round the same way."""
    choice = Choice("three_stage", Tile(warps=16, vectors=8, line=2**14), columns=True)
    trial = Trial("batch", (2, 1, 512, 512), parameters="bias", input_gradient=False, choice=choice)
    dy = torch.full(trial.shape, 0.1, device=DEVICE)
    dbias, exact = trial.check(DEVICE, dy=dy)["dbias"], dy.double().sum()
    assert_accurate("dbias", dbias, exact, exact)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_shift_by_sample_and_over_channels(layout):
    common = {"layout": layout, "route": "functional"}
    Trial("group", (3, 8, 5, 9), 2, shift="per_sample", input_gradient=False, **common).check(
        DEVICE
    )
    Trial("rms", (3, 6, 5, 9), shift="shared", **common).check(DEVICE)


def assert_shift_is_not_rounded(trial, **replaced):
    """Stock rounds it, and so is no yardstick."""
    exact = trial.exact_results(trial.inputs(DEVICE) | replaced)
    ours = trial.check(DEVICE, **replaced)
    for name in ("y", "dweight"):
        assert_accurate(name, ours[name], exact[name], exact[name], trial.scale(name))


LARGE_MEAN = {"route": "functional", "shift": "shared", "mean": 1e4}


def test_a_shift_is_not_rounded_to_a_large_frozen_mean():
    assert_shift_is_not_rounded(Trial("batch", (2, 4, 30, 40), training=False, **LARGE_MEAN))


def several_channels(op, layout):
    shape, groups = ((2, 12, 5, 9), 2) if op == "group" else ((2, 12, 9), None)
    return Trial(op, shape, groups, layout=layout, **LARGE_MEAN)


@on_schedules(crossed(several_channels, ["group", "channel"], LAYOUTS))
def test_a_shift_is_not_rounded_to_the_mean_of_several_channels(trial):
    assert_shift_is_not_rounded(trial)


@pytest.mark.parametrize("schedule", ["two_stage", "short_sets"])
def test_a_shift_that_cancels_a_large_mean(schedule):
    trial = Trial("group", (2, 12, 5, 9), 2, choice=SCHEDULES[schedule], **LARGE_MEAN)
    assert_shift_is_not_rounded(trial, shift=trial.inputs(DEVICE)["shift"] - trial.mean)


@pytest.mark.parametrize("schedule", ["two_stage", "short_sets"])
def test_constant_groups_with_a_shift_that_fp32_cannot_add(schedule):
    trial = Trial("group", (2, 12, 5, 9), 2, F16, choice=SCHEDULES[schedule], **LARGE_MEAN)
    tensors = trial.inputs(DEVICE)
    x, shift = tensors["x"].fill_(30000), tensors["shift"].fill_(0.001)
    assert_shift_is_not_rounded(trial, x=x, shift=shift)


@on_schedules(
    crossed(lambda op: Trial(op, (2, 12, 5, 9), **LARGE_MEAN), ["batch", "instance"]),
    ["two_stage", "short_sets"],
)
def test_constant_channels_with_a_shift_give_the_bias(trial):
    tensors = trial.inputs(DEVICE) | {"x": torch.full(trial.shape, 1000.1, device=DEVICE)}
    y = trial.check(DEVICE, x=tensors["x"])["y"]
    assert torch.equal(y, tensors["bias"][:, None, None].expand_as(y))


@pytest.mark.parametrize("layout", ["offset", "video", "sliced"])
def test_bit_mask_of_other_layouts(layout):
    fusion = {"route": "functional", "activation": "leaky_relu", "residual": "last"}
    Trial("group", (2, 8, 4, 8), 2, BF16, layout, dy_layout="offset", **fusion).check(DEVICE)


@on_schedules({"video": Trial("group", (2, 4, 3, 5, 12), 2, layout="video", route="functional")})
def test_rows_and_span_at_once(trial):
    trial.check(DEVICE)


@on_schedules(
    {
        f"{width}x{span}": Trial("group", (1, 4, span), 4 // width)
        for width, span in [(1, 254), (1, 255), (1, 511), (4, 63), (4, 127)]
    },
    ["looped", "cluster", "three_stage", "pipelined"],
)
def test_odd_span_that_ends_just_short_of_a_tile(trial):
    """Its window needs another tile only where it starts late in a vector."""
    trial.check(DEVICE)


@pytest.mark.parametrize("warps", [4, 8])
def test_ragged_loop_with_one_vector_a_thread(warps):
    """Small enough for LLVM to merge two copies of its stores; see `apply_loop`."""
    choice = Choice("single", Tile(warps, vectors=1, window=16))
    Trial("group", (2, 128, 49), 2, BF16, choice=choice).check(DEVICE)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation, op, layout, residual):
    Trial(
        op, (2, 4, 4, 8), groups_for(op, 2), layout=layout, route="functional",
        activation=activation, residual=layout if residual else None,
    ).check(DEVICE)  # fmt: skip


@pytest.mark.parametrize("dtype", [F16, F64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_over_its_range(activation, dtype):
    trial = Trial("group", (1, 4, 64), 2, dtype, route="functional", activation=activation)
    trial.check(DEVICE, weight=torch.tensor([0.5, 3, 10, 400], dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("schedule", ["two_stage", "three_stage"])
def test_more_partials_than_one_merge_tile(schedule):
    choice = dataclasses.replace(SCHEDULES[schedule], steps=1)
    choice = dataclasses.replace(choice, tile=dataclasses.replace(choice.tile, warps=1, line=512))
    Trial("batch", (9, 128), choice=choice).check(DEVICE)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("schedule", [None, "two_stage", "three_stage"])
def test_unequal_partials_keep_the_means_low_bits(schedule, layout):
    """Stock's rounded mean is no yardstick here."""
    choice = schedule and Choice(schedule, Tile(4, 4))
    trial = Trial("batch", (3, 24, 1, 1260), layout=layout, mean=100.0, choice=choice)
    exact = trial.exact_results(trial.inputs(DEVICE))["y"]
    assert_accurate("y", trial.check(DEVICE)["y"], exact, exact)
