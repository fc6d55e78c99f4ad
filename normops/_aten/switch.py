"""The process-wide switch: its settings, and the one `Library` that they are registered in."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterable, Iterator

import torch

from .._stats import OPS
from .registry import Registry, Settings

HAS_TRITON = importlib.util.find_spec("triton") is not None

settings: Settings | None = None
_registry: Registry | None = None
_lock = threading.RLock()


def enable(
    *,
    ops: Iterable[str] | None = None,
    device: str = "cuda",
    keep_layout: bool = False,
    keep_dtype: bool = False,
) -> None:
    """Make PyTorch's norms run normops' kernels. Calling it again replaces the settings.

    Args:
        ops: any of "group_norm", "batch_norm", "instance_norm" and "sync_batch_norm"; None is all.
        device: "cuda", the name of a PrivateUse1 backend, or "cpu" for Triton's interpreter.
        keep_layout: channels-last input gives channels-last output and gradient, with no copy.
        keep_dtype: under autocast, GroupNorm reads and writes the 16-bit tensor.
    """
    _switch_to(_usable(_parse(ops, device, keep_layout, keep_dtype)))


def disable() -> None:
    """Give the norms back to stock PyTorch."""
    _switch_to(None)


def is_enabled() -> bool:
    """Whether normops' kernels are registered."""
    return settings is not None


def enabled(
    *,
    ops: Iterable[str] | None = None,
    device: str = "cuda",
    keep_layout: bool = False,
    keep_dtype: bool = False,
) -> "contextlib._GeneratorContextManager[None]":
    """`enable` for a `with` block or a decorated function. Keep the backward pass inside it."""
    return _scope(_parse(ops, device, keep_layout, keep_dtype))


def disabled() -> "contextlib._GeneratorContextManager[None]":
    """`disable` for a `with` block or a decorated function."""
    return _scope(None)


@contextlib.contextmanager
def _scope(wanted: Settings | None) -> Iterator[None]:
    outer = settings
    _switch_to(wanted and _usable(wanted))
    try:
        yield
    finally:
        _switch_to(outer)


def _parse(ops: Iterable[str] | None, device: str, keep_layout: bool, keep_dtype: bool) -> Settings:
    names = OPS if ops is None else (ops,) if isinstance(ops, str) else tuple(ops)
    for name in names:
        if name not in OPS:
            raise ValueError(f"unknown op {name!r}: choose from {', '.join(OPS)}")
    devices = ("cuda", "cpu", torch._C._get_privateuse1_backend_name())
    if device not in devices:
        raise ValueError(
            f"device must be 'cuda', 'cpu' or the name of the PrivateUse1 backend, not {device!r}"
        )
    for option, value in (("keep_layout", keep_layout), ("keep_dtype", keep_dtype)):
        if not isinstance(value, bool):
            raise TypeError(f"{option} must be True or False, not {value!r}")
    return Settings(frozenset(names), device, keep_layout, keep_dtype)


def vetoed() -> bool:
    return os.environ.get("NORMOPS_DISABLE") == "1"


def obstacle(device: str) -> str | None:
    """Why the kernels cannot run on this type of device, if they cannot."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if device == "cuda" and not torch.cuda.is_available():
        return "no GPU is available"
    return None


def _usable(wanted: Settings) -> Settings | None:
    if vetoed():
        return None
    if reason := obstacle(wanted.device):
        _warn_once(f"normops is leaving PyTorch's own norms in place: {reason}")
        return None
    if wanted.device == "cpu" and not importlib.import_module("triton").knobs.runtime.interpret:
        raise RuntimeError(
            "device='cpu' runs Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
        )
    return wanted


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _switch_to(wanted: Settings | None) -> None:
    with _lock:
        previous = settings
        if wanted == previous:
            return
        try:
            _register(wanted)
        except BaseException:
            _register(previous)
            raise


def _register(wanted: Settings | None) -> None:
    global settings, _registry
    # Remove first: stacked Python kernels misbehave, and the new ones must capture stock's.
    if _registry:
        _registry.close()
    settings = _registry = None
    if wanted:
        _registry = Registry(wanted)
        for op in sorted(wanted.ops):
            importlib.import_module(f"{__package__}.{op}").register(_registry)
        settings = wanted
