"""The kernel. Its stage says which of reduce, merge, apply and batch_sum one launch runs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import backward, forward, teams
from .arguments import Config, Scalars, Sizes, kernel_name
from .batch_sum import batch_sum, cluster_sum
from .loops import load_first_tiles, load_last_tiles
from .numeric import constant
from .scratch import load_coefficients, store_coefficients, store_partial
from .shared import instruction, publish, share_partial
from .short_sets import short_sets
from .tiles import locate


class Steps(NamedTuple):
    """These functions differ between forward and backward."""

    load_parameters: Any
    reduce: Any
    merge: Any
    coefficients: Any
    store_per_set: Any
    apply: Any


@triton.jit
def wait_for_previous_launch(cfg: tl.constexpr):
    """No load may come before this: only the wait makes earlier kernels' writes visible."""
    # A merge is short, so the launch after it starts while the merge still waits.
    if cfg.launch.pdl_trigger and cfg.launch.pdl_follows:
        gdc_launch_dependents()
    if cfg.launch.pdl:
        gdc_wait()
    if cfg.launch.pdl_trigger and not cfg.launch.pdl_follows:
        gdc_launch_dependents()


@triton.jit
def start_job(index, size, cfg: tl.constexpr):
    """Compute addresses while the previous launch drains, and only then wait for it."""
    job = locate(index, size, cfg)
    # An origin is never negative. Without the test, ptxas would put the wait before all the rest.
    if cfg.launch.stage != "pipelined" and job.origin >= 0:
        wait_for_previous_launch(cfg)
    return job


@triton.jit
def single(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    """One program reduces and normalizes whole sets, with no help from others."""
    job = start_job(index, size, cfg)
    tiles, params = load_first_tiles(steps.load_parameters, ptr, size, job, scalars, cfg)
    totals = steps.reduce(params, tiles, ptr, size, job, scalars, cfg)
    coeffs = steps.coefficients(totals, params, ptr, size, job, scalars, cfg)
    steps.store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg)
    if cfg.tile.spans_batch:
        publish()
    if ptr.out is not None and cfg.math.source == "input":
        if cfg.tile.loops:
            tiles = load_last_tiles(ptr, size, job, cfg)
        steps.apply(coeffs, params, tiles, ptr, size, job, scalars, cfg)
    if cfg.tile.spans_batch:
        cluster_sum(ptr, size, job, cfg)
        instruction("barrier.cluster.wait;")


@triton.jit
def cluster(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    """A thread block cluster shares its sets, and reads its partials from each other's memory."""
    job = start_job(index, size, cfg)
    tiles, params = load_first_tiles(steps.load_parameters, ptr, size, job, scalars, cfg)
    partial = steps.reduce(params, tiles, ptr, size, job, scalars, cfg)
    share_partial(partial, cfg)
    publish()
    if cfg.tile.loops:
        tiles = load_last_tiles(ptr, size, job, cfg)
    instruction("barrier.cluster.wait.acquire;")
    totals = steps.merge(ptr, size, job, scalars, cfg)
    if cfg.tile.spans_batch:  # The terms wait for the mean's error.
        steps.store_per_set(totals, None, params, ptr, size, job, scalars, cfg)
        publish()
    else:
        instruction("barrier.cluster.arrive.relaxed;")
    coeffs = steps.coefficients(totals, params, ptr, size, job, scalars, cfg)
    laid_out = coeffs
    if cfg.tile.grouping == "even" and cfg.tile.groups > 1:
        # The same values in the partial's layout, or Triton 3.6 converts whole tiles to theirs.
        laid_out = [tl.where(size.parts > 0, each, partial[1]) for each in coeffs]
    steps.apply(laid_out, params, tiles, ptr, size, job, scalars, cfg)
    if cfg.tile.spans_batch:
        cluster_sum(ptr, size, job, cfg)
    elif job.part == 0:
        steps.store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg)
    # No program may end, and free its memory, before all have read it.
    instruction("barrier.cluster.wait;")


@triton.jit
def reduce(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    job = start_job(index, size, cfg)
    tiles, params = load_first_tiles(steps.load_parameters, ptr, size, job, scalars, cfg)
    partial = steps.reduce(params, tiles, ptr, size, job, scalars, cfg)
    store_partial(ptr, size, job, partial)
    if cfg.launch.stage == "pipelined":
        teams.arrive(ptr, job, None)


@triton.jit
def merge(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    job = start_job(index, size, cfg)
    params = steps.load_parameters(ptr, size, job, scalars, cfg)
    totals = steps.merge(ptr, size, job, scalars, cfg)
    coeffs = steps.coefficients(totals, params, ptr, size, job, scalars, cfg)
    if ptr.out is not None:
        store_coefficients(ptr, size, job, coeffs)
    steps.store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg)


@triton.jit
def apply(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    merge_and_apply(start_job(index, size, cfg), steps, ptr, size, scalars, cfg)


@triton.jit
def merge_and_apply(job, steps, ptr, size, scalars, cfg: tl.constexpr):
    tiles = load_last_tiles(ptr, size, job, cfg)
    params = steps.load_parameters(ptr, size, job, scalars, cfg)
    if cfg.launch.stage == "pipelined":
        teams.await_parts(ptr, size, job, True)
    if cfg.tile.parts > 0:
        # Each of a set's programs merges for itself, so none waits for another to do it.
        totals = steps.merge(ptr, size, job, scalars, cfg)
        coeffs = steps.coefficients(totals, params, ptr, size, job, scalars, cfg)
        if job.part == 0:
            steps.store_per_set(totals, coeffs, params, ptr, size, job, scalars, cfg)
    elif cfg.math.source == "input" or cfg.math.source == "moments":
        coeffs = load_coefficients(ptr, size, job, cfg)
    else:
        coeffs = steps.coefficients(None, params, ptr, size, job, scalars, cfg)
    steps.apply(coeffs, params, tiles, ptr, size, job, scalars, cfg)


@triton.jit
def pipelined(steps, ptr, size, scalars, cfg: tl.constexpr):
    """Reduce one job, then apply one that was reduced `lag` tickets ago and is still in L2.

    Tickets are drawn in the order that programs start, and the planner makes `lag` long enough that
    a program waits only for earlier tickets. So it cannot hang, however few programs run at once.
    """
    wait_for_previous_launch(cfg)
    ticket = tl.atomic_add(ptr.counters, 1, sem="relaxed")
    if ticket < size.programs:
        reduce(ticket, steps, ptr, size, scalars, cfg)
    if ticket >= size.lag:
        apply(ticket - size.lag, steps, ptr, size, scalars, cfg)


@triton.jit
def team(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    """Any number of programs share their sets, and exchange their partials in global memory.

    Nothing makes a team's programs run at once. So one that has waited long reduces the others'
    jobs itself, and then its own again. This cannot hang, and the partials keep their bits.
    """
    job = start_job(index, size, cfg)
    current, is_patient, is_merged = index, tl.full((), 0, tl.int1), tl.full((), 0, tl.int1)
    while ~is_merged:
        other = locate(current, size, cfg)
        tiles, params = load_first_tiles(steps.load_parameters, ptr, size, other, scalars, cfg)
        is_first = teams.claim(current, ptr, size)
        partial = steps.reduce(params, tiles, ptr, size, other, scalars, cfg)
        store_partial(ptr, size, other, partial)
        teams.arrive(ptr, job, is_first)
        if current == index:
            is_merged = teams.await_parts(ptr, size, job, is_patient)
        if ~is_merged:
            part = teams.draw_part(ptr, size, job)
            is_patient = part < 0  # Some running program then has each of the jobs.
            current = tl.where(is_patient, index, index - job.part + part)
    # `current` is `index` again. Locating it anew keeps the job out of the loop's registers.
    merge_and_apply(locate(current, size, cfg), steps, ptr, size, scalars, cfg)


@triton.jit
def run_stage(index, steps, ptr, size, scalars, cfg: tl.constexpr):
    if cfg.launch.stage == "single":
        single(index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "cluster":
        cluster(index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "reduce":
        reduce(index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "merge":
        merge(index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "apply":
        # The jobs run backwards, because reduce has left the end of the tensor in L2.
        apply(size.programs - 1 - index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "pipelined":
        pipelined(steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "team":
        team(index, steps, ptr, size, scalars, cfg)
    elif cfg.launch.stage == "clear":
        wait_for_previous_launch(cfg)
        teams.clear(index, ptr, size, cfg)
    elif cfg.launch.stage == "short_sets":
        wait_for_previous_launch(cfg)
        short_sets(index, ptr, size, scalars, cfg)
    else:
        tl.static_assert(cfg.launch.stage == "batch_sum", "unknown stage")


def _name(specialization: Any) -> str:
    (config,) = (value for value in specialization.constants.values() if isinstance(value, Config))
    return kernel_name(config)


# The sizes are spelled out because Triton would specialize on the values inside a tuple.
@triton.jit(do_not_specialize=Sizes._fields, repr=_name)
def normops_kernel(
    ptr,
    eps: tl.float64, momentum: tl.float64, negative_slope: tl.float64, factor: tl.float64,
    samples, rows, channels, span, width, groups, block_groups, blocks, pieces,
    row_chunks, row_steps, span_chunks, span_steps, programs, parts, lag, sum_programs, terms,
    terms_at, errors_at, tiles, vector_length,
    inv_width, inv_groups, inv_blocks, inv_pieces, inv_row_chunks, inv_span_chunks, inv_terms,
    cfg: tl.constexpr,
):  # fmt: skip
    size = Sizes(
        samples, rows, channels, span, width, groups, block_groups, blocks, pieces,
        row_chunks, row_steps, span_chunks, span_steps, programs, parts, lag, sum_programs, terms,
        terms_at, errors_at, tiles, vector_length,
        inv_width, inv_groups, inv_blocks, inv_pieces, inv_row_chunks, inv_span_chunks, inv_terms,
    )  # fmt: skip
    scalars = Scalars(
        constant(eps, cfg), constant(momentum, cfg), constant(negative_slope, cfg),
        constant(factor, cfg),
    )  # fmt: skip
    index = tl.program_id(0) - sum_programs
    if cfg.tile.sum_rows > 0 and index < 0:
        batch_sum(index + sum_programs, ptr, size, scalars, cfg)
    elif cfg.math.backward:
        run_stage(index, Steps(
            backward.load_parameters, backward.reduce, backward.merge,
            backward.coefficients, backward.store_per_set, backward.apply,
        ), ptr, size, scalars, cfg)  # fmt: skip
    else:
        run_stage(index, Steps(
            forward.load_parameters, forward.reduce, forward.merge,
            forward.coefficients, forward.store_per_set, forward.apply,
        ), ptr, size, scalars, cfg)  # fmt: skip
        forward.copy_vectors(index, ptr, size, cfg)


@triton.jit
def empty_kernel():
    """Compiling this shows whether Triton works at all."""
    pass


@triton.jit
def cluster_probe():
    """Compiling this shows whether ptxas knows the newest instruction that clusters need."""
    publish()
