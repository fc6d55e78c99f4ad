"""Hand a launch to Triton. This imports no torch, so that a compiling helper starts fast."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton

from .._kernels.arguments import Config, kernel_name
from .._kernels.gather import gather_kernel
from .._kernels.stages import normops_kernel
from .._planner.launches import Launch
from .._planner.spec import ITEMSIZE
from .._planner.tuning import VECTOR_BYTES

log = logging.getLogger("normops")

_compiled: set[str] = set()


class _MockTensor:
    """This has all that Triton's compiler reads of a tensor."""

    def __init__(self, like: Any) -> None:
        self.dtype, itemsize = like.dtype, ITEMSIZE.get(like.dtype, 4)
        self.data_ptr = lambda: VECTOR_BYTES if like.aligned else 1
        self.ptr_range = lambda: math.prod(like.shape) * itemsize


def options(gpu: bool) -> dict[str, bool]:
    """Triton is making fused multiply-adds opt-in, and warns until told. Other backends reject
    unknown options.
    """
    return {"enable_fp_fusion": True} if gpu else {}


def run_kernel(
    config: Any,
    grid: int,
    sizes: Sequence[int],
    tensors: Any,
    scalars: Sequence[float],
    gpu: bool,
    warmup: bool = False,
) -> Any:
    """Launch the kernel through Triton. With `warmup`, only compile it."""
    wishes = {"launch_pdl": config.launch.pdl, "maxnreg": config.launch.registers}
    is_norm = isinstance(config, Config)
    return (normops_kernel if is_norm else gather_kernel).run(
        tensors, *((*scalars, *sizes) if is_norm else [tuple(sizes)]), config,
        grid=(grid,), warmup=warmup, num_warps=config.launch.warps, **options(gpu),
        **{name: wish for name, wish in wishes.items() if wish},
    )  # fmt: skip


def filled(pointers: Any, tensors: Iterable[Any]) -> Any:
    """Put the tensors in the places of a launch's pointers that are present."""
    tensors = iter(tensors)
    items = tuple(next(tensors) if present else None for present in pointers)
    return items if type(pointers) is tuple else type(pointers)(*items)


def compile_launch(launch: Launch, gpu: bool = True) -> Any:
    """The interpreter compiles nothing, and this then returns None."""
    config, start = launch.config, time.perf_counter()
    pointers = filled(launch.pointers, map(_MockTensor, filter(None, launch.pointers)))
    kernel = run_kernel(config, launch.grid, launch.sizes, pointers, [0.0] * 4, gpu, True)
    if kernel is not None and kernel.hash not in _compiled:
        _compiled.add(kernel.hash)
        log.info("compiled %s in %.2f s", kernel_name(config), time.perf_counter() - start)
    return kernel


class _Driver(NamedTuple):
    """This has all that Triton's compiler asks of a driver, and it never opens a GPU."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def fill_cache(target: Any, launches: Sequence[Launch]) -> None:
    """A helper process runs this. Its kernels reach the parent through Triton's cache on disk."""
    triton.runtime.driver.set_active(_Driver(target))
    for launch in launches:
        compile_launch(launch)
