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

from .numeric import divide, narrow, unpack, widen


class Job(NamedTuple):
    sample: Any
    block: Any  # counted across samples
    chunk: Any
    part: Any  # which of its sets' partials this job makes; per channel in columns
    channel: Any  # [tile_channels]
    has_channel: Any
    group: Any  # [tile_groups]
    has_group: Any
    set: Any  # the groups, counted across samples
    sets: Any
    breadth: Any  # channels of each group that are in this job
    origin: Any
    offsets: Any  # [tile], from the tile's origin
    # Rows and lanes are counted as if the job's tiles were adjacent.
    rows: Any
    length: Any
    begin: Any  # the lanes that hold the job's values; per channel if ragged
    end: Any
    opens: Any  # whether the job starts its span
    span_steps: Any
    steps: Any


@triton.jit
def round_down(value, V: tl.constexpr):
    """On a value that is already a multiple, this only tells the compiler so."""
    BITS: tl.constexpr = V.vector.bit_length() - 1
    return value >> BITS << BITS


@triton.jit
def round_up(value, V: tl.constexpr):
    return round_down(value + (V.vector - 1), V)


@triton.jit
def clip(value, most, least=0):
    return tl.maximum(tl.minimum(value, most), least).to(tl.int32)


@triton.jit
def deal(chunk, chunks, most_steps, reach, TILE: tl.constexpr):
    """How many tiles a chunk gets, and where its last one starts.

    Dealing them in turn keeps the programs that run together in one window of memory.
    """
    last = (chunk + (most_steps - 1) * chunks).to(tl.int64) * TILE
    short = (last >= reach).to(tl.int32)
    return most_steps - short, last - short.to(tl.int64) * chunks * TILE


@triton.jit
def unravel(index, size, V: tl.constexpr):
    """A program's sample, block, piece, chunk of the rows and chunk of the span."""
    piece, row_chunk, span_chunk = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if V.role == "whole" or V.role == "merge":
        index, block = divide(index, size.blocks, size.over_blocks)
    else:
        if V.across:
            index, piece = divide(index, size.pieces, size.over_pieces)
            index, block = divide(index, size.blocks, size.over_blocks)
        if not V.channels_last:
            index, span_chunk = divide(index, size.span_chunks, size.over_span_chunks)
        index, row_chunk = divide(index, size.row_chunks, size.over_row_chunks)
        if not V.across:
            index, piece = divide(index, size.pieces, size.over_pieces)
            index, block = divide(index, size.blocks, size.over_blocks)
    return index.to(tl.int64), block, piece, row_chunk, span_chunk


@triton.jit
def locate(index, size, V: tl.constexpr):
    sample, block, piece, row_chunk, span_chunk = unravel(index, size, V)
    chunk, channel = row_chunk * size.span_chunks + span_chunk, tl.arange(0, V.tile_channels)
    all_groups = size.groups
    if V.grouping == "columns":
        first_channel = block * V.tile_channels
        channels, breadth = round_down(size.channels, V) - first_channel, 1
        group, piece = divide(first_channel + channel, size.width, size.over_width)
        has_group = channel < channels
    else:
        first_group = block * size.block_groups
        groups = tl.minimum(size.block_groups, size.groups - first_group)
        first_channel = first_group * size.width + piece * V.tile_channels
        channels = groups * size.width - piece * V.tile_channels
        if V.channels_last:
            first_channel, channels = round_down(first_channel, V), round_down(channels, V)
            if V.grouping == "channel":
                # Knowing this, the compiler loads statistics in vectors too.
                first_group, groups, all_groups = first_channel, channels, round_down(all_groups, V)
        breadth = tl.minimum(tl.minimum(channels, size.width), V.tile_channels)
        group = first_group + tl.arange(0, V.tile_groups)
        has_group = tl.arange(0, V.tile_groups) < groups

    row_steps, last_row = deal(row_chunk, size.row_chunks, size.row_steps, size.rows, V.tile_rows)
    row_stride = stride_of_rows(size, V)
    origin = (sample * size.rows + row_chunk.to(tl.int64) * V.tile_rows) * row_stride
    offsets = tl.arange(0, V.tile_rows)[:, None, None] * row_stride.to(tl.int32)
    if V.channels_last:
        origin += first_channel
        offsets += channel[None, :, None]
        length, begin, end, opens, span_steps = 1, 0, 1, True, 1
    else:
        reach = size.span.to(tl.int64) + (V.vector - 1 if V.ragged else 0)
        span_steps, last = deal(span_chunk, size.span_chunks, size.span_steps, reach, V.tile_span)
        full, left = (span_steps - 1) * V.tile_span, size.span - last
        # A window's last tile may lie past the span, which then ends in the tile before. That one
        # is this job's only if it has them all.
        least = tl.where(size.span_chunks == 1, -V.vector, 0) if V.ragged else 0
        length, opens = full + clip(left, V.tile_span, least), span_chunk == 0
        origin += first_channel.to(tl.int64) * size.span + span_chunk.to(tl.int64) * V.tile_span
        start = channel[None, :, None] * size.span.to(tl.int32)
        if V.ragged:
            # Each span is read through a window that starts on the vector boundary before it.
            # Channels a vector apart have the same head, and so a thread's share their masks.
            start += origin.to(tl.int32) & (V.vector - 1)
            head = (channel & (V.vector - 1))[None, :, None] * size.span.to(tl.int32)
            head = (head + origin.to(tl.int32)) & (V.vector - 1)
            begin, end = tl.where(opens, head, 0), full + clip(left + head, V.tile_span, least)
        else:
            begin, end = 0, round_down(length, V)
        offsets += round_down(start, V) + tl.arange(0, V.tile_span)[None, None, :]

    return Job(
        sample,
        sample * size.blocks + block,
        chunk,
        piece * size.row_chunks * size.span_chunks + chunk,
        first_channel + channel,
        channel < channels,
        group,
        has_group,
        sample * all_groups + group,
        size.samples.to(tl.int64) * all_groups,
        breadth,
        origin,
        offsets,
        (row_steps - 1) * V.tile_rows + clip(size.rows - last_row, V.tile_rows),
        length,
        begin,
        end,
        opens,
        span_steps,
        row_steps * span_steps if V.loops else 1,
    )


@triton.jit
def stride_of_rows(size, V: tl.constexpr):
    stride = size.channels.to(tl.int64)
    return round_down(stride if V.channels_last else stride * size.span, V)


@triton.jit
def place(size, job, step, V: tl.constexpr):
    """Tile `step` of a job: its origin, the rows and channels in it, and its first lane."""
    if not V.loops:
        row, lane = 0, 0
    elif V.row_loops and V.span_loops:
        # A job's steps are few enough for fp32 to divide exactly.
        row = ((step + 0.5) * (1.0 / job.span_steps)).to(tl.int32)
        row, lane = row * V.tile_rows, (step - row * job.span_steps) * V.tile_span
    elif V.row_loops:
        row, lane = step * V.tile_rows, 0
    else:
        row, lane = 0, step * V.tile_span
    origin = job.origin + row * (size.row_chunks * stride_of_rows(size, V))
    origin += lane * size.span_chunks.to(tl.int64)
    has_row = tl.arange(0, V.tile_rows) < job.rows - row
    return round_down(origin, V), has_row[:, None, None] & job.has_channel[None, :, None], lane


@triton.jit
def between(first_lane, begin, end, V: tl.constexpr):
    lane = first_lane + tl.arange(0, V.tile_span)[None, None, :]
    return (lane >= begin) & (lane < end) if V.ragged else lane < end


@triton.jit
def loaded(size, job, step, V: tl.constexpr):
    """Which lanes of a tile are in vectors that hold some of the job's values."""
    _, mask, lane = place(size, job, step, V)
    return mask & between(lane, 0, round_up(job.end, V), V)


@triton.jit
def has_edge(job, lane, V: tl.constexpr):
    """Whether a ragged tile may share vectors with the spans before and after it."""
    return (job.opens & (lane == 0)) | (lane + V.tile_span > job.length)


@triton.jit
def load_tile(pointer, size, job, step, last_use: tl.constexpr, V: tl.constexpr):
    """A tile in its stored type, which takes the fewest registers. Lanes not loaded are zero."""
    origin, _, _ = place(size, job, step, V)
    pointers, mask = pointer + origin + job.offsets, loaded(size, job, step, V)
    eviction: tl.constexpr = (
        "evict_first" if last_use else "evict_last" if V.role == "lagged" else ""
    )
    return tl.load(pointers, mask, other=0.0, eviction_policy=eviction)


@triton.jit
def prefetch_tile(pointer, size, job, step, V: tl.constexpr):
    """Start a tile on its way to L2. Unlike a load, this holds no registers while it waits."""
    origin, _, _ = place(size, job, step, V)
    wanted = loaded(size, job, step, V) & (tl.cast(step, tl.uint32) < job.steps)
    tl.inline_asm_elementwise(
        "@$2 prefetch.global.L2 [$1];", "=r,l,b",
        [pointer + origin + per_vector(job.offsets, V), per_vector(wanted, V)],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def per_vector(tile, V: tl.constexpr):
    for _ in tl.static_range(V.vector.bit_length() - 1):
        tile, _odd = tl.split(tile.reshape(tile.numel // 2, 2))
    return tile


@triton.jit
def trim(tile, size, job, step, V: tl.constexpr):
    """Zero the lanes that were loaded but belong to a neighbouring span."""
    if V.ragged:
        _, _, lane = place(size, job, step, V)
        if not V.loops or has_edge(job, lane, V):
            tile = tl.where(between(lane, job.begin, job.end, V), tile, 0.0)
    return tile


@triton.jit
def deviate(tile, centre, size, job, step, V: tl.constexpr):
    """`tile - centre`, except that lanes not loaded stay zero. It is one multiply-add a value."""
    return unpack(tile, V) - centre * widen(loaded(size, job, step, V), V)


@triton.jit
def by_lane(own, following, size, job, step, V: tl.constexpr):
    """A pair of values for each lane: its channel's own, or past the span's end the next one's."""
    if V.overhangs:
        _, _, lane = place(size, job, step, V)
        within = lane + tl.arange(0, V.tile_span)[None, None, :] < job.end
        own = tl.where(within, own[0], following[0]), tl.where(within, own[1], following[1])
    return own


@triton.jit
def store_tile(pointer, tile, size, job, step, V: tl.constexpr):
    origin, mask, lane = place(size, job, step, V)
    pointers = pointer + origin + job.offsets
    tile = narrow(tile, pointer)
    if V.overhangs:
        owned = between(lane, round_up(job.begin, V), round_up(job.end, V), V)
        tl.store(pointers, tile, mask & owned)
    elif V.ragged:
        # Whole vectors go in one access each; a span's two ends go value by value.
        body = between(lane, round_up(job.begin, V), round_down(job.end, V), V)
        tl.store(pointers, tile, mask & body)
        if has_edge(job, lane, V):
            tl.store(pointers, tile, mask & between(lane, job.begin, job.end, V) & ~body)
    else:
        tl.store(pointers, tile, mask & between(lane, job.begin, job.end, V))
