"""The kernel. Its role says which of the steps reduce, merge, apply and finish one launch runs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import backward, forward
from .arguments import Sizes
from .finish import finish
from .numeric import constant
from .scratch import load_factors, store_factors, store_partial
from .sweeps import start_down, start_up
from .tiles import locate


class Steps(NamedTuple):
    """What differs between the directions."""

    prepare: Any
    reduce: Any
    merge: Any
    factor: Any
    settle: Any
    apply: Any


class Scalars(NamedTuple):
    eps: Any
    momentum: Any
    negative_slope: Any


@triton.jit
def follow(V: tl.constexpr):
    """A call's first launch signals after its wait, so later ones find their inputs complete."""
    if V.waits and not V.early:
        gdc_wait()
    if V.signals:
        gdc_launch_dependents()


@triton.jit
def begin(index, size, V: tl.constexpr):
    """Find the job while the launch before this one drains. No memory is touched until then."""
    job = locate(index, size, V)
    # An origin is never negative. Without the test, ptxas would put the wait before all the rest.
    if V.role != "lagged" and job.origin >= 0:
        follow(V)
    return job


@triton.jit
def whole(index, steps, t, size, scalars, V: tl.constexpr):
    """The program owns its sets, so it needs nothing from any other."""
    job = begin(index, size, V)
    tiles = start_up(t, size, job, V)
    known = steps.prepare(t, size, job, scalars, V)
    totals = steps.reduce(known, tiles, t, size, job, scalars, V)
    factors = steps.factor(totals, known, t, size, job, scalars, V)
    steps.settle(totals, factors, known, t, size, job, scalars, V)
    if t.out is not None and V.source == "input":
        if V.loops:
            tiles = start_down(t, size, job, V)
        steps.apply(factors, known, tiles, t, size, job, scalars, V)


@triton.jit
def merge_and_apply(steps, known, tiles, t, size, job, scalars, V: tl.constexpr):
    """Each of a set's programs merges for itself, so none waits for another to do it."""
    totals = steps.merge(t, size, job, scalars, V)
    factors = steps.factor(totals, known, t, size, job, scalars, V)
    if job.part == 0:
        steps.settle(totals, factors, known, t, size, job, scalars, V)
    steps.apply(factors, known, tiles, t, size, job, scalars, V)


@triton.jit
def cluster(index, steps, t, size, scalars, V: tl.constexpr):
    """A cluster of programs owns its sets. The GPU runs them together, so they can meet."""
    job = begin(index, size, V)
    tiles = start_up(t, size, job, V)
    known = steps.prepare(t, size, job, scalars, V)
    store_partial(t, size, job, steps.reduce(known, tiles, t, size, job, scalars, V))
    meet("barrier.cluster.arrive.release;")
    if V.loops:
        tiles = start_down(t, size, job, V)
    meet("barrier.cluster.wait.acquire;")
    merge_and_apply(steps, known, tiles, t, size, job, scalars, V)


@triton.jit
def meet(instruction: tl.constexpr):
    tl.inline_asm_elementwise(instruction, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def reduce(index, steps, t, size, scalars, V: tl.constexpr):
    job = begin(index, size, V)
    tiles = start_up(t, size, job, V)
    known = steps.prepare(t, size, job, scalars, V)
    partial = steps.reduce(known, tiles, t, size, job, scalars, V)
    store_partial(t, size, job, partial)
    if V.role == "lagged":
        # One thread does the release, so every thread's stores must come before it.
        tl.debug_barrier()
        tl.atomic_add(t.counters + 1 + job.block, 1, sem="release")


@triton.jit
def merge(index, steps, t, size, scalars, V: tl.constexpr):
    job = begin(index, size, V)
    known = steps.prepare(t, size, job, scalars, V)
    if V.early:
        gdc_wait()
    totals = steps.merge(t, size, job, scalars, V)
    factors = steps.factor(totals, known, t, size, job, scalars, V)
    if t.out is not None:
        store_factors(t, size, job, factors)
    steps.settle(totals, factors, known, t, size, job, scalars, V)


@triton.jit
def apply(index, steps, t, size, scalars, V: tl.constexpr):
    job = begin(index, size, V)
    if V.early and V.rereads:
        gdc_wait()  # what reduce writes cannot be fetched early
    tiles = start_down(t, size, job, V)
    known = steps.prepare(t, size, job, scalars, V)
    if V.early:
        gdc_wait()
    if V.role == "lagged":
        while tl.atomic_add(t.counters + 1 + job.block, 0, sem="acquire") < size.parts:
            pass
        tl.debug_barrier()
    if V.tile_parts > 0:
        merge_and_apply(steps, known, tiles, t, size, job, scalars, V)
    else:
        if V.source == "input":
            factors = load_factors(t, size, job, V)
        else:
            factors = steps.factor(None, known, t, size, job, scalars, V)
        steps.apply(factors, known, tiles, t, size, job, scalars, V)


@triton.jit
def lagged(steps, t, size, scalars, V: tl.constexpr):
    """Reduce one job, then apply one that was reduced `lag` tickets ago and is still in L2.

    Tickets are drawn in the order that programs start, and the planner makes `lag` long enough that
    a program waits only for earlier tickets. So it cannot hang, however few programs run at once.
    """
    follow(V)
    ticket = tl.atomic_add(t.counters, 1, sem="relaxed")
    if ticket < size.programs:
        reduce(ticket, steps, t, size, scalars, V)
    if ticket >= size.lag:
        apply(ticket - size.lag, steps, t, size, scalars, V)


@triton.jit
def play(index, steps, t, size, scalars, V: tl.constexpr):
    if V.role == "whole":
        whole(index, steps, t, size, scalars, V)
    elif V.role == "cluster":
        cluster(index, steps, t, size, scalars, V)
    elif V.role == "reduce":
        reduce(index, steps, t, size, scalars, V)
    elif V.role == "merge":
        merge(index, steps, t, size, scalars, V)
    elif V.role == "apply":
        # Backwards, because the end of the tensor is what reduce left in L2.
        apply(size.programs - 1 - index, steps, t, size, scalars, V)
    elif V.role == "lagged":
        lagged(steps, t, size, scalars, V)


# The sizes are spelled out because Triton would specialize on the values inside a tuple.
@triton.jit(do_not_specialize=Sizes._fields)
def normops_kernel(
    t,
    eps: tl.float64, momentum: tl.float64, negative_slope: tl.float64,
    samples, rows, channels, span, width, groups, block_groups, blocks, pieces,
    row_chunks, row_steps, span_chunks, span_steps, programs, parts, lag, finishers, terms,
    partials_at, terms_at, shifts_at,
    over_width, over_blocks, over_pieces, over_row_chunks, over_span_chunks, over_terms,
    V: tl.constexpr,
):  # fmt: skip
    size = Sizes(
        samples, rows, channels, span, width, groups, block_groups, blocks, pieces,
        row_chunks, row_steps, span_chunks, span_steps, programs, parts, lag, finishers, terms,
        partials_at, terms_at, shifts_at,
        over_width, over_blocks, over_pieces, over_row_chunks, over_span_chunks, over_terms,
    )  # fmt: skip
    scalars = Scalars(constant(eps, V), constant(momentum, V), constant(negative_slope, V))
    index = tl.program_id(0) - finishers
    if V.finish_rows > 0 and index < 0:
        finish(index + finishers, t, size, scalars, V)
    elif V.backward:
        play(index, Steps(
            backward.prepare, backward.reduce, backward.merge,
            backward.factor, backward.settle, backward.apply,
        ), t, size, scalars, V)  # fmt: skip
    else:
        play(index, Steps(
            forward.prepare, forward.reduce, forward.merge,
            forward.factor, forward.settle, forward.apply,
        ), t, size, scalars, V)  # fmt: skip
