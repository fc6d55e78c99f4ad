"""The two loops over a job's tiles."""

import triton
import triton.language as tl

from .signs import load_signs
from .tiles import load_mask, load_tile, prefetch_tile, tile_position


@triton.jit
def load_tiles(ptr, size, job, step, last_use: tl.constexpr, cfg: tl.constexpr):
    """A tile each of x, dy and the residual or signs. The compiler drops unused loads."""
    x = load_tile(ptr.x, size, job, step, last_use, cfg)
    dy, residual = x, x
    if cfg.math.backward:
        dy = load_tile(
            ptr.dresidual if cfg.math.reuse_dz else ptr.dy, size, job, step, last_use, cfg
        )
    if ptr.residual is not None:
        residual = load_tile(ptr.residual, size, job, step, last_use, cfg)
    elif ptr.signs is not None:
        origin, _, _ = tile_position(size, job, step, cfg)
        residual = load_signs(ptr, origin, job.offsets, load_mask(size, job, step, cfg), cfg)
    return x, dy, residual


@triton.jit
def prefetch(ptr, size, job, step, cfg: tl.constexpr):
    prefetch_tile(ptr.x, size, job, step, cfg)
    if cfg.math.backward:
        prefetch_tile(ptr.dresidual if cfg.math.reuse_dz else ptr.dy, size, job, step, cfg)


@triton.jit
def reduce_loop(body: tl.constexpr, sums, params, tiles, ptr, size, job, cfg: tl.constexpr):
    """Fold `body` over the job, given its first tiles."""
    sums = body(sums, params, tiles, ptr, size, job, 0, cfg)
    if cfg.tile.loops:
        step = 1
        while step < job.steps:
            tiles_now = load_tiles(ptr, size, job, step, False, cfg)
            if cfg.tile.prefetch > 0:
                prefetch(ptr, size, job, step + cfg.tile.prefetch, cfg)
            sums = body(sums, params, tiles_now, ptr, size, job, step, cfg)
            step += 1
    return sums


@triton.jit
def apply_loop(body: tl.constexpr, params, tiles, ptr, size, job, cfg: tl.constexpr):
    """Run `body` over the job, given its last tiles: what was read last is likeliest cached."""
    # A ragged store ends in a branch. Given two copies of it, LLVM merges them into a loop with
    # two entries, and ptxas 12.8 then lets diverged warps through barriers. So it gets one copy.
    PEELED: tl.constexpr = not (cfg.tile.ragged and cfg.tile.loops)
    if PEELED:
        body(params, tiles, ptr, size, job, job.steps - 1, cfg)
    if cfg.tile.loops:
        step = job.steps - (2 if PEELED else 1)
        while step >= 0:
            tiles_now = load_tiles(ptr, size, job, step, True, cfg)
            if cfg.tile.prefetch > 0 and cfg.launch.stage == "apply":
                prefetch(ptr, size, job, step - cfg.tile.prefetch, cfg)
            body(params, tiles_now, ptr, size, job, step, cfg)
            step -= 1


@triton.jit
def load_first_tiles(ptr, size, job, cfg: tl.constexpr):
    """The first tiles, asked for early so that they arrive while the parameters load."""
    tiles = load_tiles(ptr, size, job, 0, False, cfg)
    for ahead in tl.static_range(1, cfg.tile.prefetch + 1):
        prefetch(ptr, size, job, ahead, cfg)
    return tiles


@triton.jit
def load_last_tiles(ptr, size, job, cfg: tl.constexpr):
    tiles = load_tiles(ptr, size, job, job.steps - 1, True, cfg)
    if cfg.launch.stage == "apply":
        for ahead in tl.static_range(1, cfg.tile.prefetch + 1):
            prefetch(ptr, size, job, job.steps - 1 - ahead, cfg)
    return tiles
