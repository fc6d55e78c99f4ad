"""The rules for a channel norm of channels-first input, whose sets run down the rows.

`short_sets` holds all rows of a set at once. That leaves a tile few positions, and pads the rows to
a power of two. A loop over the rows has neither cost, but backward then sums its terms across
threads at every step.
"""

from dataclasses import replace

from .. import short_sets
from ..choice import Choice
from ..tiling import ceil_div, power_of_two
from ..tuning import VECTOR_BYTES, Tile
from .common import Rules


class ChannelRows(Rules):
    def choose(self) -> Choice:
        p, t = self.problem, self.tuning
        narrow = p.channels * p.itemsize % VECTOR_BYTES != 0 or not p.aligned
        looped = self._tall(narrow) or (not narrow and self._in_shared_memory())
        if looped and self._has_few_terms(looped.tile, 0 if self.can_share else looped.cluster):
            return looped
        # A thread that has many rows of a set has little to exchange. Backward holds two tensors.
        vectors, light = 4 if p.backward else 8, p.rows <= t.few_rows and not p.centred
        tile = Tile(1, vectors, t.streaming.line if light else t.min_line)
        if p.rows > t.many_rows and narrow:
            tile = Tile(16, vectors // 2, t.min_line)
        return Choice("short_sets", tile, prefetch=2 * t.prefetch)

    def _tall(self, narrow: bool) -> Choice | None:
        p, t = self.problem, self.tuning
        # Forward's registers hold twice as many positions, so it loops only on narrow accesses.
        if p.rows <= (t.many_rows if p.backward else t.few_rows) or not (p.backward or narrow):
            return None
        tile = t.narrow_tile if narrow else replace(t.streaming, line=t.min_line)
        if not (narrow or self._has_few_terms(tile)):  # So large a tensor has programs to spare.
            return Choice("single", replace(t.streaming, warps=8), prefetch=t.prefetch)
        programs = ceil_div(self.fit(tile).steps, t.narrow_steps if narrow else t.tall_steps)
        return self.resident(tile, min(programs, t.half_gpc))

    def _in_shared_memory(self) -> Choice | None:
        p, t = self.problem, self.tuning
        if p.rows <= t.loop_rows or p.residual:
            return None
        if p.backward and (p.centred or p.rows == power_of_two(p.rows)):
            return None
        # A mean takes more barriers, which two warps pass sooner.
        long_lines = replace(t.streaming, line=2 * t.streaming.line)
        for tile in [replace(t.streaming, warps=2)] if p.centred else [long_lines, t.streaming]:
            if self.held(tiling := self.fit(tile)) <= min(self.room(tiling), t.resident_rows):
                return self.resident(tile, 1)
        return None

    def _has_few_terms(self, tile: Tile, parts: int = 0) -> bool:
        """A job leaves two terms for each row. Without clusters, the partials take scratch too."""
        p = self.problem
        scratch = p.samples * (2 * self.fit(tile).blocks * p.rows + 4 * p.groups * parts)
        return not p.backward or scratch <= short_sets.most_terms(p)
