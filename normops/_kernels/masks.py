"""The mask of valid positions, which is dense (samples, rows, span).

A tile's mask is one integer for each vector, with a bit for each value. That takes few registers.
Padding may hold anything, so it is selected away and never multiplied by zero.
"""

import triton
import triton.language as tl

from .numeric import upcast, upcast_tile
from .sums import sum_by_set, thread_sum
from .tiles import every, load_mask, load_tile, tile_start


@triton.jit
def _per_vector(value, cfg: tl.constexpr):
    return every(
        cfg.tile.vector, value.broadcast_to(cfg.tile.rows, cfg.tile.channels, cfg.tile.span)
    )


@triton.jit
def _locate(size, job, step, cfg: tl.constexpr):
    """Return a tile's first position, each vector's offset from it, and which are loaded."""
    row, lane = tile_start(job, step, cfg)
    row = row * size.row_chunks.to(tl.int64)
    offsets = tl.arange(0, cfg.tile.rows)[:, None, None]
    if cfg.tile.channels_last:
        first = job.position + row
    else:
        first = job.position + row * size.span + lane * size.span_chunks.to(tl.int64)
        offsets = offsets * size.span.to(tl.int32) + tl.arange(0, cfg.tile.span)[None, None, :]
        offsets -= job.head
    return first, _per_vector(offsets, cfg), _per_vector(load_mask(size, job, step, cfg), cfg)


@triton.constexpr_function
def _word(values: int) -> tl.dtype:
    return {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}[values]


@triton.jit
def _bits(word, cfg: tl.constexpr):
    """Give each byte of a word one bit, which is set if the byte is not zero."""
    low = word.to(tl.uint32)
    bits = ((((low & 0x7F7F7F7F) + 0x7F7F7F7F | low) & 0x80808080) * 0x00204081) >> 28
    if cfg.tile.vector == 8:
        high = (word >> 32).to(tl.uint32)
        bits |= ((((high & 0x7F7F7F7F) + 0x7F7F7F7F | high) & 0x80808080) * 0x00204081) >> 28 << 4
    return bits.to(tl.int32)


@triton.jit
def _load_ragged(first, offsets, loaded, ptr, size, job, step, cfg: tl.constexpr):
    """A vector's flags lie across two aligned words, of which the mask's last may be incomplete."""
    VECTOR: tl.constexpr = cfg.tile.vector
    LOG: tl.constexpr = VECTOR.bit_length() - 1
    length = size.samples.to(tl.int64) * size.rows * size.span
    tail = tl.cast(0, tl.int32)
    for byte in tl.static_range(VECTOR - 1):
        place = (length >> LOG << LOG) + byte
        tail |= (tl.load(ptr.mask + place, place < length, other=0) != 0).to(tl.int32) << byte
    words = ptr.mask.to(tl.pointer_type(_word(VECTOR))) + (first >> LOG)
    last = tl.minimum((length >> LOG) - (first >> LOG), 2**30).to(tl.int32)
    offsets += first.to(tl.int32) & (VECTOR - 1)
    word = offsets >> LOG
    before = loaded & (word < last) & ((word >= 0) | (first >= VECTOR))
    low = _bits(tl.load(words + word, before, other=0), cfg)
    high = _bits(tl.load(words + word + 1, loaded & (word + 1 < last), other=0), cfg)
    low, high = tl.where(word == last, tail, low), tl.where(word + 1 == last, tail, high)
    bits = (high << VECTOR | low) >> (offsets & (VECTOR - 1))
    # The lanes outside the job's own belong to the spans before and after it.
    lane = tile_start(job, step, cfg)[1] + tl.arange(0, cfg.tile.span)[None, None, :]
    begin = tl.minimum(tl.maximum(_per_vector(job.begin - lane, cfg), 0), VECTOR)
    end = tl.minimum(tl.maximum(_per_vector(job.end - lane, cfg), begin), VECTOR)
    return tl.where(loaded, bits & ((1 << end) - (1 << begin)), 0)


@triton.jit
def load_valid(ptr, size, job, step, cfg: tl.constexpr):
    """Return the bits of a tile's values that are the job's own, and valid."""
    first, offsets, loaded = _locate(size, job, step, cfg)
    if cfg.tile.channels_last:
        bits = tl.where(tl.load(ptr.mask + first + offsets, loaded, other=0) != 0, -1, 0)
    elif cfg.tile.ragged:
        bits = _load_ragged(first, offsets, loaded, ptr, size, job, step, cfg)
    else:
        words = (ptr.mask + first + offsets).to(tl.pointer_type(_word(cfg.tile.vector)))
        bits = _bits(tl.load(tl.max_contiguous(words, 1), loaded, other=0), cfg)
    return bits


@triton.jit
def prefetch_valid(ptr, size, job, step, cfg: tl.constexpr):
    """Bring the flags into L1. A load from L2 at each step would stall a job in shared memory."""
    first, offsets, loaded = _locate(size, job, step, cfg)
    wanted = loaded & (tl.cast(step, tl.uint32) < job.steps) & (offsets >= 0)
    tl.inline_asm_elementwise(
        "@$2 prefetch.global.L1 [$1];", "=r,l,b", [ptr.mask + first + offsets, wanted],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def select_valid(tile, bits, cfg: tl.constexpr):
    if cfg.tile.channels_last:
        valid = (bits != 0)[:, None].broadcast_to(bits.numel, cfg.tile.vector)
    else:
        valid = (bits[:, None] & (1 << tl.arange(0, cfg.tile.vector)[None, :])) != 0
    return tl.where(valid.reshape(tile.shape), tile, 0.0)


@triton.jit
def only_valid(tile, tiles, ptr, cfg: tl.constexpr):
    if ptr.mask is not None:
        tile = select_valid(tile, tiles.valid, cfg)
    return tile


@triton.jit
def zero_counts(cfg: tl.constexpr):
    VALUES: tl.constexpr = cfg.tile.rows * cfg.tile.channels * cfg.tile.span
    return tl.zeros((max(VALUES // cfg.tile.vector, 1),), tl.int32)


@triton.jit
def count_valid(bits, cfg: tl.constexpr):
    """Count each vector's valid positions."""
    if cfg.tile.channels_last:
        count = -bits
    else:  # The first product spreads the bits over nibbles, and the second adds them up.
        count = ((bits.to(tl.uint32) * 0x08040201 >> 3) & 0x11111111) * 0x11111111 >> 28
    return count.to(tl.int32)


@triton.jit
def count_by_set(counts, size, job, cfg: tl.constexpr):
    """Turn a sum of `count_valid`'s results into each group's number of valid values."""
    if cfg.tile.ragged and cfg.tile.channels > 1:  # Each channel has a window of its own.
        counts = counts.reshape(cfg.tile.rows, cfg.tile.channels, cfg.tile.span // cfg.tile.vector)
        count = sum_by_set(upcast(tl.sum(counts, 0, keep_dims=True), cfg), size, cfg)
    else:
        is_first = _per_vector(tl.arange(0, cfg.tile.channels)[None, :, None] == 0, cfg)
        positions = upcast(tl.sum(tl.where(is_first, counts, 0), 0), cfg)
        count = tl.where(job.has_group, positions * upcast(job.group_channels, cfg), 0.0)
    return count


@triton.jit
def _sum_and_count(x, bits, size, job, cfg: tl.constexpr):
    total = sum_by_set(thread_sum(select_valid(upcast_tile(x, cfg), bits, cfg), cfg), size, cfg)
    return total, count_by_set(count_valid(bits, cfg), size, job, cfg)


@triton.jit
def _lacks_values(count, job):
    return tl.min(tl.where(job.has_group, count, 1.0), 0) == 0


@triton.jit
def first_valid_values(tiles, ptr, size, job, cfg: tl.constexpr):
    """Return each group's sum and count over the job's first tiles, as few as give it a value."""
    total, count = _sum_and_count(tiles.x, tiles.valid, size, job, cfg)
    if cfg.tile.loops:
        step = 1
        while (step < job.steps) & _lacks_values(count, job):
            bits = load_valid(ptr, size, job, step, cfg)
            if tl.max(tl.abs(bits), 0) > 0:  # Most jobs that get here have nothing but padding.
                x = load_tile(ptr.x, size, job, step, False, cfg)
                more = _sum_and_count(x, bits, size, job, cfg)
                total, count = total + more[0], count + more[1]
            step += 1
    return total, count
