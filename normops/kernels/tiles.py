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

from .numeric import narrow


class Job(NamedTuple):
    sample: Any
    block: Any  # counted across samples
    chunk: Any
    part: Any  # which of its sets' partials this job makes
    channel: Any  # [tile_channels]
    has_channel: Any
    group: Any  # [tile_groups]
    has_group: Any
    breadth: Any  # channels of each group that are in this job
    origin: Any
    offsets: Any  # [tile], from the tile's origin
    rows: Any
    begin: Any  # lanes along the span that hold this job's values; per channel if ragged
    end: Any
    opens: Any  # whether the chunk starts its span
    length: Any  # how much of the span is left for it
    span_steps: Any
    steps: Any


@triton.jit
def round_down(value, V: tl.constexpr):
    """On a value that is already a multiple, this only tells the compiler so."""
    return value // V.vector * V.vector


@triton.jit
def locate(index, size, V: tl.constexpr):
    """The job of program `index`. Neighbouring programs are neighbours in memory."""
    if V.role == "whole" or V.role == "merge":
        sample, block = index // size.blocks, index % size.blocks
        chunk, piece, first_row, first_lane = 0, 0, 0, 0
    else:
        columns = size.blocks * size.pieces
        if V.channels_last:
            column, rest = index % columns, index // columns
            sample, chunk = rest // size.chunks, rest % size.chunks
            first_row, first_lane = chunk.to(tl.int64) * size.chunk_rows, 0
        else:
            chunk, rest = index % size.chunks, index // size.chunks
            sample, column = rest // columns, rest % columns
            first_row = (chunk // size.span_chunks).to(tl.int64) * size.chunk_rows
            first_lane = (chunk % size.span_chunks).to(tl.int64) * size.chunk_span
        block, piece = column // size.pieces, column % size.pieces

    first_group = block * size.block_groups
    groups = tl.minimum(size.block_groups, size.groups - first_group)
    first_channel = first_group * size.width + piece * V.tile_channels
    channels = groups * size.width - piece * V.tile_channels
    if V.channels_last:
        first_channel, channels = round_down(first_channel, V), round_down(channels, V)

    row = tl.arange(0, V.tile_rows)[:, None, None]
    channel = tl.arange(0, V.tile_channels)
    lane = tl.arange(0, V.tile_span)[None, None, :]
    row_stride = stride_of_rows(size, V)
    origin = (sample.to(tl.int64) * size.rows + first_row) * row_stride
    offsets = row * row_stride.to(tl.int32)
    if V.channels_last:
        origin += first_channel
        offsets += channel[None, :, None]
        begin, end, length, span_steps = 0, 1, 1, 1
    else:
        origin += first_channel.to(tl.int64) * size.span + first_lane
        start = channel[None, :, None] * size.span.to(tl.int32)
        length = tl.minimum(size.span - first_lane, size.chunk_span).to(tl.int32)
        if V.ragged:
            # Each span is read through a window that starts on the vector boundary before it.
            start += (origin % V.vector).to(tl.int32)
            head = start % V.vector
            begin = tl.where(first_lane == 0, head, 0)
            end = tl.minimum(size.span - first_lane + head, size.chunk_span).to(tl.int32)
            span_steps = tl.cdiv(tl.minimum(length + V.vector - 1, size.chunk_span), V.tile_span)
        else:
            begin, end = 0, round_down(length, V)
            span_steps = tl.cdiv(length, V.tile_span)
        offsets += round_down(start, V) + lane

    rows = tl.minimum(size.rows - first_row, size.chunk_rows).to(tl.int32)
    group = tl.arange(0, V.tile_groups)
    return Job(
        sample.to(tl.int64),
        sample * size.blocks + block,
        chunk,
        piece * size.chunks + chunk,
        first_channel + channel,
        channel < channels,
        first_group + group,
        group < groups,
        tl.minimum(tl.minimum(channels, size.width), V.tile_channels),
        origin,
        offsets,
        rows,
        begin,
        end,
        first_lane == 0,
        length,
        span_steps,
        tl.cdiv(rows, V.tile_rows) * span_steps if V.loops else 1,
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
    elif V.channels_last:
        row, lane = step * V.tile_rows, 0
    else:
        row, lane = step // job.span_steps * V.tile_rows, step % job.span_steps * V.tile_span
    origin = round_down(job.origin + row * stride_of_rows(size, V) + lane, V)
    has_row = tl.arange(0, V.tile_rows) < job.rows - row
    return origin, has_row[:, None, None] & job.has_channel[None, :, None], lane


@triton.jit
def between(first_lane, begin, end, V: tl.constexpr):
    lane = first_lane + tl.arange(0, V.tile_span)[None, None, :]
    return (lane >= begin) & (lane < end) if V.ragged else lane < end


@triton.jit
def loaded(size, job, step, V: tl.constexpr):
    """Which lanes of a tile are in vectors that hold some of the job's values."""
    _, mask, lane = place(size, job, step, V)
    return mask & between(lane, 0, round_down(job.end + V.vector - 1, V), V)


@triton.jit
def has_edge(job, lane, V: tl.constexpr):
    """Whether a ragged tile may share vectors with the spans before and after it."""
    return (job.opens & (lane == 0)) | (lane + V.tile_span > job.length)


@triton.jit
def load_tile(pointer, size, job, step, last_use: tl.constexpr, V: tl.constexpr):
    """A tile in its stored type, which takes the fewest registers. Lanes not loaded are zero."""
    origin, _, _ = place(size, job, step, V)
    pointers, mask = pointer + origin + job.offsets, loaded(size, job, step, V)
    eviction: tl.constexpr = "evict_first" if last_use else V.eviction
    return tl.load(pointers, mask, other=0.0, eviction_policy=eviction)


@triton.jit
def trim(tile, size, job, step, V: tl.constexpr):
    """Zero the lanes that were loaded but belong to a neighbouring span."""
    if V.ragged:
        _, _, lane = place(size, job, step, V)
        if has_edge(job, lane, V):
            tile = tl.where(between(lane, job.begin, job.end, V), tile, 0.0)
    return tile


@triton.jit
def only_owned(tile, size, job, step, V: tl.constexpr):
    """Zero every lane that is not the job's."""
    return trim(tl.where(loaded(size, job, step, V), tile, 0.0), size, job, step, V)


@triton.jit
def store_tile(pointer, tile, size, job, step, V: tl.constexpr):
    origin, mask, lane = place(size, job, step, V)
    pointers = pointer + origin + job.offsets
    tile = narrow(tile, pointer)
    if V.ragged:
        # Whole vectors go in one access each; a span's two ends go value by value.
        body = between(lane, round_down(job.begin + V.vector - 1, V), round_down(job.end, V), V)
        tl.store(pointers, tile, mask & body)
        if has_edge(job, lane, V):
            tl.store(pointers, tile, mask & between(lane, job.begin, job.end, V) & ~body)
    else:
        tl.store(pointers, tile, mask & between(lane, job.begin, job.end, V))
