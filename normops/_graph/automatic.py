"""Make plain `torch.compile` rewrite its graphs.

This happens just before Inductor gets a graph, and not in one of its passes. So it holds in every
thread, leaves the user's passes alone, and comes before the disk caches' keys are taken.
"""

import importlib
from collections.abc import Collection
from typing import Any

from .. import _compat

_wanted: tuple[Collection[str], str] | None = None
_installed = False


def switch(ops: Collection[str], device: str | None) -> None:
    """Rewrite these ops on this type of device from now on, or none."""
    global _wanted, _installed
    _wanted = (ops, device) if device else None
    if _wanted and not _installed:
        # It stays, doing nothing while off: another library may have wrapped it since.
        _compat.before_inductor(_rewrite)
        _installed = True


def _rewrite(module: Any) -> None:
    if wanted := _wanted:
        # Imported late, because it brings SymPy in.
        rewrite = importlib.import_module("normops._graph.rewrite").rewrite
        rewrite(module, wanted[0], lambda x: x.device.type == wanted[1])
