"""`explain()`: see what each norm call in a block did."""

import contextlib
from collections.abc import Iterator

from . import _report
from ._aten import switch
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
        if not report.rows and not switch.is_enabled():
            report.notes.append("normops.enable() is not in effect.")
        if native.status:
            report.notes.append(f"The C++ executor is not in use: {native.status}.")


def _watch() -> None:
    switch.refresh()
    native.observe()
