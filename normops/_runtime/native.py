"""The C++ executor, from Python's side: get it built, load it, and hand it our registrations.

It registers above each Python kernel, and passes on to that whatever is not a plain call. The two
talk only through dispatcher ops, so the C++ never holds a Python object or the GIL.
"""

import ctypes
import importlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import _compat, _report, _stats
from . import build, cache, gate

log = logging.getLogger("normops")

pending = True  # whether a call from Python should `poll`
# Why the C++ executor is not in use; empty if it is.
status = "no call has needed it, or it does not serve this device"

_lock = threading.RLock()
_started = False
_built: Path | None = None
_builder: threading.Thread | None = None
_executor: Any = None  # its ops, once it is loaded
_planners: list[Callable[[Sequence[Any], bool], Any]] = []
_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_callbacks = torch.library.Library("normops", "FRAGMENT")


@dataclass
class _Offer:
    owner: object
    op: Any
    key: str
    kernel: tuple[Any, ...]
    registration: str | None  # what stood at the key with our Python kernel, if this must wait
    handle: int | None = None


_offers: list[_Offer] = []


def supports(device_type: str) -> bool:
    """The CPU is for the interpreter, so that the C++ can be tested without a GPU."""
    known = device_type == "cpu" or (device_type == "cuda" and not torch.version.hip)
    return known and sys.platform != "win32"


def enrol(planner: Callable[[Sequence[Any], bool], Any]) -> int:
    """The number by which C++ asks `planner` for a call's plan."""
    _planners.append(planner)
    return len(_planners) - 1


def offer(owner: object, device_type: str, op: Any, key: str, kernel: tuple[Any, ...]) -> None:
    if supports(device_type):
        with _lock:
            _offers.append(
                _Offer(owner, op, key, kernel, None if _executor else _registered_at(op, key))
            )


def withdraw(owner: object) -> None:
    with _lock:
        for each in [each for each in _offers if each.owner is owner]:
            _offers.remove(each)
            if each.handle is not None:
                _executor.detach(each.handle)


def adopt(wait: bool = False) -> None:
    """Start the build if none is cached, or else put C++ in charge. No thread may be in a norm."""
    with _lock:
        _start()
        if wait and _builder:
            _builder.join()
        if _load():
            _attach()


def poll(device: torch.device) -> None:
    """`adopt` from inside a call, if that is safe: swapping a kernel races with other threads."""
    global pending, status
    # The autograd engine's threads work for a caller, which waits for them.
    if _compat.in_backward() or not supports(device.type):
        return
    _callers.add(threading.current_thread())
    if _started and not _built:
        return
    with _lock:
        _start()
        if _load():
            if sum(thread.is_alive() for thread in list(_callers)) == 1:
                _attach()
            else:
                pending = False
                status = (
                    "it is built, but several threads call norms. The next enable() takes it up"
                )


def is_building() -> bool:
    return _builder is not None and _builder.is_alive()


def observe() -> None:
    """While a report is open, C++ asks Python about every call."""
    if _executor:
        _executor.observe(bool(_report.active))


def _give_up(reason: str) -> None:
    global pending, status, _built
    pending, status, _built = False, reason, None
    log.info("the C++ executor is not in use: %s", reason)


def _start() -> None:
    global _started, _built, _builder, status
    if _started:
        return
    _started = True
    if os.environ.get("NORMOPS_NATIVE") == "0":
        return _give_up("NORMOPS_NATIVE=0 turns it off")
    try:
        path = build.library_path()
    except OSError as error:
        return _give_up(f"its source is missing ({error})")
    if build.is_intact(path):
        _built = path
    else:
        status = "it is being built"
        _builder = threading.Thread(target=_build, args=[path], name="normops-build", daemon=True)
        _builder.start()


def _build(path: Path) -> None:
    global _built, status
    log.info("building the C++ executor as %s", path)
    try:
        build.build(path)
    except build.BuildError as error:
        _give_up(str(error))
    else:
        status, _built = "it has just been built, and the next call takes it up", path


def _load() -> bool:
    global _executor
    if _executor is None and _built:
        try:
            torch.ops.load_library(str(_built))
        except OSError as error:
            _give_up(f"{_built} does not load ({error.__cause__ or error})")
            return False
        executor = torch.ops.normops_executor
        executor.configure(gate.UNUSUAL, gate.AUTOGRAD, _stream_function())
        _stats.collectors.append(executor.take_counts)
        cache.clearers.append(executor.forget)
        _executor = executor
        observe()
        log.info("loaded the C++ executor from %s", _built)
    return _executor is not None


def _stream_function() -> int:
    """Passed by address, so that the build needs nothing of CUDA's."""
    if not torch.version.cuda:
        return 0
    library = ctypes.CDLL(str(build.TORCH / "lib" / "libtorch_cuda.so"))
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0


def _registered_at(op: Any, key: str) -> str:
    lines = _compat.dispatch_table(op.name()).splitlines()
    return "\n".join(line for line in lines if line.startswith((f"{key}:", f"{key} (inactive)")))


def _attach() -> None:
    global pending, status
    for each in _offers:
        # Another library may have registered above our Python kernel, and must stay on top.
        if each.handle is None and (
            not each.registration or each.registration == _registered_at(each.op, each.key)
        ):
            each.handle = _executor.attach(each.op.name(), each.key, each.kernel)
    pending, status = False, ""


def _after_fork() -> None:
    """The thread that waits for the build is not in the child, which starts its own if it must."""
    global _lock, _started, _builder
    _lock = threading.RLock()
    if _builder and pending and not _built:
        _started, _builder = False, None


def _plan(number: int, args: Sequence[Any], records: bool) -> Any:
    return _planners[number](args, records)


def _launch(launches: Any, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
    importlib.import_module("normops._runtime.launcher").launch_ordinarily(
        launches, tensors, scalars
    )


_callbacks.define("_plan(int number, Any args, bool records) -> Any")
_callbacks.define("_launch(Any launches, Any tensors, Any scalars) -> ()")
for _callback in (_plan, _launch):
    _callbacks.impl(_callback.__name__, _callback, "CompositeImplicitAutograd")
    _compat.hide_from_dynamo(_callback)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
