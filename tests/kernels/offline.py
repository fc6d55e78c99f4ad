"""Compile every schedule for a GPU that need not be here: `python -m tests.kernels.offline sm_90`.

Files of benchmark cases may follow the chip's name, in place of the cases here.
"""

import math
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from normops._planner import layout
from normops._planner.plan import plan
from normops._planner.signs import signs_for
from normops._planner.spec import Derivative
from normops._runtime import launcher
from tools.cases import Case, read

from ..chips import CHIPS
from ..planner.test_gather import FIRST, LAST, planned

CASES = [
    Case("registers", "group", (2, 1280, 8, 8), torch.float16, 32),
    Case("uneven", "group", (2, 160, 8, 8), torch.bfloat16, 32, layout="last"),
    Case("narrowed", "group", (1, 640, 32, 32), torch.bfloat16, 32, layout="last"),
    Case("ragged", "instance", (8, 512, 31999), torch.bfloat16),
    Case("short and ragged", "group", (64, 2048, 7, 7), torch.bfloat16, 32),
    Case("shared", "group", (2, 320, 64, 64), torch.float32, 32),
    Case("long", "group", (1, 128, 1024, 1024), torch.bfloat16, 32),
    Case("too long for a team", "group", (1, 32, 128, 128, 128), torch.float16, 8),
    Case("columns", "batch", (256, 512, 7, 7), torch.float32),
    Case("channels last", "batch", (32, 64, 56, 56), torch.float64, layout="last"),
    Case("shared last", "group", (4, 512, 64, 64), torch.bfloat16, 32, layout="last"),
    Case("few channels", "batch", (32, 256, 14, 14), torch.float16, layout="last"),
    Case("joined rows", "batch", (32, 18, 64, 64), torch.float16, layout="last"),
    Case("many samples", "group", (4096, 160), torch.float16, 1),
    Case("positions", "channel", (2, 96, 64, 64), torch.bfloat16),
    Case("looped positions", "rms", (2, 192, 64, 64), torch.bfloat16),
    Case("small batch", "group", (2, 640, 16, 32), torch.float16, 32),
    Case("positions last", "rms", (2, 96, 64, 64), torch.bfloat16, layout="last"),
    Case("the most shared memory", "rms", (2, 256, 64, 64), torch.float32),
]


def with_form(spec, form):
    """`form` is an activation, "prelu" with a shift, "total" with a scale, "bit mask" or "mask"."""
    x, vector, inputs, outputs = spec.inputs.x, spec.inputs.weight, {}, {}
    if form == "prelu":
        form, outputs = "leaky_relu", {"dprelu": spec.outputs.dweight}
        shift = layout.dense([1, x.shape[1], *[1] * len(x.shape[2:])], vector.dtype)
        inputs = {"shift": shift._replace(slot=0), "prelu": vector}
        if spec.direction == "forward":
            outputs = {"shift_copy": shift, "bias_copy": vector}
            copies = ("shift_copy", "shift"), ("bias_copy", "bias")
            spec = spec._replace(derivatives=[Derivative(None, "out", (), (), (), (), copies)])
    elif form == "total":
        shift = layout.dense([1, x.shape[1], *[1] * len(x.shape[2:])], vector.dtype)._replace(
            slot=0
        )
        form, inputs, outputs = "silu", {"scale": x}, {"dscale": x}
        if spec.direction == "forward":
            inputs, outputs = inputs | {"skip": x, "sum_shift": shift}, {"total": x}
    elif form == "mask":
        mask = layout.dense([x.shape[0], 1, *x.shape[2:]], "bool")._replace(slot=0)
        form, inputs, spec = "silu", {"mask": mask}, spec._replace(statistics="packed")
    elif form == "bit mask":
        form, mask = "relu", signs_for(spec.norm, x)
        inputs, outputs = {"residual": x}, {"signs": mask}
        if spec.direction == "backward":
            inputs, outputs = {"signs": mask._replace(slot=0)}, {"dresidual": x}
    return spec._replace(
        norm=spec.norm._replace(activation=form),
        inputs=spec.inputs._replace(**inputs),
        outputs=spec.outputs._replace(**outputs),
    )


def kernels(case, backward, hardware, form="silu"):
    spec = with_form(case.spec(backward), form)
    made = plan(spec, hardware, 16)
    for launch, kernel in zip(
        made.launches, map(launcher.compile_launch, made.launches), strict=True
    ):
        yield launch, kernel, launcher.parameter_types(made, launch)


def check_gathers(hardware):
    """Transposing, padding and normalizing must each keep 16-byte accesses."""
    norm, silu = ("normalize_channels", "centred", 1e-6), ("activate", "silu", 0.0)
    for source, target, calls in [
        (LAST, LAST, [norm, silu, ("pad", [1] * 6, "reflect"), ("cast", "float16")]),
        (FIRST, LAST, [("pad", [0, 0, 0, 0, 2, 0], "replicate"), ("sigmoid",)]),
        (LAST, FIRST, [norm]),
    ]:
        made = planned((2, 96, 4, 64, 64), source, target, *calls, hardware=hardware)
        for launch, kernel in zip(
            made.launches, map(launcher.compile_launch, made.launches), strict=True
        ):
            print(launch.config.launch.stage)
            if hardware.nvidia:
                assert launcher.mismatch(kernel, launcher.parameter_types(made, launch)) is None
                accesses = re.findall(r"\b(?:ld|st)\.global\S*", kernel.asm["ptx"])
                assert {".v4." in each for each in accesses} == {True}, accesses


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


def check_ordering(config, ptx):
    """Partials are stored, published, awaited and only then loaded, and never as read-only data."""
    assert not re.search(r"ld\.global\S*\.nc", ptx)
    if config.launch.pdl:  # Only the wait makes what earlier kernels wrote visible.
        assert re.search(r"griddepcontrol\.wait|ld\.global|cp\.async|atom\.", ptx)[0].endswith(
            "wait"
        )
    steps = {
        "pipelined": [
            r"st\.global",
            r"bar(rier)?\.sync",
            r"(atom|red)\S*\.release",
            r"(atom|ld)\S*\.acquire",
            r"bar(rier)?\.sync",
            r"ld\.global\.cg",
        ],
        "team": [
            r"st\.global",
            r"bar(rier)?\.sync",
            r"(atom|red)\S*\.release",
            r"(atom|ld)\S*\.acquire",
        ],
        "cluster": [
            r"st\.shared\.v4\.f32",
            r"fence\.release",
            r"cluster\.arrive",
            r"cluster\.wait\.acquire",
            r"ld\.shared::cluster",
            r"cluster\.arrive",
            r"cluster\.wait",
        ],
    }
    wanted = steps.get(config.launch.stage, [])
    if config.tile.spans_batch:  # its terms then make the same round
        wanted = [r"st\.shared\.f32", *wanted[:-2], *steps["cluster"][1:]]
    for step in wanted:
        found = re.search(step, ptx)
        assert found, (config, step)
        ptx = ptx[found.end() :]


def check_top(ptx, shared):
    """No other instruction writes a register that has the top of shared memory."""
    tops = re.findall(r"add\.u32 (%r\d+), start, size;", ptx)
    assert bool(tops) == bool(shared)
    for top in tops:
        assert not re.search(rf"^\s+\w\S*\s+{top},", ptx, re.MULTILINE), top


def check_accesses(config, kernel, itemsize, masked):
    """Tiles move 16 bytes at a time, or 8 where the plan says so, and never between threads."""
    tile, wide = config.tile, r"ld\.global\S*\.v(4\.b32|2\.b64)|cp\.async\.cg"
    if tile.channel_rows or tile.vector * itemsize == 8:
        wide += r"|ld\.global\S*\.v2\.b32|cp\.async\S* .*, 0x8,"
    assert re.search(wide, kernel.asm["ptx"]), f"narrow: {config}"
    across = tile.samples * tile.groups if config.launch.stage == "short_sets" else tile.channels
    ttgir = kernel.asm["ttgir"]
    if masked:  # Its conversions only respell a layout, and a real one would need the memory.
        assert kernel.metadata.shared < tile.rows * across * tile.span, config
        return
    if tile.channel_rows and tile.resident:  # its result goes between two spellings of one layout
        ttgir = re.sub(r"convert_layout .* #linear\d*> -> \S+ #blocked\d*>", "", ttgir)
    for shape in re.findall(r"convert_layout %\S+ : tensor<([\dx]+)x\D", ttgir):
        values = math.prod(map(int, shape.split("x")))
        assert values < tile.rows * across * tile.span, f"a tile changes layout: {config}"


def main(name, *files):
    hardware = CHIPS[name]
    target = GPUTarget("cuda", int(name[3:]), 32) if hardware.nvidia else GPUTarget("hip", name, 64)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    warnings.simplefilter("error", UserWarning)  # as a user's program may
    with mock.patch.object(launcher, "_load_in_triton"):
        launcher.probe(gpu=True)
    check_unknown_activation(hardware)
    check_gathers(hardware)
    if hardware.cluster > 1:
        assert (
            "sync_restrict"
            in launcher.cluster_probe.warmup(grid=(1,), enable_fp_fusion=True).asm["ptx"]
        )
    cases = [(case, "silu") for case in read(map(Path, files)) or CASES]
    cases += [(CASES[number], "mask") for number in (3, 11)]
    for case, form in [
        *cases,
        (CASES[6], None),
        (CASES[0], "prelu"),
        (CASES[0], "bit mask"),
        (CASES[10], "total"),
    ]:
        for launch, kernel, types in [
            *kernels(case, False, hardware, form),
            *kernels(case, True, hardware, form),
        ]:
            config = launch.config
            stage, direction = config.launch.stage, "bwd" if config.math.backward else "fwd"
            print(stage)
            assert kernel.name in (f"normops_{case.norm.name}_{direction}_{stage}", "normops_clear")
            assert launcher.shared_bytes(kernel, launch) < hardware.shared_bytes, config
            threads = kernel.metadata.num_warps * hardware.lanes
            assert threads <= 512, config
            if hardware.nvidia:
                check_parameters(kernel, types)
                assert has_only_plain_loops(kernel.asm["ptx"]), config
                check_ordering(config, kernel.asm["ptx"])
                check_top(kernel.asm["ptx"], launch.shared)
                if not files and stage not in ("clear", "merge", "batch_sum"):
                    check_accesses(config, kernel, case.dtype.itemsize, form == "mask")


if __name__ == "__main__":
    main(*sys.argv[1:])
