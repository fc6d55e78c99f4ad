"""Counters of what ran and what was left to stock."""

from dataclasses import dataclass, field, replace

OPS = ("group_norm", "batch_norm", "instance_norm", "sync_batch_norm")


@dataclass
class OpStats:
    """Host calls of normops' kernels, and calls that stock served instead, by reason."""

    forward: int = 0
    backward: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)


counters = {op: OpStats() for op in OPS}


def count_fallback(op: str, reason: str) -> None:
    fallbacks = counters[op].fallbacks
    fallbacks[reason] = fallbacks.get(reason, 0) + 1


def stats() -> dict[str, OpStats]:
    """A snapshot of the counters, by op."""
    return {op: replace(now, fallbacks=dict(now.fallbacks)) for op, now in counters.items()}


def reset_stats() -> None:
    """Set every counter to zero."""
    counters.update({op: OpStats() for op in OPS})
