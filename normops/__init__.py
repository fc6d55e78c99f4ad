"""GroupNorm, BatchNorm and InstanceNorm at the speed of memory, with no change to the model.

Throughout the source, *stock* means PyTorch as it behaves without normops. docs/architecture.md
defines the other terms.
"""

from . import functional, nn
from ._aten.switch import disable, disabled, enable, enabled, is_enabled
from ._compare import compare
from ._explain import explain
from ._fused import legacy as _legacy  # noqa: F401  (exported programs need its ops)
from ._graph.fuse import fuse, unfuse
from ._stats import OpStats, reset_stats, stats
from ._version import __version__ as __version__

__all__ = [
    "OpStats",
    "compare",
    "disable",
    "disabled",
    "enable",
    "enabled",
    "explain",
    "functional",
    "fuse",
    "is_enabled",
    "nn",
    "reset_stats",
    "stats",
    "unfuse",
]
