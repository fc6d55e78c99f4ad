"""What users stored still opens. Each file in `data/` is from the release that it names."""

import pytest
import torch
from torch.export.passes import move_to_device_pass

import normops
from tools import reference
from tools.trial import assert_accurate

from .common import DEVICE, ROOT, enabled, output_of, randn, usage

DATA = ROOT / "tests" / "data"
STORED = torch.load(DATA / "results-0.1.2.pt")


def exported():
    program = torch.export.load(DATA / "exported-0.1.2.pt2")
    return move_to_device_pass(program, randn(1).device)


def test_pickled_module():
    module = torch.load(DATA / "group_norm-0.1.2.pt", weights_only=False).to(DEVICE)
    with enabled():
        torch.testing.assert_close(module(STORED["x"].to(DEVICE)).cpu(), STORED["module"])
    assert type(module) is normops.nn.GroupNorm
    assert (module.eps, module.activation, module.negative_slope) == (0.1, "silu", 0.01)
    assert usage() == {"group": (1, 0, {})}


def test_exported_program():
    module = exported().module()
    y = module(STORED["x"].to(DEVICE))
    y.sum().backward()
    torch.testing.assert_close(y.cpu(), STORED["exported"])
    buffers = {name: module.state_dict()[name].cpu() for name in STORED["buffers"]}
    torch.testing.assert_close(buffers, STORED["buffers"])
    assert usage() == {"group": (1, 1, {}), "batch": (2, 2, {}), "instance": (1, 1, {})}


def test_exported_program_decomposes_to_stock_ops():
    """Which is what AOTInductor compiles."""
    program = exported().run_decompositions()
    assert "normops" not in program.graph_module.code
    torch.testing.assert_close(program.module()(STORED["x"].to(DEVICE)).cpu(), STORED["exported"])


def test_exported_program_where_triton_cannot_work():
    script = (
        f"import torch, normops; stored = torch.load('{DATA}/results-0.1.2.pt'); "
        f"y = torch.export.load('{DATA}/exported-0.1.2.pt2').module()(stored['x']); "
        "torch.testing.assert_close(y, stored['exported']); print(normops.stats()['group_norm'])"
    )
    assert "{'triton': 1}" in output_of("-c", script, TRITON_INTERPRET=None)


def test_schemas():
    assert str(torch.ops.normops.norm.default._schema) == (
        "normops::norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? running_mean, "
        "Tensor? running_var, str op, SymInt groups, str? activation, float eps, float negative_slope, "
        "bool tracks, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_op_called_by_hand(dtype):
    x, weight = randn(2, 4, 6, dtype=dtype), randn(4)
    args = x, weight, None, None, None, None, "group_norm", 2, "silu", 1e-5, 0.0, False, dtype
    y, mean, rstd, *terms = torch.ops.normops.norm(*args)
    exact = reference.activate(reference.norm("group", x, 2, weight), "silu")
    assert_accurate("y", y, exact, exact)
    assert mean.shape == ((2, 2, 2) if dtype == torch.float32 else (2, 2))
    assert [t.shape for t in (rstd, *terms)] == [(2, 2), (0,), (0,)]
    assert usage() == {"group": (1, 0, {})}
    torch.library.opcheck(torch.ops.normops.norm.default, args)


def test_what_0_2_stored():
    stored = torch.load(DATA / "group_norm-0.2.0.pt", weights_only=False)
    module, x = stored["module"].to(DEVICE), stored["x"].to(DEVICE)
    program = move_to_device_pass(torch.export.load(DATA / "exported-0.2.0.pt2"), x.device)
    with enabled(ops=[]):
        for function in (module, program.module()):
            torch.testing.assert_close(function(x).cpu(), stored["y"])
    assert (module.activation, module.negative_slope) == ("leaky_relu", 0.3)
    assert usage() == {"group": (1, 0, {})}
