"""Draw the layer benchmark's results: `python -m tools.chart results.json chart.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from .tables import mean_ratio

STYLES = {
    "stock": ("stock", "#8a8a8a", "o"),
    "compile": ("torch.compile", "#e69f00", "s"),
    "normops": ("normops", "#0072b2", "D"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    rows = [row for row in results["rows"] if row["form"] == "plain"]
    cases = list(dict.fromkeys(row["case"] for row in rows))

    plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "normops"}
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(9, 8), layout="constrained"
    )
    for panel, layout in zip(panels, ("first", "last"), strict=True):
        shown = [row for row in rows if row["layout"] == layout]
        for name, (label, colour, marker) in STYLES.items():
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
    figure.suptitle(
        f"Forward + backward time over the memory floor, {results['gpu']} (lower is better)"
    )
    figure.savefig(args.image, metadata={"Date": None} if args.image.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
