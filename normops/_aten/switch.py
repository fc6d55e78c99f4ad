"""The process-wide switch, and the one `Library` that its settings are registered in."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch

from .._fused import route, sync
from .._graph import automatic
from .._runtime import support
from .._runtime.device import is_interpreted
from .._runtime.native import native
from .._runtime.registry import Registry
from . import batch_norm, channels_first, group_norm, instance_norm, sync_batch_norm
from .settings import Settings, parse

MODULES = {each.NAME: each for each in (group_norm, batch_norm, instance_norm, sync_batch_norm)}

settings: Settings | None = None
_installed = contextlib.ExitStack()  # Closing this undoes all that `enable` has done to torch.
_lock = threading.RLock()


def enable(
    *,
    ops: Iterable[str] | None = None,
    device: str | torch.device = "cuda",
    keep_layout: bool = False,
    keep_dtype: bool = False,
    compile: bool = True,
) -> None:
    """Make PyTorch's norms run normops' kernels. Calling it again replaces the settings.

    Args:
        ops: any of "group_norm", "batch_norm", "instance_norm" and "sync_batch_norm"; None is all.
        device: "cuda", the name of a PrivateUse1 backend, or "cpu" for Triton's interpreter.
        keep_layout: channels-last input gives channels-last output and gradient, with no copy.
        keep_dtype: under autocast, GroupNorm reads and writes the 16-bit tensor.
        compile: what plain `torch.compile` compiles from now on uses the kernels too.
    """
    _switch_to(
        _usable(
            parse(ops, device, keep_layout=keep_layout, keep_dtype=keep_dtype, compile=compile), 3
        )
    )


def disable() -> None:
    """Give all norms back to stock PyTorch, those of fused models and `functional` too."""
    _switch_to(None, is_off=True)


def is_enabled() -> bool:
    """Return whether normops' kernels are registered."""
    return settings is not None


def enabled(
    *,
    ops: Iterable[str] | None = None,
    device: str | torch.device = "cuda",
    keep_layout: bool = False,
    keep_dtype: bool = False,
    compile: bool = True,
) -> "contextlib._GeneratorContextManager[None]":
    """Call `enable` for a `with` block or a decorated function.

    Keep the backward pass inside it.
    """
    return _scope(
        parse(ops, device, keep_layout=keep_layout, keep_dtype=keep_dtype, compile=compile)
    )


def disabled() -> "contextlib._GeneratorContextManager[None]":
    """Call `disable` for a `with` block or a decorated function."""
    return _scope(None)


def reset() -> None:
    """Return to the state after import, in which only `fuse` and `functional` run the kernels."""
    _switch_to(None)


def refresh() -> None:
    """Register again, now that `explain()` has begun or ended."""
    with _lock:
        if settings and group_norm.is_watched(settings):
            _register(settings)


@contextlib.contextmanager
def _scope(wanted: Settings | None) -> Iterator[None]:
    outer = settings, route.is_off
    _switch_to(wanted and _usable(wanted, 4), is_off=not wanted)
    try:
        yield
    finally:
        _switch_to(*outer)


def _usable(wanted: Settings, stacklevel: int) -> Settings | None:
    if support.vetoed():
        return None
    if wanted.device == "cpu" and not is_interpreted():
        raise RuntimeError(
            "device='cpu' runs Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
        )
    if reason := support.host_obstacle(wanted.device):
        support.warn_once(reason, stacklevel)
        return None
    return wanted


def _switch_to(wanted: Settings | None, is_off: bool = False) -> None:
    with _lock:
        previous = settings
        if wanted != previous:
            try:
                _register(wanted)
            except BaseException:
                _register(previous)
                raise
        route.switch(is_off)
        if wanted and native.supports(wanted.device):
            native.adopt()


def _register(wanted: Settings | None) -> None:
    global settings
    # Stacked Python kernels misbehave, and the new ones must capture stock's. So the old go first.
    _installed.close()
    settings = route.enabled_device = None
    if wanted:
        registry = _installed.enter_context(contextlib.closing(Registry("aten", wanted.device)))
        for op in sorted(wanted.ops & MODULES.keys()):
            MODULES[op].register(registry, wanted)
        if wanted.keep_layout:
            channels_first.register(registry)
        if wanted.compile:
            _installed.enter_context(automatic.rewriting(wanted.ops, wanted.device))
        if wanted.compile and sync.SYNC in wanted.ops:
            _installed.enter_context(sync.traceable())
        settings, route.enabled_device = wanted, wanted.device
        if native.supports(wanted.device):
            native.adopt()
