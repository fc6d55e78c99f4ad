"""Make plain `torch.compile` rewrite its graphs while normops is enabled.

The rewrite runs just before Inductor gets a graph, and is not one of Inductor's passes. So it holds
in every thread, leaves the user's passes alone, and comes before the disk caches take their keys.
"""

import contextlib
import importlib
from collections.abc import Collection
from typing import Any

from .. import _compat


def rewriting(ops: Collection[str], device: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which these ops are rewritten on this type of device."""

    def prepare(module: Any) -> None:
        rewrite = importlib.import_module("normops._graph.rewrite").rewrite  # It imports SymPy.
        rewrite(module, ops, lambda x: x.device.type == device)

    return _compat.before_inductor(prepare)
