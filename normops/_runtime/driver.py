"""The few calls into NVIDIA's driver that load and launch a kernel. `executor.cpp` has the same
launch: a config, and one buffer with all the parameters.
"""

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

# These constants are from cuda.h.
DEVICE_MAX_SHARED_BYTES, DEVICE_CLUSTER_LAUNCH = 97, 120
FUNCTION_MAX_DYNAMIC_SHARED_BYTES, FUNCTION_NON_PORTABLE_CLUSTERS = 8, 14
LAUNCH_CLUSTER_DIMENSION, LAUNCH_CLUSTER_SCHEDULING, LAUNCH_PROGRAMMATIC_SERIALIZATION = 4, 5, 6
CLUSTER_SCHEDULING_SPREAD = 1
PARAMETER_BUFFER, PARAMETER_BUFFER_SIZE = 1, 2
DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel must ask for more.

_ATTRIBUTE = struct.Struct("i4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7I2PI4x")  # CUlaunchConfig
_Extra: Any = c_char_p * 5
_binaries: list[bytes] = []  # The driver may read one again, when another context first needs it.


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def is_available() -> bool:
    """Windows has no library of this name. Triton's own launch serves there."""
    try:
        return bool(_library())
    except OSError:
        return False


def _call(name: str, *args: Any) -> None:
    if code := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(code, byref(message))
        raise RuntimeError(f"normops: CUDA error in {name}: {(message.value or b'').decode()}")


def _query(name: str, kind: Any, *args: Any, last: bool = False) -> Any:
    """Call a function that gives its result through its first parameter, or through its last."""
    result = kind()
    _call(name, *((*args, byref(result)) if last else (byref(result), *args)))
    return result.value


def device_attribute(attribute: int, index: int) -> int:
    return _query("cuDeviceGetAttribute", c_int, attribute, _query("cuDeviceGet", c_int, index))


@functools.cache
def primary_context(index: int) -> int:
    return _query("cuDevicePrimaryCtxRetain", c_void_p, _query("cuDeviceGet", c_int, index))


def ensure_context(index: int) -> None:
    """A thread has no context until it calls the CUDA runtime, which cached memory never does."""
    if not _query("cuCtxGetCurrent", c_void_p):
        _call("cuCtxSetCurrent", c_void_p(primary_context(index)))


def context_of(stream: int) -> int | None:
    """Return the context that runs the stream's kernels, which need not be the current one."""
    context = c_void_p()
    _library().cuStreamGetCtx(c_void_p(stream), byref(context))
    return context.value


def context_id(stream: int) -> int:
    """Identify that context, or return 0 if there is none. A new one may reuse an old address."""
    context = context_of(stream)
    return _query("cuCtxGetId", c_uint64, c_void_p(context), last=True) if context else 0


@contextlib.contextmanager
def in_context_of(stream: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", c_void_p(context_of(stream)))
    try:
        yield
    finally:
        _query("cuCtxPopCurrent_v2", c_void_p)


def load(binary: bytes, name: str, shared: int, clusters: bool, index: int) -> int:
    """Return a kernel that any context can run. It is never unloaded: a CUDA graph may hold it."""
    _binaries.append(binary)
    library = _query("cuLibraryLoadData", c_void_p, binary, None, None, 0, None, None, 0)
    kernel = c_void_p(_query("cuLibraryGetKernel", c_void_p, c_void_p(library), name.encode()))
    device = _query("cuDeviceGet", c_int, index)
    if shared > DEFAULT_SHARED_BYTES:
        _call("cuKernelSetAttribute", FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared, kernel, device)
    if clusters:  # This allows more than eight blocks in one.
        _call("cuKernelSetAttribute", FUNCTION_NON_PORTABLE_CLUSTERS, 1, kernel, device)
    return kernel.value or 0


def function_of(kernel: int) -> int:
    """Load the kernel into the current context."""
    return _query("cuKernelGetFunction", c_void_p, c_void_p(kernel))


@functools.cache
def _attributes(cluster: int, pdl: bool) -> tuple[Any, int]:
    rows = [(LAUNCH_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * pdl
    if cluster > 1:
        rows.append((LAUNCH_CLUSTER_DIMENSION, cluster, 1, 1))
        rows.append((LAUNCH_CLUSTER_SCHEDULING, CLUSTER_SCHEDULING_SPREAD, 0, 0))
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(*row) for row in rows)), len(rows)


def attributes(cluster: int = 1, pdl: bool = False) -> tuple[int, int]:
    """Return the address and the length of an array that lives as long as the process."""
    array, count = _attributes(cluster, pdl)
    return ctypes.addressof(array), count


def max_cluster(function: int, threads: int, shared: int) -> int:
    """Return how many of the function's blocks the current context can run as one cluster."""
    config = _CONFIG.pack(1, 1, 1, threads, 1, 1, shared, 0, *attributes())
    return _query("cuOccupancyMaxPotentialClusterSize", c_int, c_void_p(function), config)


def launch(
    function: int, grid: int, threads: int, shared: int, attributes: int, attribute_count: int,
    stream: int, parameters: bytes,
) -> None:  # fmt: skip
    config = _CONFIG.pack(grid, 1, 1, threads, 1, 1, shared, stream, attributes, attribute_count)
    size = len(parameters).to_bytes(8, sys.byteorder)
    extra = _Extra(PARAMETER_BUFFER, parameters, PARAMETER_BUFFER_SIZE, size)
    _call("cuLaunchKernelEx", config, c_void_p(function), None, extra)
