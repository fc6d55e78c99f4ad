"""What programs leave for each other. Every value has one writer, so no order is left to chance.

partials   [set, 3, part]               from reduce to merge
totals     [set, 3]                     from a merge launch to apply
terms      [sample, term, 2, channel]   to finish
shifts     [set]                        to finish, where the saved mean was rounded
"""

import triton
import triton.language as tl


@triton.jit
def set_index(size, job):
    return job.sample * size.groups + job.group


@triton.jit
def store_triple(pointers, stride, triple, mask):
    for plane in tl.static_range(3):
        tl.store(pointers + plane * stride, triple[plane], mask)


@triton.jit
def load_triple(pointers, stride, mask):
    # ".cg" reads L2: this multiprocessor's L1 may hold the line from before it was written.
    return (
        tl.load(pointers, mask, other=0.0, cache_modifier=".cg"),
        tl.load(pointers + stride, mask, other=0.0, cache_modifier=".cg"),
        tl.load(pointers + 2 * stride, mask, other=0.0, cache_modifier=".cg"),
    )


@triton.jit
def store_partial(t, size, job, partial):
    pointers = t.scratch + set_index(size, job) * 3 * size.parts + job.part
    store_triple(pointers, size.parts, partial, job.has_group)


@triton.jit
def load_partials(t, size, job, first, V: tl.constexpr):
    """[tile_groups, tile_parts] partials from part `first` on; zeros past the last."""
    part = first + tl.arange(0, V.tile_parts)[None, :]
    pointers = t.scratch + set_index(size, job)[:, None] * 3 * size.parts + part
    return load_triple(pointers, size.parts, job.has_group[:, None] & (part < size.parts))


@triton.jit
def store_totals(t, size, job, totals):
    store_triple(t.scratch + size.totals_at + set_index(size, job) * 3, 1, totals, job.has_group)


@triton.jit
def load_totals(t, size, job):
    return load_triple(t.scratch + size.totals_at + set_index(size, job) * 3, 1, job.has_group)


@triton.jit
def term_pointers(t, size, term, channel):
    """The first of a pair of terms. The second is `size.channels` further on."""
    return t.scratch + size.terms_at + term * 2 * size.channels + channel


@triton.jit
def store_terms(t, size, term, channel, first, second, mask):
    pointers = term_pointers(t, size, term, channel)
    tl.store(pointers, first, mask)
    tl.store(pointers + size.channels, second, mask)
