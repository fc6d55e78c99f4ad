"""Channels-first tensors in a channels-last call: (samples, channels, rows) in memory.

Their tiles are accessed along the rows, and Triton transposes them in shared memory.
"""

import triton
import triton.language as tl

from .arguments import Config
from .numeric import downcast
from .tiles import load_tile, prefetch_tile, prefetch_vectors, store_tile, tile_start


@triton.jit
def _whole_vectors(value, cfg: tl.constexpr):
    BITS: tl.constexpr = cfg.tile.row_vector.bit_length() - 1
    return value >> BITS << BITS


@triton.constexpr_function
def _is_transposed(name: str, cfg: Config) -> bool:
    return name in cfg.tile.transposed


@triton.jit
def _locate(size, job, step, cfg: tl.constexpr):
    """Return a tile's origin, and its [channels, rows] offsets and mask."""
    rows, channel = _whole_vectors(size.rows, cfg), tl.arange(0, cfg.tile.channels)
    row, _ = tile_start(job, step, cfg)
    origin = (job.sample * size.channels + job.first_channel) * rows
    origin += job.chunk.to(tl.int64) * cfg.tile.rows + row * size.row_chunks.to(tl.int64)
    lane = tl.arange(0, cfg.tile.rows)[None, :]
    mask = job.has_channel[:, None] & (lane < _whole_vectors(job.rows - row, cfg))
    return _whole_vectors(origin, cfg), channel[:, None] * rows + lane, mask


@triton.jit
def load_in_layout(
    NAME: tl.constexpr, pointer, size, job, step, last_use: tl.constexpr, cfg: tl.constexpr
):
    if _is_transposed(NAME, cfg):
        origin, offsets, mask = _locate(size, job, step, cfg)
        tile = tl.trans(tl.load(pointer + origin + offsets, mask, other=0.0))
        tile = tile.reshape(cfg.tile.rows, cfg.tile.channels, 1)
    else:
        tile = load_tile(pointer, size, job, step, last_use, cfg)
    return tile


@triton.jit
def prefetch_in_layout(NAME: tl.constexpr, pointer, size, job, step, cfg: tl.constexpr):
    if _is_transposed(NAME, cfg):
        origin, offsets, mask = _locate(size, job, step, cfg)
        wanted = mask & (tl.cast(step, tl.uint32) < job.steps)
        prefetch_vectors(pointer + origin, offsets, wanted, cfg.tile.row_vector)
    else:
        prefetch_tile(pointer, size, job, step, cfg)


@triton.jit
def store_in_layout(NAME: tl.constexpr, pointer, tile, size, job, step, cfg: tl.constexpr):
    if _is_transposed(NAME, cfg):
        origin, offsets, mask = _locate(size, job, step, cfg)
        tile = downcast(tile, pointer).reshape(cfg.tile.rows, cfg.tile.channels)
        tl.store(pointer + origin + offsets, tl.trans(tile), mask)
    else:
        store_tile(pointer, tile, size, job, step, cfg)
