"""A call's geometry and the device: all that the tuning rules may know."""

from dataclasses import dataclass, replace

from . import records
from .tuning import WITHOUT_CLUSTERS, Tuning


@dataclass(frozen=True)
class Problem:
    """A problem is a dense (samples, rows, channels, span) tensor, in sets of `width` channels."""

    samples: int
    rows: int
    channels: int
    span: int
    width: int
    itemsize: int
    pooled: bool = False  # Statistics span the batch, which is folded into the rows.
    backward: bool = False
    aligned: bool = True  # Every big tensor starts on a multiple of VECTOR_BYTES.
    reduces: bool = True  # whether it has these two steps
    applies: bool = True
    given: bool = False  # Its statistics are those of more than this tensor.
    fused: bool = False  # It has an activation, which takes registers.
    per_sample: bool = False  # Weight and bias, or the shift, are (N, C).
    input_itemsizes: int = 0  # summed over the inputs of x's shape
    mixed: bool = False  # dy has another dtype than x, or either of them is transposed.
    transposed: tuple[str, ...] = ()  # These tensors are channels first, and the others last.
    residual: bool = False  # It reads a residual, a bit mask, a scale or a skip.
    centred: bool = True
    shift: bool = False
    prelu: bool = False
    masked: bool = False
    sign_bits: int = 1  # values that share a byte of a bit mask, and so must share a vector
    # A channel norm of channels-first input: its channels are the rows, its positions `channels`.
    channel_rows: bool = False

    @property
    def channels_last(self) -> bool:
        return self.span == 1

    @property
    def groups(self) -> int:
        return self.channels // self.width

    @property
    def set_bytes(self) -> int:
        return self.rows * self.width * self.span * self.itemsize

    @property
    def sample_bytes(self) -> int:
        return self.set_bytes * self.groups

    @property
    def known_samples(self) -> int:
        """A rule may count on this many samples.

        Forward must sum a sample the same way in any batch.
        """
        return self.samples if self.backward else 1

    @property
    def batch_is_known(self) -> bool:
        return self.pooled or self.backward

    @property
    def known_bytes(self) -> int:
        return self.known_samples * self.sample_bytes

    @property
    def uneven(self) -> bool:
        """Return whether the width is no power of two."""
        return self.width & (self.width - 1) != 0


@dataclass(frozen=True)
class Hardware:
    """The defaults describe a device of which nothing is known."""

    multiprocessors: int = 64
    l2_bytes: int = 0
    nvidia: bool = False  # Programs may wait for earlier ones, and may prefetch.
    lanes: int = 32  # of a warp
    pdl: bool = False  # programmatic dependent launch
    cluster: int = 1  # the most programs in a thread block cluster
    shared_bytes: int = 0  # the most that a program can have, if we can fill it ourselves
    card: str = ""  # the name of its tuning record, which need not exist
    tuning: Tuning = WITHOUT_CLUSTERS

    def with_clusters(self, most: int) -> "Hardware":
        return replace(self, cluster=most, tuning=records.for_card(self.card, most > 1))
