"""Every number that the planner prefers and could do without. `limits.py` has those that it cannot.

`python -m tools.sweep` times the plans that these numbers and their neighbours lead to, and
`tests/planner/test_tuning.py` holds each record to its timings. Sizes are in bytes, unless a name
says otherwise. The *work* of a program is the part of x that it reads, and what it *holds* is that
part of x and dy with the tiles' padding.
"""

from dataclasses import dataclass

KIB, MIB = 2**10, 2**20
WARP, VECTOR_BYTES = 32, 16


@dataclass(frozen=True)
class Tile:
    """The size that a tile should have. `tiling.py` fits its shape to a problem."""

    warps: int
    vectors: int  # of 16 bytes, for each thread
    line: int = 128  # the bytes of each row, in channels last
    window: int = 256  # An odd span of this many bytes keeps 16-byte accesses, in channels first.
    max_span: int = 2**30  # the most lanes along the span, in channels first
    access: int = VECTOR_BYTES  # the most bytes that a thread loads at once

    @property
    def bytes(self) -> int:
        return self.warps * WARP * self.vectors * VECTOR_BYTES


@dataclass(frozen=True)
class Tuning:
    # Enough programs of this tile share a multiprocessor to hide each other's barriers.
    streaming: Tile = Tile(4, 4)
    prefetch: int = 1  # tiles. Registers alone keep too few bytes in flight, and more crowd L2.
    min_line: int = 64  # A shorter piece of a row uses memory badly.
    min_line_channels: int = 16  # Each channel that is a set has sums as costly as a group's.
    tiny: int = 768 * KIB  # Such a tensor takes as long as one program's instructions do.
    warp_work: int = 2 * KIB  # A small set gets a warp for this much.
    # Up to these sizes, a larger cluster costs less than a launch for the sum over the batch.
    spans_batch: int = 3 * MIB
    spans_one_sample: int = 8 * MIB
    spans_samples: int = 8  # One program adds up their terms, and a wide cluster waits for a place.

    # Very many short sets
    small_sample: int = 512  # With a program for each, starting them takes longer than their work.
    few_positions: int = 2  # Such a channel's terms would be as large as its values.
    many_samples: int = 256  # Fewer samples leave few terms, and little for a program to add up.
    one_warp_min: int = 128  # A set of this size is best left to one warp, which needs no barriers.
    one_warp_max_backward: int = 512
    two_warps_max_backward: int = KIB
    short_warps_per_sm: int = 16  # More programs than are resident would only add terms.
    short_values_per_sm: int = 8192
    tall_set_rows: int = 32  # A taller set gets narrower vectors, so a thread has more of its rows.

    # One program for each set, in channels last
    single_last: int = 128 * KIB  # With more work, one program takes longer than three launches.
    single_last_uneven: int = 24 * KIB  # Uneven groups waste lanes.
    four_warps: int = 32 * KIB  # More work than this is quicker on eight warps.
    spare_last_per_sm: int = 12  # With this many programs, small ones win by having fewer barriers.
    spare_warp_work: int = 8 * KIB

    # Several launches, in channels last
    long_rows: Tile = Tile(4, 4, 512)  # Apply streams best in long rows.
    elementwise: Tile = Tile(4, 2, 512)  # It has no coefficients to load, so small tiles cost less.
    jobs_per_sm: int = 3  # A job ends in costly sums across threads, so jobs fill the GPU once.
    jobs_per_sm_pooled: int = 4  # BatchNorm's forward has the registers for more.
    min_steps: int = 4  # A job has this many once each multiprocessor has one.
    min_steps_any_batch: int = 6  # The batch, which forward may not read, will add more jobs.

    # Odd and short spans, in channels first
    window: int = 64  # A shorter span is mostly ends.
    window_pooled: int = 128
    half_vectors_span: int = 2 * KIB  # Below this, 8-byte accesses beat a window's slow ends.
    # BatchNorm's planes below these sizes waste most of a tile, so they are reduced as columns.
    short_plane: int = 64
    short_odd_plane: int = KIB
    short_plane_rows: int = 128
    few_partials_per_sm: int = 8  # Each partial costs a sum across threads.
    # Where rows can fill a tile, a span gets one of two lengths. More would mean more kernels.
    short_span: int = 256
    long_span: int = 1024
    rows_to_fill: int = 4

    # One program for each set, in channels first
    single_few_sets: int = 32 * KIB
    single_first: int = 128 * KIB  # A set may be this large if the sets keep the GPU busy.
    busy_sets_per_sm: float = 0.2  # This is low, because the batch will multiply it.
    busy_sets_per_sm_backward: float = 0.75
    full_sets_per_sm: float = 0.9  # With a full GPU, sets may be twice as large again.
    sixteen_warps: int = 96 * KIB
    registers: int = 16 * KIB  # A smaller set is quickest in registers.
    registers_ragged: int = 20 * KIB  # Windows are slow to copy, so their padding may be larger.
    registers_pooled: int = 8 * KIB
    registers_backward: int = 8 * KIB  # Backward holds two tensors, so it gets twice the threads.
    narrow_group: int = 8  # channels. A wider group's sums compete with the tile for registers.
    two_warps: int = 512  # A lone warp would be slow to sum so many sets.
    odd_tile: Tile = Tile(4, 2, max_span=256)  # Windows cost registers, and this pads least.
    odd_rows: int = 16

    # Sets that are read twice, in channels first
    cached_share: float = 0.8  # of L2. A larger tensor comes from memory again in a second launch.
    pipelined_sets: float = 3.5  # A set must stay in L2 while the next one and y pass through.
    lag_shares: int = 24  # Apply runs one such share of L2 behind reduce.
    two_stage_first: int = 4 * MIB  # Such a set has few enough partials for all to merge them.
    many_channels: int = 32  # These fill a tile, in place of lanes past the end of a short span.

    # Sets that stay in shared memory
    in_flight: int = 48 * KIB  # of one tensor. This keeps a lone program's multiprocessor fed.
    small_job: int = 32 * KIB  # Enough of these run together to hide each other's barriers.
    medium_job: int = 64 * KIB  # Three of these still do.
    busy_share: float = 0.48  # of the multiprocessors. With fewer programs, large jobs are slow.
    # A cluster's programs share a GPC, which has 16 or 18 multiprocessors. Clusters of up to six
    # pack well, and so do two of eight. A wider cluster has a GPC to itself.
    well_packed: int = 6
    half_gpc: int = 8
    gpc: int = 18

    # The same, in channels first
    lone_job: int = 40 * KIB  # Up to this, a cluster's barrier costs more than it saves.
    cluster_job: int = 24 * KIB  # More programs cost little, unless there are some to spare.
    spare_first_per_sm: int = 4
    wide_cluster_cost: float = 1.5  # A wide cluster waits for a place as if its jobs were larger.
    ragged_programs: int = 12  # So many can each take one tile of a set's windows.
    wide_in_registers: int = 12  # Jobs of one tile take no shared memory, so more find a place.
    wide_group: int = 16  # channels. Backward keeps sums for each, which compete with the tile.
    shorter_spans: float = 0.85  # They must shrink a job to this, because they read more slowly.
    team_job: int = (
        96 * KIB
    )  # Each program adds to the wait at a team's barrier, so jobs are large.

    # The same, in channels last
    narrow_blocks: int = 6 * MIB  # A smaller tensor whose channels are sets gets narrower blocks.
    fill_share: float = 0.8  # of the multiprocessors. Clusters cannot reach them all.
    min_job_any_batch: int = 24 * KIB
    # Short rows that end inside a sector make few blocks, which share sectors. Joined rows do not.
    short_row: int = 256
    split_sectors: int = 3 * MIB
    lone_group_job: int = 40 * KIB
    narrowed_rows: int = 256  # for each byte of an access. Narrow accesses lose on a full GPU.
    several_waves: int = 32 * MIB  # The jobs of such a tensor must be small enough to overlap.
    long_line_programs: int = 4

    # A channel norm of channels-first input, whose sets run down the rows
    loop_rows: int = 64  # Fewer rows are only one or two steps.
    few_rows: int = 128  # With few rows, the registers hold whole cache lines of each.
    many_rows: int = 512  # With many, they hold less than a sector.
    narrow_tile: Tile = Tile(8, 2, 64)  # A narrow access needs an address for each value.
    resident_rows: int = 48 * KIB  # Four such jobs run together.
    tall_steps: int = 2
    narrow_steps: int = 12  # Instructions limit narrow accesses, and a cluster only adds to them.

    # The small launches
    partials_per_warp: int = 256  # A merge loads this many at a time.
    terms_per_thread: int = 4  # `batch_sum` loads this many at a time.
    many_terms: int = 256  # Each tile of terms costs a trip to memory, so more get a taller tile.
    few_term_channels: int = 16  # So few channels would leave `batch_sum` too few programs.


HOPPER = Tuning(registers_backward=4 * KIB)
# This serves every chip without clusters. It was timed on Hopper, with the plans for Ampere.
WITHOUT_CLUSTERS = Tuning(
    busy_sets_per_sm_backward=0.375,
    many_rows=1024,
    medium_job=128 * KIB,
    min_line_channels=8,
    narrow_blocks=12 * MIB,
    narrow_steps=24,
    narrow_tile=Tile(8, 4, 64),
    single_last=64 * KIB,
    team_job=0,
    tiny=384 * KIB,
)
