"""The two loops over a job's tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .masks import keep_valid, load_valid
from .shared import await_copies, copy_tile, instruction, read_flags, read_tile
from .signs import load_signs
from .tiles import load_mask, load_tile, prefetch_tile, tile_position
from .transposed import load_in_layout, prefetch_in_layout


class Tiles(NamedTuple):
    """A tensor that is absent has x's tile here. The compiler drops the loads that go unused."""

    x: Any
    dy: Any
    residual: Any  # or the signs
    scale: Any
    skip: Any
    valid: Any


@triton.jit
def load_tiles(ptr, size, job, step, last_use: tl.constexpr, cfg: tl.constexpr):
    x = load_in_layout("x", ptr.x, size, job, step, last_use, cfg)
    dy, residual, scale, skip, valid = x, x, x, x, x
    if cfg.tile.resident:
        if cfg.math.backward:
            dy = read_tile(x, ptr.dy, 1, step, cfg)
        if ptr.mask is not None:
            valid = read_flags(x, ptr.x, job, step, cfg)
        x = read_tile(x, ptr.x, 0, step, cfg)
    elif ptr.dy is not None:
        gradient = ptr.dresidual if cfg.math.reuse_dz else ptr.dy
        dy = load_in_layout("dy", gradient, size, job, step, last_use, cfg)
        if len(cfg.tile.transposed) > 0:
            # Triton computes in the layout of the last load. The select makes it convert dy first.
            x = load_in_layout("x", ptr.x, size, job, step, True, cfg)
            dy = tl.where(size.parts > 0, dy, x.to(dy.dtype))
    if ptr.residual is not None:
        residual = load_tile(ptr.residual, size, job, step, last_use, cfg)
    elif ptr.signs is not None:
        origin, _, _ = tile_position(size, job, step, cfg)
        residual = load_signs(ptr, origin, job.offsets, load_mask(size, job, step, cfg), cfg)
    if ptr.scale is not None:
        scale = load_tile(ptr.scale, size, job, step, last_use, cfg)
    if ptr.skip is not None:
        skip = load_tile(ptr.skip, size, job, step, last_use, cfg)
    if ptr.mask is not None and not cfg.tile.resident:
        valid = load_valid(ptr, size, job, step, cfg)
    return Tiles(x, dy, residual, scale, skip, valid)


@triton.jit
def prefetch(ptr, size, job, step, cfg: tl.constexpr):
    prefetch_in_layout("x", ptr.x, size, job, step, cfg)
    if ptr.skip is not None:
        prefetch_tile(ptr.skip, size, job, step, cfg)
    if ptr.dy is not None:
        gradient = ptr.dresidual if cfg.math.reuse_dz else ptr.dy
        prefetch_in_layout("dy", gradient, size, job, step, cfg)


@triton.jit
def copy_tiles(ptr, size, job, step, cfg: tl.constexpr):
    copy_tile(ptr.x, 0, size, job, step, cfg)
    if cfg.math.backward:
        copy_tile(ptr.dy, 1, size, job, step, cfg)
    if ptr.residual is not None:
        prefetch_tile(ptr.residual, size, job, step, cfg)
    if ptr.skip is not None:
        prefetch_tile(ptr.skip, size, job, step, cfg)


@triton.jit
def reduce_loop(body: tl.constexpr, sums, params, tiles, ptr, size, job, cfg: tl.constexpr):
    """Fold `body` over the job, given its first tiles."""
    sums = body(sums, params, tiles, ptr, size, job, 0, cfg)
    if cfg.tile.loops:
        step = 1
        while step < job.steps:
            if cfg.tile.resident:
                if step + cfg.tile.prefetch < job.steps:
                    copy_tiles(ptr, size, job, step + cfg.tile.prefetch, cfg)
                instruction("cp.async.commit_group;")
                await_copies(cfg.tile.prefetch)
            tiles_now = load_tiles(ptr, size, job, step, False, cfg)
            if cfg.tile.prefetch > 0 and not cfg.tile.resident:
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
def load_first_tiles(load_parameters: tl.constexpr, ptr, size, job, scalars, cfg: tl.constexpr):
    """Load the first tiles, and the parameters while those are on their way."""
    if cfg.tile.resident:
        step = 0
        while step < tl.minimum(job.steps, cfg.tile.prefetch + 1):
            copy_tiles(ptr, size, job, step, cfg)
            instruction("cp.async.commit_group;")
            step += 1
        params = load_parameters(ptr, size, job, scalars, cfg)
        if ptr.mask is not None:
            keep_valid(ptr, size, job, cfg)
        while step <= cfg.tile.prefetch:  # A wait counts commits, so a short job adds empty ones.
            instruction("cp.async.commit_group;")
            step += 1
        await_copies(cfg.tile.prefetch)
        tiles = load_tiles(ptr, size, job, 0, False, cfg)
    else:
        tiles = load_tiles(ptr, size, job, 0, False, cfg)
        for ahead in tl.static_range(1, cfg.tile.prefetch + 1):
            prefetch(ptr, size, job, ahead, cfg)
        params = load_parameters(ptr, size, job, scalars, cfg)
    return tiles, params


@triton.jit
def load_last_tiles(ptr, size, job, cfg: tl.constexpr):
    tiles = load_tiles(ptr, size, job, job.steps - 1, True, cfg)
    if cfg.launch.stage == "apply":
        for ahead in tl.static_range(1, cfg.tile.prefetch + 1):
            prefetch(ptr, size, job, job.steps - 1 - ahead, cfg)
    return tiles
