"""The mask of valid positions, which is dense (samples, rows, span).

A tile's mask is one integer for each vector, with a bit for each value. That takes few registers.
Padding may hold anything, so it is selected away and never multiplied by zero.
"""

import triton
import triton.language as tl

from .numeric import downcast, upcast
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


@triton.constexpr_function
def _signed(bits: int) -> tl.dtype:
    return {16: tl.int16, 32: tl.int32, 64: tl.int64}[bits]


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
def _words(first, offsets, size, cfg: tl.constexpr):
    """Return a ragged tile's offsets from its first aligned word, and the mask's last word."""
    LOG: tl.constexpr = cfg.tile.vector.bit_length() - 1
    length = size.samples.to(tl.int64) * size.rows * size.span
    last = tl.minimum((length >> LOG) - (first >> LOG), 2**30).to(tl.int32)
    return offsets + (first.to(tl.int32) & (cfg.tile.vector - 1)), last, length


@triton.jit
def _load_flags(ptr, size, job, step, cfg: tl.constexpr):
    """Load each vector's bytes. In a ragged tile they lie across two aligned words."""
    VECTOR: tl.constexpr = 1 if cfg.tile.channels_last else cfg.tile.vector
    first, offsets, loaded = _locate(size, job, step, cfg)
    if cfg.tile.ragged:
        offsets, last, _ = _words(first, offsets, size, cfg)
        word = offsets >> VECTOR.bit_length() - 1
        words = (ptr.mask + round_down(first, cfg)).to(tl.pointer_type(_word(VECTOR))) + word
        earliest = tl.where(first >= VECTOR, -1, 0)  # A window may start before the mask does.
        low = tl.load(words, loaded & (word >= earliest) & (word < last), other=0)
        high = tl.load(words + 1, loaded & (word + 1 < last), other=0)
    else:
        words = (ptr.mask + first + offsets).to(tl.pointer_type(_word(VECTOR)))
        low = tl.load(tl.max_contiguous(words, 1), loaded, other=0)
        high = low
    return low, high


@triton.jit
def _as_bits(flags, ptr, size, job, step, cfg: tl.constexpr):
    VECTOR: tl.constexpr = cfg.tile.vector
    LOG: tl.constexpr = VECTOR.bit_length() - 1
    low, high = flags
    if cfg.tile.channels_last:
        bits = tl.where(low != 0, 1, 0)
    elif cfg.tile.ragged:
        first, offsets, loaded = _locate(size, job, step, cfg)
        offsets, last, length = _words(first, offsets, size, cfg)
        if last <= ((cfg.tile.rows - 1) * size.span + cfg.tile.span >> LOG) + 2:
            tail = _last_word(ptr, length, cfg)
            low = tl.where(loaded & (offsets >> LOG == last), tail, low)
            high = tl.where(loaded & (offsets >> LOG == last - 1), tail, high)
        shift = (8 * (offsets & (VECTOR - 1))).to(low.dtype)
        bits = _bits(low >> shift | high << 1 << (8 * VECTOR - 1 - shift), cfg)
        _, lane = tile_start(job, step, cfg)
        if has_edge(job, lane, cfg):  # The other lanes belong to the spans around the job's.
            bits &= own_bits(job, lane, cfg)
    else:
        bits = _bits(low, cfg)
    return bits


@triton.jit
def load_valid(ptr, size, job, step, cfg: tl.constexpr):
    """Return the bits of a tile's values that are the job's own, and valid."""
    return _as_bits(_load_flags(ptr, size, job, step, cfg), ptr, size, job, step, cfg)


@triton.jit
def keep_valid(ptr, size, job, cfg: tl.constexpr):
    """Put all of a resident job's bits in shared memory, while its tiles are on their way.

    A load queues behind those tiles, so several steps' loads go out together.
    """
    STEPS: tl.constexpr = cfg.tile.mask_steps
    start = 0
    while start < job.steps:
        flags = ()
        for ahead in tl.static_range(STEPS):
            flags += (_load_flags(ptr, size, job, start + ahead, cfg),)  # type: ignore[assignment]
        for ahead in tl.static_range(STEPS):
            if start + ahead < job.steps:
                bits = _as_bits(flags[ahead], ptr, size, job, start + ahead, cfg)
                write_flags(bits, ptr.x, job, start + ahead, cfg)
        start += STEPS


@triton.jit
def _select_pairs(tile, others, bits, cfg: tl.constexpr):
    """Select 16-bit values two at a time, in a third of the instructions."""
    nibbles = tl.join(bits & 15, bits >> 4) if cfg.tile.vector == 8 else bits
    # The product takes each bit to the sign of a byte, which `prmt` spreads over two bytes.
    low, high = tl.inline_asm_elementwise(
        "prmt.b32 $0, $2, 0, 0x9988; prmt.b32 $1, $2, 0, 0xbbaa;", "=&r,=r,r",
        [nibbles * 0x10204080], (tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    pairs = tl.join(low, high)
    keep = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(tile.shape)
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xca;", "=r,r,r,r", [keep, tile, others],
        tl.int16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def select_valid(tile, others, bits, cfg: tl.constexpr):
    """Put `others`, or zeros for None, in the padding's place. Both have their stored type."""
    BITS: tl.constexpr = _signed(tile.dtype.primitive_bitwidth)
    words = tile.to(BITS, bitcast=True)
    fill = tl.zeros_like(words) if others is None else others.to(BITS, bitcast=True)
    IN_PAIRS: tl.constexpr = BITS == tl.int16 and cfg.tile.vector > 2 and cfg.launch.nvidia
    if IN_PAIRS and not cfg.tile.channels_last:
        words = _select_pairs(words, fill, bits, cfg)
    else:
        words = tl.where(by_lane(bits, cfg), words, fill)
    return words.to(tile.dtype, bitcast=True)


@triton.jit
def only_valid(tile, tiles, ptr, cfg: tl.constexpr):
    if ptr.mask is not None:
        tile = select_valid(tile, None, tiles.valid, cfg)
    return tile


@triton.jit
def without_padding(result, tiles, ptr, cfg: tl.constexpr):
    """Zero the padding of y or of dx. That is cheapest once it is rounded."""
    if ptr.mask is not None:
        result = select_valid(downcast(result, ptr.out), None, tiles.valid, cfg)
    return result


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
