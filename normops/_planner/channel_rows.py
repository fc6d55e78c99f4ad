"""Rules for a channel norm of channels-first input, whose sets run down the rows.

`short_sets` holds a set's rows at once, which leaves a tile few positions and pads the rows to a
power of two. A loop over the rows has neither cost, but sums across threads for backward's terms at
every step.
"""

from dataclasses import replace

from . import resident, short_sets
from .choice import KIB, MIN_LINE, PREFETCH, STREAMING, Choice
from .problem import VECTOR_BYTES, Hardware, Problem
from .tiling import Tile, ceil_div, fit, power_of_two

MIN_LOOP_ROWS = 64  # fewer are one or two steps
# With few rows, and one sum for each set, the registers hold whole cache lines. With many, they
# hold less than a sector of each.
FEW_ROWS, MANY_ROWS = 128, 512
# A narrow access needs an address for each value, and so more threads.
NARROW = Tile(warps=8, vectors=2, line=MIN_LINE)
LONG_LINES = replace(STREAMING, line=2 * STREAMING.line)
MAX_RESIDENT = 48 * KIB  # four such jobs run together
# A job's steps. With narrow accesses instructions are the limit, and a cluster only adds to them.
TALL_STEPS, NARROW_STEPS = 2, 12


def choose(problem: Problem, hardware: Hardware) -> Choice:
    looped = _tall(problem) or _resident(problem, hardware)
    if looped:
        parts = 0 if resident.is_possible(problem, hardware) else looped.cluster
        if _has_few_terms(problem, looped.tile, parts):
            return looped
    return Choice("short_sets", _whole_sets(problem), prefetch=2 * PREFETCH)


def _is_narrow(problem: Problem) -> bool:
    return problem.channels * problem.itemsize % VECTOR_BYTES != 0 or not problem.aligned


def _tall(problem: Problem) -> Choice | None:
    narrow = _is_narrow(problem)
    if problem.rows <= (MANY_ROWS if problem.backward else FEW_ROWS):
        return None
    if not (problem.backward or narrow):  # forward's registers hold twice the positions
        return None
    tile = NARROW if narrow else replace(STREAMING, line=MIN_LINE)
    if not (narrow or _has_few_terms(problem, tile)):  # so large that it has programs to spare
        return Choice("single", replace(STREAMING, warps=8), prefetch=PREFETCH)
    programs = ceil_div(fit(problem, tile, 1, 1).steps, NARROW_STEPS if narrow else TALL_STEPS)
    return resident.choice(tile, min(programs, resident.HALF_GPC))


def _resident(problem: Problem, hardware: Hardware) -> Choice | None:
    if problem.rows <= MIN_LOOP_ROWS or _is_narrow(problem) or problem.residual:
        return None
    if problem.backward and (problem.centred or problem.rows == power_of_two(problem.rows)):
        return None
    # A mean takes more barriers, which two warps pass sooner.
    tiles = [replace(STREAMING, warps=2)] if problem.centred else [LONG_LINES, STREAMING]
    for tile in tiles:
        tiling = fit(problem, tile, 1, 1)
        room = min(resident.room(problem, tiling, hardware), MAX_RESIDENT)
        if resident.held_bytes(problem, tiling) <= room:
            return resident.choice(tile, 1)
    return None


def _has_few_terms(problem: Problem, tile: Tile, parts: int = 0) -> bool:
    """A job leaves two for each row. Without clusters, a set's `parts` take scratch too."""
    terms = 2 * problem.samples * fit(problem, tile, 1, 1).blocks * problem.rows
    partials = 4 * problem.samples * problem.groups * parts
    return not problem.backward or terms + partials <= short_sets.most_terms(problem)


def _whole_sets(problem: Problem) -> Tile:
    """A thread with many rows of a set has little to exchange. Backward holds two tensors."""
    vectors = 4 if problem.backward else 8
    if problem.rows > MANY_ROWS and _is_narrow(problem):
        return Tile(warps=16, vectors=vectors // 2, line=MIN_LINE)
    light = problem.rows <= FEW_ROWS and not problem.centred
    return Tile(warps=1, vectors=vectors, line=STREAMING.line if light else MIN_LINE)
