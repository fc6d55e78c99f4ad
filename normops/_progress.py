"""Tell a user at a terminal what a long first call is waiting for."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 3.0  # seconds, summed over all waits for the same thing
MESSAGES = {
    "compiling kernels": "They are cached on disk, so later runs start at once.",
    "tracing the model": "This happens once for each kind of call.",
}

_waited = collections.defaultdict[str, float](float)
_said: set[str] = set()


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    if what in _said or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    timer, start = threading.Timer(PATIENCE - _waited[what], _say, [what]), time.perf_counter()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _waited[what] += time.perf_counter() - start


def _say(what: str) -> None:
    if what not in _said:
        _said.add(what)
        print(f"normops is {what}. {MESSAGES[what]}", file=sys.stderr, flush=True)
