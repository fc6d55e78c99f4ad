"""Which arguments the kernels take. Stock gets the rest, and raises its own errors."""

from collections.abc import Iterable

from .._operands import OPERANDS, Dtype, Shape, Tensors, present
from .._planner.spec import ITEMSIZE, Norm, Signature, accumulation_type

# The reasons that `stats()` counts, as `explain()` words them.
REASONS = {
    "arguments": "stock: the arguments do not fit together",
    "empty": "stock: the input is empty",
    "tensor": "stock: a tensor has no memory",
    "map": "stock: no index map expresses these ops at these sizes",
    "triton": "stock: Triton cannot work here",
}


class Declined(Exception):
    """The call is left to stock.

    A reason outside REASONS is only for `explain()`, and may be empty.
    """

    def __init__(self, reason: str, spared_by: str | None = None) -> None:
        self.reason, self.spared_by = reason, spared_by


def require(condition: object) -> None:
    if not condition:
        raise Declined("arguments")


def validate(norm: Norm, tensors: Tensors, vectors: tuple[str, ...] = ()) -> None:
    """Check each operand against its row of the table. `vectors` names other (C,) tensors."""
    x, given = tensors.x, present(tensors)
    require(len(x.shape) >= 2 and x.dtype in ITEMSIZE)
    require(all(each.device == x.device for each in given.values()))
    if 0 in x.shape:
        raise Declined("empty")
    if any(each.aligned is None and 0 not in each.shape for each in given.values()):
        raise Declined("tensor")
    samples, channels, *sides = x.shape
    by_sample = [samples] * (not (norm.pooled or norm.per_position))
    shapes = {
        Shape.FULL: [x.shape],
        Shape.AFFINE: [x.shape[0 if norm.per_sample else 1 : 2]],
        Shape.CHANNELS: [(channels,)],
        Shape.BROADCAST: [(rows, channels, *[1] * len(sides)) for rows in (1, *by_sample)],
        Shape.POSITIONS: [(samples, 1, *sides)] * (not norm.per_position),
    }
    wide = accumulation_type(x.dtype)
    dtypes = {
        Dtype.X_OR_WIDER: [x.dtype, wide],
        Dtype.SAME_ACCUMULATION: [each for each in ITEMSIZE if accumulation_type(each) == wide],
        Dtype.ANY: list(ITEMSIZE),
        Dtype.BOOL: ["bool"],
    }
    rows = [(name, Shape.CHANNELS, Dtype.SAME_ACCUMULATION) for name in vectors]
    for name, shape, dtype in [(each.name, each.shape, each.dtype) for each in OPERANDS] + rows:
        if name in given:
            require(given[name].shape in shapes[shape] and given[name].dtype in dtypes[dtype])
    require(("running_mean" in given) == ("running_var" in given))
    require(norm.name != "group_norm" or (norm.groups > 0 and channels % norm.groups == 0))


def is_like(x: Signature, other: Signature) -> bool:
    return (other.shape, other.dtype) == (x.shape, x.dtype)


def share_type(x: Signature, tensors: Iterable[Signature | None], mixed: bool = True) -> bool:
    """Return whether the tensors all have x's dtype or, if `mixed`, all its accumulation type."""
    dtypes = {tensor.dtype for tensor in tensors if tensor}
    return dtypes <= {x.dtype} or (mixed and dtypes == {accumulation_type(x.dtype)})
