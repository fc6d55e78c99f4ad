"""The mask of valid positions, which is dense (samples, rows, span).

A tile's mask is one integer for each vector, with a bit for each value. That takes few registers.
Padding may hold anything, so it is selected away and never multiplied by zero.
"""

import triton
import triton.language as tl

from .numeric import upcast
from .shared import write_flags
from .tiles import by_lane, has_edge, load_mask, own_bits, per_vector, round_down, tile_start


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
    return first, per_vector(offsets, cfg), per_vector(load_mask(size, job, step, cfg), cfg)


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
def _last_word(ptr, length, cfg: tl.constexpr):
    """Load the bytes after the mask's last whole word."""
    WORD: tl.constexpr = _word(cfg.tile.vector)
    word = tl.cast(0, WORD)
    for byte in tl.static_range(cfg.tile.vector - 1):
        place = round_down(length, cfg) + byte
        word |= (tl.load(ptr.mask + place, place < length, other=0) != 0).to(WORD) << 8 * byte
    return word


@triton.jit
def _load_ragged(first, offsets, loaded, ptr, size, job, step, cfg: tl.constexpr):
    """A vector's flags lie across two aligned words."""
    VECTOR: tl.constexpr = cfg.tile.vector
    LOG: tl.constexpr = VECTOR.bit_length() - 1
    length = size.samples.to(tl.int64) * size.rows * size.span
    words = ptr.mask.to(tl.pointer_type(_word(VECTOR))) + (first >> LOG)
    last = tl.minimum((length >> LOG) - (first >> LOG), 2**30).to(tl.int32)
    offsets += first.to(tl.int32) & (VECTOR - 1)
    word = offsets >> LOG
    low = tl.load(words + word, loaded & (word < last) & ((word >= 0) | (first >= VECTOR)), other=0)
    high = tl.load(words + word + 1, loaded & (word + 1 < last), other=0)
    if last <= ((cfg.tile.rows - 1) * size.span + cfg.tile.span >> LOG) + 2:
        tail = _last_word(ptr, length, cfg)
        low = tl.where(loaded & (word == last), tail, low)
        high = tl.where(loaded & (word + 1 == last), tail, high)
    shift = (8 * (offsets & (VECTOR - 1))).to(low.dtype)
    bits = _bits(low >> shift | high << 1 << (8 * VECTOR - 1 - shift), cfg)
    _, lane = tile_start(job, step, cfg)
    if has_edge(job, lane, cfg):  # The other lanes belong to the spans before and after the job's.
        bits &= own_bits(job, lane, cfg)
    return bits


@triton.jit
def load_valid(ptr, size, job, step, cfg: tl.constexpr):
    """Return the bits of a tile's values that are the job's own, and valid."""
    first, offsets, loaded = _locate(size, job, step, cfg)
    if cfg.tile.channels_last:
        bits = tl.where(tl.load(ptr.mask + first + offsets, loaded, other=0) != 0, 1, 0)
    elif cfg.tile.ragged:
        bits = _load_ragged(first, offsets, loaded, ptr, size, job, step, cfg)
    else:
        words = (ptr.mask + first + offsets).to(tl.pointer_type(_word(cfg.tile.vector)))
        bits = _bits(tl.load(tl.max_contiguous(words, 1), loaded, other=0), cfg)
    return bits


@triton.jit
def keep_valid(ptr, size, job, cfg: tl.constexpr):
    """Put all of a resident job's bits in shared memory, while its tiles are on their way.

    A load at each step would stall the few programs that share a multiprocessor.
    """
    step = 0
    while step < job.steps:
        write_flags(load_valid(ptr, size, job, step, cfg), ptr.x, job, step, cfg)
        step += 1


@triton.jit
def only_valid(tile, tiles, ptr, cfg: tl.constexpr):
    if ptr.mask is not None:
        tile = tl.where(by_lane(tiles.valid, cfg), tile, 0.0)
    return tile


@triton.jit
def count_valid(bits, cfg: tl.constexpr):
    """Return a tile whose sums over a thread's values of a channel count the valid ones."""
    if not cfg.tile.channels_last:
        # The first product spreads the bits over nibbles, and the second adds them up.
        bits = ((bits.to(tl.uint32) * 0x08040201 >> 3) & 0x11111111) * 0x11111111 >> 28
    counts = upcast(bits, cfg)
    for _ in tl.static_range(1, cfg.tile.vector.bit_length()):
        # The compiler drops the addition of a negative zero.
        counts = tl.join(counts, counts if cfg.tile.channels_last else tl.zeros_like(counts) * -1)
    return counts.reshape(cfg.tile.rows, cfg.tile.channels, cfg.tile.span)
