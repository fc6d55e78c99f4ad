"""Draw a benchmark's results: `python -m tools.chart results.json chart.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from .tables import Row, by_step, mean_ratio

LAYER_STYLES = {
    "stock": ("stock", "#8a8a8a", "o"),
    "compile": ("torch.compile", "#e69f00", "s"),
    "normops": ("normops", "#0072b2", "D"),
}
MODEL_STYLES = {
    "default": ("enable()", "#9ccbea"),
    "fuse": ("fuse(model)", "#0072b2"),
    "compile": ("torch.compile", "#e69f00"),
    "backend": ("torch.compile with normops", "#00805e"),
}


def layers(all_rows: list[Row], gpu: str) -> Figure:
    rows = [row for row in all_rows if row["form"] == "plain"]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(9, 8), layout="constrained"
    )
    for panel, layout in zip(panels, ("first", "last"), strict=True):
        shown = [row for row in rows if row["layout"] == layout]
        for name, (label, colour, marker) in LAYER_STYLES.items():
            panel.scatter(
                [mean_ratio([row], name) for row in shown],
                [cases.index(row["case"]) for row in shown],
                s=18, color=colour, marker=marker, zorder=2,
                label=f"{label}: {mean_ratio(shown, name):.2f}×",
            )  # fmt: skip
        panel.set(xscale="log", title=f"channels {layout}", ylim=(len(cases), -1))
        panel.set_xticks([1, 2, 4, 8, 16, 32, 64], ["1×", "2×", "4×", "8×", "16×", "32×", "64×"])
        panel.set_yticks(range(len(cases)), cases)
        panel.minorticks_off()
        panel.grid(color="#e6e6e6", zorder=0)
        panel.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.04), title="geometric mean", frameon=False
        )
    figure.suptitle(f"Forward + backward time over the memory floor, {gpu} (lower is better)")
    return figure


def models(rows: list[Row], gpu: str) -> Figure:
    """The steps that were timed in every mode."""
    times = by_step(rows, "ms")
    steps = {name: ms for name, ms in times.items() if ms.keys() >= {"stock", *MODEL_STYLES}}
    figure, panel = plt.subplots(figsize=(10, 3.2), layout="constrained")
    width = 1 / (len(MODEL_STYLES) + 0.7)
    for place, (mode, (label, colour)) in enumerate(MODEL_STYLES.items()):
        centres = [
            step + (place + 0.5 - len(MODEL_STYLES) / 2) * width for step in range(len(steps))
        ]
        gains = [ms["stock"] / ms[mode] for ms in steps.values()]
        bars = panel.bar(centres, gains, width, color=colour, label=label)
        panel.bar_label(bars, fmt="%.1f", fontsize=7)
    panel.axhline(1, color="#444444", linewidth=0.8, linestyle="--", label="stock")
    panel.set_xticks(range(len(steps)), [name.replace("/", "\nchannels ") for name in steps])
    panel.set(title=f"Speed of a whole step over stock's, {gpu} (higher is better)", xmargin=0.01)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "normops"}
    draw = models if "step" in results["rows"][0] else layers
    figure = draw(results["rows"], results["gpu"])
    figure.savefig(args.image, metadata={"Date": None} if args.image.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
