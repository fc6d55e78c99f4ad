"""Sums from tiles to channels to groups, in a fixed order, and the way back."""

import triton
import triton.language as tl

from .numeric import divide, sum_pair, widen


@triton.jit
def thin(tile, V: tl.constexpr):
    """Add up the values of a channel that one thread holds, which needs no communication."""
    ROWS: tl.constexpr = V.lane_rows
    CHANNELS: tl.constexpr = V.tile_channels
    SPAN: tl.constexpr = V.lane_span
    if V.tile_rows > ROWS:
        tile = tl.sum(tile.reshape(V.tile_rows // ROWS, ROWS, CHANNELS, V.tile_span), 0)
    if V.tile_span > SPAN:
        tile = tl.sum(tile.reshape(ROWS, CHANNELS, V.tile_span // SPAN, SPAN), 2)
    if not V.channels_last and V.vector > 1:
        tile = tl.sum(tile.reshape(ROWS, CHANNELS, SPAN // V.vector, V.vector), 3)
    return tile


@triton.jit
def thin_zeros(V: tl.constexpr):
    ROWS: tl.constexpr = V.lane_rows
    CHANNELS: tl.constexpr = V.tile_channels
    SPAN: tl.constexpr = 1 if V.channels_last else V.lane_span // V.vector
    return widen(tl.zeros((ROWS, CHANNELS, SPAN), tl.float32), V)


@triton.jit
def to_channels(first, second):
    """Sum two thinned tiles per channel."""
    return tl.split(tl.sum(tl.sum(tl.join(first, second), 2), 0))


@triton.jit
def to_groups(first, second, size, V: tl.constexpr):
    """Sum two per-channel vectors per group. Lanes past the job's channels must be zero."""
    if V.grouping == "uneven":
        # Each group's channels are gathered into a row. Twice the even width is enough for any.
        member = tl.arange(0, 2 * V.tile_channels // V.tile_groups)[None, :]
        channel = tl.arange(0, V.tile_groups)[:, None] * size.width + member
        present = (member < size.width) & (channel < V.tile_channels)
        channel = tl.where(present, channel, 0).reshape(channel.numel)
        first = tl.where(present, tl.gather(first, channel, 0).reshape(present.shape), 0.0)
        second = tl.where(present, tl.gather(second, channel, 0).reshape(present.shape), 0.0)
        first, second = sum_pair(first, second, 1)
    elif V.grouping == "even":
        WIDTH: tl.constexpr = V.tile_channels // V.tile_groups
        first = first.reshape(V.tile_groups, WIDTH)
        second = second.reshape(V.tile_groups, WIDTH)
        first, second = sum_pair(first, second, 1)
    return first, second


@triton.jit
def to_sets(tile, size, V: tl.constexpr):
    """Sum a thinned tile per group."""
    if V.tile_groups == 1:
        # In one go, a thread adds up all that it holds before it talks to another.
        total = tl.sum(tile.reshape(1, tile.numel), 1)
    else:
        total = tl.sum(tl.sum(tile, 2), 0)
        total, _ = to_groups(total, total, size, V)
    return total


@triton.jit
def pair_to_sets(first, second, size, V: tl.constexpr):
    """`to_sets` of two tiles, for the barriers of one."""
    if V.tile_groups == 1:
        first, second = sum_pair(first.reshape(1, first.numel), second.reshape(1, first.numel), 1)
    else:
        first, second = to_channels(first, second)
        first, second = to_groups(first, second, size, V)
    return first, second


@triton.jit
def spread(value, size, V: tl.constexpr):
    """Give each channel its group's value."""
    if V.tile_groups == 1:
        value = tl.sum(value, 0).broadcast_to(V.tile_channels)
    elif V.grouping == "uneven":
        group, _ = divide(tl.arange(0, V.tile_channels), size.width, size.over_width)
        value = tl.gather(value, tl.minimum(group, V.tile_groups - 1), 0)
    elif V.grouping == "even":
        WIDTH: tl.constexpr = V.tile_channels // V.tile_groups
        value = value[:, None].broadcast_to(V.tile_groups, WIDTH).reshape(V.tile_channels)
    return value


@triton.jit
def against_tile(value, V: tl.constexpr):
    """Shape a per-channel vector to broadcast against a tile.

    A lone value becomes a scalar. As a tensor it has a layout, which Triton may convert to the
    tile's only after the broadcast, through shared memory.
    """
    return tl.sum(value, 0) if V.tile_channels == 1 else value[None, :, None]


@triton.jit
def to_tile(value, size, V: tl.constexpr):
    return against_tile(spread(value, size, V), V)


@triton.jit
def count_within(rows, span, size, job, V: tl.constexpr):
    """How many values each group has in the first `rows` by `span` of a job."""
    count = widen(tl.minimum(job.rows, rows), V)
    count *= widen(tl.minimum(job.end, span) - job.begin, V)
    if V.ragged:
        count = tl.where(job.has_channel, count.reshape(V.tile_channels), 0.0)
        count, _ = to_groups(count, count, size, V)
    else:
        count = tl.where(job.has_group, count * widen(job.breadth, V), 0.0)
    return count


@triton.jit
def set_size(size, V: tl.constexpr):
    return widen(size.rows.to(tl.int64) * size.span * size.width, V)
