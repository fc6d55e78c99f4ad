"""Give the kernels to a norm whose tensors are of a subclass that must see every stock call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat

NORMS = F.group_norm, F.batch_norm, F.instance_norm


class Call(nn.Module):
    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class BelowSubclass(TorchFunctionMode):
    """The subclass gets stock's call first. If it passes that on, `fused` runs it.

    Args:
        fused: a fused `Call`.
    """

    def __init__(self, fused: Call) -> None:
        super().__init__()
        self.fused = fused

    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, hooked = kwargs or {}, [kind for kind in kinds if kind is not Tensor]
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if function not in NORMS or hooked[1:] or any(map(_compat.has_own_dispatch, tensors)):
            return function(*args, **kwargs)
        if hooked:
            with self:
                return hooked[0].__torch_function__(function, kinds, args, kwargs)
        named = {name: _plain(each) for name, each in kwargs.items()}
        return self.fused(function, *map(_plain, args), **named)


def _plain(value: Any) -> Any:
    is_subclass = isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)
    return Tensor.as_subclass(value, Tensor) if is_subclass else value
