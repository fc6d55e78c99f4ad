"""What `explain()` collects, and how it reads."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

HEADER = ("op", "direction", "shape", "dtype", "layout", "calls", "copies", "what ran")
ADVICE = {
    "keep_layout": "enable(keep_layout=True) would spare {} copies between layouts.",
    "keep_dtype": "enable(keep_dtype=True) would spare {} casts to fp32.",
}


class Row(NamedTuple):
    op: str
    direction: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    copies: int  # by each call
    outcome: str
    spared_by: str | None  # the option that would spare those copies


class Report:
    """A report holds the distinct calls in an `explain()` block. `print` it."""

    def __init__(self) -> None:
        self.rows: Counter[Row] = Counter()
        self.notes: list[str] = []

    def __str__(self) -> str:
        table = [HEADER] + [
            (*map(str, row[:5]), str(count), str(count * row.copies), row.outcome)
            for row, count in self.rows.items()
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        spared: Counter[str] = Counter()
        for row, count in self.rows.items():
            if row.spared_by and row.copies:
                spared[row.spared_by] += count * row.copies
        advice = [ADVICE[option].format(count) for option, count in spared.items()]
        calls = lines if self.rows else ["No norm reached normops."]
        return "\n".join([*calls, "", *self.notes, *advice])

    __repr__ = __str__


active: list[Report] = []
_thread = threading.local()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Leave this thread's calls out of the reports, while it runs them on fake tensors."""
    _thread.is_muted = True
    try:
        yield
    finally:
        _thread.is_muted = False


def record(*description: Any) -> None:
    """Add a row to the open reports. This takes the arguments of `row`."""
    add([row(*description)])


def add(rows: Sequence[Row]) -> None:
    for report in [] if getattr(_thread, "is_muted", False) else active:
        report.rows.update(rows)


def row(
    op: str,
    direction: str,
    x: torch.Tensor,
    outcome: str,
    copies: int = 0,
    spared_by: str | None = None,
) -> Row:
    shape = tuple(size if isinstance(size, int) else str(size) for size in torch.Tensor.size(x))
    dtype = str(x.dtype).removeprefix("torch.")
    return Row(op, direction, shape, dtype, _layout_of(x), copies, outcome, spared_by)  # type: ignore[arg-type]


def _layout_of(x: torch.Tensor) -> str:
    if x.layout != torch.strided:
        return str(x.layout).removeprefix("torch.")
    # Unit strides decide, because symbolic sizes show those without a guard.
    unit = [isinstance(stride, int) and stride == 1 for stride in torch.Tensor.stride(x)]
    if not unit or unit[-1]:
        return "channels first"
    return "channels last" if len(unit) > 2 and unit[1] else "strided"
