"""Draw a benchmark's results: `python -m tools.chart results.json chart.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .tables import Row, mean_ratio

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
    """Show the decoders in one panel, and the other steps in one for each layout."""
    times = {row["step"]: row["ms"] for row in rows}
    decoders = {name: ms for name, ms in times.items() if "decode" in name}
    parts = {"Decoders": decoders}
    for layout in ("first", "last"):
        parts[f"Other models, channels {layout}"] = {
            name.removesuffix(f"/{layout}"): ms
            for name, ms in times.items()
            if name not in decoders and name.endswith(layout)
        }
    parts = {title: steps for title, steps in parts.items() if steps}
    figure = plt.figure(figsize=(10, 0.6 + 1.9 * len(parts)), layout="constrained")
    for place, (title, steps) in enumerate(parts.items(), 1):
        _gains(figure.add_subplot(len(parts), 1, place, title=title), steps)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"Speed of a whole step over stock's, {gpu} (higher is better)")
    return figure


def _gains(panel: Axes, steps: dict[str, dict[str, float]]) -> None:
    """A mode that was not timed leaves a gap."""
    width = 1 / (len(MODEL_STYLES) + 0.7)
    for place, (mode, (label, colour)) in enumerate(MODEL_STYLES.items()):
        offset = (place + 0.5 - len(MODEL_STYLES) / 2) * width
        gains = {
            step + offset: ms["stock"] / ms[mode]
            for step, ms in enumerate(steps.values())
            if mode in ms
        }
        bars = panel.bar(list(gains), list(gains.values()), width, color=colour, label=label)
        panel.bar_label(bars, fmt="%.1f", fontsize=7)
    panel.axhline(1, color="#444444", linewidth=0.8, linestyle="--", label="stock")
    names = [name.replace("-decode", "").replace("/", "\nchannels ") for name in steps]
    panel.set_xticks(range(len(steps)), names, fontsize=8)
    panel.set_xlim(-0.5, len(steps) - 0.5)
    panel.margins(y=0.15)
    panel.spines[["top", "right"]].set_visible(False)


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
