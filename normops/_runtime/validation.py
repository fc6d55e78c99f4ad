"""Which arguments the kernels take. Stock gets the rest, and raises its own errors."""

from collections.abc import Iterable

from .._planner.spec import ITEMSIZE, Norm, Signature, accumulation_type

Tensors = tuple[Signature | None, ...]

# The reasons that `stats()` counts, as `explain()` words them.
REASONS = {
    "arguments": "stock: the arguments do not fit together",
    "empty": "stock: the input is empty",
    "tensor": "stock: a tensor has no memory",
    "triton": "stock: Triton cannot work here",
}


class Declined(Exception):
    """The call is stock's. A reason outside REASONS is only for `explain()`, and may be empty."""

    def __init__(self, reason: str, spared_by: str | None = None) -> None:
        self.reason, self.spared_by = reason, spared_by


def require(condition: object) -> None:
    if not condition:
        raise Declined("arguments")


def validate(
    norm: Norm,
    x: Signature,
    affine: Tensors = (),
    statistics: Tensors = (None, None),
    others: Tensors = (),
) -> None:
    """`statistics` have a value for each channel, and come together. `others` have any shape."""
    vectors = [t for t in affine + statistics if t]
    tensors = [x, *vectors, *filter(None, others)]
    require(len(x.shape) >= 2 and x.dtype in ITEMSIZE)
    require(all(t.device == x.device for t in tensors))
    if 0 in x.shape:
        raise Declined("empty")
    if any(t.aligned is None and 0 not in t.shape for t in tensors):
        raise Declined("tensor")
    wide = accumulation_type(x.dtype)
    require(all(t.dtype in ITEMSIZE and accumulation_type(t.dtype) == wide for t in vectors))
    require(all(t.shape == x.shape[0 if norm.per_sample else 1 : 2] for t in affine if t))
    require(all(t.shape == x.shape[1:2] for t in statistics if t))
    require(all(statistics) or not any(statistics))
    require(norm.groups is None or (norm.groups > 0 and x.shape[1] % norm.groups == 0))


def is_like(x: Signature, other: Signature) -> bool:
    return (other.shape, other.dtype) == (x.shape, x.dtype)


def share_type(x: Signature, tensors: Iterable[Signature | None], mixed: bool = True) -> bool:
    """Whether all that are there have x's dtype or, if `mixed`, all its accumulation type."""
    dtypes = {tensor.dtype for tensor in tensors if tensor}
    return dtypes <= {x.dtype} or (mixed and dtypes == {accumulation_type(x.dtype)})
