"""The rules for channels-first input."""

from dataclasses import replace

from ..choice import Choice
from ..limits import MAX_STEPS, MAX_WIDTH, SET_PER_STEP, most_programs
from ..tiling import Tiling, ceil_div, is_ragged, power_of_two
from ..tuning import VECTOR_BYTES, Tile
from .channels_last import ChannelsLast
from .common import HALF_VECTOR, Rules

NO_WINDOW = 2**30


class ChannelsFirst(Rules):
    def choose(self) -> Choice:
        p, t = self.problem, self.tuning
        span = p.span * p.itemsize
        # Backward reads two tensors. But its windows are slowest where a tile has several rows.
        longest = t.half_vectors_span // (2 if p.backward and not p.pooled else 1)
        halves = span % VECTOR_BYTES == HALF_VECTOR and span < longest
        odd = span % VECTOR_BYTES != 0 and not halves  # The spans end in the middle of an access.
        window = NO_WINDOW if halves else t.window_pooled if p.pooled else t.window
        tile = replace(t.streaming, window=window)
        short = span < (t.short_odd_plane if odd else t.short_plane)
        columns = short and p.pooled and p.rows >= t.short_plane_rows
        if (columns or span < tile.line) and (choice := self._few_short_planes(tile)):
            return choice
        if columns:
            return ChannelsLast(p, self.hardware).three_stage(columns=True)
        if not p.reduces:
            return Choice("elementwise", tile)
        whole = p.width <= MAX_WIDTH and (self._shared(tile) or self._single(window, odd))
        return whole or self._read_twice(tile)

    def _few_short_planes(self, tile: Tile) -> Choice | None:
        """A small BatchNorm takes as long as one program does, so each program gets one tile.

        That loses less to padding than columns would lose to their three launches.
        """
        p, t, span = self.problem, self.tuning, self.problem.span * self.problem.itemsize
        if not (p.pooled and p.reduces):
            return None
        tiles = [replace(tile, vectors=vectors, line=span) for vectors in (1, 2, tile.vectors)]
        tile, whole = min(
            ((each, self.fit(each)) for each in tiles), key=lambda pair: pair[1].steps
        )
        few = p.groups * whole.steps <= t.few_partials_per_sm * self.sms
        fits = whole.steps <= most_programs(p, self.hardware)
        return self.resident(tile, whole.steps) if few and fits else None

    # Sets that stay in shared memory

    def _shared(self, tile: Tile) -> Choice | None:
        """Choose the fewest programs whose jobs are small."""
        p, t = self.problem, self.tuning
        if not self.can_hold:
            return None
        if p.backward and p.width > t.wide_group:
            tile = replace(tile, vectors=2)
        if p.pooled:
            tile = self._with_less_padding(tile)
        held = self.held(whole := self.fit(tile))
        # A small group's padding and dy can crowd the registers. But windows and short spans are
        # slow to copy to shared memory.
        slow = is_ragged(p, whole.vector) and held <= t.registers_ragged
        slow = slow or whole.span * p.itemsize < t.min_line
        # Half vectors need twice the addresses.
        crowded = held * VECTOR_BYTES > t.registers * max(whole.vector * p.itemsize, HALF_VECTOR)
        if p.set_bytes <= t.registers and (slow or p.width == 1 or not crowded):
            return None
        if held <= t.lone_job:
            return self.resident(tile, 1)
        # A loop over windows in several rows takes so many registers that few programs can run.
        few_steps = whole.steps <= min(t.ragged_programs, self.hardware.cluster)
        if is_ragged(p, whole.vector) and whole.rows > 1 and few_steps:
            return self.resident(tile, whole.steps)
        small_jobs = p.known_samples * whole.blocks * held // t.small_job
        spare = p.batch_is_known and small_jobs >= t.spare_first_per_sm * self.sms

        def fits(tiling: Tiling) -> bool:
            # Two jobs must fit a multiprocessor, so that one loads while the other stores.
            limit = max(self.room(tiling) // 2, t.medium_job)
            busy = p.known_samples * tiling.jobs >= t.busy_share * self.sms
            return self.held(tiling) <= (limit if busy else t.small_job)

        def cost(tiling: Tiling) -> float:
            size = max(self.held(tiling), t.small_job if spare else t.cluster_job)
            wide = tiling.parts > (t.half_gpc if tiling.steps > 1 else t.wide_in_registers)
            return size * (t.wide_cluster_cost if wide else 1)

        tilings = [self.fit(tile, count) for count in range(1, self.hardware.cluster + 1)]
        best = min(filter(fits, tilings), key=cost, default=None)
        return self.resident(tile, tilings.index(best) + 1) if best else None

    def _with_less_padding(self, tile: Tile) -> Tile:
        """Rows fill the tile of a large set, in place of lanes past the span's end."""
        t, most = self.tuning, self.hardware.cluster
        padded = self.held(self.fit(tile, most))
        for span in (t.long_span, t.short_span) if padded > t.small_job else ():
            shorter = replace(tile, max_span=span)
            if self.held(self.fit(shorter, most)) <= t.shorter_spans * padded:
                return shorter
        return tile

    # One program for each set

    def _single(self, window: int, odd: bool) -> Choice | None:
        p, t = self.problem, self.tuning
        sets = p.known_samples * p.groups
        busy = t.busy_sets_per_sm_backward if p.backward else t.busy_sets_per_sm
        limit = t.single_few_sets if sets < busy * self.sms else t.single_first
        if p.set_bytes > limit * (2 if sets >= t.full_sets_per_sm * self.sms else 1):
            return None
        tile = replace(self._single_tile(odd), window=window)
        return Choice("single", tile, prefetch=t.prefetch * (2 if tile.warps > 8 else 1))

    def _single_tile(self, odd: bool) -> Tile:
        p, t = self.problem, self.tuning
        work = p.rows * power_of_two(p.width) * p.span * p.itemsize
        if p.rows > 1:
            work = max(work, p.rows * t.streaming.line)  # Short spans share a tile.
        if work > t.sixteen_warps:
            return Tile(16, 4 if p.pooled and p.backward else 2)
        if odd and (work <= t.registers or p.rows >= t.odd_rows):
            return self._odd_tile(work)
        if work > (t.registers_pooled if p.pooled else t.registers):
            return Tile(8, 2 if p.backward and p.width > t.narrow_group else 4)
        if p.backward and work <= t.registers_backward:
            fewest = 1 if p.known_bytes <= t.tiny else 4
            return Tile(max(2 * power_of_two(work) // t.warp_work, fewest), 2)
        if work <= t.two_warps:
            return Tile(2, 2)
        warps = max(power_of_two(work) // t.warp_work, 1)
        return Tile(4, 8) if warps == 8 else Tile(warps, 4)

    def _odd_tile(self, work: int) -> Tile:
        """The short tile suits most odd spans, but takes many steps over several narrow sets.

        Those get a long tile. So do BatchNorm's sets if they are too few to fill the GPU.
        """
        p, t, short = self.problem, self.tuning, self.tuning.odd_tile
        if work > t.registers or p.span <= short.max_span:
            return replace(short, warps=8, vectors=4) if work > t.four_warps else short
        spans, length = power_of_two(p.rows * p.width), power_of_two(p.span)
        at_once = self.sms * (1 if p.backward else 2)  # The registers allow no more.
        few = p.batch_is_known and p.known_samples * p.groups <= at_once
        if spans >= t.narrow_group and not (few and p.pooled):
            return short
        warps = 8 if few and work > t.registers_pooled else 4
        return Tile(warps, 4 if spans * length * p.itemsize > short.bytes else 2)

    def _team(self, tile: Tile) -> Choice | None:
        """A team's barrier is slow. It pays only if another set loads in the meantime.

        Its large jobs leave too few warps for more arithmetic than a plain forward has.
        """
        p, t = self.problem, self.tuning
        is_plain = not (p.backward or p.fused or p.residual or p.masked)
        if not is_plain or p.rows > 1 or p.span * p.itemsize % VECTOR_BYTES:
            return None
        fewest = ceil_div(p.set_bytes, t.team_job) if t.team_job else self.sms + 1
        for programs in range(fewest, min(2 * fewest, self.sms) + 1):
            tiling = self.fit(tile, programs)
            if self.held(tiling) <= min(t.team_job, self.room(tiling) // 2):
                return replace(self.resident(tile, programs), schedule="team")
        return None

    # Sets that are read twice

    def _read_twice(self, tile: Tile) -> Choice:
        p, t, l2 = self.problem, self.tuning, self.hardware.l2_bytes
        if p.width >= t.many_channels and p.span * p.itemsize < t.streaming.bytes:
            tile = replace(tile, max_span=t.short_span)
        steps = min(max(2, p.set_bytes // SET_PER_STEP), MAX_STEPS)
        exceeds_l2 = p.known_bytes >= t.cached_share * l2 > 0
        if exceeds_l2 and (team := self._team(tile)):
            return team
        if self.hardware.nvidia and exceeds_l2 and p.set_bytes <= l2 / t.pipelined_sets:
            lag = l2 // (t.lag_shares * (2 if p.backward else 1))  # Backward reads two tensors.
            if p.pooled and not p.backward:
                tile = replace(tile, vectors=2 * tile.vectors)
            return Choice("pipelined", tile, 2 if p.pooled else steps, lag_bytes=lag)
        # A wider group's backward has a `batch_sum`, which can join apply only after a merge.
        if p.set_bytes > t.two_stage_first or (p.backward and p.width > 1):
            return Choice("three_stage", tile, steps, tile)
        if p.backward:
            return Choice("two_stage", tile, steps=2)
        return Choice("two_stage", replace(tile, vectors=2 * tile.vectors))
