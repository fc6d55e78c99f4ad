"""What the kernel is called with. The engine fills these in, so this file imports no Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Scalars = tuple[float, float, float]  # eps, momentum, negative_slope


class Tensors(NamedTuple):
    """Everything that a call reads or writes. A tensor left None compiles its code out."""

    x: Any = None
    residual: Any = None
    dy: Any = None
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    mean: Any = None
    rstd: Any = None  # None beside a mean: they are packed, as `engine.calls.forward` says
    out: Any = None  # y forward, dx backward
    dresidual: Any = None
    dweight: Any = None
    dbias: Any = None
    rank_mean: Any = None  # SyncBatchNorm exchanges these five between ranks
    rank_rstd: Any = None
    sum_dy: Any = None
    sum_dy_xmu: Any = None
    counts: Any = None
    scratch: Any = None
    counters: Any = None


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
    block_groups: Any
    blocks: Any
    pieces: Any
    # Tiles are dealt in turn to chunks, along the rows and along the span, at most `steps` to each.
    row_chunks: Any
    row_steps: Any
    span_chunks: Any
    span_steps: Any
    programs: Any
    parts: Any  # partials per set
    lag: Any
    summers: Any  # programs at the front of the grid that run `batch_sum`
    terms: Any  # per-channel terms that each sample leaves for `batch_sum`
    partials_at: Any  # where these regions of scratch start
    terms_at: Any
    errors_at: Any
    # `reciprocal` of each size that the kernel divides by.
    inv_width: Any = None
    inv_blocks: Any = None
    inv_pieces: Any = None
    inv_row_chunks: Any = None
    inv_span_chunks: Any = None
    inv_terms: Any = None

    def with_reciprocals(self) -> "Sizes":
        names = [name for name in self._fields if name.startswith("inv_")]
        return self._replace(**{name: reciprocal(getattr(self, name[4:])) for name in names})


def reciprocal(divisor: int) -> int:
    """For `numeric.fast_divmod`: exact on numbers below 2**31, and always a 64-bit argument."""
    return -(-(2**62) // divisor)


@dataclass(frozen=True)
class Config:
    """Compile-time choices: each distinct value is another compiled kernel."""

    stage: str  # "single", "reduce", "merge", "apply", "cluster", "pipelined" or "batch_sum"
    backward: bool
    double: bool  # accumulate in fp64
    # Where statistics come from: "input", "running" (frozen) or "given" (by other ranks).
    source: str = "input"
    pooled: bool = False  # a set is a whole channel, so parameter sums need no `batch_sum`
    per_sample: bool = False  # weight and bias are (N, C)
    correct_mean: bool = False  # find what rounding took from the saved mean
    split_mean: bool = False  # the saved mean is followed by what rounding took from it
    overwrite: bool = False  # the running statistics are fresh tensors: set them
    dresidual: bool = False
    activation: str | None = None

    channels_last: bool = False
    across: bool = False  # neighbouring programs differ in channels, not in chunk
    tile_rows: int = 1
    tile_channels: int = 1
    tile_span: int = 1
    tile_groups: int = 1
    tile_parts: int = 0  # partials merged at a time; 0 where an earlier launch merged them
    lane_rows: int = 1  # the extent that the threads cover with one vector each
    lane_span: int = 1
    vector: int = 1  # values per aligned access
    ragged: bool = False  # spans start off the vector grid
    straddles: bool = False  # ragged, and a vector that two spans share is stored with the first
    row_loops: bool = False  # a chunk may have several tiles along the rows
    span_loops: bool = False
    # A tile's groups: "channel" (each its affine), "even" (equal slices of the tile), "uneven", or
    # "columns" (it pays no heed to them, and merge folds the channels' partials into groups).
    grouping: str = "channel"
    prefetch: int = 0  # how many tiles ahead to bring into L2
    sum_rows: int = 0  # the tile of `batch_sum`; 0 where this launch has none
    sum_channels: int = 0

    nvidia: bool = False  # may use PTX
    pdl: bool = False  # launched before the preceding kernel has ended
    pdl_early: bool = False  # may load its inputs before that wait
    pdl_trigger: bool = False  # lets the next launch start early

    @property
    def loops(self) -> bool:
        return self.row_loops or self.span_loops

    @property
    def merge_loops(self) -> bool:
        """Whether a set may have more than one tile of partials."""
        return self.stage != "cluster"

    @property
    def reuse_dz(self) -> bool:
        """Whether to take dz from dresidual, where reduce left it, and skip dy and the residual."""
        return self.stage == "apply" and self.dresidual

    @property
    def weighted(self) -> bool:
        """Whether weights differ within a set, so that backward's sums must include them."""
        return self.grouping != "channel" and not self.pooled
