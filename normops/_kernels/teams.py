"""How the programs that share a set wait for each other through global memory.

counters    [1 + block]    the ticket of `pipelined`, and then the jobs that have arrived
            [block]        the jobs that a team has handed out to its impatient programs
            [job]          whether some program has undertaken to reduce this job
"""

import triton
import triton.language as tl

from .numeric import INTERPRETED

# These polls take far longer than a job. In the interpreter, no other program runs meanwhile.
PATIENCE = tl.constexpr(1 if INTERPRETED else 256)


@triton.jit
def clear(index, ptr, size, cfg: tl.constexpr):
    """Each call zeroes counters of its own, because another stream might be using older ones."""
    place = index * cfg.tile.span + tl.arange(0, cfg.tile.span)
    tl.store(ptr.counters + place, 0, place < size.tiles)


@triton.jit
def arrive(ptr, job, counts):
    # One thread does the release, so every thread's stores must come before it.
    tl.debug_barrier()
    tl.atomic_add(ptr.counters + 1 + job.block, 1, counts, sem="release")


@triton.jit
def await_parts(ptr, size, job, is_patient):
    """Return whether all of a set's partials have arrived. Only an impatient wait can fail."""
    polls, missing = 0, tl.full((), 1, tl.int1)
    while missing & ((polls < PATIENCE) | is_patient):
        missing = tl.atomic_add(ptr.counters + 1 + job.block, 0, sem="acquire") < size.parts
        polls += 1
    tl.debug_barrier()
    return ~missing


@triton.jit
def claim(index, ptr, size):
    """Return whether this program is the first to reduce the job."""
    flags = ptr.counters + 1 + 2 * size.samples * size.blocks
    return tl.atomic_xchg(flags + index, 1, sem="relaxed") == 0


@triton.jit
def draw_part(ptr, size, job):
    """Hand out a set's parts from the last, which is the least likely to have started."""
    cursor = ptr.counters + 1 + size.samples * size.blocks + job.block
    return size.parts - 1 - tl.atomic_add(cursor, 1, sem="relaxed")
