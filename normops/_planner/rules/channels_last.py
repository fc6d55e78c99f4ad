"""The rules for channels-last input. A job ends in costly sums across threads, so jobs are few."""

import math
from dataclasses import replace

from ..choice import Choice
from ..limits import MAX_GROUP_ROW, MAX_STEPS, MIN_COPY, ROWS_PER_STEP, UNBIASED_STEPS
from ..tiling import Tiling, ceil_div, power_of_two, rows_to_join
from ..tuning import VECTOR_BYTES, WARP, Tile
from .common import HALF_VECTOR, SECTOR, Rules


class ChannelsLast(Rules):
    def choose(self) -> Choice:
        p, t = self.problem, self.tuning
        joins = rows_to_join(p, t.streaming.line) > 1
        if p.given and not p.reduces:  # It is the last of three stages.
            three = self.three_stage(columns=p.uneven or joins)
            return Choice("elementwise", three.apply_tile or three.tile, columns=three.columns)
        if not p.reduces:
            return Choice("elementwise", t.streaming if joins else t.elementwise, columns=joins)
        if p.width * p.itemsize <= MAX_GROUP_ROW and (whole := self._shared() or self._single()):
            return whole
        return self.three_stage(columns=p.uneven or joins)

    def _single(self) -> Choice | None:
        p, t, per_channel = self.problem, self.tuning, self.problem.width == 1
        line = t.min_line_channels * p.itemsize if per_channel else t.min_line
        work = p.rows * max(p.width * p.itemsize, line)
        if work > (t.single_last_uneven if p.uneven else t.single_last):
            return None
        if work > t.four_warps and p.itemsize == 4:
            return Choice("single", Tile(16, 8, line))  # This still fits in registers.
        warps = 8 if work > t.four_warps else 4
        if not p.uneven:  # A few rows are not worth a barrier.
            warps = min(warps, ceil_div(power_of_two(work), t.warp_work))
        if p.known_bytes > t.spare_last_per_sm * self.sms * work:
            warps = min(warps, ceil_div(power_of_two(work), t.spare_warp_work))
        access = HALF_VECTOR if per_channel else VECTOR_BYTES  # That halves the sums to exchange.
        return Choice("single", Tile(warps, 4, line, access=access), prefetch=t.prefetch)

    def three_stage(self, columns: bool) -> Choice:
        p, t = self.problem, self.tuning
        tiles = ceil_div(p.known_bytes, t.streaming.bytes)
        jobs = self.sms * (t.jobs_per_sm_pooled if p.pooled and not p.backward else t.jobs_per_sm)
        if p.backward and p.transposed:  # Each step waits at the transposition's barriers.
            jobs *= t.jobs_per_sm
        if p.batch_is_known:
            fewest = min(max(ceil_div(tiles, self.sms), 2), t.min_steps)
        else:  # A group's sums cost less than those of its channels would.
            fewest = t.min_steps_any_batch if columns or p.width == 1 else 2
        steps = min(max(ceil_div(tiles, jobs), fewest), MAX_STEPS)
        if not p.backward:
            steps = min(steps, max(UNBIASED_STEPS, p.rows // ROWS_PER_STEP))
        tile, apply = t.streaming, t.streaming if p.transposed else t.long_rows
        if columns:  # Each channel looks its group up, so a thread should have few channels.
            apply = replace(tile, access=HALF_VECTOR)
            tile = apply if p.backward and not p.transposed else tile
        return Choice("three_stage", tile, steps, apply, prefetch=t.prefetch, columns=columns)

    # Sets that stay in shared memory

    def _shared(self) -> Choice | None:
        p, t = self.problem, self.tuning
        splits = p.channels * p.itemsize < t.short_row and rows_to_join(p, SECTOR) > 1
        if not self.can_hold or (splits and p.known_bytes > t.split_sectors):
            return None
        whole = self.fit(tile := self._shared_tile())
        if whole.block_groups > 1 and (narrowed := self._narrowed()):
            return narrowed
        held, clusters = self.held(whole), p.known_samples * whole.blocks
        if held <= t.registers:
            return None
        if p.uneven:  # Padding wastes lanes, which columns do not. Only one case is worth that.
            return None if p.residual or not self.room(whole) else self._lone_group(tile, whole)

        largest, most = self.room(whole), self.hardware.cluster
        if p.residual or p.masked or not largest:  # Each step then waits for a load.
            largest, most = t.small_job, min(most, t.half_gpc)
        elif p.fused and p.backward:  # Its arithmetic needs more warps at work.
            largest = t.medium_job
        elif overlapping := self._overlapping(tile):
            return overlapping

        wanted = int(t.fill_share * self.sms) // clusters
        if held > t.medium_job:  # Pairs can reach every multiprocessor.
            wanted = max(wanted, min(self.sms // clusters, 2))
        wanted = min(wanted, whole.steps if p.batch_is_known else held // t.min_job_any_batch)
        if wanted < self.hardware.cluster - 1 or not p.batch_is_known:
            wanted = min(wanted, t.well_packed)
        programs = max(min(wanted, most), self._programs(whole, largest))
        if programs > most:
            return None
        programs = most if programs > t.half_gpc else programs
        if held > programs * t.medium_job and not self._fills(clusters, programs):
            return None
        return self.resident(tile, programs)

    def _shared_tile(self) -> Tile:
        """Half vectors are slower to copy to shared memory, so each use of them needs a reason."""
        p, t = self.problem, self.tuning
        tile, group = replace(t.streaming, line=t.min_line), p.width * p.itemsize
        if p.width == 1 and p.known_bytes <= t.narrow_blocks and not p.residual:
            # A known batch shows that the tensor is small, and that it needs the programs.
            line = SECTOR if p.batch_is_known else t.min_line_channels * p.itemsize
            tile = replace(tile, vectors=2, line=line)
            halves = p.batch_is_known and p.known_bytes <= t.tiny
        elif group % VECTOR_BYTES:  # Whole vectors can need too many groups in one tile.
            halves = math.lcm(group, VECTOR_BYTES) > t.streaming.line
        else:  # If the threads then cover just one row, a channel's sums need no exchange.
            halves = p.backward and group == tile.warps * WARP * HALF_VECTOR
        return replace(tile, access=HALF_VECTOR) if halves else tile

    def _programs(self, whole: Tiling, largest: int) -> int:
        """Return how many programs must share a set for no job to hold more than `largest`."""
        return ceil_div(whole.steps, max(largest * whole.steps // self.held(whole), 1))

    def _lone_group(self, tile: Tile, whole: Tiling) -> Choice | None:
        """Forward sums one padded group as cheaply as in channels first, so its jobs are small."""
        p, t, most = self.problem, self.tuning, self.hardware.cluster
        if p.backward or whole.block_groups > 1:
            return None
        wanted, largest = t.cluster_job, t.lone_group_job
        if whole.vector * p.itemsize < VECTOR_BYTES:
            wanted = largest = t.registers
        elif self.held(whole) <= t.small_job:
            wanted = t.small_job
        if self._programs(whole, largest) > most:
            return None
        return self.resident(tile, min(self._programs(whole, wanted), most))

    def _narrowed(self) -> Choice | None:
        """An uneven group gets a tile to itself if the accesses end where the group does."""
        p, t = self.problem, self.tuning
        access = math.gcd(group := p.width * p.itemsize, VECTOR_BYTES)
        if not 4 <= access < VECTOR_BYTES < group or p.residual:
            return None
        whole = self.fit(tile := replace(t.streaming, line=group, access=access))
        programs = ceil_div(whole.steps, 2 if access >= MIN_COPY else 1)
        jobs = p.known_samples * whole.blocks * programs
        small = p.rows <= t.narrowed_rows * access and jobs <= 2 * self.sms
        # In fp32, the gain is too small to pay for a cluster as well.
        shares = small and p.itemsize == 2 and programs <= self.hardware.cluster
        if whole.block_groups == 1 and (programs == 1 or shares):
            return self.resident(tile, programs)
        return None

    def _overlapping(self, tile: Tile) -> Choice | None:
        """A large tensor gets medium jobs, in whole cache lines if few programs then hold a set."""
        p, t, most = self.problem, self.tuning, self.hardware.cluster
        if not p.batch_is_known or p.known_bytes < t.several_waves:
            return None
        in_lines = p.channels * p.itemsize % t.streaming.line == 0
        for each, limit in (t.streaming, t.long_line_programs * in_lines), (tile, most):
            if (programs := self._programs(self.fit(each), t.medium_job)) <= min(limit, most):
                return self.resident(each, programs)
        return None

    def _fills(self, clusters: int, programs: int) -> bool:
        """Return whether jobs that each take a whole multiprocessor keep the GPU busy."""
        p, t, share = self.problem, self.tuning, clusters * programs / self.sms
        if programs <= t.well_packed:
            return share >= t.busy_share / (1 if p.batch_is_known else 2)
        at_once = self.sms // t.gpc * (2 if programs <= t.half_gpc else 1)
        return p.batch_is_known and share >= t.busy_share and clusters <= at_once
