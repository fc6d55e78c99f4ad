"""The two loops over a job's tiles."""

import triton
import triton.language as tl

from .tiles import load_tile, prefetch_tile


@triton.jit
def fetch(t, size, job, step, last_use: tl.constexpr, V: tl.constexpr):
    """A tile each of x, dy and the residual. The compiler drops the loads that go unused."""
    x = load_tile(t.x, size, job, step, last_use, V)
    dy, residual = x, x
    if V.backward:
        dy = load_tile(t.dresidual if V.rereads else t.dy, size, job, step, last_use, V)
    if t.residual is not None:
        residual = load_tile(t.residual, size, job, step, last_use, V)
    return x, dy, residual


@triton.jit
def prefetch(t, size, job, step, V: tl.constexpr):
    prefetch_tile(t.x, size, job, step, V)
    if V.backward:
        prefetch_tile(t.dresidual if V.rereads else t.dy, size, job, step, V)


@triton.jit
def sweep_up(visit: tl.constexpr, sums, known, tiles, t, size, job, V: tl.constexpr):
    """Fold `visit` over the job, given its first tiles."""
    sums = visit(sums, known, tiles, t, size, job, 0, V)
    if V.loops:
        step = 1
        while step < job.steps:
            tiles_now = fetch(t, size, job, step, False, V)
            if V.prefetch > 0:
                prefetch(t, size, job, step + V.prefetch, V)
            sums = visit(sums, known, tiles_now, t, size, job, step, V)
            step += 1
    return sums


@triton.jit
def sweep_down(visit: tl.constexpr, known, tiles, t, size, job, V: tl.constexpr):
    """Run `visit` over the job, given its last tiles: what was read last is likeliest cached."""
    # A ragged store ends in a branch. Given two copies of it, LLVM merges them into a loop with
    # two entries, and ptxas 12.8 then lets diverged warps through barriers. So it gets one copy.
    PEELED: tl.constexpr = not (V.ragged and V.loops)
    if PEELED:
        visit(known, tiles, t, size, job, job.steps - 1, V)
    if V.loops:
        step = job.steps - (2 if PEELED else 1)
        while step >= 0:
            tiles_now = fetch(t, size, job, step, True, V)
            if V.prefetch > 0 and V.role == "apply":
                prefetch(t, size, job, step - V.prefetch, V)
            visit(known, tiles_now, t, size, job, step, V)
            step -= 1


@triton.jit
def start_up(t, size, job, V: tl.constexpr):
    """The first tiles, asked for early so that they arrive while the parameters load."""
    tiles = fetch(t, size, job, 0, False, V)
    for ahead in tl.static_range(1, V.prefetch + 1):
        prefetch(t, size, job, ahead, V)
    return tiles


@triton.jit
def start_down(t, size, job, V: tl.constexpr):
    tiles = fetch(t, size, job, job.steps - 1, True, V)
    if V.role == "apply":
        for ahead in tl.static_range(1, V.prefetch + 1):
            prefetch(t, size, job, job.steps - 1 - ahead, V)
    return tiles
