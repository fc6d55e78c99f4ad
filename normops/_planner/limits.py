"""What is legal: the limits that the kernels, the device and our promises put on a choice."""

from dataclasses import replace

from . import short_sets
from .choice import Choice
from .problem import Hardware, Problem
from .tiling import Tiling, fit
from .tuning import KIB, MIB, VECTOR_BYTES

MIN_COPY = 8  # bytes of an asynchronous copy
RESERVED = 19 * KIB  # of shared memory, for Triton's sums across warps and for the partials
OVERHEAD = 6 * KIB  # A program usually needs no more than this beside its tiles.
MAX_WIDTH = 512  # the channels of one group that a channels-first tile can hold
MAX_GROUP_ROW = 4 * KIB  # A wider group leaves a channels-last tile too few rows.
# The rounding error of a job's sums grows with its steps. On 16-bit values, forward's error also
# has a bias, which cancels only between jobs. So only a set of many rows gets long forward jobs.
MAX_STEPS, UNBIASED_STEPS, ROWS_PER_STEP = 128, 32, 4096
SET_PER_STEP = 64 * MIB  # A larger set gets longer jobs, which bounds the length of its merge.


class Illegal(ValueError):
    """A forced choice cannot run as it is."""


def can_hold(problem: Problem, hardware: Hardware) -> bool:
    """Only our own launch has shared memory of our own. The values there have at most 32 bits."""
    return (
        hardware.nvidia and hardware.shared_bytes > 0 and problem.applies and problem.itemsize <= 4
    )


def can_share(problem: Problem, hardware: Hardware) -> bool:
    return hardware.cluster > 1 and can_hold(problem, hardware)


def most_programs(problem: Problem, hardware: Hardware) -> int:
    """Return how many programs can share a set within one launch."""
    return hardware.cluster if can_share(problem, hardware) else 1


def held_bytes(problem: Problem, tiling: Tiling) -> int:
    """Return the size of one job's tiles of x, and in backward of dy too."""
    values = tiling.steps * tiling.rows * tiling.channels * tiling.span
    return values * problem.itemsize * (2 if problem.backward else 1)


def resident_bytes(problem: Problem, tiling: Tiling) -> int:
    """Add a mask's byte for each vector. `room` leaves that out."""
    vectors = tiling.rows * tiling.channels * tiling.span // tiling.vector
    return held_bytes(problem, tiling) + problem.masked * tiling.steps * max(vectors, VECTOR_BYTES)


def room(problem: Problem, hardware: Hardware, tiling: Tiling) -> int:
    """Return how many bytes a job can keep in shared memory."""
    copies = tiling.vector * problem.itemsize >= MIN_COPY and not problem.mixed
    free = hardware.shared_bytes - RESERVED if copies and can_hold(problem, hardware) else 0
    return free * held_bytes(problem, tiling) // resident_bytes(problem, tiling)


def jobs_per_sm(hardware: Hardware, held: int) -> int:
    """Return how many jobs that each hold these bytes fit one multiprocessor's shared memory."""
    return max(hardware.shared_bytes // (held + OVERHEAD), 1)


def registers(hardware: Hardware, tiling: Tiling, held: int) -> int | None:
    """Return the limit on a thread's registers under which that many can run."""
    warps = tiling.warps * jobs_per_sm(hardware, held)
    return None if warps <= 8 else 168 if warps <= 12 else 128


def has_terms(problem: Problem) -> bool:
    """Return whether the call has per-channel terms that a cluster could add up over the batch."""
    return problem.backward and not (problem.pooled or problem.channel_rows)


def tiling_of(problem: Problem, hardware: Hardware, choice: Choice) -> Tiling:
    """Fit the tile of a choice that has no columns."""
    programs = {"single": 1, "cluster": choice.cluster, "team": choice.cluster}.get(
        choice.schedule, 0
    )
    return fit(problem, hardware, choice.tile, choice.steps, programs)


def nearest(problem: Problem, hardware: Hardware, choice: Choice) -> Choice:
    """Return the choice itself if it is legal, and otherwise the legal one that is most like it."""
    name = choice.schedule
    if not problem.reduces:
        name = "elementwise"
    elif name == "short_sets":
        name = name if short_sets.fits(problem, hardware, choice.tile) else "three_stage"
    elif name == "elementwise" or (name != "single" and not problem.applies):
        name = "three_stage"
    has_columns = name in ("three_stage", "elementwise") and (
        problem.channels_last or (problem.pooled and not problem.masked)
    )
    choice = replace(choice, schedule=name, columns=choice.columns and has_columns)
    prefetch, resident, spans = choice.prefetch * hardware.nvidia, False, False
    if name in ("single", "cluster", "team"):
        tiling = tiling_of(problem, hardware, choice)
        if name != "team" and tiling.parts > most_programs(problem, hardware):
            # This has the same steps, with the end of a launch for the barrier.
            return replace(
                choice, schedule="two_stage", prefetch=prefetch, resident=False, spans_batch=False
            )
        name = name if tiling.parts > 1 else "single"
        # A lone tile stays in registers, and tiles that do not fit come from L2 again.
        fits = held_bytes(problem, tiling) <= room(problem, hardware, tiling)
        resident = choice.resident and tiling.steps > 1 and fits
        if choice.resident and not resident:
            prefetch = min(prefetch, hardware.tuning.prefetch)
        spans = problem.samples * tiling.parts <= hardware.cluster and tiling.channels <= MAX_WIDTH
        spans = spans and name != "team" and can_share(problem, hardware)
    # Where there are no terms, `spans_batch` asks for nothing.
    spans_batch = choice.spans_batch and (spans or not has_terms(problem))
    return replace(
        choice, schedule=name, prefetch=prefetch, resident=resident, spans_batch=spans_batch
    )


def check(problem: Problem, hardware: Hardware, choice: Choice) -> Choice:
    if (legal := nearest(problem, hardware, choice)) != choice:
        fields = [name for name, value in vars(choice).items() if value != getattr(legal, name)]
        changes = ", ".join(f"{name}={getattr(legal, name)!r}" for name in fields)
        raise Illegal(f"{choice} cannot run {problem}. It would need {changes}.")
    return choice
