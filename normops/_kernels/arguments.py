"""What the kernel is called with. The planner fills these in, so this file imports no Triton."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Statistics come from the input, from frozen running ones, from the moments of tiles or ranks, or
# are given in the form of stock's SyncBatchNorm.
Source = Literal["input", "running", "moments", "given"]
# "centred" subtracts the mean and "rms" does not. "clamped" divides by max(rms, eps).
Form = Literal["centred", "rms", "clamped"]
Stage = Literal[
    "single", "cluster", "team", "pipelined", "short_sets", "reduce", "merge", "apply",
    "batch_sum", "clear", "gather",
]  # fmt: skip


class Scalars(NamedTuple):
    """Run-time floats."""

    eps: Any = None
    momentum: Any = None
    negative_slope: Any = None
    factor: Any = None  # of the total


class Sizes(NamedTuple):
    """Run-time integers: a change in these compiles nothing."""

    # The tensor is dense (samples, rows, channels, span); `width` adjacent channels make a group.
    samples: Any
    rows: Any
    channels: Any
    span: Any
    width: Any
    groups: Any
    # Channels are cut into blocks of whole groups, and a group wider than the tile into pieces.
    block_groups: Any = 1
    blocks: Any = 1
    pieces: Any = 1
    # Tiles go round robin to chunks, along the rows and along the span, at most `steps` to each.
    row_chunks: Any = 1
    row_steps: Any = 1
    span_chunks: Any = 1
    span_steps: Any = 1
    programs: Any = 0
    parts: Any = 1  # partials per set
    lag: Any = 0  # how many jobs `pipelined` runs apply behind reduce
    sum_programs: Any = 0  # programs at the front of the grid that run `batch_sum`
    terms: Any = 1  # per-channel terms that each sample leaves for `batch_sum`
    terms_at: Any = 0  # where these regions of scratch start
    errors_at: Any = 0
    # These are all programs' tiles in `short_sets`, or the counters to clear.
    tiles: Any = 0
    vector_length: Any = 0  # These are x's own channels, however the kernel sees x.
    # `reciprocal` of each size that the kernel divides by.
    inv_width: Any = None
    inv_groups: Any = None
    inv_blocks: Any = None
    inv_pieces: Any = None
    inv_row_chunks: Any = None
    inv_span_chunks: Any = None
    inv_terms: Any = None

    def with_reciprocals(self) -> "Sizes":
        names = [name for name in self._fields if name.startswith("inv_")]
        return self._replace(**{name: reciprocal(getattr(self, name[4:])) for name in names})


def reciprocal(divisor: int) -> int:
    """Return the multiplier for `fast_divmod`.

    It is exact below 2**31, and always takes 64 bits.
    """
    return -(-(2**62) // divisor)


# Triton's cache key is a config's repr. So the configs have fields only: a property or a method
# could change while a stale binary went on running.


@dataclass(frozen=True)
class MathConfig:
    """These fields say what a kernel computes."""

    backward: bool
    fp64: bool  # The accumulation type is fp64, and not fp32.
    source: Source = "input"
    form: Form = "centred"
    pooled: bool = False  # Statistics span the batch, so parameter gradients need no `batch_sum`.
    per_sample: bool = False  # Weight and bias are (N, C).
    shift_per_sample: bool = False  # This also holds for `sum_shift`.
    exact_shift: bool = False  # x + shift is not rounded before it is centred.
    lone_value: bool = False  # In backward, each set is one value, which is its own mean.
    packed: bool = False  # `mean` is a stack of statistics that ends with rstd
    split_mean: bool = False  # in that stack, the mean is followed by its rounding error
    correct_mean: bool = False  # Backward measures the saved mean's rounding error instead.
    overwrite: bool = False  # The running statistics are new tensors, so nothing is blended.
    dresidual: bool = False
    reuse_dz: bool = False  # Apply reads dz from dresidual, where reduce left it, and skips dy.
    activation: str | None = None
    from_output: bool = False  # Backward has y as its residual, which has the sign of z.
    sign_bits: int = 1  # A byte of `signs` has this many, which divides the tile's vector.


@dataclass(frozen=True)
class TileConfig:
    """These fields say how a kernel tiles the tensor."""

    channels_last: bool = False
    channels_inner: bool = False  # Neighbouring programs differ in channels, not in chunk.
    channel_rows: bool = False  # Weights follow the rows.
    wide_offsets: bool = False  # In `short_sets`, offsets inside a tile need 64 bits.
    samples: int = 1  # Only `short_sets` has several in a tile.
    rows: int = 1
    channels: int = 1
    span: int = 1
    groups: int = 1
    parts: int = 0  # A merge takes this many partials at a time. With 0, an earlier launch merged.
    lane_rows: int = 1  # the extent that the threads cover with one vector each
    lane_span: int = 1
    vector: int = 1  # values per aligned access
    ragged: bool = False  # Spans do not start on vector boundaries.
    straddles: bool = False  # A vector that two ragged spans share is stored with the first.
    row_loops: bool = False  # A job may have several tiles along the rows.
    span_loops: bool = False
    loops: bool = False  # A job may have several tiles, along either axis.
    # A tile's groups: "channel" (one each), "even" (equal slices of the tile), "uneven", or
    # "columns" (the tile ignores groups, and merge folds the channels' partials into them).
    grouping: str = "channel"
    joined_rows: bool = False  # In columns, `width` rows count as one, so the groups alternate.
    weighted: bool = False  # Weights differ within a set, so backward's sums must include them.
    prefetch: int = 0  # how many tiles ahead to bring into L2, or into shared memory
    resident: bool = False  # x and dy stay in shared memory from reduce to apply.
    # These tensors are channels first in a channels-last call, with this many rows in an access.
    transposed: tuple[str, ...] = ()
    row_vector: int = 1
    rows_inner: bool = False  # x is one of them, so a thread's values are adjacent rows.
    mask_steps: int = 0  # A resident job loads the mask of this many steps at once.
    spans_batch: bool = False  # A cluster has a block of every sample, and adds up their terms.
    partial_bytes: int = 0  # A cluster shows its partials and terms in this much shared memory.
    sum_rows: int = 0  # the tile of `batch_sum`; 0 where this launch has none
    sum_channels: int = 0


@dataclass(frozen=True)
class LaunchConfig:
    """These fields say how a kernel is launched."""

    norm: str  # This only names the kernel.
    stage: Stage
    warps: int
    nvidia: bool = False  # The kernel may use PTX.
    registers: int | None = None  # Each thread may use this many.
    pdl: bool = False  # With programmatic dependent launch, it starts before the last kernel ends.
    pdl_follows: bool = False  # That kernel is an earlier launch of the same call.
    pdl_trigger: bool = False  # It lets the next launch start early.
    # Each vector that this launch copies has its source's and its target's index in `Tensors`, and
    # whether it has a row for each sample.
    copies: tuple[tuple[int, int, bool], ...] = ()


@dataclass(frozen=True)
class Config:
    """Each distinct config is another compiled kernel."""

    math: MathConfig
    tile: TileConfig
    launch: LaunchConfig


def kernel_name(config: Any) -> str:
    """The config may also be the gather kernel's."""
    if config.launch.stage == "clear":
        return "normops_clear"
    direction = "bwd" if isinstance(config, Config) and config.math.backward else "fwd"
    return f"normops_{config.launch.norm}_{direction}_{config.launch.stage}"
