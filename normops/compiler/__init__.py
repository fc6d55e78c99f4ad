"""`torch.compile(model, backend="normops")`: fuse the norms, then hand the graph to Inductor."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _compat
from .._graph.rewrite import rewrite

__all__ = ["backend"]


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """This is a Dynamo backend. `mode` and `options` are `torch.compile`'s, and go to Inductor."""
    rewrite(module)
    return _compat.inductor(module, example_inputs, mode, options)
