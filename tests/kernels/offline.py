"""Compile every schedule for a GPU that need not be here: `python -m tests.kernels.offline cuda`."""

import math
import re
import sys
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from normops._planner.plan import plan
from normops._planner.problem import Hardware
from normops._runtime import launcher
from tools.cases import Case
from tools.sweep import describe

TARGETS = {
    "cuda": (
        GPUTarget("cuda", 90, 32),
        Hardware(132, 60 * 2**20, nvidia=True, pdl=True, cluster=8),
    ),
    "hip": (GPUTarget("hip", "gfx942", 64), Hardware(304, 4 * 2**20)),
}
CASES = [
    Case("resident", "group", (2, 1280, 8, 8), torch.float16, 32),
    Case("uneven", "group", (2, 320, 8, 8), torch.bfloat16, 32, layout="last"),
    Case("ragged", "instance", (8, 512, 31999), torch.bfloat16),
    Case("short and ragged", "group", (64, 2048, 7, 7), torch.bfloat16, 32),
    Case("shared", "group", (2, 320, 64, 64), torch.float32, 32),
    Case("long", "group", (1, 128, 1024, 1024), torch.bfloat16, 32),
    Case("columns", "batch", (256, 512, 7, 7), torch.float32),
    Case("channels last", "batch", (32, 64, 56, 56), torch.float64, layout="last"),
]


def kernels(case, backward, hardware, activation="silu"):
    spec = describe(case, backward)
    planned = plan(spec._replace(norm=spec.norm._replace(activation=activation)), hardware, 16)
    for launch, kernel in zip(planned.launches, launcher.compile_plan(planned), strict=True):
        yield launch.config, kernel, launcher.parameter_types(planned, launch.sizes)


def check_parameters(kernel, types):
    """The direct launch suits this Triton, and would notice if it did not."""
    assert launcher.mismatch(kernel, types) is None
    for wrong in (types[:-1], types.replace("d", "q", 1), types.replace("i", "q", 1)):
        assert "declares" in launcher.mismatch(kernel, wrong)


def check_unknown_activation(hardware):
    for backward in (False, True):
        with pytest.raises(triton.CompilationError):
            list(kernels(CASES[0], backward, hardware, "swoosh"))


def has_only_plain_loops(ptx):
    """Whether every loop has one entry. ptxas 12.8 miscompiles barriers in kernels with others."""
    successors, label, falls = {"start": set()}, "start", True
    for line in ptx.splitlines():
        if found := re.match(r"(\$L__BB\w+):", line):
            successors[label] |= {found[1]} if falls else set()
            label, falls = found[1], True
            successors[label] = set()
        elif found := re.match(r"\s*(@\S+)?\s*(?:bra\S*\s+(\$L__BB\w+)|ret);", line):
            successors[label] |= {found[2]} - {None}
            falls = bool(found[1])
    # Such a graph collapses to its start as each block is folded into its only predecessor.
    while len(successors) > 1:
        for block in successors.keys() - {"start"}:
            sources = [
                source for source in successors.keys() - {block} if block in successors[source]
            ]
            if len(sources) <= 1:
                targets = successors.pop(block)
                for source in sources:
                    successors[source] = (successors[source] | targets) - {block}
                break
        else:
            return False
    return True


def check_ordering(stage, ptx):
    """Partials are stored, published, awaited and only then loaded, and never as read-only data."""
    assert not re.search(r"ld\.global\S*\.nc", ptx)
    steps = {
        "pipelined": [
            r"st\.global",
            r"bar(rier)?\.sync",
            r"(atom|red)\S*\.release",
            r"(atom|ld)\S*\.acquire",
            r"bar(rier)?\.sync",
            r"ld\.global\.cg",
        ],
        "cluster": [
            r"st\.global",
            r"cluster\.arrive\.release",
            r"cluster\.wait\.acquire",
            r"ld\.global",
        ],
    }
    for step in steps.get(stage, []):
        found = re.search(step, ptx)
        assert found, (stage, step)
        ptx = ptx[found.end() :]


def main(backend):
    target, hardware = TARGETS[backend]
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    check_unknown_activation(hardware)
    for case in CASES:
        for config, kernel, types in [
            *kernels(case, False, hardware),
            *kernels(case, True, hardware),
        ]:
            stage, direction = config.launch.stage, "bwd" if config.math.backward else "fwd"
            print(stage)
            assert kernel.name == f"normops_{case.op}_norm_{direction}_{stage}"
            if backend != "cuda":
                continue
            check_parameters(kernel, types)
            assert has_only_plain_loops(kernel.asm["ptx"]), config
            check_ordering(stage, kernel.asm["ptx"])
            if stage in ("merge", "batch_sum"):
                continue
            assert re.search(r"ld\.global\S*\.v(4\.b32|2\.b64)", kernel.asm["ptx"]), (
                f"narrow loads: {config}"
            )
            tile = config.tile.rows * config.tile.channels * config.tile.span
            for shape in re.findall(
                r"convert_layout %\S+ : tensor<([\dx]+)x\D", kernel.asm["ttgir"]
            ):
                assert math.prod(map(int, shape.split("x"))) < tile, (
                    f"a tile changes layout: {config}"
                )


if __name__ == "__main__":
    main(sys.argv[1])
