"""What `explain()` collects. `_summary.py` has how it reads."""

import contextlib
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _compat, _summary


class Row(NamedTuple):
    op: str
    direction: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    copies: int  # by each call
    outcome: str
    spared_by: str | None  # the option that would spare those copies


class Placed(NamedTuple):
    row: Row
    path: str = ""  # of its layer, within the module that is running
    number: int | None = 0  # This tells a layer's norms apart. A row of anything else has None.


class Report:
    """A report holds the distinct calls in an `explain()` block. `print` it."""

    def __init__(self) -> None:
        self.rows: Counter[Row] = Counter()
        self.layers: dict[Row, dict[str, None]] = defaultdict(dict)  # the paths of each row
        self.norms: dict[Any, Row] = {}  # the last row of each norm
        self.notes: list[str] = []
        self.saw_fuse = False  # whether a fused module ran its own code
        self._paths: Any = weakref.WeakKeyDictionary()

    def __str__(self) -> str:
        return _summary.text(self)

    __repr__ = __str__

    def add(self, rows: Sequence[Placed], callers: list[Any]) -> None:
        """`callers` are the modules that are running, innermost first."""
        here = self._path_of(callers)
        for row, path, number in rows:
            self.rows[row] += 1
            path = ".".join(filter(None, [here, path]))
            if path:
                self.layers[row][path] = None
            if number is not None:
                where = (id(callers[-1]), path) if callers else row[2:5]
                self.norms[where, number] = row

    def _path_of(self, callers: list[Any]) -> str:
        if not callers:
            return ""
        # Where a method such as `decode` calls a part of a fused model, its Fuser knows the rest.
        root = callers[-1]
        if root not in self._paths:
            prefix = getattr(_compat.call_override(root), "path", "")
            self._paths[root] = {id(m): path for path, m in root.named_modules(prefix=prefix)}
        return next(self._paths[root][id(m)] for m in callers if id(m) in self._paths[root])


active: list[Report] = []
_thread = threading.local()


@contextlib.contextmanager
def _flagged(name: str) -> Iterator[None]:
    outer = getattr(_thread, name, False)
    setattr(_thread, name, True)
    try:
        yield
    finally:
        setattr(_thread, name, outer)


def muted() -> contextlib.AbstractContextManager[None]:
    """Leave this thread's calls out of the reports, while it runs them on fake tensors."""
    return _flagged("is_muted")


def in_graph() -> contextlib.AbstractContextManager[None]:
    """The kernels that this thread now runs are those of norms that have their rows already."""
    return _flagged("is_in_graph")


def record(*description: Any, is_norm: bool = True) -> None:
    """Add a row to the open reports. This takes the arguments of `row`."""
    made, is_listed = row(*description), getattr(_thread, "is_in_graph", False)
    if is_listed or made.direction == "backward" or _compat.in_backward():
        add([Placed(made, number=None)], placed=False)
    else:
        add([Placed(made, number=0 if is_norm else None)])


def add(rows: Sequence[Placed], placed: bool = True) -> None:
    if rows and active and not getattr(_thread, "is_muted", False):
        callers = _compat.running_modules() if placed else []
        for report in active:
            report.add(rows, callers)


def row(
    op: str,
    direction: str,
    x: torch.Tensor,
    outcome: str,
    copies: int = 0,
    spared_by: str | None = None,
) -> Row:
    with _compat.no_torch_function():
        shape = tuple(size if isinstance(size, int) else str(size) for size in x.shape)
        dtype = str(x.dtype).removeprefix("torch.")
        return Row(op, direction, shape, dtype, _layout_of(x), copies, outcome, spared_by)  # type: ignore[arg-type]


def _layout_of(x: torch.Tensor) -> str:
    if x.layout != torch.strided:
        return str(x.layout).removeprefix("torch.")
    # Unit strides decide, because symbolic sizes show those without a guard.
    unit = [isinstance(stride, int) and stride == 1 for stride in x.stride()]
    if not unit or unit[-1]:
        return "channels first"
    return "channels last" if len(unit) > 2 and unit[1] else "strided"
