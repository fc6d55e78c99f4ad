"""`nn.SyncBatchNorm` as one op, which a graph can hold. Stock's Function cannot be traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import Tensors
from . import route, schemas, steps
from .ranks import SYNC


def arguments(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, eps: Any,
    momentum: Any, group: str,
) -> list[Any]:  # fmt: skip
    """Return the arguments of `shared_norm` that stand for those of stock's Function."""
    tensors = Tensors(input, weight, bias, running_mean, running_var)
    call = schemas.Call(tensors, steps.norm_of(SYNC, 0), Scalars(eps, momentum, 0.0, 1.0))
    return schemas.shared_norm.arguments(call._replace(others={"group": group}))


class ForDynamo:
    """This takes the place of stock's Function, and differs from it only in Dynamo's traces."""

    @staticmethod
    def apply(*args: Any) -> Tensor:
        *operands, group, _ = args
        is_traced = torch.compiler.is_dynamo_compiling() and not _compat.is_exporting()
        if is_traced and route.serves(args[0]) and type(args[0]) is Tensor:
            return schemas.shared_norm.op(*arguments(*operands, group.group_name))  # type: ignore[call-arg]
        return _compat.SYNC_FUNCTION.apply(*args)


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """In this context, Dynamo meets no graph break in a SyncBatchNorm."""
    module: Any = torch.nn.modules.batchnorm
    if module.sync_batch_norm is _compat.SYNC_FUNCTION:  # Another library may have its own there.
        module.sync_batch_norm = ForDynamo
    try:
        yield
    finally:
        if module.sync_batch_norm is ForDynamo:
            module.sync_batch_norm = _compat.SYNC_FUNCTION
