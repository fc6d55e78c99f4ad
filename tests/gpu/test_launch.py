"""The direct launch, and what happens where the device or Triton cannot do what a plan wants."""

import types

import pytest
import torch
import torch.nn.functional as F

import normops
from normops._planner.choice import Choice
from normops._planner.tuning import Tile
from normops._runtime import cache, device, driver
from tools import reference
from tools.trial import Trial, assert_accurate

from ..common import enabled, needs_gpu, randn, usage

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
    tile, name = Tile(warps, 4, 64), "cluster" if programs > 1 else "single"
    choice = Choice(name, tile, prefetch=24 // warps, cluster=programs, resident=True)
    Trial(
        "batch", (8 * programs, 64, 12, side), None, torch.bfloat16, layout, route="functional",
        activation="relu", residual=layout, choice=choice,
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
    name = "cluster" if programs > 1 else "single"
    choice = Choice(name, Tile(2, 1, 32), 1, cluster=programs, spans_batch=samples * programs <= 16)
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
    monkeypatch.setattr("normops._runtime.launcher._max_cluster", lambda *args: most)
    monkeypatch.setattr(
        driver, "attributes", lambda *args: clusters.append(args[0]) or attributes(*args)
    )
    assert outcomes()[0] == f"{schedule}, direct launch"
    assert max(clusters) == most


@pytest.mark.parametrize("multiprocessors", [16, 8])
def test_a_green_context_gets_clusters_that_fit_it(multiprocessors):
    """The default stream's plan has clusters of 16, and is cached before."""
    x = randn(2, 128, 256, 256, dtype=torch.bfloat16)
    green = torch.cuda.GreenContext.create(num_sms=multiprocessors, device_id=0)
    with enabled():
        results = [F.group_norm(x, 32)]
        torch.cuda.synchronize()
        with torch.cuda.stream(green.Stream()):
            results.append(F.group_norm(x, 32))
            torch.cuda.current_stream().synchronize()
    exact = reference.norm("group", x.double(), 32)
    for y in results:
        assert_accurate("y", y, exact, exact)
    assert usage() == {"group": (2, 0, {})}


def test_another_context_runs_the_same_kernels():
    """A second context needs memory of its own, so this only loads a kernel there."""
    from cuda.bindings import driver as cuda

    from normops._runtime import launcher

    outcomes()
    kernel = next(filter(None, launcher._functions.values()))
    primary = driver.function_of(kernel), driver.context_id(0)
    _, context = cuda.cuCtxCreate(*[None] * (torch.version.cuda >= "13"), 0, 0)
    try:
        other = driver.function_of(kernel), driver.context_id(0)
    finally:
        cuda.cuCtxDestroy(context)
    assert all(0 != a != b for a, b in zip(other, primary, strict=True))


def test_an_old_ptxas_leaves_clusters_out(monkeypatch):
    from normops._runtime import launcher

    def reject(**_):
        raise launcher.PTXASError("Feature '.sync_restrict' requires PTX ISA .version 8.6")

    monkeypatch.setattr(launcher, "cluster_probe", types.SimpleNamespace(warmup=reject))
    monkeypatch.setattr(launcher, "_max_cluster", launcher._max_cluster.__wrapped__)
    assert outcomes() == ["two_stage, direct launch", "three_stage, direct launch"]


def test_without_the_drivers_library_triton_launches(monkeypatch):
    monkeypatch.setattr(driver, "is_available", lambda: False)
    monkeypatch.setattr(driver, "_library", None)
    monkeypatch.setattr("normops._runtime.launcher.hardware_of", device.hardware_of.__wrapped__)
    assert outcomes() == ["two_stage, Triton's launch", "three_stage, Triton's launch"]


def test_a_mismatch_takes_tritons_launch_with_one_warning(monkeypatch):
    from normops._runtime import launcher

    declared = launcher.parameter_types
    monkeypatch.setattr(launcher, "_functions", {})
    monkeypatch.setattr(launcher, "parameter_types", lambda *args: declared(*args) + "P")
    with pytest.warns(UserWarning, match="uses Triton's launch") as caught:
        found = outcomes()
    assert sum("normops" in str(each.message) for each in caught) == 1
    assert found == ["two_stage, Triton's launch", "three_stage, Triton's launch"]
