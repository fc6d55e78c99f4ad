"""A launch plan is plain data: what to allocate, copy, launch and return. Executors replay it."""

import math
from typing import Any, NamedTuple

from .._kernels.arguments import MathConfig
from .._operands import FIELDS, FULL_SIZE, Tensors, present
from . import layout, short_sets, signs
from .choice import Choice
from .launches import Launch, Launches, launches_for, with_launch
from .layout import Order
from .problem import Hardware, Problem
from .schedule import schedule
from .spec import ABSENT, ITEMSIZE, Derivative, Signature, Spec, Strides, accumulation_type

RUNNING = ("running_mean", "running_var")
# Smaller samples are copied and not transposed, because they may need `short_sets`.
MIN_ROWS, MIN_SAMPLE = 8, 512


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: str


class Copy(NamedTuple):
    target: int
    source: int


class Plan(NamedTuple):
    """A plan's integers are slots. The op's arguments come first, and then the allocations."""

    schedule: str
    allocations: tuple[Allocation, ...]
    launches: tuple[Launch, ...]
    results: tuple[int, ...]
    relayout: str | None = None
    copies_in: tuple[Copy, ...] = ()  # to staging copies, of tensors in layouts that do not fit
    scalars: tuple[int, ...] = ()  # Every launch gets these.
    copies_out: tuple[Copy, ...] = ()
    last_copies: tuple[Copy, ...] = ()  # These come after the autograd node has saved its tensors.
    mutated: tuple[int, ...] = ()  # arguments that are written to
    bumps_versions: bool = False  # of those
    derivatives: tuple[Derivative, ...] = ()


def plan(spec: Spec, hardware: Hardware, arguments: int, choice: Choice | None = None) -> Plan:
    """`arguments` counts the op's arguments. A `choice` takes the place of the tuning rules."""
    allocations: list[Allocation] = []

    def allocate(like: Signature) -> Signature:
        allocations.append(Allocation(like.shape, like.strides, like.dtype))
        return like._replace(aligned=True, slot=arguments + len(allocations) - 1)

    inputs = present(spec.inputs)
    outputs = {name: allocate(like) for name, like in present(spec.outputs).items()}
    tensors, mutated = inputs | outputs, RUNNING if spec.running == "update" else ()

    order, transposed, pointers = _memory_order(spec), transposed_in(spec), {}
    copies_in, copies_out, last_copies = list[Copy](), list[Copy](), list[Copy]()
    for name, tensor in tensors.items():
        full = name in FULL_SIZE
        in_order = full and name not in transposed
        strides = (
            layout.strides_in(order, tensor.shape) if in_order else layout.contiguous(tensor.shape)
        )
        # Signs need aligned vectors, and a mask is read in words.
        misaligned = ((full and "signs" in tensors) or name == "mask") and not tensor.aligned
        waits = name in mutated and spec.updates_last
        if misaligned or waits or not layout.has_layout(tensor, strides):
            pointers[name] = staging = allocate(tensor._replace(strides=strides))
            if name in inputs:
                copies_in.append(Copy(staging.slot, tensor.slot))
            if name in outputs or name in mutated:
                (last_copies if waits else copies_out).append(Copy(tensor.slot, staging.slot))
        elif tensor.slot != ABSENT:
            pointers[name] = tensor

    name, (launches, scratch, counters) = _launches(spec, hardware, choice)
    if copies := [pair for node in spec.derivatives for pair in node.copies if pair[1] != "x"]:
        launches = tuple(_with_copies(each, spec, copies) for each in launches)
    if scratch:
        wide = accumulation_type(spec.inputs.x.dtype)
        pointers["scratch"] = allocate(layout.dense([scratch], wide))
    if counters:
        pointers["counters"] = allocate(layout.dense([counters], "int32"))

    slots = {name: t.slot for name, t in (tensors | present(spec.scalars)).items()}

    def slots_of(names: tuple[str | Signature | None, ...]) -> tuple[int, ...]:
        return tuple(
            allocate(each).slot if isinstance(each, Signature) else slots.get(each or "", ABSENT)
            for each in names
        )

    def in_slots(node: Derivative) -> Derivative:
        lists: Any = {
            name: slots_of(getattr(node, name)) for name in ("inputs", "saved", "scalars")
        }
        copies = tuple(Copy(*slots_of(pair)) for pair in node.copies)
        return node._replace(**lists, result=slots[node.result], copies=copies)

    results = slots_of(spec.returns)
    return Plan(
        schedule=name,
        relayout=spec.relayout,
        allocations=tuple(allocations),
        copies_in=tuple(copies_in),
        launches=tuple(
            each._replace(pointers=_pointers(Tensors(**pointers), each, launches))
            for each in launches
        ),
        scalars=slots_of(spec.scalars._fields),
        copies_out=tuple(copies_out),
        last_copies=tuple(last_copies),
        mutated=slots_of(mutated),
        bumps_versions=spec.bumps_versions,
        results=results,
        derivatives=tuple(map(in_slots, spec.derivatives)),
    )


def _pointers(tensors: Tensors, launch: Launch, launches: tuple[Launch, ...]) -> Tensors:
    """The launch that first reads x writes the total, which is x to the launches after it."""
    if launch.config.launch.stage == "clear":
        return Tensors(counters=tensors.counters)
    if tensors.total and launch is not launches[bool(tensors.counters)]:
        return tensors._replace(x=tensors.total, total=None, skip=None, sum_shift=None)
    return tensors


def _with_copies(launch: Launch, spec: Spec, pairs: Any) -> Launch:
    """Have the launch that writes y also copy the vectors that backward reads."""
    if launch.config.launch.stage in ("clear", "reduce", "merge", "batch_sum"):
        return launch
    channels, copies = spec.inputs.x.shape[1], []
    for copy, name in pairs:
        per_sample = math.prod(getattr(spec.inputs, name).shape) > channels
        copies.append((FIELDS.index(name), FIELDS.index(copy), per_sample))
    sizes = launch.sizes._replace(vector_length=channels)
    return with_launch(launch, copies=tuple(copies))._replace(sizes=sizes)


def problem_of(spec: Spec) -> Problem:
    norm, x, order = spec.norm, spec.inputs.x, _memory_order(spec)
    samples, channels = 1 if norm.pooled else x.shape[0], x.shape[1]
    positions = math.prod(x.shape) // (samples * channels)
    strides = layout.strides_in(order, x.shape)
    span = positions if channels == 1 else strides[1]
    rows, width = positions // span, norm.width(channels)
    channel_rows = norm.per_position and strides[1] > 1 and channels > 1
    if channel_rows:  # The dimensions outside the channels count as samples.
        samples, rows, channels, span, width = samples * positions // span, channels, span, 1, 1
    elif norm.per_position:
        samples, rows, span = samples * positions, 1, 1
    backward = spec.direction == "backward"
    # With frozen statistics, dx needs no sums. If anything else does, reduce writes dx as well.
    only_dx = present(spec.outputs).keys() - {"dresidual", "dscale"} == {"out"}
    frozen_sums = backward and norm.source in ("running", "moments") and not only_dx
    full_size = [t for name, t in present(spec.inputs).items() if name in FULL_SIZE]
    mask = spec.inputs.signs or spec.outputs.signs
    return Problem(
        samples=samples,
        rows=rows,
        channels=channels,
        span=span,
        width=width,
        itemsize=ITEMSIZE[x.dtype],
        pooled=norm.pooled,
        backward=backward,
        given=norm.source == "moments",
        fused=norm.activation is not None,
        per_sample=norm.per_sample or _shifts_per_sample(spec),
        input_itemsizes=sum(ITEMSIZE[t.dtype] for t in full_size),
        mixed=(spec.inputs.dy or x).dtype != x.dtype or bool({"x", "dy"} & {*transposed_in(spec)}),
        transposed=transposed_in(spec),
        residual=any(
            [spec.inputs.residual, spec.inputs.signs, spec.inputs.scale, spec.inputs.skip]
        ),
        centred=norm.form == "centred",
        shift=bool(spec.inputs.shift or spec.inputs.sum_shift),
        prelu=spec.inputs.prelu is not None,
        masked=spec.inputs.mask is not None,
        sign_bits=math.prod(x.shape) // math.prod(mask.shape) if mask else 1,
        channel_rows=channel_rows,
        aligned=all(t.aligned or mask or not layout.has_layout(t, strides) for t in full_size),
        reduces=norm.source == "input" or frozen_sums,
        applies=spec.outputs.out is not None and not frozen_sums,
    )


def _shifts_per_sample(spec: Spec) -> bool:
    shift = spec.inputs.shift or spec.inputs.sum_shift
    return shift is not None and shift.shape[0] > 1


def transposed_in(spec: Spec) -> tuple[str, ...]:
    """Name the tensors that are channels first, if the kernel can mix them with the others."""
    given, norm, shape = (
        present(spec.inputs) | present(spec.outputs),
        spec.norm,
        spec.inputs.x.shape,
    )
    full = {name: given[name] for name in FULL_SIZE if name in given}
    first = tuple(name for name, tensor in full.items() if not layout.is_channels_last(tensor))
    is_mixed = 0 < len(first) < len(full) and all(layout.is_contiguous(full[n]) for n in first)
    is_plain = full.keys() <= {"x", "dy", "out", "x_copy"} and not given.keys() & {"mask", "signs"}
    is_plain = is_plain and not (norm.pooled or norm.per_position)
    fits = math.prod(shape[2:]) >= MIN_ROWS and MIN_SAMPLE <= math.prod(shape[1:]) < 2**31
    return first if is_mixed and is_plain and fits else ()


def _memory_order(spec: Spec) -> Order:
    """Return the order of dimensions that the kernel can address with the fewest copies."""
    given = present(spec.inputs) | present(spec.outputs)
    tensors = [given[name] for name in FULL_SIZE if name in given]
    shape = tensors[0].shape
    if transposed_in(spec):
        return 0, *range(2, len(shape)), 1
    if "signs" in given:
        return signs.order_of(given["signs"], len(shape))
    orders = [layout.order_of(tensor) for tensor in tensors] + [tuple(range(len(shape)))]
    others = 0, *range(2, len(shape))
    if "mask" in given:  # Positions keep the order that the mask has them in.
        orders = [tuple(range(len(shape))), (*others, 1)]
    elif spec.norm.per_position:
        # Positions keep their order, so that both directions number the sets alike.
        places = range(len(shape)) if shape[1] <= short_sets.MAX_SET else [len(others)]
        orders = [(*others[:place], 1, *others[place:]) for place in reversed(places)]
    elif not spec.norm.pooled:
        orders = [(0, *(dim for dim in order if dim)) for order in orders]

    def copies(order: Order) -> int:
        strides = layout.strides_in(order, shape)
        return sum(not layout.has_layout(tensor, strides) for tensor in tensors)

    return min(orders, key=copies)


def _launches(spec: Spec, hardware: Hardware, choice: Choice | None) -> tuple[str, Launches]:
    norm, outputs, backward = spec.norm, spec.outputs, spec.direction == "backward"
    if "dy" in spec.returns and not any(outputs):  # A gradient only passes through.
        return "none", Launches((), 0, 0)
    problem, own_statistics = problem_of(spec), norm.source == "input"
    set_values = problem.set_bytes // problem.itemsize
    mixes_channels = problem.width > 1 or problem.channel_rows
    config = MathConfig(
        backward=backward,
        fp64=spec.inputs.x.dtype == "float64",
        source=norm.source,
        form=norm.form,
        pooled=norm.pooled,
        per_sample=norm.per_sample,
        shift_per_sample=_shifts_per_sample(spec),
        # A lone channel's mean absorbs the rounding, and that keeps constant input exact.
        exact_shift=bool(spec.inputs.shift) and problem.centred and mixes_channels,
        lone_value=backward and own_statistics and problem.centred and set_values == 1,
        packed=spec.statistics == "packed",
        split_mean=norm.source in ("input", "moments")
        and spec.statistics == "packed"
        and norm.form == "centred",
        correct_mean=own_statistics and spec.statistics == "rounded" and backward,
        overwrite=spec.running == "store",
        dresidual=outputs.dresidual is not None,
        activation=norm.activation,
        from_output=spec.from_output,
        sign_bits=problem.sign_bits,
    )
    gradients = outputs.dweight, outputs.dbias, outputs.dprelu
    sums_batch = not norm.pooled and any([spec.running, *gradients])
    parts = spec.inputs.counts or spec.inputs.moments or spec.inputs.message
    chosen = schedule(problem, hardware, choice)
    launches = launches_for(
        chosen, hardware, norm.name, config, sums_batch, parts.shape[0] if parts else 0
    )
    return chosen.choice.schedule, launches
