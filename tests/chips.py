"""GPUs that need not be here."""

from normops._planner.problem import Hardware

KIB, MIB = 2**10, 2**20
HOPPER = {"nvidia": True, "pdl": True, "cluster": 16}
CHIPS = {
    "sm_80": Hardware(108, 40 * MIB, nvidia=True, shared_bytes=163 * KIB),  # A100
    "sm_89": Hardware(128, 72 * MIB, nvidia=True, shared_bytes=99 * KIB),  # RTX 4090
    "sm_90": Hardware(132, 60 * MIB, **HOPPER, shared_bytes=227 * KIB),  # H200
    "sm_100": Hardware(148, 126 * MIB, **HOPPER, shared_bytes=227 * KIB),  # B200
    "sm_120": Hardware(170, 96 * MIB, **HOPPER | {"cluster": 8}, shared_bytes=99 * KIB),  # RTX 5090
    "gfx942": Hardware(304, 4 * MIB, lanes=64, shared_bytes=64 * KIB),  # MI300X
}
