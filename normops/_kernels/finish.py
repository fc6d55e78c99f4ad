"""Sums over samples, for parameter gradients and InstanceNorm's running statistics."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .numeric import add_compensated, blend, divide, sum_pair, widen, write
from .scratch import term_pointers


@triton.jit
def finish(index, t, size, scalars, V: tl.constexpr):
    sample, terms = tl.cast(0, tl.int64), size.samples * size.terms
    if V.per_sample:  # there is a row of programs for each sample
        columns = tl.cdiv(size.channels, V.finish_channels)
        sample, index, terms = (index // columns).to(tl.int64), index % columns, size.terms
    channel = index * V.finish_channels + tl.arange(0, V.finish_channels)
    has_channel = channel < size.channels

    # Channels come first, so that Triton lays the shifts out as it does the terms.
    ROWS: tl.constexpr = V.finish_rows
    first = widen(tl.zeros((channel.numel, ROWS), tl.float32), V)
    second, first_lost, second_lost = first, first, first
    start = 0
    while start < terms:
        if V.early:
            gdc_wait()  # in the loop, so that what is hoisted out of it comes first
        term = start + tl.arange(0, ROWS)[None, :]
        pointers = term_pointers(t, size, sample * size.terms + term, channel[:, None])
        mask = (term < terms) & has_channel[:, None]
        plain = tl.load(pointers, mask, other=0.0)
        product = tl.load(pointers + size.channels, mask, other=0.0)
        if V.recentre and t.dweight is not None:
            sets = (sample + divide(term, size.terms, size.over_terms)[0]) * size.groups
            sets += divide(channel, size.width, size.over_width)[0][:, None]
            product -= plain * tl.load(t.scratch + size.shifts_at + sets, mask, other=0.0)
        first, first_lost = add_compensated(first, first_lost, plain)
        second, second_lost = add_compensated(second, second_lost, product)
        start += ROWS
    first, second = sum_pair(first, second, 1)

    if V.backward:
        write(t.dbias, sample * size.channels + channel, first, has_channel)
        write(t.dweight, sample * size.channels + channel, second, has_channel)
    else:
        samples = widen(size.samples, V)
        blend(t.running_mean, channel, first / samples, has_channel, scalars.momentum, V)
        blend(t.running_var, channel, second / samples, has_channel, scalars.momentum, V)
