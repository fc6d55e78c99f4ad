"""Every schedule, forced on small tensors, against fp64."""

import dataclasses

import pytest
import torch

from normops._activations import ACTIVATIONS
from normops._planner.choice import Choice
from normops._planner.tiling import Tile
from tools.trial import Trial, assert_accurate

from ..common import DEVICE, OPS, SCHEDULES, groups_for

F16, BF16, F64 = torch.float16, torch.bfloat16, torch.float64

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


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule(schedule, geometry, layout):
    route = "keep_layout" if layout == "last" else "default"
    changes = {"choice": SCHEDULES[schedule], "layout": layout, "route": route}
    dataclasses.replace(GEOMETRIES[geometry], **changes).check(DEVICE)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_fusion_on_schedule(schedule, layout):
    Trial(
        "group", (2, 8, 7, 23), 2, BF16, layout, route="functional", parameters="per_sample",
        activation="silu", residual=layout, choice=SCHEDULES[schedule],
    ).check(DEVICE)  # fmt: skip


FUSIONS = {
    "shift": {"shift": "shared", "activation": "silu"},
    "prelu": {"shift": "shared", "activation": "leaky_relu", "prelu": True},
    "bit mask": {"activation": "relu", "residual": "first"},
}


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "trial",
    [
        Trial("group", (2, 24, 7, 7), 3, BF16),
        Trial("group", (2, 24, 3, 8), 4, layout="last"),
        Trial("batch", (5, 4, 6, 10), dtype=F16, parameter_dtype=torch.float32),
        Trial("batch", (3, 8, 5, 5), layout="last", training=False),
    ],
    ids=["straddling", "uneven", "batch", "frozen"],
)
def test_general_form(trial, schedule, fusion):
    changes = {"route": "functional", "choice": SCHEDULES[schedule], **FUSIONS[fusion]}
    dataclasses.replace(trial, **changes).check(DEVICE)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fusion", [None, *FUSIONS])
@pytest.mark.parametrize("shape", [(4, 3, 10, 12), (2, 20, 5, 7)])
def test_joined_rows(shape, fusion, training):
    """The first shape's rows join into whole lines. Only two of the second's can join."""
    changes = {"route": "functional", **FUSIONS[fusion]} if fusion else {}
    trial = Trial("batch", shape, dtype=F16, layout="last", choice=SCHEDULES["columns"])
    dataclasses.replace(trial, training=training, **changes).check(DEVICE)


@pytest.mark.parametrize("fusion", ["shift", "bit mask"])
@pytest.mark.parametrize("schedule", ["registers", "cluster", "three_stage", "columns"])
def test_half_vectors(schedule, fusion):
    """A bit mask needs whole vectors, whatever the tile asks for."""
    choice = SCHEDULES[schedule]
    choice = dataclasses.replace(choice, tile=dataclasses.replace(choice.tile, access=8))
    trial = Trial("group", (2, 32, 9, 11), 4, BF16, "last", route="functional", choice=choice)
    dataclasses.replace(trial, **FUSIONS[fusion]).check(DEVICE)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("width", "access"), [(10, 4), (20, 8), (30, 4)])
def test_a_tile_of_one_uneven_group(width, access, activation):
    tile = Tile(warps=4, vectors=4, line=2 * width, access=access)
    choice = Choice("cluster", tile, prefetch=2, cluster=2, resident=True, spans_batch=True)
    Trial(
        "group", (2, 4 * width, 15, 21), 4, BF16, "last", route="functional",
        activation=activation, choice=choice,
    ).check(DEVICE)  # fmt: skip


@pytest.mark.parametrize("plane", [(2, 2), (3, 3), (6, 4)])
def test_a_tall_tile_of_short_planes(plane):
    choice = Choice("cluster", Tile(warps=4, vectors=4, line=32, window=128), cluster=3)
    Trial("batch", (300, 5, *plane), dtype=F16, choice=choice).check(DEVICE)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("trial", [Trial("channel", (2, 1, 5, 9)), Trial("group", (9, 4), 4)])
def test_a_set_of_one_value_has_no_gradient(trial, schedule):
    trial = dataclasses.replace(trial, route="functional", choice=SCHEDULES[schedule])
    assert not trial.check(DEVICE)["dx"].any()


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


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("op", ["group", "channel"])
def test_a_shift_is_not_rounded_to_the_mean_of_several_channels(op, schedule, layout):
    groups = 2 if op == "group" else None
    trial = Trial(
        op, (2, 12, 5, 9), groups, layout=layout, choice=SCHEDULES[schedule], **LARGE_MEAN
    )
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


@pytest.mark.parametrize("schedule", ["two_stage", "short_sets"])
@pytest.mark.parametrize("op", ["batch", "instance"])
def test_constant_channels_with_a_shift_give_the_bias(op, schedule):
    trial = Trial(op, (2, 12, 5, 9), choice=SCHEDULES[schedule], **LARGE_MEAN)
    tensors = trial.inputs(DEVICE) | {"x": torch.full(trial.shape, 1000.1, device=DEVICE)}
    y = trial.check(DEVICE, x=tensors["x"])["y"]
    assert torch.equal(y, tensors["bias"][:, None, None].expand_as(y))


@pytest.mark.parametrize("layout", ["offset", "video", "sliced"])
def test_bit_mask_of_other_layouts(layout):
    fusion = {"route": "functional", "activation": "leaky_relu", "residual": "last"}
    Trial("group", (2, 8, 4, 8), 2, BF16, layout, dy_layout="offset", **fusion).check(DEVICE)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rows_and_span_at_once(schedule):
    trial = Trial("group", (2, 4, 3, 5, 12), 2, layout="video", route="functional")
    dataclasses.replace(trial, choice=SCHEDULES[schedule]).check(DEVICE)


@pytest.mark.parametrize("schedule", ["looped", "cluster", "three_stage", "pipelined"])
@pytest.mark.parametrize(("width", "span"), [(1, 254), (1, 255), (1, 511), (4, 63), (4, 127)])
def test_odd_span_that_ends_just_short_of_a_tile(schedule, width, span):
    """Its window needs another tile only where it starts late in a vector."""
    Trial("group", (1, 4, span), 4 // width, choice=SCHEDULES[schedule]).check(DEVICE)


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
