"""What the tuning rules decide, and the tiles that they start from."""

from dataclasses import dataclass

from .problem import VECTOR_BYTES
from .tiling import Tile

KIB, MIB = 2**10, 2**20
SCHEDULES = ("single", "cluster", "two_stage", "three_stage", "pipelined", "short_sets")

# 8 KiB: enough programs fit on a multiprocessor to hide each other's barriers.
STREAMING = Tile(warps=4, vectors=4)
# Elementwise work on channels-last tensors streams best in long rows.
LONG_ROWS = Tile(warps=4, vectors=2, line=512)
# Tiles to prefetch. Registers alone keep too few bytes in flight, and more tiles crowd L2.
PREFETCH = 1
MIN_LINE = 64  # bytes of a row: two sectors are the least that uses memory well
MIN_LINE_CHANNELS = 16  # where each channel is a set, since its sums cost as much as a group's
HALF_VECTOR = VECTOR_BYTES // 2  # channels last: a thread then has half the sums to exchange
TINY_MAX = 768 * KIB  # such a tensor takes as long as one program's instructions
MAX_WIDTH = 512  # channels first: the channels of a group that one tile can hold
MAX_GROUP_ROW = 4 * KIB  # channels last: a wider group leaves a tile too few rows


@dataclass(frozen=True)
class Choice:
    """What tuning decides. The sweep and the tests pass their own to the planner."""

    schedule: str
    tile: Tile
    steps: int = 1  # tiles per job, unless jobs hold whole sets
    apply_tile: Tile | None = None  # three_stage: apply may cut the tensor its own way
    lag_bytes: int = 0  # pipelined: how far apply runs behind reduce
    prefetch: int = 0
    columns: bool = False  # three_stage: tile as if each channel, or place in a span, stood alone
    cluster: int = 1  # cluster: the most programs that share a set
    resident: bool = False  # single, cluster: keep the tiles in shared memory, where they can be
    spans_batch: bool = False  # single, cluster: spare `batch_sum` its launch, where that can be
