"""Sums from tiles to channels to groups, in a fixed order, and the way back."""

import triton
import triton.language as tl

from .numeric import fast_divmod, sum_pair, upcast


@triton.jit
def thread_sum(tile, cfg: tl.constexpr):
    """Add up the values of a channel that one thread holds, which needs no communication."""
    ROWS: tl.constexpr = cfg.tile.lane_rows
    CHANNELS: tl.constexpr = cfg.tile.channels
    SPAN: tl.constexpr = cfg.tile.lane_span
    if cfg.tile.rows_inner:
        tile = tl.sum(tile.reshape(ROWS, cfg.tile.rows // ROWS, CHANNELS, 1), 1)
    elif cfg.tile.rows > ROWS:
        tile = tl.sum(tile.reshape(cfg.tile.rows // ROWS, ROWS, CHANNELS, cfg.tile.span), 0)
    if cfg.tile.span > SPAN:
        tile = tl.sum(tile.reshape(ROWS, CHANNELS, cfg.tile.span // SPAN, SPAN), 2)
    if not cfg.tile.channels_last and cfg.tile.vector > 1:
        tile = tl.sum(tile.reshape(ROWS, CHANNELS, SPAN // cfg.tile.vector, cfg.tile.vector), 3)
    return tile


@triton.jit
def by_thread(tile, cfg: tl.constexpr):
    """Reshape a tile so that what `thread_sum` adds up lies along axes 0, 3 and 5."""
    ROWS: tl.constexpr = cfg.tile.lane_rows
    SPAN: tl.constexpr = cfg.tile.lane_span
    VECTOR: tl.constexpr = 1 if cfg.tile.channels_last else cfg.tile.vector
    return tile.reshape(
        cfg.tile.rows // ROWS,
        ROWS,
        cfg.tile.channels,
        cfg.tile.span // SPAN,
        SPAN // VECTOR,
        VECTOR,
    )


@triton.jit
def spread_by_thread(values, tile, cfg: tl.constexpr):
    """Give each place of a tile its entry of `values`, which have the shape of a `thread_sum`."""
    spread, _ = tl.broadcast(values[None, :, :, None, :, None], by_thread(tile, cfg))
    return spread.reshape(tile.shape)


@triton.jit
def sum_by_thread(tile, cfg: tl.constexpr):
    """This is `thread_sum` in the layout that `spread_by_thread` needs."""
    return tl.sum(tl.sum(tl.sum(by_thread(tile, cfg), 5), 3), 0)


@triton.jit
def thread_sum_zeros(cfg: tl.constexpr):
    ROWS: tl.constexpr = cfg.tile.lane_rows
    CHANNELS: tl.constexpr = cfg.tile.channels
    SPAN: tl.constexpr = 1 if cfg.tile.channels_last else cfg.tile.lane_span // cfg.tile.vector
    return upcast(tl.zeros((ROWS, CHANNELS, SPAN), tl.float32), cfg)


@triton.jit
def sum_by_channel(first, second):
    """Sum two results of `thread_sum` per channel."""
    return tl.split(tl.sum(tl.sum(tl.join(first, second), 2), 0))


@triton.jit
def sum_by_group(first, second, size, cfg: tl.constexpr):
    """Sum two per-channel vectors per group. Lanes past the job's channels must be zero."""
    if cfg.tile.grouping == "uneven":
        # Each group's channels are gathered into a row. Twice the even width is enough for any.
        member = tl.arange(0, 2 * cfg.tile.channels // cfg.tile.groups)[None, :]
        channel = tl.arange(0, cfg.tile.groups)[:, None] * size.width + member
        present = (member < size.width) & (channel < cfg.tile.channels)
        channel = tl.where(present, channel, 0).reshape(channel.numel)
        first = tl.where(present, tl.gather(first, channel, 0).reshape(present.shape), 0.0)
        second = tl.where(present, tl.gather(second, channel, 0).reshape(present.shape), 0.0)
        first, second = sum_pair(first, second, 1)
    elif cfg.tile.grouping == "even":
        WIDTH: tl.constexpr = cfg.tile.channels // cfg.tile.groups
        first = first.reshape(cfg.tile.groups, WIDTH)
        second = second.reshape(cfg.tile.groups, WIDTH)
        first, second = sum_pair(first, second, 1)
    return first, second


@triton.jit
def by_group(tile, cfg: tl.constexpr):
    """Reshape channels to even groups, so that a thread adds its own values before any shuffle."""
    ROWS: tl.constexpr = cfg.tile.lane_rows
    return tile.reshape(ROWS, cfg.tile.groups, tile.numel // (ROWS * cfg.tile.groups))


@triton.jit
def sum_by_set(tile, size, cfg: tl.constexpr):
    """Sum a result of `thread_sum` per group."""
    if cfg.tile.groups == 1:
        # As one flat sum, each thread adds its own values before any shuffle.
        total = tl.sum(tile.reshape(1, tile.numel), 1)
    elif cfg.tile.grouping == "even":
        total = tl.sum(tl.sum(by_group(tile, cfg), 2), 0)
    else:
        total = tl.sum(tl.sum(tile, 2), 0)
        total, _ = sum_by_group(total, total, size, cfg)
    return total


@triton.jit
def sum_pair_by_set(first, second, size, cfg: tl.constexpr):
    """Do `sum_by_set` on two tiles at once, so that they share their barriers."""
    if cfg.tile.groups == 1:
        first, second = sum_pair(first.reshape(1, first.numel), second.reshape(1, first.numel), 1)
    elif cfg.tile.grouping == "even":
        first, second = sum_by_channel(by_group(first, cfg), by_group(second, cfg))
    else:
        first, second = sum_by_channel(first, second)
        first, second = sum_by_group(first, second, size, cfg)
    return first, second


@triton.jit
def sum_parts(first, second, cfg: tl.constexpr):
    """Sum two [groups, parts] tiles per group. A cluster's parts lie within a warp."""
    if cfg.launch.stage == "cluster":
        first, second = tl.sum(first, 1), tl.sum(second, 1)
    else:
        first, second = sum_pair(first, second, 1)
    return first, second


@triton.jit
def per_channel(value, size, cfg: tl.constexpr):
    """Give each channel its group's value."""
    if cfg.tile.groups == 1:
        value = tl.sum(value, 0).broadcast_to(cfg.tile.channels)
    elif cfg.tile.grouping == "uneven":
        group, _ = fast_divmod(tl.arange(0, cfg.tile.channels), size.width, size.inv_width)
        value = tl.gather(value, tl.minimum(group, cfg.tile.groups - 1), 0)
    elif cfg.tile.grouping == "even":
        WIDTH: tl.constexpr = cfg.tile.channels // cfg.tile.groups
        value = value[:, None].broadcast_to(cfg.tile.groups, WIDTH).reshape(cfg.tile.channels)
    return value


@triton.jit
def as_tile_operand(value, cfg: tl.constexpr):
    """Shape a per-channel vector to broadcast against a tile.

    A lone value becomes a scalar. As a tensor it has a layout, which Triton may convert to the
    tile's only after the broadcast, through shared memory.
    """
    return tl.sum(value, 0) if cfg.tile.channels == 1 else value[None, :, None]


@triton.jit
def broadcast_to_tile(value, size, cfg: tl.constexpr):
    return as_tile_operand(per_channel(value, size, cfg), cfg)


@triton.jit
def count_within(rows, span, size, job, cfg: tl.constexpr):
    """Count each group's values in the first `rows` by `span` of a job."""
    count = upcast(tl.minimum(job.rows, rows), cfg)
    count *= upcast(tl.minimum(job.end, span) - job.begin, cfg)
    if cfg.tile.ragged:
        count = tl.where(job.has_channel, count.reshape(cfg.tile.channels), 0.0)
        count, _ = sum_by_group(count, count, size, cfg)
    else:
        count = tl.where(job.has_group, count * upcast(job.group_channels, cfg), 0.0)
    return count


@triton.jit
def set_size(size, cfg: tl.constexpr):
    return upcast(size.rows.to(tl.int64) * size.span * size.width, cfg)
