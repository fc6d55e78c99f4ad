"""Tile each of a gather's passes, and spell it out as a launch."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._kernels import gather_arguments as kernel
from ..._kernels.arguments import LaunchConfig
from ..._kernels.gather_arguments import GatherConfig, reciprocal_word, word
from ..launches import Launch, chained, with_launch
from ..plan import Allocation, Plan
from ..problem import Hardware
from ..spec import ABSENT, ITEMSIZE, Signature
from ..tiling import ceil_div, power_of_two
from ..tuning import VECTOR_BYTES, WARP
from .axes import FRACTION, Axis, Line, Pass
from .passes import Gather
from .pieces import Term
from .recipe import MAX_OUTPUTS

TILE_BYTES = 8192  # of the output. Four warps then hold four vectors of each tensor.
VECTORS_PER_THREAD, MAX_WARPS = 4, 8
MAX_LANES = 256  # One warp holds such a row, and sums it without a barrier.
MIN_LANES, MAX_BLOCKS = 16, 8
TRANSPOSED_BYTES = 128  # A tile that transposes has a cache line in each direction, if it can.
FEW_VECTORS = 3  # The packed statistics of one sample are three.
PADDING = 1 / 8  # the share of a tile that may lie past an axis's end
TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Tiling(NamedTuple):
    axes: list[Axis]  # as `GatherConfig` orders them
    row_axes: int
    rows: int
    lanes: int
    blocks: int

    @property
    def all_rows(self) -> int:
        return math.prod(axis.size for axis in self.axes[1 : 1 + self.row_axes])


def plan(spec: Gather, hardware: Hardware) -> Plan:
    launches = [_launch(each, spec.name, hardware) for each in spec.passes]
    return Plan(
        schedule="gather",
        allocations=tuple(Allocation(*each[:3]) for each in spec.allocations),
        # Each launch lets the next one start, so that a kernel is the same in any place.
        launches=tuple(
            with_launch(chained([each], hardware)[0], pdl_trigger=hardware.pdl) for each in launches
        ),
        results=spec.results + (ABSENT,) * (MAX_OUTPUTS - len(spec.results)),
    )


def _tensor_of(term: Term) -> Any:
    return term.option.tensor if term.op == "keep" else term.option


def _is_large(term: Term) -> bool:
    """Vectors and statistics stay in the cache, so the order of their reads does not matter."""
    return term.op != "norm" and math.prod(sorted(_tensor_of(term).shape)[:-1]) > FEW_VECTORS


def _fastest(axes: list[Axis], access: int) -> Axis:
    """Return the axis along which an access's offsets grow slowest, and so are neighbours."""
    return min(axes, key=lambda axis: axis.lines[access].mean_step or math.inf)


def _tiling(each: Pass) -> Tiling:
    terms, axes = list(each.term.accesses()), each.axes
    norms = [number for number, term in enumerate(terms) if term.op == "norm"]
    along = _fastest(axes, norms[0] if norms else 0)
    others = sorted((a for a in axes if a is not along), key=lambda a: a.lines[0].mean_step)
    fastest = (
        _fastest(axes, n) for n, t in enumerate(terms) if along.lines[n].mean_step and _is_large(t)
    )
    across = next((axis for axis in fastest if axis is not along), None)
    others = sorted(others, key=lambda axis: axis is not across) or [each.unit_axis]

    itemsize = ITEMSIZE[_tensor_of(each.term).dtype]
    values, line = TILE_BYTES // itemsize, TRANSPOSED_BYTES // itemsize
    if not across and _shuffles(terms, along):
        values //= 2
    most_rows = power_of_two(across.size if across else math.prod(a.size for a in others))
    most_lanes = max(line if across else MAX_LANES, values // most_rows)
    lanes, blocks = _whole_row(along.size) if norms else _part_of_row(along.size, most_lanes)
    rows = max(values // power_of_two(lanes * blocks) * (1 + (blocks == 3)), 1)
    if across:
        rows = max(rows, min(line, 4 * values // power_of_two(lanes * blocks)))
    rows = min(rows, most_rows)
    # Each row axis but the last costs every row a division.
    totals = itertools.accumulate((axis.size for axis in others), lambda a, b: a * b)
    fits = [_pads_little(total, rows) or bool(across) for total in totals][:-1]
    return Tiling([along, *others], [*fits, True].index(True) + 1, rows, lanes, blocks)


def _shuffles(terms: list[Term], lanes: Axis) -> bool:
    """Return whether a large input is read value by value, which takes a register for each."""
    return any(
        lanes.lines[number].mean_step not in (0, 1)
        and _repeats(lanes, number, _widest(_tensor_of(term))) == 1
        for number, term in enumerate(terms)
        if _is_large(term)
    )


def _pads_little(size: int, tile: int) -> bool:
    return -size % tile <= PADDING * size


def _whole_row(size: int) -> tuple[int, int]:
    lanes = math.gcd(size, MAX_LANES)
    if lanes < MIN_LANES or size > MAX_BLOCKS * lanes:
        lanes = min(whole := power_of_two(size), max(MAX_LANES, whole // MAX_BLOCKS))
    return lanes, ceil_div(size, lanes)


def _part_of_row(size: int, most: int) -> tuple[int, int]:
    lanes = math.gcd(size, most)
    if MIN_LANES <= lanes <= WARP and size == 3 * lanes:
        return lanes, 3
    lanes = min(power_of_two(size), most)
    while lanes > WARP and not _pads_little(size, lanes):
        lanes //= 2
    return lanes, 1


def _launch(each: Pass, name: str, hardware: Hardware) -> Launch:
    tiling = _tiling(each)
    lane_tiles = ceil_div(tiling.axes[0].size, tiling.lanes * tiling.blocks)
    row_tiles = ceil_div(tiling.all_rows, tiling.rows)
    program = _Program(each, tiling)
    program.words += [word(tiling.all_rows), *_divisor(lane_tiles), *_divisor(row_tiles)]
    axes = tuple(map(program.axis, tiling.axes))
    steps = program.steps()

    terms = [term for term in each.term.accesses() if term.op != "norm"]
    itemsize = max(ITEMSIZE[_tensor_of(term).dtype] for term in terms if term.op == "keep")
    vectors = tiling.rows * tiling.lanes * tiling.blocks * itemsize // VECTOR_BYTES
    # A tile that is small for its registers' sake still gets four warps.
    wanted = max(vectors // (WARP * VECTORS_PER_THREAD), min(vectors // (2 * WARP), 4), 1)
    warps = power_of_two(wanted + 1) // 2
    config = GatherConfig(
        steps, axes, tiling.row_axes, tiling.rows, tiling.lanes, tiling.blocks,
        masks_lanes=tiling.axes[0].size % (tiling.lanes * tiling.blocks) != 0,
        fp64=any(_tensor_of(term).dtype == "float64" for term in terms),
        coarse=itemsize == 2,
        launch=LaunchConfig(name, "gather", min(warps, MAX_WARPS), hardware.nvidia),
    )  # fmt: skip
    outer = math.prod(axis.size for axis in tiling.axes[1 + tiling.row_axes :])
    grid = lane_tiles * row_tiles * outer
    return Launch(config, grid, tuple(program.words), pointers=tuple(program.pointers))


def _divisor(size: int) -> list[int]:
    return [word(size), reciprocal_word(size)]


class _Program:
    """This turns a pass's formula into steps, and collects the words and pointers that they use."""

    def __init__(self, each: Pass, tiling: Tiling) -> None:
        self.term, self.origins, self.tiling = each.term, each.origins, tiling
        self.words: list[int] = []
        self.pointers: list[Signature] = []
        self._steps: dict[kernel.Step, int] = {}
        self._stores: dict[kernel.Step, None] = {}
        self._accesses: dict[Any, kernel.Access] = {}

    def axis(self, axis: Axis) -> kernel.Axis:
        first = len(self.words)
        self.words += [*_divisor(axis.size), *map(word, axis.fold or ())]
        return kernel.Axis(first, axis.fold is not None)

    def steps(self) -> tuple[kernel.Step, ...]:
        """All loads are under way before the first step needs one."""
        for number, term in enumerate(self.term.accesses()):
            if term.op == "load":
                self._add("load", option=self._access(number, term.option))
        self._compute(self.term, itertools.count())
        return *self._steps, *self._stores

    def _add(self, op: str, *operands: int, option: Any) -> int:
        step = kernel.Step(op, *[*operands, *operands, 0, 0][:2], option)  # type: ignore[arg-type, call-arg]
        return self._steps.setdefault(step, len(self._steps))

    def _compute(self, term: Term, numbers: Any) -> int:
        """Return the index of the step that has the term's value."""
        number = next(numbers) if term.has_access else None
        operands = [self._compute(operand, numbers) for operand in term.operands]
        if term.op == "load":
            return self._add("load", option=self._access(number, term.option))
        if term.op == "keep":
            access = self._access(number, term.option.tensor, is_store=True)
            self._stores[kernel.Step("store", operands[0], operands[0], access)] = None
            # What follows must see the value that other readers will find in memory.
            term = Term("round", term.operands, term.option.tensor.dtype)
        option = TRITON_TYPES[term.option] if term.op == "round" else term.option
        return self._add(term.op, *operands, option=option)

    def _access(self, number: Any, tensor: Signature, is_store: bool = False) -> kernel.Access:
        axes, origin = self.tiling.axes, int(self.origins[number])
        lines, folded = tuple(axis.lines[number] for axis in axes), number > 0
        if (key := (tensor, origin, lines, folded)) in self._accesses:
            return self._accesses[key]
        if tensor not in self.pointers:
            self.pointers.append(tensor)
        repeats = 1 if is_store else _repeats(axes[0], number, _widest(tensor))
        lines = lines if repeats == 1 else (Line(1), *lines[1:])
        kinds = tuple(map(_kind, lines))
        self.words.append(word(origin))
        places = [len(self.words) - 1]
        for kind, line in zip(kinds, lines, strict=True):
            places.append(len(self.words))
            self.words += map(word, line[: {"strided": 1, "stairs": 4}.get(kind, 0)])

        is_large = _is_large(Term("load", (), tensor))
        transposed = (
            is_large and repeats == 1 and kinds[0] != "none" and _fastest(axes, number) is axes[1]
        )
        along, vector = int(transposed), 1
        if tensor.aligned and kinds[along] == "unit" and not (folded and axes[along].fold):
            others = [n for place, line in enumerate(lines) if place != along for n in line[:2]]
            vector = math.gcd(
                _widest(tensor) // repeats, origin, axes[along].size // repeats, *others
            )
        in_tile = zip(axes[: 1 + self.tiling.row_axes], lines, strict=False)
        reach = sum(axis.size * (abs(line.stride) + abs(line.jump)) for axis, line in in_tile)
        self._accesses[key] = kernel.Access(
            self.pointers.index(tensor), places[0], kinds, tuple(places[1:]), folded, transposed,
            vector, repeats, wide=reach >= 2**31,
        )  # fmt: skip
        return self._accesses[key]


def _widest(tensor: Signature) -> int:
    return VECTOR_BYTES // ITEMSIZE[tensor.dtype]


def _repeats(lanes: Axis, access: int, most: int) -> int:
    """Return how often the access reads each of a run of adjacent values, if a vector has room."""
    stride, jump, slope, phase = lanes.lines[access]
    if (stride, jump) != (0, 1) or lanes.fold:
        return 1
    count, index = round(2**FRACTION / slope), np.arange(lanes.size)
    is_even = most % count == 0 and lanes.size % count == 0
    return (
        count
        if is_even and np.array_equal(index * slope + phase >> FRACTION, index // count)
        else 1
    )


def _kind(line: Line) -> kernel.Kind:
    if line.jump:
        return "stairs"
    return "none" if line.stride == 0 else "unit" if line.stride == 1 else "strided"
