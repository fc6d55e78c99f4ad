"""GPUs that need not be here."""

from normops._planner.problem import Hardware
from normops._planner.tuning import KIB, MIB

RECENT = {"nvidia": True, "pdl": True}
CHIPS = {
    "sm_80": Hardware(108, 40 * MIB, nvidia=True, shared_bytes=163 * KIB),  # A100
    "sm_89": Hardware(128, 72 * MIB, nvidia=True, shared_bytes=99 * KIB),  # RTX 4090
    "sm_90": Hardware(132, 60 * MIB, **RECENT, shared_bytes=227 * KIB).with_clusters(16),  # H200
    "sm_100": Hardware(148, 126 * MIB, **RECENT, shared_bytes=227 * KIB).with_clusters(16),  # B200
    "sm_120": Hardware(170, 96 * MIB, **RECENT, shared_bytes=99 * KIB).with_clusters(8),  # RTX 5090
    "gfx942": Hardware(304, 4 * MIB, lanes=64, shared_bytes=64 * KIB),  # MI300X
}
