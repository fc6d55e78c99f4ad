"""GroupNorm, BatchNorm and InstanceNorm at the speed of memory, with no change to the model."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._aten.switch import disable, disabled, enable, enabled, is_enabled
from ._stats import OpStats, reset_stats, stats

if TYPE_CHECKING:
    from . import functional as functional
    from . import nn as nn

__version__ = "0.1.2"
__all__ = [
    "OpStats",
    "disable",
    "disabled",
    "enable",
    "enabled",
    "is_enabled",
    "reset_stats",
    "stats",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("functional", "nn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
