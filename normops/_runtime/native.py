"""Python's side of the C++ executor: have it built, load it, and hand it our registrations.

The executor registers above each Python kernel, and passes every call that is not plain on to that
kernel. The two talk only through dispatcher ops, so the C++ never holds a Python object or the GIL.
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


@dataclass
class _Offer:
    owner: object
    op: Any
    key: str
    route: dict[str, Any]
    registration: str | None  # what stood at the key when the offer began to wait for the build
    handle: int | None = None


class Native:
    def __init__(self) -> None:
        self.pending = True  # whether a call from Python should `poll`
        # This says why the C++ executor is not in use, and is empty if it is.
        self.status = "no call has needed it, or it does not serve this device"
        self._lock = threading.RLock()
        self._started = False
        self._built: Path | None = None
        self._builder: threading.Thread | None = None
        self._ops: Any = None  # These are the executor's ops, once it is loaded.
        self._offers: list[_Offer] = []
        self._planners: list[Callable[[Sequence[Any], bool], Any]] = []
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    @staticmethod
    def supports(device_type: str) -> bool:
        """The CPU counts, so that the C++ can be tested in Triton's interpreter."""
        known = device_type == "cpu" or (device_type == "cuda" and not torch.version.hip)
        return known and sys.platform != "win32"

    def enrol(self, planner: Callable[[Sequence[Any], bool], Any]) -> int:
        """Return the number by which C++ asks `planner` for a call's plan."""
        self._planners.append(planner)
        return len(self._planners) - 1

    def plan(self, number: int, args: Sequence[Any], records: bool) -> Any:
        return _as_pairs(self._planners[number](args, records))

    def offer(self, owner: object, device_type: str, op: Any, key: str, route: Any) -> None:
        if self.supports(device_type):
            with self._lock:
                registration = None if self._ops else _registered_at(op, key)
                self._offers.append(_Offer(owner, op, key, route, registration))
                self.pending = self.pending or not self.status  # The next call attaches it.

    def withdraw(self, owner: object) -> None:
        with self._lock:
            for each in [each for each in self._offers if each.owner is owner]:
                self._offers.remove(each)
                if each.handle is not None:
                    self._ops.detach(each.handle)

    def adopt(self, wait: bool = False) -> None:
        """Put C++ in charge, or start its build if none is cached. No thread may be in a norm."""
        with self._lock:
            self._start()
            if wait and self._builder:
                self._builder.join()
            if self._load():
                self._attach()

    def poll(self, device: torch.device) -> None:
        """Adopt from inside a call, unless swapping a kernel could race with another thread."""
        # The autograd engine's threads work for a caller, which waits for them.
        if _compat.in_backward() or not self.supports(device.type):
            return
        self._callers.add(threading.current_thread())
        if self._started and not self._built:
            return
        with self._lock:
            self._start()
            if self._load() and sum(thread.is_alive() for thread in list(self._callers)) == 1:
                self._attach()
            elif self._ops:
                self.pending = False
                self.status = (
                    "it is built, but several threads call norms. The next enable() takes it up"
                )

    def is_building(self) -> bool:
        return self._builder is not None and self._builder.is_alive()

    def observe(self) -> None:
        """While a report is open, C++ asks Python about every call."""
        if self._ops:
            self._ops.observe(bool(_report.active))

    def _give_up(self, reason: str) -> None:
        self.pending, self.status, self._built = False, reason, None
        log.info("the C++ executor is not in use: %s", reason)

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        if os.environ.get("NORMOPS_NATIVE") == "0":
            return self._give_up("NORMOPS_NATIVE=0 turns it off")
        try:
            path = build.library_path()
        except OSError as error:
            return self._give_up(f"its source is missing ({error})")
        if build.is_intact(path):
            self._built = path
        else:
            self.status = "it is being built"
            self._builder = threading.Thread(
                None, self._build, "normops-build", [path], daemon=True
            )
            self._builder.start()

    def _build(self, path: Path) -> None:
        log.info("building the C++ executor as %s", path)
        try:
            build.build(path)
        except build.BuildError as error:
            self._give_up(str(error))
        else:
            self.status, self._built = "it has just been built, and the next call takes it up", path

    def _load(self) -> bool:
        if self._ops is None and self._built:
            try:
                torch.ops.load_library(str(self._built))
            except OSError as error:
                self._give_up(f"{self._built} does not load ({error.__cause__ or error})")
                return False
            ops = torch.ops.normops_executor
            ops.configure(gate.UNUSUAL, gate.AUTOGRAD, _stream_function())
            _stats.collectors.append(ops.take_counts)
            cache.clearers.append(ops.forget)
            self._ops = ops
            self.observe()
            log.info("loaded the C++ executor from %s", self._built)
        return self._ops is not None

    def _attach(self) -> None:
        for each in (each for each in self._offers if each.handle is None):
            # Another library may have registered above our Python kernel, and must stay on top.
            if not each.registration or each.registration == _registered_at(each.op, each.key):
                each.handle = self._ops.attach(each.op.name(), each.key, _as_pairs(each.route))
        self.pending, self.status = False, ""

    def after_fork(self) -> None:
        """The thread that waits for the build is not in the child, which may start its own."""
        self._lock = threading.RLock()
        if self._builder and self.pending and not self._built:
            self._started, self._builder = False, None


def _as_pairs(value: Any) -> Any:
    """Turn records into (name, value) pairs. The dispatcher passes only tuples of mixed types."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return tuple((name, _as_pairs(item)) for name, item in value.items())
    return tuple(map(_as_pairs, value)) if isinstance(value, list | tuple) else value


def _stream_function() -> int:
    """Return its address, so that the build needs nothing of CUDA's."""
    if not torch.version.cuda:
        return 0
    library = ctypes.CDLL(str(build.TORCH / "lib" / "libtorch_cuda.so"))
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0


def _registered_at(op: Any, key: str) -> str:
    lines = _compat.dispatch_table(op.name()).splitlines()
    return "\n".join(line for line in lines if line.startswith((f"{key}:", f"{key} (inactive)")))


def _launch(*args: Any) -> None:
    importlib.import_module("normops._runtime.launcher").launch_ordinarily(*args)


native = Native()
_callbacks = torch.library.Library("normops", "FRAGMENT")
for _schema, _callback in [
    ("_plan(int number, Any args, bool records) -> Any", native.plan),
    ("_launch(Any launches, Any values, Any scalars) -> ()", _launch),
]:
    _callbacks.impl(_callbacks.define(_schema), _callback, "CompositeImplicitAutograd")
    _compat.hide_from_dynamo(_callback)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=native.after_fork)
