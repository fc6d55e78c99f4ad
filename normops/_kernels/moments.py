"""Moments, as tiles and ranks exchange them: a count, a mean and a biased variance for each set.

moments     fp64 [part, 3, set]    what a merge starts from, in place of partials
merged      fp64 [3, set]          what it arrives at
dmoments    fp64 [2, set]          the gradients of the mean and the variance

A fused SyncBatchNorm exchanges a `message` instead, which is stock's, in the accumulation type:

forward     [part, 2 · set + 1]    the means, the rstds and one count
backward    [2 · set]              Σdz, and then Σdz·(x - mean)
"""

import triton
import triton.language as tl

from .numeric import load_vector, upcast
from .scratch import store_planes


@triton.jit
def load_moments(ptr, size, job, first, scalars, cfg: tl.constexpr):
    """Load [tile_groups, tile_parts] moments from part `first` on, in the form of partials."""
    part = first + tl.arange(0, cfg.tile.parts)[None, :]
    pointers = ptr.moments + 3 * job.sets * part + job.set[:, None]
    present = job.has_group[:, None] & (part < size.parts)
    count = tl.load(pointers, present, other=0.0)
    mean = tl.load(pointers + job.sets, present, other=0.0)
    variance = tl.load(pointers + 2 * job.sets, present, other=0.0)
    if ptr.out is not None:  # A norm takes a lone part's statistics, whatever its count.
        stands = present & (size.parts == 1) & (count < 1) & (variance + scalars.eps > 0)
        count = tl.where(stands, 1.0, count)
    mean, m2 = tl.where(count > 0, mean, 0.0), tl.where(count > 0, count * variance, 0.0)
    rounded = upcast(mean, cfg)
    return upcast(count, cfg), rounded, upcast(mean - rounded, cfg), upcast(m2, cfg)


@triton.jit
def load_ranks(ptr, size, job, first, scalars, cfg: tl.constexpr):
    """Load SyncBatchNorm's statistics from rank `first` on, in the form of partials."""
    rank = first + tl.arange(0, cfg.tile.parts)[None, :]
    if ptr.message is None:
        means, rstds, row = ptr.rank_mean, ptr.rank_rstd, rank * size.groups
        count = load_vector(ptr.counts, rank, rank < size.parts, 0.0, cfg)
    else:
        means, rstds, row = ptr.message, ptr.message + size.groups, rank * (2 * size.groups + 1)
        count = load_vector(rstds + size.groups, row, rank < size.parts, 0.0, cfg)
    index, present = row + job.group[:, None], job.has_group[:, None] & (count > 0)
    mean = load_vector(means, index, present, 0.0, cfg)
    rstd = load_vector(rstds, index, present, 1.0, cfg)
    return count, mean, tl.zeros_like(mean), count * (1 / (rstd * rstd) - scalars.eps)


@triton.jit
def store_message(first, second, ptr, size, job):
    """Store the two values that each channel has in a message."""
    if ptr.message is not None:
        store_planes(ptr.message + job.group, size.groups, (first, second), job.has_group)


@triton.jit
def store_moments(totals, ptr, job):
    if ptr.merged is not None:
        count, mean = totals[0].to(tl.float64), totals[1].to(tl.float64) + totals[2].to(tl.float64)
        variance = totals[3].to(tl.float64) / tl.maximum(count, 1.0)
        store_planes(ptr.merged + job.set, job.sets, (count, mean, variance), job.has_group)


@triton.jit
def store_gradient(sum_dz, sum_dz_xc, rstd, ptr, job):
    """Turn backward's two sums, with the weights in them, into the gradient of the moments."""
    rstd = rstd.to(tl.float64)
    gradient = -rstd * sum_dz, -0.5 * rstd * rstd * rstd * sum_dz_xc
    store_planes(ptr.dmoments + job.set, job.sets, gradient, job.has_group)


@triton.jit
def load_count(ptr, job):
    return tl.maximum(tl.load(ptr.moments + job.set, job.has_group, other=0.0), 1.0)


@triton.jit
def line_of_gradient(centre, ptr, job, cfg: tl.constexpr):
    """Return the slope and the offset in x - `centre` that dx loses through x's own moments."""
    share = -1 / load_count(ptr, job)
    mean = tl.load(ptr.moments + job.sets + job.set, job.has_group, other=0.0)
    dmean = tl.load(ptr.dmoments + job.set, job.has_group, other=0.0)
    slope = 2 * share * tl.load(ptr.dmoments + job.sets + job.set, job.has_group, other=0.0)
    return upcast(slope, cfg), upcast(share * dmean + slope * (centre - mean), cfg)
