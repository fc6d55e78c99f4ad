"""Compile and launch stages. This is the only file that touches Triton's internals."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton

from .._kernels.arguments import Scalars, Tensors
from .._kernels.stages import normops_kernel
from .._planner.stages import Stage
from .device import is_nvidia

# The direct launch passes the arguments of Triton's generated C launcher, which change between
# releases. A version is listed once the test suite has passed with it on a GPU.
DIRECT = triton.__version__ in {"3.6.0"}

# Triton publishes a compiled kernel to other threads before it has loaded it.
_compiling = threading.Lock()

# The C launcher, the grid, and the arguments before the pointers and after the scalars.
Direct = tuple[Any, int, tuple[Any, ...], tuple[Any, ...]]


def run_stage(
    stage: Stage, tensors: Tensors, scalars: Scalars, warmup: bool = False, **options: Any
) -> Any:
    """Triton's ordinary launch. With `warmup` it only compiles."""
    if stage.config.pdl:
        options["launch_pdl"] = True
    return normops_kernel.run(
        tensors, *scalars, *stage.sizes, stage.config,
        grid=(stage.grid,), warmup=warmup, num_warps=stage.warps, **options,
    )  # fmt: skip


def _direct(kernel: Any, stage: Stage) -> Direct:
    # The kernel is compiled for lone programs. Where Triton would pass its `num_ctas` goes the size
    # of our cluster. No cooperative launch, no scratch of Triton's own and no launch hooks.
    shape = stage.warps, stage.cluster, kernel.metadata.shared
    head = kernel.function, False, stage.config.pdl, None, None, shape, None, None, None
    return kernel.run.launch, stage.grid // stage.cluster, head, (*stage.sizes, None)


class Launcher:
    """Launches fixed stages on tensors of fixed types and alignment."""

    def __init__(self, stages: Sequence[Stage], device: torch.device, arrange: Any) -> None:
        """`arrange` picks the fields of `Tensors` from the list that a call is given."""
        self.stages, self.device, self.index, self.arrange = stages, device, device.index, arrange
        # Triton is making fused multiply-adds opt-in. Other backends reject unknown options.
        self.options = {"enable_fp_fusion": True} if device.type == "cuda" else {}
        self.compiled = False
        self.direct: list[Direct] = []

    def __call__(self, tensors: list[Any], scalars: Scalars) -> None:
        """A CUDA device must be the current one."""
        if not self.compiled:
            self._compile(Tensors(*self.arrange(tensors)), scalars)
        if self.direct:
            stream = torch._C._cuda_getCurrentRawStream(self.index)
            pointers = self.arrange([None if t is None else t.data_ptr() for t in tensors])
            for launch, grid, head, tail in self.direct:
                launch(grid, 1, 1, stream, *head, pointers, *scalars, *tail)
        else:
            with self._on_device():
                for stage in self.stages:
                    run_stage(stage, Tensors(*self.arrange(tensors)), scalars, **self.options)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        if self.device.type in ("cpu", "cuda"):  # `Call` has made a CUDA device current
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self.index)

    def _compile(self, tensors: Tensors, scalars: Scalars) -> None:
        """Load every stage before any runs, so that a failure leaves no buffer half updated."""
        with _compiling, self._on_device():
            kernels = [
                run_stage(stage, tensors, scalars, True, **self.options) for stage in self.stages
            ]
            for kernel in filter(None, kernels):  # the interpreter compiles nothing
                kernel._init_handles()
        if is_nvidia(self.device) and DIRECT:
            self.direct = list(map(_direct, kernels, self.stages))
        self.compiled = True
