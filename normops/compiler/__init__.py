"""`torch.compile(model, backend="normops")`: fuse the norms, then hand the graph to Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx

from .._graph.rewrite import rewrite

__all__ = ["backend"]


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """A Dynamo backend. `mode` and `options` are `torch.compile`'s, and go to Inductor."""
    rewrite(module)
    patches = list_mode_options(mode or "default") | (options or {})
    return compile_fx(module, example_inputs, config_patches=patches)
