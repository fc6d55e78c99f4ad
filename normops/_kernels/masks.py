"""The mask of valid positions, which is dense (samples, rows, span).

Padding may hold anything, so it is selected away and never multiplied by zero.
"""

import triton
import triton.language as tl

from .numeric import upcast, upcast_tile
from .sums import sum_pair_by_set, thread_sum
from .tiles import between, load_tile, round_down, tile_position, tile_start


@triton.jit
def load_valid(ptr, size, job, step, cfg: tl.constexpr):
    """Return which of a tile's lanes are the job's own, and valid."""
    _, owned, lane = tile_position(size, job, step, cfg)
    row, _ = tile_start(job, step, cfg)
    owned &= between(lane, job.begin, job.end, cfg)
    rows = tl.arange(0, cfg.tile.rows)
    position = row * size.row_chunks.to(tl.int64) + rows
    if cfg.tile.channels_last:
        # Loaded as a tile, the mask would get a layout of its own, and x would be converted to it.
        flags = tl.load(ptr.mask + job.position + position, rows < job.rows - row, other=0)
        flags = flags[:, None, None]
    else:
        position = job.position + position[:, None, None] * size.span
        position += lane * size.span_chunks.to(tl.int64)
        position = position if cfg.tile.ragged else round_down(position, cfg)
        position += tl.arange(0, cfg.tile.span)[None, None, :]
        flags = tl.load(ptr.mask + position.broadcast_to(owned.shape), owned, other=0)
    return owned & (flags != 0)


@triton.jit
def only_valid(tile, tiles, ptr):
    if ptr.mask is not None:
        tile = tl.where(tiles.valid, tile, 0.0)
    return tile


@triton.jit
def count_valid(valid, cfg: tl.constexpr):
    return thread_sum(upcast(valid, cfg), cfg)


@triton.jit
def _sum_and_count(x, valid, size, cfg: tl.constexpr):
    total = thread_sum(tl.where(valid, upcast_tile(x, cfg), 0.0), cfg)
    return sum_pair_by_set(total, count_valid(valid, cfg), size, cfg)


@triton.jit
def first_valid_values(tiles, ptr, size, job, cfg: tl.constexpr):
    """Return each group's sum and count over the job's first tiles, as few as give it a value."""
    total, count = _sum_and_count(tiles.x, tiles.valid, size, cfg)
    if cfg.tile.loops:
        step = 1
        while (step < job.steps) & (tl.min(tl.where(job.has_group, count, 1.0), 0) == 0):
            x = load_tile(ptr.x, size, job, step, False, cfg)
            more = _sum_and_count(x, load_valid(ptr, size, job, step, cfg), size, cfg)
            total, count = total + more[0], count + more[1]
            step += 1
    return total, count
