"""`explain()`: see what each norm call in a block did."""

import contextlib
from collections.abc import Iterator

from . import _report
from ._aten import switch
from ._fused import route
from ._runtime import support
from ._runtime.native import native


@contextlib.contextmanager
def explain() -> Iterator[_report.Report]:
    """Collect a report of the norms that run in a `with` block, in any thread. `print` it.

    Like the switch, do not enter or leave it while another thread is inside a norm.
    """
    report = _report.Report()
    _report.active.append(report)
    try:
        _watch()
        yield report
    finally:
        _report.active.remove(report)
        _watch()
        if support.warned:
            report.notes.append(f"Stock ran in place of the kernels: {support.warned}")
        if route.is_off:
            report.notes.append("normops is switched off.")
        elif not report.rows:
            report.notes.append(_why_nothing_ran(report))
        if native.status:
            report.notes.append(f"The C++ executor is not in use: {native.status}.")


def _why_nothing_ran(report: _report.Report) -> str:
    if report.saw_fuse:
        return "This model has nothing to gain: it has no norm or convolution that normops serves."
    if switch.is_enabled():
        return (
            "This model has nothing to gain from enable(). "
            "fuse(model) also finds written-out norms."
        )
    return "normops.enable() is not in effect, and no fused model ran."


def _watch() -> None:
    switch.refresh()
    native.observe()
