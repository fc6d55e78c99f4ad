"""Addressing: which values a program owns, and how it loads and stores them.

Every tensor is dense (samples, rows, channels, span), and a set spans all rows and the whole span:

    channels first    rows = 1, span = S        BatchNorm: samples = 1, rows = N
    channels last     rows = S, span = 1        BatchNorm: samples = 1, rows = N * S

A program's *job* is one sample, a fixed range of channels and a chunk of rows and span, which it
visits in tiles of (rows, channels, span). Offsets are 64 bits to a tile and 32 bits inside it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .numeric import downcast, fast_divmod, load_vector, two_sum, upcast, upcast_tile


class Job(NamedTuple):
    sample: Any
    block: Any  # counted across samples
    chunk: Any
    part: Any  # which of its sets' partials this job makes; per channel in columns
    first_channel: Any
    channel: Any  # [tile_channels]
    has_channel: Any
    group: Any  # [tile_groups]
    has_group: Any
    set: Any  # the groups, counted across samples
    sets: Any
    group_channels: Any  # channels of each group that are in this job
    origin: Any
    position: Any  # of the origin in the mask
    head: Any  # A ragged window starts this many lanes before that, per channel.
    offsets: Any  # [tile], from the tile's origin
    # Rows and lanes are counted as if the job's tiles were adjacent.
    rows: Any
    length: Any
    begin: Any  # the lanes that hold the job's values; per channel if ragged
    end: Any
    starts_span: Any  # whether the job starts its span
    span_steps: Any
    steps: Any


@triton.jit
def round_down(value, cfg: tl.constexpr):
    """On a value that is already a multiple, this only tells the compiler so."""
    BITS: tl.constexpr = cfg.tile.vector.bit_length() - 1
    return value >> BITS << BITS


@triton.jit
def round_up(value, cfg: tl.constexpr):
    return round_down(value + (cfg.tile.vector - 1), cfg)


@triton.jit
def clip(value, most, least=0):
    return tl.maximum(tl.minimum(value, most), least).to(tl.int32)


@triton.jit
def round_robin(chunk, chunks, most_steps, reach, TILE: tl.constexpr):
    """Return how many tiles a chunk gets, and where its last one starts.

    Handing them out in turn keeps the programs that run together in one window of memory.
    """
    last = (chunk + (most_steps - 1) * chunks).to(tl.int64) * TILE
    short = (last >= reach).to(tl.int32)
    return most_steps - short, last - short.to(tl.int64) * chunks * TILE


@triton.jit
def sample_and_block(index, size, cfg: tl.constexpr):
    if cfg.tile.spans_batch:
        block = tl.inline_asm_elementwise(
            "mov.u32 $0, %clusterid.x;", "=r", [], tl.int32, is_pure=True, pack=1
        )
        sample = index - block * size.samples
    else:
        sample, block = fast_divmod(index, size.blocks, size.inv_blocks)
    return sample, block


@triton.jit
def unravel(index, size, cfg: tl.constexpr):
    """Return a program's sample, block, piece, chunk of the rows and chunk of the span."""
    piece, row_chunk, span_chunk = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if cfg.launch.stage == "single" or cfg.launch.stage == "merge":
        index, block = sample_and_block(index, size, cfg)
    else:
        if cfg.tile.channels_inner:
            index, piece = fast_divmod(index, size.pieces, size.inv_pieces)
            index, block = fast_divmod(index, size.blocks, size.inv_blocks)
        if not cfg.tile.channels_last:
            index, span_chunk = fast_divmod(index, size.span_chunks, size.inv_span_chunks)
        index, row_chunk = fast_divmod(index, size.row_chunks, size.inv_row_chunks)
        if not cfg.tile.channels_inner:
            index, piece = fast_divmod(index, size.pieces, size.inv_pieces)
            index, block = sample_and_block(index, size, cfg)
    return index.to(tl.int64), block, piece, row_chunk, span_chunk


@triton.jit
def locate(index, size, cfg: tl.constexpr):
    sample, block, piece, row_chunk, span_chunk = unravel(index, size, cfg)
    chunk, channel = row_chunk * size.span_chunks + span_chunk, tl.arange(0, cfg.tile.channels)
    all_groups = size.groups
    if cfg.tile.grouping == "columns":
        first_channel = block * cfg.tile.channels
        channels, group_channels = round_down(size.channels, cfg) - first_channel, 1
        if cfg.tile.joined_rows:
            piece, group = fast_divmod(first_channel + channel, size.groups, size.inv_groups)
        else:
            group, piece = fast_divmod(first_channel + channel, size.width, size.inv_width)
        has_group = channel < channels
    else:
        first_group = block * size.block_groups
        groups = tl.minimum(size.block_groups, size.groups - first_group)
        first_channel = first_group * size.width + piece * cfg.tile.channels
        channels = groups * size.width - piece * cfg.tile.channels
        if cfg.tile.channels_last:
            first_channel, channels = round_down(first_channel, cfg), round_down(channels, cfg)
            if cfg.tile.grouping == "channel":
                # Knowing this, the compiler loads statistics in vectors too.
                first_group, groups, all_groups = (
                    first_channel,
                    channels,
                    round_down(all_groups, cfg),
                )
        group_channels = tl.minimum(tl.minimum(channels, size.width), cfg.tile.channels)
        group = first_group + tl.arange(0, cfg.tile.groups)
        has_group = tl.arange(0, cfg.tile.groups) < groups

    row_steps, last_row = round_robin(
        row_chunk, size.row_chunks, size.row_steps, size.rows, cfg.tile.rows
    )
    row_stride = stride_of_rows(size, cfg)
    position = sample * size.rows + row_chunk.to(tl.int64) * cfg.tile.rows
    origin = position * row_stride
    offsets = tl.arange(0, cfg.tile.rows)[:, None, None] * row_stride.to(tl.int32)
    if cfg.tile.channels_last:
        origin += first_channel
        offsets += channel[None, :, None]
        length, head, begin, end, starts_span, span_steps = 1, 0, 0, 1, True, 1
    else:
        reach = size.span.to(tl.int64) + (cfg.tile.vector - 1 if cfg.tile.ragged else 0)
        span_steps, last = round_robin(
            span_chunk, size.span_chunks, size.span_steps, reach, cfg.tile.span
        )
        full, left = (span_steps - 1) * cfg.tile.span, size.span - last
        # A window's last tile may lie past the span, which then ends in the tile before. That one
        # is this job's only if it has them all.
        least = tl.where(size.span_chunks == 1, -cfg.tile.vector, 0) if cfg.tile.ragged else 0
        length, starts_span = full + clip(left, cfg.tile.span, least), span_chunk == 0
        origin += first_channel.to(tl.int64) * size.span + span_chunk.to(tl.int64) * cfg.tile.span
        position = position * size.span + span_chunk.to(tl.int64) * cfg.tile.span
        start = channel[None, :, None] * size.span.to(tl.int32)
        if cfg.tile.ragged:
            # Each span is read through a window that starts on the vector boundary before it.
            # Channels a vector apart have the same misalignment, so they can share a mask.
            start += origin.to(tl.int32) & (cfg.tile.vector - 1)
            head = (channel & (cfg.tile.vector - 1))[None, :, None] * size.span.to(tl.int32)
            head = (head + origin.to(tl.int32)) & (cfg.tile.vector - 1)
            begin, end = (
                tl.where(starts_span, head, 0),
                full + clip(left + head, cfg.tile.span, least),
            )
        else:
            head, begin, end = 0, 0, round_down(length, cfg)
        offsets += round_down(start, cfg) + tl.arange(0, cfg.tile.span)[None, None, :]

    return Job(
        sample,
        sample * size.blocks + block,
        chunk,
        piece * size.row_chunks * size.span_chunks + chunk,
        first_channel,
        first_channel + channel,
        channel < channels,
        group,
        has_group,
        sample * all_groups + group,
        size.samples.to(tl.int64) * all_groups,
        group_channels,
        origin,
        position,
        head,
        offsets,
        (row_steps - 1) * cfg.tile.rows + clip(size.rows - last_row, cfg.tile.rows),
        length,
        begin,
        end,
        starts_span,
        span_steps,
        row_steps * span_steps if cfg.tile.loops else 1,
    )


@triton.jit
def stride_of_rows(size, cfg: tl.constexpr):
    stride = size.channels.to(tl.int64)
    return round_down(stride if cfg.tile.channels_last else stride * size.span, cfg)


@triton.jit
def tile_start(job, step, cfg: tl.constexpr):
    """Return the first row and the first lane of a job's tile."""
    if not cfg.tile.loops:
        row, lane = 0, 0
    elif cfg.tile.row_loops and cfg.tile.span_loops:
        # A job's steps are few enough for fp32 to divide exactly.
        row = ((step + 0.5) * (1.0 / job.span_steps)).to(tl.int32)
        row, lane = row * cfg.tile.rows, (step - row * job.span_steps) * cfg.tile.span
    elif cfg.tile.row_loops:
        row, lane = step * cfg.tile.rows, 0
    else:
        row, lane = 0, step * cfg.tile.span
    return row, lane


@triton.jit
def tile_position(size, job, step, cfg: tl.constexpr):
    """Return the origin of a job's tile, the mask of its rows and channels, and its first lane."""
    row, lane = tile_start(job, step, cfg)
    origin = job.origin + row * (size.row_chunks * stride_of_rows(size, cfg))
    origin += lane * size.span_chunks.to(tl.int64)
    has_row = tl.arange(0, cfg.tile.rows) < job.rows - row
    return round_down(origin, cfg), has_row[:, None, None] & job.has_channel[None, :, None], lane


@triton.jit
def rows_of(size, job, step, cfg: tl.constexpr):
    """Return the channel of each of a tile's rows, where the rows are the channels."""
    tile = job.chunk + step * size.row_chunks if cfg.tile.loops else job.chunk
    return tile * cfg.tile.rows + tl.arange(0, cfg.tile.rows)


@triton.jit
def load_by_row(pointer, default: tl.constexpr, size, job, step, cfg: tl.constexpr):
    """Load a parameter for each of a tile's rows, where the rows are the channels."""
    row = rows_of(size, job, step, cfg)
    return load_vector(pointer, row, row < size.rows, default, cfg)[:, None, None]


@triton.jit
def between(first_lane, begin, end, cfg: tl.constexpr):
    lane = first_lane + tl.arange(0, cfg.tile.span)[None, None, :]
    return (lane >= begin) & (lane < end) if cfg.tile.ragged else lane < end


@triton.jit
def load_mask(size, job, step, cfg: tl.constexpr):
    """Mask the lanes whose vectors hold some of the job's values."""
    _, mask, lane = tile_position(size, job, step, cfg)
    return mask & between(lane, 0, round_up(job.end, cfg), cfg)


@triton.jit
def has_edge(job, lane, cfg: tl.constexpr):
    """Return whether a ragged tile may share vectors with the spans before and after it."""
    return (job.starts_span & (lane == 0)) | (lane + cfg.tile.span > job.length)


@triton.jit
def load_tile(pointer, size, job, step, last_use: tl.constexpr, cfg: tl.constexpr):
    """Load a tile in its stored type, which takes the fewest registers. Masked lanes are zero."""
    origin, _, _ = tile_position(size, job, step, cfg)
    pointers, mask = pointer + origin + job.offsets, load_mask(size, job, step, cfg)
    # In channels last, the rest of a cache line may be another program's.
    DONE: tl.constexpr = "" if cfg.tile.channels_last else "evict_first"
    AGAIN: tl.constexpr = "evict_last" if cfg.launch.stage == "pipelined" else ""
    return tl.load(pointers, mask, other=0.0, eviction_policy=DONE if last_use else AGAIN)


@triton.jit
def prefetch_tile(pointer, size, job, step, cfg: tl.constexpr):
    """Start a tile on its way to L2. Unlike a load, this holds no registers while it waits."""
    origin, _, _ = tile_position(size, job, step, cfg)
    wanted = load_mask(size, job, step, cfg) & (tl.cast(step, tl.uint32) < job.steps)
    prefetch_vectors(pointer + origin, job.offsets, wanted, cfg.tile.vector)


@triton.jit
def prefetch_vectors(pointer, offsets, wanted, VECTOR: tl.constexpr):
    tl.inline_asm_elementwise(
        "@$2 prefetch.global.L2 [$1];", "=r,l,b",
        [pointer + every(VECTOR, offsets), every(VECTOR, wanted)],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def every(STEP: tl.constexpr, tile):
    """Return `tile.flatten()[::STEP]`, where STEP is a power of two."""
    tile = tile.reshape(tile.numel)
    for _ in tl.static_range(STEP.bit_length() - 1):
        tile, _odd = tl.split(tile.reshape(tile.numel // 2, 2))
    return tile


@triton.jit
def per_vector(value, cfg: tl.constexpr):
    """Take what broadcasts against a tile at the first lane of each vector."""
    tile = value.broadcast_to(cfg.tile.rows, cfg.tile.channels, cfg.tile.span)
    return every(cfg.tile.vector, tile)


@triton.jit
def own_bits(job, first_lane, cfg: tl.constexpr):
    """Give each vector of a ragged tile a bit for each lane that holds one of the job's values."""
    lane = first_lane + tl.arange(0, cfg.tile.span)[None, None, :]
    begin = clip(per_vector(job.begin - lane, cfg), cfg.tile.vector)
    return (1 << clip(per_vector(job.end - lane, cfg), cfg.tile.vector, begin)) - (1 << begin)


@triton.jit
def by_lane(bits, cfg: tl.constexpr):
    """Turn each vector's bits into a tile's mask. In channels last, one bit serves all lanes."""
    for halving in tl.static_range(1, cfg.tile.vector.bit_length()):
        # Unlike a broadcast, a join keeps each vector in its thread.
        bits = tl.join(bits, bits >> (0 if cfg.tile.channels_last else cfg.tile.vector >> halving))
    return (bits.reshape(cfg.tile.rows, cfg.tile.channels, cfg.tile.span) & 1) != 0


@triton.jit
def store_lanes(pointers, values, bits, STRIDE: tl.constexpr):
    """Store the lanes of each vector whose bits are set. They share one address's registers."""
    if values.numel == pointers.numel:
        tl.store(pointers, values, (bits & 1) != 0)
    else:
        even, odd = tl.split(values.reshape(values.numel // 2, 2))
        store_lanes(pointers, even, bits, 2 * STRIDE)
        store_lanes(pointers + STRIDE, odd, bits >> STRIDE, 2 * STRIDE)


@triton.jit
def zero_edges(tile, size, job, step, cfg: tl.constexpr):
    """Zero the lanes that were loaded but belong to a neighbouring span."""
    if cfg.tile.ragged:
        _, _, lane = tile_position(size, job, step, cfg)
        if not cfg.tile.loops or has_edge(job, lane, cfg):
            tile = tl.where(by_lane(own_bits(job, lane, cfg), cfg), tile, 0.0)
    return tile


@triton.jit
def centre_tile(tile, centre, size, job, step, cfg: tl.constexpr):
    """Return `tile - centre` in one multiply-add a value. Masked lanes stay zero."""
    return tile - centre * upcast(load_mask(size, job, step, cfg), cfg)


@triton.jit
def shift_tile(tile, shift, centre, ptr, size, job, step, cfg: tl.constexpr):
    """Return x + shift - centre, as a tile and a rest to subtract from it.

    Masked lanes stay zero.
    """
    tile = upcast_tile(tile, cfg)
    if ptr.shift is not None:
        if cfg.tile.channel_rows:
            shift = load_by_row(ptr.shift, 0.0, size, job, step, cfg)
        first = -shift
        if cfg.math.exact_shift:
            first, centre = two_sum(centre, first)
        tile = centre_tile(tile, first, size, job, step, cfg)
    return tile, centre


@triton.jit
def deviations(tile, mean, shift, ptr, size, job, step, cfg: tl.constexpr):
    """Return x + shift - mean.

    A frozen mean is subtracted first, so that x + shift is not rounded.
    """
    if cfg.math.source == "running":
        tile, mean = upcast_tile(tile, cfg) - mean, 0.0
    tile, rest = shift_tile(tile, shift, mean, ptr, size, job, step, cfg)
    return tile - rest


@triton.jit
def select_affine(affine, next_affine, ptr, size, job, step, cfg: tl.constexpr):
    """Give each lane its channel's scale and bias, or past the span's end the next channel's."""
    if cfg.tile.channel_rows:  # So far it has only the statistics.
        weight = load_by_row(ptr.weight, 1.0, size, job, step, cfg)
        bias = load_by_row(ptr.bias, 0.0, size, job, step, cfg)
        affine = affine[0] * weight, affine[1] * weight + bias
    elif cfg.tile.straddles:
        _, _, lane = tile_position(size, job, step, cfg)
        within = lane + tl.arange(0, cfg.tile.span)[None, None, :] < job.end
        affine = (
            tl.where(within, affine[0], next_affine[0]),
            tl.where(within, affine[1], next_affine[1]),
        )
    return affine


@triton.jit
def store_tile(pointer, tile, size, job, step, cfg: tl.constexpr):
    origin, mask, lane = tile_position(size, job, step, cfg)
    pointers = pointer + origin + job.offsets
    tile = downcast(tile, pointer)
    # The result must not push out of L2 what is yet to be applied.
    POLICY: tl.constexpr = "evict_first" if cfg.launch.stage == "pipelined" else ""
    if cfg.tile.straddles:
        owned = between(lane, round_up(job.begin, cfg), round_up(job.end, cfg), cfg)
        tl.store(pointers, tile, mask & owned, eviction_policy=POLICY)
    elif cfg.tile.ragged:
        # Whole vectors go in one access each; a span's two ends go value by value.
        body = between(lane, round_up(job.begin, cfg), round_down(job.end, cfg), cfg)
        tl.store(pointers, tile, mask & body, eviction_policy=POLICY)
        if has_edge(job, lane, cfg):
            bits = tl.where(per_vector(mask & ~body, cfg), own_bits(job, lane, cfg), 0)
            store_lanes(pointer + origin + every(cfg.tile.vector, job.offsets), tile, bits, 1)
    else:
        mask &= between(lane, job.begin, job.end, cfg)
        tl.store(pointers, tile, mask, eviction_policy=POLICY)
