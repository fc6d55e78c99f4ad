"""Judge the planner's numbers by the checked-in timings. This needs no GPU.

For each number, it prints how the mean time changes if the number is zeroed, halved, doubled or
made huge, over the cases whose plan that changes.
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from normops._planner.plan import Plan, plan
from normops._planner.problem import Hardware
from normops._planner.spec import Spec
from normops._planner.tuning import Tile, Tuning

from .cases import WORKLOADS, read

TIMINGS = Path(__file__).with_name("timings")
CASE_FILES = [WORKLOADS.with_stem(name) for name in ("workloads", "holdout", "short_sets", "edges")]
# A threshold of zero or of infinity turns its rule off. A tile only has neighbours.
FACTORS, TILE_FACTORS = (0, 0.5, 2, 2**20), (0.5, 2)
GAIN = 0.98  # A number changes only if the plans that it changes then take this share of the time.
# These are sizes of things, and no thresholds.
SIZES = (
    "prefetch", "min_line", "min_line_channels", "warp_work", "spare_warp_work", "short_span",
    "long_span", "in_flight", "lag_shares", "partials_per_warp", "terms_per_thread", "min_steps",
    "min_steps_any_batch", "jobs_per_sm", "jobs_per_sm_pooled", "tall_steps", "narrow_steps",
    "short_warps_per_sm", "short_values_per_sm",
)  # fmt: skip


def summary(planned: Plan) -> str:
    """Name a plan by all that its speed depends on. Timings and snapshots use these names."""
    parts = []
    for config, grid, sizes, cluster, *_ in planned.launches:
        if config.launch.stage == "clear":
            continue
        tile = config.tile
        shape = tile.samples, tile.rows, tile.channels, tile.span, tile.groups
        facts = {
            "v": tile.vector, "cluster": cluster, "steps": sizes.row_steps * sizes.span_steps,
            "ahead": tile.prefetch + 1, "parts": tile.parts, "sum": tile.sum_rows, "lag": sizes.lag,
        }  # fmt: skip
        flags = [name for name in ("resident", "straddles", "spans_batch") if getattr(tile, name)]
        words = [f"{config.launch.stage} {grid}x{config.launch.warps}", "x".join(map(str, shape))]
        parts.append(" ".join(words + [f"{k}{v}" for k, v in facts.items() if v > 1] + flags))
    return ", ".join(parts)


def neighbours(spec: Spec, hardware: Hardware) -> Iterator[tuple[str, float, Tuning]]:
    """Scale each number that the spec's plan depends on. Yield its name, factor and record."""
    tuning, consulted = hardware.tuning, dict[str, Any]()

    class Watched:
        def __getattr__(self, name: str) -> Any:
            return consulted.setdefault(name, getattr(tuning, name))

    planned(spec, hardware, Watched())  # type: ignore[arg-type]
    for name, value in consulted.items():
        for factor in TILE_FACTORS if name in SIZES or isinstance(value, Tile) else FACTORS:
            yield name, factor, scaled(tuning, name, factor)


def scaled(tuning: Tuning, name: str, factor: float) -> Tuning:
    value = getattr(tuning, name)
    if isinstance(value, Tile):
        value = dataclasses.replace(value, vectors=int(value.vectors * factor))
    else:
        value = type(value)(value * factor)
    return dataclasses.replace(tuning, **{name: value})


def planned(spec: Spec, hardware: Hardware, tuning: Tuning) -> str | None:
    """Return None where a number is so far out of its range that the rules break down."""
    try:
        return summary(plan(spec, dataclasses.replace(hardware, tuning=tuning), 0))
    except (ZeroDivisionError, ValueError):
        return None


class Row(NamedTuple):
    label: str
    spec: Spec
    hardware: Hardware
    us: dict[str, float]  # by a plan's summary

    def time(self, tuning: Tuning | None = None) -> float | None:
        return self.us.get(planned(self.spec, self.hardware, tuning or self.hardware.tuning) or "")


def rows_of(path: Path) -> list[Row]:
    report, cases = json.loads(path.read_text()), {case.label: case for case in read(CASE_FILES)}
    hardware = Hardware(**report["hardware"])
    return [
        Row(
            f"{row['case']} {'backward' if row['backward'] else 'forward'}",
            cases[row["case"]].spec(row["backward"]),
            hardware.with_clusters(hardware.cluster),
            row["us"],
        )
        for row in report["rows"]
    ]


def over_best(rows: list[Row]) -> float:
    """Return the mean of the planner's time over the best. Its plans must all have been timed."""
    if untimed := [row.label for row in rows if row.time() is None]:
        raise LookupError(f"run tools.sweep again, because these plans have no timing: {untimed}")
    return statistics.geometric_mean((row.time() or 0) / min(row.us.values()) for row in rows)


def effects(rows: list[Row]) -> dict[str, dict[float, list[float]]]:
    """For each number and factor, list the new time over the old where the plan changes."""
    found: dict[str, Any] = {name: {} for name in vars(Tuning())}
    for row in rows:
        before = row.time()
        for name, factor, tuning in neighbours(row.spec, row.hardware):
            if before and (after := row.time(tuning)) and after != before:
                found[name].setdefault(factor, []).append(after / before)
    return found


def fitted(rows: list[Row]) -> Tuning:
    """Halve or double each number that gains by it, the best first. Every plan must have a timing.

    A change that only one case speaks for may be noise, and a zero could break a rule.
    """
    tuning, times = rows[0].hardware.tuning, [row.time() or 0 for row in rows]
    changes = {
        (name, factor): math.prod(ratios)
        for name, by_factor in effects(rows).items()
        for factor, ratios in by_factor.items()
        if factor in TILE_FACTORS and len(ratios) > 1 and statistics.geometric_mean(ratios) < GAIN
    }
    for name, factor in sorted(changes, key=changes.__getitem__):
        trial = scaled(tuning, name, factor)
        value, after = getattr(trial, name), [row.time(trial) or math.inf for row in rows]
        ratios = [new / old for new, old in zip(after, times, strict=True) if new != old]
        if getattr(value, "vectors", value) and math.prod(ratios) < GAIN ** max(len(ratios), 2):
            tuning, times = trial, after
    return tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="*", default=sorted(TIMINGS.glob("*.json")))
    for path in parser.parse_args().timings:
        rows = rows_of(path)
        print(f"{path.name}: the planner takes {over_best(rows):.3f} times the best timed plan")
        for name, by_factor in effects(rows).items():
            cells = [
                f"x{factor:g}: {statistics.geometric_mean(ratios):.2f} on {len(ratios)}"
                for factor, ratios in sorted(by_factor.items())
            ]
            print(f"  {name:26} {', '.join(cells)}")


if __name__ == "__main__":
    main()
