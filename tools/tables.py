"""Markdown tables of the benchmarks' results: `python -m tools.tables results.json`."""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

HOST_BOUND = 1.5  # stock's eager time over its GPU time, above which a case counts as host-bound


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def mean_ratio(rows: list[Row], name: str, part: str = "both", base: str = "floor") -> float:
    return statistics.geometric_mean(row["us"][name][part] / row["us"][base][part] for row in rows)


def groups_of(rows: list[Row]) -> dict[str, list[Row]]:
    kinds = {"GroupNorm": ["group"], "BatchNorm and InstanceNorm": ["batch", "instance"]}
    kinds["Channel norms"] = ["channel", "rms"]
    groups = {
        f"{kind}, channels {layout}": [r for r in rows if r["op"] in ops and r["layout"] == layout]
        for kind, ops in kinds.items()
        for layout in ("first", "last")
    }
    return {title: group for title, group in (groups | {"all": rows}).items() if group}


def layers(all_rows: list[Row]) -> str:
    sections = []
    for form in dict.fromkeys(row["form"] for row in all_rows):
        rows = [row for row in all_rows if row["form"] == form]
        names = list(rows[0]["us"])
        cases = [
            [f"{row['case']}/{row['layout']}"]
            + [f"{us['forward']:.1f} / {us['both']:.1f}" for us in row["us"].values()]
            for row in rows
        ]
        means = [
            [f"{title} ({len(group)})"] + [f"{mean_ratio(group, name):.2f}" for name in names[1:]]
            for title, group in groups_of(rows).items()
        ]
        sections.append(table([f"{form}: µs, forward / with backward", *names], cases))
        sections.append(table([f"{form}: forward + backward over the floor", *names[1:]], means))
        if "eager both" in rows[0]["us"].get("stock", {}):
            sections.append(_eager(rows, [name for name in names[1:] if name != "stock"]))
    return "\n\n".join(sections)


def _eager(rows: list[Row], names: list[str]) -> str:
    lines = []
    for part, title in (("forward", "forward"), ("both", "forward + backward")):
        wall = f"eager {part}"
        bound = [r for r in rows if r["us"]["stock"][wall] > HOST_BOUND * r["us"]["stock"][part]]
        if bound:
            cells = [
                f"{mean_ratio(bound, name, wall, 'stock'):.2f} / "
                f"{max(mean_ratio([row], name, wall, 'stock') for row in rows):.2f}"
                for name in names
            ]
            lines.append([f"{title} ({len(bound)})", *cells])
    return table(["wall time over stock's: mean where host-bound / worst of all", *names], lines)


def models(rows: list[Row]) -> str:
    modes = list(dict.fromkeys(mode for row in rows for mode in row["ms"]))

    def cell(row: Row, mode: str) -> str:
        if (ms := row["ms"].get(mode)) is None:
            return ""
        gain = f" ({row['ms'][modes[0]] / ms:.2f}×)" if mode != modes[0] else ""
        over = f", {ms / floor:.2f}× the floor" if (floor := row["floor_ms"]) else ""
        peak, first = row["peak_mib"][mode] / 1024, row["first_step_s"][mode]
        return f"{ms:.1f} ms{gain}{over}, {peak:.2f} GiB, first in {first:.1f} s"

    lines = [[row["step"], *(cell(row, mode) for mode in modes)] for row in rows]
    return table(["step", *modes], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    rows = json.loads(parser.parse_args().json.read_text())["rows"]
    print(models(rows) if "step" in rows[0] else layers(rows))


if __name__ == "__main__":
    main()
