"""Sums over samples, for parameter gradients and InstanceNorm's running statistics."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .numeric import (
    add_compensated,
    fast_divmod,
    load_running,
    store_vector,
    sum_pair,
    upcast,
    update_running,
)
from .scratch import term_pointers
from .shared import instruction, read_peer, term_addresses

READS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def batch_sum(index, ptr, size, scalars, cfg: tl.constexpr):
    sample, terms = tl.cast(0, tl.int64), size.samples * size.terms
    if cfg.math.per_sample and cfg.math.backward:  # There is a row of programs for each sample.
        columns = tl.cdiv(size.channels, cfg.tile.sum_channels)
        sample, index, terms = (index // columns).to(tl.int64), index % columns, size.terms
    channel = index * cfg.tile.sum_channels + tl.arange(0, cfg.tile.sum_channels)
    has_channel = channel < size.channels

    # Channels come first, so that Triton gives the mean errors the terms' register layout.
    ROWS: tl.constexpr = cfg.tile.sum_rows
    first = upcast(tl.zeros((channel.numel, ROWS), tl.float32), cfg)
    second, third, first_lost, second_lost, third_lost = first, first, first, first, first
    start = 0
    while start < terms:
        if cfg.launch.pdl_follows:
            gdc_wait()  # Address arithmetic is hoisted out of the loop, and so runs before this.
        term = start + tl.arange(0, ROWS)[None, :]
        pointers = term_pointers(ptr, size, sample * size.terms + term, channel[:, None])
        mask = (term < terms) & has_channel[:, None]
        first_term = tl.load(pointers, mask, other=0.0)
        second_term = tl.load(pointers + size.channels, mask, other=0.0)
        if cfg.math.correct_mean and ptr.dweight is not None:
            sets = (sample + fast_divmod(term, size.terms, size.inv_terms)[0]) * size.groups
            sets += fast_divmod(channel, size.width, size.inv_width)[0][:, None]
            second_term -= first_term * tl.load(
                ptr.scratch + size.errors_at + sets, mask, other=0.0
            )
        first, first_lost = add_compensated(first, first_lost, first_term)
        second, second_lost = add_compensated(second, second_lost, second_term)
        if ptr.dprelu is not None:
            third_term = tl.load(pointers + 2 * size.channels, mask, other=0.0)
            third, third_lost = add_compensated(third, third_lost, third_term)
        start += ROWS
    first, second = sum_pair(first, second, 1)

    if cfg.math.backward:
        store_vector(ptr.dbias, sample * size.channels + channel, first, has_channel)
        store_vector(ptr.dweight, sample * size.channels + channel, second, has_channel)
        store_vector(ptr.dprelu, channel, tl.sum(third, 1), has_channel)
    else:
        samples, old = upcast(size.samples, cfg), load_running(ptr, channel, has_channel, cfg)
        mean, variance = first / samples, second / samples
        update_running(ptr, channel, old, mean, variance, has_channel, scalars.momentum, cfg)


@triton.jit
def cluster_sum(ptr, size, job, cfg: tl.constexpr):
    """Do `batch_sum`'s work within a cluster that spans the batch and has published its terms."""
    instruction("barrier.cluster.wait.acquire;")
    if job.sample + job.chunk == 0:
        address, dbias = term_addresses(cfg), tl.zeros(job.channel.shape, tl.float32)
        dweight, dprelu, term = dbias, dbias, 0
        while term < size.samples * size.terms:
            for _ in tl.static_range(READS_IN_FLIGHT):
                sample, chunk = term, 0
                if cfg.launch.stage == "cluster":
                    sample, chunk = fast_divmod(term, size.terms, size.inv_terms)
                rank = sample * size.parts + job.part + chunk
                first, second, third, error = read_peer(address, rank, sample < size.samples)
                if cfg.math.correct_mean and cfg.launch.stage == "cluster":
                    second -= first * error
                dbias, dweight, dprelu = dbias + first, dweight + second, dprelu + third
                term += 1
        store_vector(ptr.dbias, job.channel, dbias, job.has_channel)
        store_vector(ptr.dweight, job.channel, dweight, job.has_channel)
        store_vector(ptr.dprelu, job.channel, dprelu, job.has_channel)
    instruction("barrier.cluster.arrive.relaxed;")
