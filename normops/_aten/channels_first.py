"""Under `keep_layout`, protect the stock ops that are wrong, or fail, in channels last.

These ops can now get a channels-last tensor where stock would have given them a contiguous one.
In the cases listed here they get a contiguous copy. `python -m tools.layouts` finds such ops.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._runtime.registry import Registry
from .._runtime.router import Below

INT32_MAX = 2**31 - 1

aten = torch.ops.aten


def _is_padded(grad: Tensor, input: Tensor, size: Any, stride: Any, padding: Any, *_: Any) -> bool:
    return any(padding)


def _is_huge(first: Tensor, *others: Any) -> bool:
    """Some kernels count in 32 bits. Each list of sizes ends with a height and a width."""
    planes = math.prod(first.shape[:-2])
    sizes = [first.shape, *(getattr(each, "shape", each) for each in others)]
    return any(
        isinstance(s, list | tuple) and planes * math.prod(s[-2:]) >= INT32_MAX for s in sizes
    )


RESAMPLERS = (
    "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d",
    "_adaptive_avg_pool2d",
)  # fmt: skip
# Each function takes its op's arguments, and says whether channels last is unsafe for them.
HAZARDS: dict[str, Callable[..., bool]] = {
    "nll_loss2d_backward": lambda *_: True,
    "max_pool3d_with_indices": lambda input, *_: input.dim() == 4,
    "max_pool3d_with_indices_backward": lambda grad, *_: grad.dim() == 4,
    "_batch_norm_with_update": lambda input, *_: input.dim() == 3,
    "batch_norm_backward": lambda grad, input, *_: input.dim() == 3,
    **{name + suffix: _is_huge for name in RESAMPLERS for suffix in ("", "_backward")},
    **({"avg_pool2d_backward": _is_padded} if _compat.PADDED_POOL_IS_WRONG else {}),
}


def register(registry: Registry) -> None:
    for name, is_unsafe in HAZARDS.items():
        registry.wrap(getattr(aten, name).default, functools.partial(_protect, is_unsafe))


def _protect(is_unsafe: Callable[..., bool], below: Below, keyset: Any, *args: Any) -> Any:
    with _compat.no_torch_function():
        if is_unsafe(*args):
            args = tuple(
                a.contiguous() if isinstance(a, Tensor) and a.dim() > 2 else a for a in args
            )
        return below(keyset, *args)


_compat.hide_from_dynamo(_protect)
