"""The buffer between steps. Every value has one writer, so results are deterministic.

partials       [4, set, part]               from reduce to merge, except in a cluster
coefficients   [4, set]                     from a merge launch to apply
terms          [sample, term, 2, channel]   from reduce to batch_sum; 3 with PReLU
mean errors    [set]                        from merge to batch_sum
"""

import triton
import triton.language as tl

from .shared import gather_partials


@triton.jit
def store_planes(pointers, stride, values, mask):
    for plane in tl.static_range(len(values)):
        tl.store(pointers + plane * stride, values[plane], mask)


@triton.jit
def load_planes(pointers, stride, mask, cfg: tl.constexpr):
    """Where there are fewer than four values, the compiler drops the other loads."""
    # Within one launch, L1 may hold a line from before another program wrote it. Only then is it
    # bypassed, because programs that all ask L2 for the same line queue up.
    SAME_LAUNCH: tl.constexpr = cfg.launch.stage == "pipelined" or cfg.launch.stage == "team"
    cache: tl.constexpr = ".cg" if SAME_LAUNCH else ""
    return (
        tl.load(pointers, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + stride, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + 2 * stride, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + 3 * stride, mask, other=0.0, cache_modifier=cache),
    )


@triton.jit
def store_partial(ptr, size, job, partial):
    pointers = ptr.scratch + job.set * size.parts + job.part
    store_planes(pointers, job.sets * size.parts, partial, job.has_group)


@triton.jit
def load_partials(ptr, size, job, first, cfg: tl.constexpr):
    """Load [tile_groups, tile_parts] partials from part `first` on, and zeros past the last."""
    if cfg.launch.stage == "cluster":
        partials = gather_partials(size, job, cfg)
    else:
        part = first + tl.arange(0, cfg.tile.parts)[None, :]
        pointers = ptr.scratch + job.set[:, None] * size.parts + part
        mask = job.has_group[:, None] & (part < size.parts)
        partials = load_planes(pointers, job.sets * size.parts, mask, cfg)
    return partials


@triton.jit
def coefficient_pointers(ptr, size, job):
    return ptr.scratch + 4 * job.sets * size.parts + job.set


@triton.jit
def store_coefficients(ptr, size, job, coeffs):
    store_planes(coefficient_pointers(ptr, size, job), job.sets, coeffs, job.has_group)


@triton.jit
def load_coefficients(ptr, size, job, cfg: tl.constexpr):
    return load_planes(coefficient_pointers(ptr, size, job), job.sets, job.has_group, cfg)


@triton.jit
def term_pointers(ptr, size, term, channel):
    """Point to the first plane of terms. Each further plane is `size.channels` on."""
    PLANES: tl.constexpr = 2 if ptr.dprelu is None else 3
    return ptr.scratch + size.terms_at + term * PLANES * size.channels + channel


@triton.jit
def store_terms(ptr, size, term, channel, values, mask):
    store_planes(term_pointers(ptr, size, term, channel), size.channels, values, mask)


@triton.jit
def store_row_terms(ptr, size, term, row, values):
    """Store [tile_rows, 2] terms, where the rows are the channels.

    One store halves the barriers.
    """
    planes = ptr.scratch + size.terms_at + (2 * term + tl.arange(0, 2)[None, :]) * size.rows
    tl.store(planes + row[:, None], values, (row < size.rows)[:, None])
