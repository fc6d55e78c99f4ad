"""The direct launch, and what happens where the device or Triton cannot do what a plan wants."""

import pytest
import torch
import torch.nn.functional as F

import normops
from normops._planner import resident
from normops._planner.choice import Choice
from normops._planner.tiling import Tile
from normops._runtime import cache, driver
from tools import reference
from tools.trial import Trial, assert_accurate

from ..common import enabled, needs_gpu, randn

pytestmark = needs_gpu


def outcomes():
    """Of a layer that the planner gives to clusters of more than two."""
    x = randn(2, 4, 2**12, grad=True)
    with cache.forced(None), enabled(), normops.explain() as report:
        y = F.group_norm(x, 1)
        (dx,) = torch.autograd.grad(y, x, x.detach().sin())
    exact = reference.norm("group", leaf := x.detach().double().requires_grad_(), 1)
    (exact_dx,) = torch.autograd.grad(exact, leaf, leaf.detach().float().sin().double())
    assert_accurate("y", y, exact, exact)
    assert_accurate("dx", dx, exact_dx, exact_dx)
    return [row.outcome.partition(" from")[0] for row in report.rows]


@pytest.fixture(autouse=True)
def hopper():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")


def test_clusters_launch_directly():
    assert outcomes() == ["cluster, direct launch"] * 2


@pytest.mark.parametrize("programs", [1, 4, 16])
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_tiles_stay_in_shared_memory(layout, warps, programs, monkeypatch):
    """With eight warps in channels last, ptxas once lost the top of it; see `below_top`."""
    asked, load = [], driver.load
    monkeypatch.setattr(driver, "load", lambda *args: asked.append(args[2]) or load(*args))
    monkeypatch.setattr("normops._runtime.launcher._functions", {})
    side = 16 if layout == "last" else 192  # each job needs more than one tile
    Trial(
        "batch", (8 * programs, 64, 12, side), None, torch.bfloat16, layout, route="functional",
        activation="relu", residual=layout, choice=resident.choice(Tile(warps, 4, 64), programs),
    ).check("cuda")  # fmt: skip
    assert max(asked) > driver.DEFAULT_SHARED_BYTES


@pytest.mark.parametrize(("layout", "route"), [("first", "default"), ("last", "functional")])
@pytest.mark.parametrize(("samples", "programs"), [(1, 1), (5, 1), (16, 1), (1, 9), (3, 5), (9, 2)])
@pytest.mark.parametrize("width", [1, 10])
def test_a_cluster_adds_up_a_small_batch(width, samples, programs, layout, route, monkeypatch):
    """The mean is far from zero, so that the default route's terms need its rounding error."""
    clusters, attributes = [], driver.attributes
    monkeypatch.setattr(
        driver, "attributes", lambda *args: clusters.extend(args[:1]) or attributes(*args)
    )
    choice = Choice("cluster", Tile(2, 1, 32), 1, cluster=programs, spans_batch=True)
    shape, dtype = (samples, 4 * width, 45, 8 * programs), torch.float16
    with normops.explain() as report:
        Trial("group", shape, 4, dtype, layout, route=route, mean=100.0, choice=choice).check(
            "cuda"
        )
    forward, backward, *batch_sum = clusters
    assert (backward, batch_sum) == ((samples * forward, []) if samples != 9 else (forward, [1]))
    assert all("direct launch" in row.outcome for row in report.rows)


@pytest.mark.parametrize(("most", "schedule"), [(2, "cluster"), (1, "two_stage")])
def test_a_device_with_room_for_smaller_clusters(monkeypatch, most, schedule):
    clusters, attributes = [], driver.attributes
    monkeypatch.setattr(driver, "max_cluster", lambda *args: most)
    monkeypatch.setattr(
        driver, "attributes", lambda *args: clusters.append(args[0]) or attributes(*args)
    )
    assert outcomes()[0] == f"{schedule}, direct launch"
    assert max(clusters) == most


def test_a_mismatch_takes_tritons_launch_with_one_warning(monkeypatch):
    from normops._runtime import launcher

    types = launcher.parameter_types
    monkeypatch.setattr(launcher, "_functions", {})
    monkeypatch.setattr(launcher, "parameter_types", lambda *args: types(*args) + "P")
    with pytest.warns(UserWarning, match="uses Triton's launch") as caught:
        found = outcomes()
    assert sum("normops" in str(each.message) for each in caught) == 1
    assert found == ["two_stage, Triton's launch", "three_stage, Triton's launch"]
