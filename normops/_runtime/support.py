"""Find out whether Triton can work here, before normops takes a call."""

import functools
import importlib
import importlib.util
import inspect
import os
import shutil
import tempfile
import warnings

import torch

from .. import _compat
from .device import is_interpreted, is_nvidia, made_current

OLDEST_NVIDIA = (7, 0)  # for older GPUs, Triton's compiler aborts the process

warned = ""  # the reason that was given


def vetoed() -> bool:
    return os.environ.get("NORMOPS_DISABLE") == "1"


def warn_once(reason: str, stacklevel: int = 1) -> None:
    global warned
    if not warned:
        warned = reason
        message = f"normops is leaving PyTorch's own norms in place: {reason}"
        warnings.warn(message, stacklevel=stacklevel + 1)


def host_obstacle(device_type: str) -> str | None:
    """Return why Triton cannot work and what would help, as far as that shows without a device."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. Install a GPU build of torch, which brings it."
    # The count comes from NVML. `is_available` starts CUDA, which a forked child then cannot use.
    if device_type == "cuda" and not (torch.cuda.device_count() or torch.cuda.is_available()):
        return "no GPU is available. Check the driver, and that torch is a GPU build."
    return _triton_obstacle(device_type, is_interpreted())


@functools.cache  # A scope may be entered on every step.
def _triton_obstacle(device_type: str, interpreted: bool) -> str | None:
    try:
        inspect.getsource(importlib.import_module("normops._kernels.stages"))
    except Exception as error:
        return (
            f"Triton cannot load the kernels ({_brief(error)}). It needs their .py files at run "
            "time, and must be the release that came with torch."
        )
    if interpreted:
        return None
    if device_type == "cpu":
        return "on the CPU the kernels need Triton's interpreter. Set TRITON_INTERPRET=1."
    knobs = importlib.import_module("triton").knobs
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if device_type == "cuda" and not (knobs.build.impl or any(map(shutil.which, compilers))):
        return "Triton needs a C compiler. Install gcc, or set CC to one."
    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError as error:
        return f"Triton cannot write its cache ({error}). Set TRITON_CACHE_DIR to where it can."
    return None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot run on this device, if they cannot."""
    with _compat.unobserved():
        return host_obstacle(device.type) or _device_obstacle(device)


def _device_obstacle(device: torch.device) -> str | None:
    """Try a kernel that does nothing, so that a real kernel's failure is never excused."""
    if is_interpreted():
        return None
    if is_nvidia(device) and torch.cuda.get_device_capability(device) < OLDEST_NVIDIA:
        return "Triton has no code for this GPU. It needs Volta or newer."
    try:
        with made_current(device):
            importlib.import_module("normops._runtime.launcher").probe(device.type == "cuda")
    except Exception as error:
        return f"Triton cannot build a kernel for {device} ({_brief(error)}). {_cure(error)}"
    return None


def _cure(error: Exception) -> str:
    if "Triton Error [CUDA]" in str(error):  # The kernel was built, and the driver rejected it.
        return (
            "The driver is older than the CUDA release that Triton assembles with. Update the "
            "driver, or set TRITON_PTXAS_PATH to the ptxas of a release that it knows."
        )
    if type(error).__name__ == "PTXASError":
        return "Its ptxas does not know this GPU. Unset TRITON_PTXAS_PATH, or update torch."
    return "It needs a C compiler with Python's headers, and a release that knows this GPU."


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
