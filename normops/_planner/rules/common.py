"""What the rules for every layout share."""

from .. import limits, short_sets
from ..choice import Choice
from ..problem import Hardware, Problem
from ..tiling import Tiling, fit
from ..tuning import VECTOR_BYTES, Tile

HALF_VECTOR = VECTOR_BYTES // 2
SECTOR = 32  # the fewest bytes that memory delivers


class Rules:
    def __init__(self, problem: Problem, hardware: Hardware) -> None:
        self.problem, self.hardware, self.tuning = problem, hardware, hardware.tuning
        self.sms, self.can_share = hardware.multiprocessors, limits.can_share(problem, hardware)
        self.can_hold = limits.can_hold(problem, hardware)

    def fit(self, tile: Tile, programs: int = 1) -> Tiling:
        """Tile a set that this many programs share."""
        return fit(self.problem, self.hardware, tile, 1, programs)

    def held(self, tiling: Tiling) -> int:
        return limits.held_bytes(self.problem, tiling)

    def room(self, tiling: Tiling) -> int:
        return limits.room(self.problem, self.hardware, tiling)

    def resident(self, tile: Tile, programs: int) -> Choice:
        ahead = self.tuning.in_flight // tile.bytes
        return Choice("cluster", tile, prefetch=ahead, cluster=programs, resident=True)

    def short_sets(self) -> Choice | None:
        p, t = self.problem, self.tuning
        short = p.sample_bytes <= t.small_sample or p.rows * p.span <= t.few_positions
        short = short and (p.samples >= t.many_samples or not p.backward)
        # Backward holds x, dy and two sums for each value. Forward holds only x.
        if p.set_bytes < t.one_warp_min or p.rows > 1:
            tile = Tile(4, min(p.itemsize, 4), t.min_line)
        elif p.backward and p.set_bytes > t.one_warp_max_backward:
            tile = Tile(4 if p.set_bytes > t.two_warps_max_backward else 2, 4, t.min_line)
        else:
            tile = Tile(1, 2 if p.backward else 4, t.min_line)
        if short and short_sets.fits(p, self.hardware, tile):
            return Choice("short_sets", tile, prefetch=2 * t.prefetch)
        return None
