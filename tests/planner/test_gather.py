"""Closed forms give the tables that they were fitted to, and tiles follow memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normops._planner import layout
from normops._planner.gather import axes, launches, passes, pieces
from normops._planner.gather.recipe import Call, Output, Recipe
from normops._planner.spec import Signature

from ..chips import CHIPS

FIRST, LAST = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)


def offsets_of(each, access):
    """Compute an access's offsets as the kernel does, in no particular order."""
    total = np.array([each.origins[access]])
    for axis in each.axes:
        index, (stride, jump, slope, phase) = np.arange(axis.size), axis.lines[access]
        if axis.fold and access:
            edge = index.clip(axis.fold.first, axis.fold.last)
            index = edge - axis.fold.mirrors * (index - edge) - axis.fold.first
        total = np.add.outer(total, index * stride + (index * slope + phase >> 32) * jump).ravel()
    return total


MOVES = st.sampled_from([
    lambda i, n: np.pad(i, (n, n // 2), "edge"),
    lambda i, n: np.pad(i, (n // 2, n), "reflect"),
    lambda i, n: np.pad(i, n, "wrap"),
    lambda i, n: i.repeat(n),
    lambda i, n: np.tile(i, n),
    lambda i, n: i[np.arange(len(i) + n) * len(i) // (len(i) + n)],
    lambda i, n: i[::-n],
])  # fmt: skip


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(1, 40), st.lists(st.tuples(MOVES, st.integers(1, 4)), min_size=1, max_size=3))
def test_a_closed_form_gives_its_table(size, moves):
    indices = np.arange(size)
    for move, amount in moves:
        indices = move(indices, amount)
    piece = pieces.load(Signature((size,), (3,), "float32")).take(0, indices)
    try:
        found = axes.passes(piece.wrapped(pieces.Term("keep"), [1]))
    except pieces.Unmappable:
        assert len(moves) > 1
        return
    targets, sources = (np.concatenate([offsets_of(each, n) for each in found]) for n in (0, 1))
    assert np.array_equal(np.sort(targets), np.arange(len(indices)))
    assert np.array_equal(sources[targets.argsort()], 3 * indices)


def planned(shape, source, target, *calls, hardware=CHIPS["sm_90"]):
    x = Signature(shape, layout.strides_in(source, shape), "bfloat16", slot=0)
    calls = [
        Call(name, [{"value": n}, *args], {}, "bfloat16") for n, (name, *args) in enumerate(calls)
    ]
    steps = Recipe(1, calls, [Output(len(calls), target)])
    return launches.plan(passes.gather(str(steps), [x], [], 1), hardware)


@pytest.mark.parametrize("channels", [96, 128, 384, 1024])
@pytest.mark.parametrize(("source", "target"), [(LAST, LAST), (FIRST, LAST), (LAST, FIRST)])
def test_every_access_is_a_whole_vector_and_no_lane_is_padding(channels, source, target):
    calls = ("normalize_channels", "rms", 1e-6), ("pad", [0, 0, 0, 0, 2, 0], "replicate")
    (launch,) = planned((1, channels, 4, 60, 104), source, target, *calls).launches
    config = launch.config
    assert {step.option.vector for step in config.steps if step.op in ("load", "store")} == {8}
    assert config.lanes * config.blocks == channels


def test_other_resolutions_take_the_same_kernel():
    calls = ("interpolate", None, 2.0, "nearest"), ("pad", [1] * 6, "reflect")
    shapes = [(1, 128, 3, side, side + 32) for side in (128, 200, 333)]
    assert len({planned(shape, LAST, LAST, *calls).launches[0].config for shape in shapes}) == 1
