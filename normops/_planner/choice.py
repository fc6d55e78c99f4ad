"""A choice is what the rules decide. The sweep and the tests can force their own."""

from dataclasses import dataclass
from typing import Literal

from .tuning import Tile

Name = Literal[
    "single", "cluster", "team", "two_stage", "three_stage", "pipelined", "short_sets",
    "elementwise",
]  # fmt: skip


@dataclass(frozen=True)
class Choice:
    schedule: Name
    tile: Tile
    steps: int = 1  # the tiles of a job, unless jobs hold whole sets
    apply_tile: Tile | None = None  # In `three_stage`, apply may cut the tensor its own way.
    lag_bytes: int = 0  # how far `pipelined` runs apply behind reduce
    prefetch: int = 0  # tiles
    columns: bool = False  # Each channel, or each place in a span, is tiled as if it stood alone.
    cluster: int = 1  # the most programs that share a set, in `cluster`, `team` or `two_stage`
    resident: bool = False  # The tiles stay in shared memory from reduce to apply.
    spans_batch: bool = False  # One cluster has all samples, and spares `batch_sum` its launch.
