"""How a report reads: a few lines that sum it up, the causes of what was missed, and every call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

HEADER = ("op", "direction", "shape", "dtype", "layout", "calls", "copies", "layers", "what ran")
SPARES = {
    "keep_layout": "enable(keep_layout=True) would spare {} copies between layouts.",
    "keep_dtype": "enable(keep_dtype=True) would spare {} casts to fp32.",
}
FUSED = "fused: ", "compiled as our norm"
CAUSES = "runs its own code: ", "not fused: ", "left to the compiler: ", "stock: "
NAMED = 2  # A line names this many layers, and counts the rest.
# A change is worth about this many passes over a tensor, for each norm that it reaches.
PASSES_PER_FUSION, PASSES_PER_COPY = 3, 2


def table(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def text(report: Any) -> str:
    causes = _causes(report)
    calls = [
        (*map(str, (*row[:5], n, n * row.copies)), _named(report.layers.get(row, ())), row.outcome)
        for row, n in report.rows.items()
        if row.direction in ("forward", "backward") or row.outcome.startswith(FUSED)
    ]
    paragraphs = [
        [_tally(report), *_advice(report, causes), *report.notes],
        [f"{cause}{_where(layers)}" for cause, layers in causes.items()],
        table([HEADER, *calls]) if calls else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _named(layers: Iterable[str]) -> str:
    names = list(layers)
    rest = f" and {len(names) - NAMED} more" if names[NAMED:] else ""
    return ", ".join(names[:NAMED]) + rest


def _where(layers: Iterable[str]) -> str:
    return f"\n    in {names}" if (names := _named(layers)) else ""


def _causes(report: Any) -> dict[str, dict[str, None]]:
    """Map each cause to its layers, with the commonest first."""
    causes = defaultdict[str, dict[str, None]](dict)
    for row in report.rows:
        if row.outcome.startswith(CAUSES):
            causes[row.outcome] |= report.layers.get(row) or {row.op: None}
    return dict(sorted(causes.items(), key=lambda item: -len(item[1])))


def _kind(row: Any) -> str:
    if row.outcome.startswith(FUSED):
        return "fused"
    return "kernels" if " launch from " in row.outcome else "stock"


def _tally(report: Any) -> str:
    counts, norms = Counter(map(_kind, report.norms.values())), len(report.norms)
    if not norms:
        return "No norm reached normops."
    others = [
        f"{counts[kind]} {words}"
        for kind, words in [("kernels", "ran our kernels alone"), ("stock", "stayed with PyTorch")]
        if counts[kind]
    ]
    return "; ".join([f"{counts['fused']} of {norms} norms were fused", *others]) + "."


def _advice(report: Any, causes: dict[str, dict[str, None]]) -> list[str]:
    """Return the change that would help most, and then what the options would spare."""
    worth: Any = Counter[str]()
    spared = Counter[str]()
    for row, count in report.rows.items():
        if row.spared_by and row.copies:
            spared[row.spared_by] += count * row.copies
    for option, count in spared.items():
        worth[SPARES[option].format(count)] = PASSES_PER_COPY * count
    options = list(worth)
    was_rewritten = any(row.direction in ("fuse", "compile") for row in report.rows)
    for row in report.norms.values():
        if _kind(row) == "kernels" and report.layers.get(row) and not was_rewritten:
            calls = report.rows[row] / len(report.layers[row])
            worth["fuse(model) would merge the norms with the ops around them."] += (
                PASSES_PER_FUSION * calls
            )
    for cause, layers in causes.items():
        if cause.startswith(CAUSES[:2]) and (lost := _lost_in(layers, report)):
            worth[f"remove what stops {_named(layers)}: {cause.partition(': ')[2]}."] = lost
    if not worth:
        return ["Nothing is left to change."] * bool(report.norms and not causes)
    ((best, _),) = worth.most_common(1)
    return [f"The change that would help most: {best}", *(each for each in options if each != best)]


def _lost_in(layers: Iterable[str], report: Any) -> float:
    """Weigh the norms that these layers hold directly, and that have absorbed nothing."""
    lost = 0
    for (where, _), row in report.norms.items():
        if _kind(row) != "fused" or "+" not in row.outcome:
            path = where[1] if isinstance(where[1], str) else ""
            is_inside = any(path == n or path.startswith(f"{n}.") for n in layers)
            lost += is_inside or not any(report.layers.get(row, ())) or "." not in path
    return PASSES_PER_FUSION * lost
