"""The interpreter accepts code that the compiler rejects, and says nothing about access widths."""

import pytest

from ..common import NATIVE, output_of


@pytest.mark.skipif(not NATIVE, reason="no executor takes part, so one run is enough")
@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_every_stage_compiles(chip, tmp_path):
    stages = output_of(
        "-m",
        "tests.kernels.offline",
        chip,
        TRITON_INTERPRET=None,
        TRITON_STORE_BINARY_ONLY=None,
        TRITON_CACHE_DIR=str(tmp_path),
    )
    portable = {"single", "short_sets", "reduce", "merge", "apply", "batch_sum", "gather"}
    assert set(stages.split()) == portable | (
        {"cluster", "team", "clear", "pipelined"} if chip == "sm_90" else set()
    )
