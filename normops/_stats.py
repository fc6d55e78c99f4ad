"""Counters of what ran and what was left to stock."""

from collections.abc import Callable
from dataclasses import dataclass, field

OPS = ("group_norm", "batch_norm", "instance_norm", "sync_batch_norm", "channel_norm", "gather")
DIRECTIONS = ("forward", "backward")


@dataclass
class OpStats:
    """These count the host calls of normops' kernels, and by reason the calls that stock served."""

    forward: int = 0
    backward: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)


# Executors count by index into this list.
COUNTERS = [(op, direction) for op in OPS for direction in DIRECTIONS]
calls = [0] * len(COUNTERS)
# Each gives another executor's counts since it was last asked.
collectors: list[Callable[[], list[int]]] = []
_fallbacks: dict[str, dict[str, int]] = {op: {} for op in OPS}


def count_fallback(op: str, reason: str) -> None:
    _fallbacks[op][reason] = _fallbacks[op].get(reason, 0) + 1


def _collect() -> None:
    for collector in collectors:
        for index, count in zip(range(len(calls)), collector(), strict=False):
            calls[index] += count


def stats() -> dict[str, OpStats]:
    """Return a snapshot of the counters, by op."""
    _collect()
    counts = dict(zip(COUNTERS, calls, strict=True))
    return {
        op: OpStats(counts[op, "forward"], counts[op, "backward"], dict(_fallbacks[op]))
        for op in OPS
    }


def reset_stats() -> None:
    """Set every counter to zero."""
    _collect()
    calls[:] = [0] * len(calls)
    for reasons in _fallbacks.values():
        reasons.clear()
