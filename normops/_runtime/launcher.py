"""Compile a plan's launches, and launch them: directly on NVIDIA, through Triton elsewhere."""

import contextlib
import functools
import itertools
import logging
import re
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import PTXASError

from .. import _compat, _progress
from .._kernels.stages import cluster_probe, empty_kernel
from .._planner.launches import Launch
from .._planner.plan import Plan
from .._planner.problem import Hardware
from .._planner.tiling import ceil_div
from .._planner.tuning import WARP
from . import driver
from .compilation import compile_launch, filled, options, run_kernel
from .device import context_id, hardware_of, is_nvidia, launches_directly, made_current

log = logging.getLogger("normops")

# A parameter's type in PTX, as a character of `struct`.
PTX_TYPES = {"u32": "i", "s32": "i", "b32": "i", "u64": "q", "s64": "q", "b64": "q", "f64": "d"}
SHARED_PAGE = 1024  # Static shared memory takes at most this many bytes.

# Triton publishes a compiled kernel to other threads before it has loaded it.
_compiling = threading.Lock()
_functions: dict[tuple[str, int], int | None] = {}  # by hash and device; None on a mismatch


class NoDirectLaunch(Exception):
    """The plan must be made again, without clusters or shared memory of our own."""


def probe(gpu: bool) -> None:
    """Raise if Triton cannot compile and load a kernel for the current device."""
    with _compiling:
        _load_in_triton(empty_kernel.warmup(grid=(1,), **options(gpu)))


def _load_in_triton(kernel: Any) -> None:
    if kernel is not None:  # The interpreter compiles nothing.
        kernel.run  # noqa: B018


def _slots(launch: Launch) -> tuple[int, ...]:
    return tuple(pointer.slot for pointer in launch.pointers if pointer)


def compile_launches(launches: Sequence[Launch], device: torch.device) -> list[Any]:
    """Threads overlap the half of Triton's compiler that is not Python, and start at once."""

    def compile_one(launch: Launch) -> Any:
        with made_current(device):
            return compile_launch(launch, device.type == "cuda")

    with _compiling, _progress.waiting("compiling kernels"):
        if len(launches) < 2 or not is_nvidia(device):
            return list(map(compile_one, launches))
        with ThreadPoolExecutor(len(launches), "normops-compile") as pool:
            return list(pool.map(compile_one, launches))


def hardware_here(device: torch.device) -> Hardware:
    """Describe the part of the device that the current stream can use."""
    hardware = hardware_of(device)
    if hardware.cluster == 1:
        return hardware
    with _compiling, _in_context(device):
        return hardware.with_clusters(_max_cluster(device, context_id(device)))


@functools.cache
def _max_cluster(device: torch.device, context: int) -> int:
    """A MIG slice, a green context or a small chip has room for fewer programs than Hopper.

    The probe takes a whole multiprocessor's shared memory, so any other kernel fits where it does.
    """
    try:
        kernel = cluster_probe.warmup(grid=(1,), **options(gpu=True))
    except PTXASError as error:
        log.info("clusters are not in use, because ptxas is too old: %s", error)
        return 1
    shared = _most_shared_bytes(device)
    loaded = driver.load(kernel.asm["cubin"], kernel.metadata.name, shared, True, device.index)
    most = driver.max_cluster(driver.function_of(loaded), WARP * kernel.metadata.num_warps, shared)
    return max(min(most, hardware_of(device).cluster), 1)


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    with made_current(device):
        driver.ensure_context(device.index)
        with driver.in_context_of(_compat.current_raw_stream(device.index)):
            yield


def launcher_for(plan: Plan, device: torch.device) -> "DirectLauncher | OrdinaryLauncher":
    """Load every kernel before any runs, so that a failure leaves no buffer half updated."""
    kernels = compile_launches(plan.launches, device)
    with _compiling, made_current(device):
        if launches_directly(device):
            with _in_context(device):
                functions = [
                    _function(kernel, launch, parameter_types(plan, launch), device)
                    for kernel, launch in zip(kernels, plan.launches, strict=True)
                ]
            shared = max(map(shared_bytes, kernels, plan.launches), default=0)
            if None not in functions and shared <= _most_shared_bytes(device):
                return DirectLauncher(plan, kernels, functions, device.index)
        if any(launch.shared for launch in plan.launches):
            raise NoDirectLaunch
        for kernel in kernels:
            _load_in_triton(kernel)
        return OrdinaryLauncher(plan, device)


def _size_types(sizes: Sequence[int]) -> str:
    return "".join("i" if size < 2**31 else "q" for size in sizes)


def parameter_types(plan: Plan, launch: Launch) -> str:
    """List what a direct launch passes: pointers, scalars, sizes, and two unused buffers."""
    return "P" * len(_slots(launch)) + "d" * len(plan.scalars) + _size_types(launch.sizes) + "PP"


def mismatch(kernel: Any, types: str) -> str | None:
    """Return why the compiled kernel would not understand parameters of these types."""
    if "ptx" not in kernel.asm:
        return "Triton's cache keeps no PTX to check them against"
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", kernel.asm["ptx"], re.DOTALL)
    declared = "".join(
        "P" if pointer else PTX_TYPES.get(kind, "?")
        for kind, pointer in re.findall(r"\.param\s+\.(\w+)(\s+\.ptr)?", entry[1] if entry else "")
    )
    if declared != types:
        return f"it declares {declared}, where we would pass {types}"
    if kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
        return "it needs scratch from Triton"
    return None


def shared_bytes(kernel: Any, launch: Launch) -> int:
    """Triton's own shared memory comes first, up to a page after `shared.py`'s origin."""
    if not launch.shared:
        return kernel.metadata.shared
    return SHARED_PAGE * (1 + ceil_div(kernel.metadata.shared, SHARED_PAGE)) + launch.shared


def _most_shared_bytes(device: torch.device) -> int:
    return driver.device_attribute(driver.DEVICE_MAX_SHARED_BYTES, device.index) - SHARED_PAGE


def _function(kernel: Any, launch: Launch, types: str, device: torch.device) -> int | None:
    key = kernel.hash, device.index
    if key not in _functions:
        if reason := mismatch(kernel, types):
            _warn_of_mismatch(reason)
        most = _most_shared_bytes(device) if launch.shared else kernel.metadata.shared
        clusters = bool(launch.shared and launch.config.tile.partial_bytes)
        load = kernel.asm["cubin"], kernel.metadata.name, most, clusters
        _functions[key] = None if reason else driver.load(*load, device.index)
    return (loaded := _functions[key]) and driver.function_of(loaded)


def _warn_of_mismatch(reason: str) -> None:
    if None not in _functions.values():
        warnings.warn(
            f"normops cannot pass parameters to a kernel of Triton {triton.__version__} itself: "
            f"{reason}. It uses Triton's launch, which is slower and has no clusters.",
            stacklevel=1,
        )


class DirectLaunch(NamedTuple):
    function: int
    grid: int
    threads: int
    shared: int
    attributes: int  # the address of an array
    attribute_count: int
    pointers: tuple[int, ...]  # their slots
    tail: bytes  # the parameters after the pointers and scalars


@functools.cache
def _packer(pointers: int, scalars: int) -> Any:
    return struct.Struct(f"{pointers}P{scalars}d").pack


class DirectLauncher:
    description = "direct"

    def __init__(self, plan: Plan, kernels: list[Any], functions: list[Any], index: int) -> None:
        self.index, self.launches = index, list[DirectLaunch]()
        for launch, kernel, function in zip(plan.launches, kernels, functions, strict=True):
            threads, shared = WARP * kernel.metadata.num_warps, shared_bytes(kernel, launch)
            attributes = driver.attributes(launch.cluster, launch.config.launch.pdl)
            tail = struct.pack(f"{_size_types(launch.sizes)}PP", *launch.sizes, 0, 0)
            self.launches.append(
                DirectLaunch(
                    function, launch.grid, threads, shared, *attributes, _slots(launch), tail
                )
            )

    def __call__(self, values: Sequence[Any], scalars: Sequence[float]) -> None:
        """`values` is indexed by slots. The device must be the current one."""
        driver.ensure_context(self.index)
        stream, packed, head = _compat.current_raw_stream(self.index), None, b""
        for *launch, slots, tail in self.launches:
            if slots != packed:
                addresses = [Tensor.data_ptr(values[slot]) for slot in slots]  # type: ignore[attr-defined]
                packed, head = slots, _packer(len(addresses), len(scalars))(*addresses, *scalars)
            driver.launch(*launch, stream, head + tail)  # type: ignore[call-arg, arg-type]

    def as_data(self) -> dict[str, Any]:
        launches = [e._replace(tail=tuple(memoryview(e.tail).cast("q"))) for e in self.launches]  # type: ignore[arg-type]
        context = driver.primary_context(self.index)
        return {"context": context, "direct_launches": launches, "python_launches": ()}


class OrdinaryLauncher:
    description = "Triton's"

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.device = device
        self.launches = tuple(
            (_number(each.config, filled(each.pointers, itertools.repeat(True))), each.grid,
             tuple(each.sizes), _slots(each))
            for each in plan.launches
        )  # fmt: skip

    def __call__(self, values: Sequence[Any], scalars: Sequence[float]) -> None:
        with made_current(self.device):
            launch_ordinarily(self.launches, values, scalars)

    def as_data(self) -> dict[str, Any]:
        return {"context": 0, "direct_launches": (), "python_launches": self.launches}


# C++ holds no Python objects, so it knows a config and the pointers that are present by a number.
_numbered: list[tuple[Any, Any]] = []


@functools.cache
def _number(config: Any, present: Any) -> int:
    _numbered.append((config, present))
    return len(_numbered) - 1


def launch_ordinarily(launches: Any, values: Sequence[Any], scalars: Sequence[float]) -> None:
    with _compat.unobserved(), torch.no_grad():
        for number, grid, sizes, slots in launches:
            (config, present), tensors = _numbered[number], [values[slot] for slot in slots]
            # Triton calls methods that a subclass may have replaced.
            plain = [t if type(t) is Tensor else Tensor.as_subclass(t, Tensor) for t in tensors]
            run_kernel(config, grid, sizes, filled(present, plain), scalars, plain[0].is_cuda)
