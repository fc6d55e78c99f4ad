"""The arguments of `enable()`, checked."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .. import _compat
from .._stats import OPS


@dataclass(frozen=True)
class Settings:
    ops: frozenset[str]
    device: str
    keep_layout: bool
    keep_dtype: bool
    compile: bool


def parse(ops: Iterable[str] | None, device: str | torch.device, **options: bool) -> Settings:
    names = OPS if ops is None else (ops,) if isinstance(ops, str) else tuple(ops)
    for name in names:
        if name not in OPS:
            raise ValueError(f"unknown op {name!r}: choose from {', '.join(OPS)}")
    # Kernels are registered for a type of device, so an index changes nothing.
    kind, colon, index = str(device).partition(":")
    if kind not in ("cuda", "cpu", _compat.privateuse1_name()) or (colon and not index.isdigit()):
        raise ValueError(
            f"device must be 'cuda', 'cpu' or the name of the PrivateUse1 backend, not {device!r}"
        )
    for option, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"{option} must be True or False, not {value!r}")
    return Settings(frozenset(names), kind, **options)
