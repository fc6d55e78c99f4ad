"""The few calls into NVIDIA's driver that load and launch a kernel. `executor.cpp` has the same
launch: a config, and one buffer with all the parameters.
"""

import ctypes
import functools
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

# From cuda.h.
DEVICE_MAX_SHARED_BYTES, DEVICE_CLUSTER_LAUNCH = 97, 120
FUNCTION_MAX_DYNAMIC_SHARED_BYTES, FUNCTION_NON_PORTABLE_CLUSTERS = 8, 14
LAUNCH_CLUSTER_DIMENSION, LAUNCH_CLUSTER_SCHEDULING, LAUNCH_PROGRAMMATIC_SERIALIZATION = 4, 5, 6
CLUSTER_SCHEDULING_SPREAD = 1
PARAMETER_BUFFER, PARAMETER_BUFFER_SIZE = 1, 2
DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel must ask for more

_ATTRIBUTE = struct.Struct("i4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7I2PI4x")  # CUlaunchConfig
_Extra: Any = c_char_p * 5


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if code := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(code, byref(message))
        raise RuntimeError(f"normops: CUDA error in {name}: {(message.value or b'').decode()}")


def _query(name: str, kind: Any, *args: Any) -> Any:
    """For the calls that give their result through the first parameter."""
    result = kind()
    _call(name, byref(result), *args)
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


def load(binary: bytes, name: str, shared: int, clusters: bool) -> int:
    """The function, in the current context. It is never unloaded: a CUDA graph may hold it."""
    module = c_void_p(_query("cuModuleLoadData", c_void_p, binary))
    function = _query("cuModuleGetFunction", c_void_p, module, name.encode())
    if shared > DEFAULT_SHARED_BYTES:
        _call("cuFuncSetAttribute", c_void_p(function), FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared)
    if clusters:  # and for more than eight blocks in one
        _call("cuFuncSetAttribute", c_void_p(function), FUNCTION_NON_PORTABLE_CLUSTERS, 1)
    return function


@functools.cache
def _attributes(cluster: int, pdl: bool) -> tuple[Any, int]:
    rows = [(LAUNCH_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * pdl
    if cluster > 1:
        rows.append((LAUNCH_CLUSTER_DIMENSION, cluster, 1, 1))
        rows.append((LAUNCH_CLUSTER_SCHEDULING, CLUSTER_SCHEDULING_SPREAD, 0, 0))
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(*row) for row in rows)), len(rows)


def attributes(cluster: int = 1, pdl: bool = False) -> tuple[int, int]:
    """The address and the length of an array that lives as long as the process."""
    array, count = _attributes(cluster, pdl)
    return ctypes.addressof(array), count


def max_cluster(function: int, threads: int, shared: int) -> int:
    """How many of its blocks this device can run together. A MIG slice may have room for few."""
    config = _CONFIG.pack(1, 1, 1, threads, 1, 1, shared, 0, *attributes())
    return _query("cuOccupancyMaxPotentialClusterSize", c_int, c_void_p(function), config)


def launch(
    function: int,
    grid: int,
    threads: int,
    shared: int,
    attributes: tuple[int, int],
    stream: int,
    parameters: bytes,
) -> None:
    config = _CONFIG.pack(grid, 1, 1, threads, 1, 1, shared, stream, *attributes)
    size = len(parameters).to_bytes(8, sys.byteorder)
    extra = _Extra(PARAMETER_BUFFER, parameters, PARAMETER_BUFFER_SIZE, size)
    _call("cuLaunchKernelEx", config, c_void_p(function), None, extra)
