"""What programs leave for each other. Every value has one writer, so no order is left to chance.

partials   [4, set, part]               from reduce to merge
factors    [4, set]                     from a merge launch to apply
terms      [sample, term, 2, channel]   to finish
shifts     [set]                        to finish, where the saved mean was rounded
"""

import triton
import triton.language as tl


@triton.jit
def store_planes(pointers, stride, values, mask):
    for plane in tl.static_range(len(values)):
        tl.store(pointers + plane * stride, values[plane], mask)


@triton.jit
def load_planes(pointers, stride, mask, V: tl.constexpr):
    """Where there are fewer than four values, the compiler drops the other loads."""
    # Within one launch, L1 may hold a line from before another program wrote it. Only then is it
    # bypassed, because programs that all ask L2 for the same line queue up.
    cache: tl.constexpr = ".cg" if V.role == "lagged" else ""
    return (
        tl.load(pointers, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + stride, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + 2 * stride, mask, other=0.0, cache_modifier=cache),
        tl.load(pointers + 3 * stride, mask, other=0.0, cache_modifier=cache),
    )


@triton.jit
def partials(t, size):
    return t.scratch + (size.partials_at >> 2 << 2)  # so the compiler knows that it is aligned


@triton.jit
def store_partial(t, size, job, partial):
    pointers = partials(t, size) + job.set * size.parts + job.part
    store_planes(pointers, job.sets * size.parts, partial, job.has_group)


@triton.jit
def load_partials(t, size, job, first, V: tl.constexpr):
    """[tile_groups, tile_parts] partials from part `first` on; zeros past the last."""
    part = first + tl.arange(0, V.tile_parts)[None, :]
    pointers = partials(t, size) + job.set[:, None] * size.parts + part
    mask = job.has_group[:, None] & (part < size.parts)
    return load_planes(pointers, job.sets * size.parts, mask, V)


@triton.jit
def factor_pointers(t, size, job):
    return partials(t, size) + 4 * job.sets * size.parts + job.set


@triton.jit
def store_factors(t, size, job, factors):
    store_planes(factor_pointers(t, size, job), job.sets, factors, job.has_group)


@triton.jit
def load_factors(t, size, job, V: tl.constexpr):
    return load_planes(factor_pointers(t, size, job), job.sets, job.has_group, V)


@triton.jit
def term_pointers(t, size, term, channel):
    """The first of a pair of terms. The second is `size.channels` further on."""
    return t.scratch + size.terms_at + term * 2 * size.channels + channel


@triton.jit
def store_terms(t, size, term, channel, first, second, mask):
    pointers = term_pointers(t, size, term, channel)
    tl.store(pointers, first, mask)
    tl.store(pointers + size.channels, second, mask)
