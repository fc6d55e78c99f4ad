"""The interpreter accepts code that the compiler rejects, and says nothing about access widths."""

import pytest

from ..common import output_of


@pytest.mark.parametrize(("backend", "more"), [("cuda", {"cluster", "pipelined"}), ("hip", set())])
def test_every_stage_compiles(backend, more, tmp_path):
    stages = output_of(
        "-m",
        "tests.kernels.offline",
        backend,
        TRITON_INTERPRET=None,
        TRITON_STORE_BINARY_ONLY=None,
        TRITON_CACHE_DIR=str(tmp_path),
    )
    assert set(stages.split()) == {"single", "reduce", "merge", "apply", "batch_sum"} | more
