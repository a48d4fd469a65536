"""Draws peak memory against step time from the last run of `benchmarks.step` for ResNet-50."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.models import RESNET50

FAMILIES = {  # in the order in which they are matched against a method's name
    "slimtorch": (("slimtorch", "ratio", "threshold"), "#d1495b", "o"),
    "activation_memory_budget": (("budget",), "#00798c", "^"),
    "checkpointing": (("checkpoint",), "#edae49", "s"),
    "plain": (("plain", "compile"), "#30343f", "D"),
}


def last_run(file: Path) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows = [r for r in rows if (r["model"], r["layout"]) == (RESNET50, "channels_last")]
    rows = [row for row in rows if not row["autocast"]]
    return rows[max(i for i, row in enumerate(rows) if row["method"] == "plain") :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    rows, figure = last_run(args.rows), Figure((7.5, 4.2), layout="constrained")
    axes, title = figure.subplots(), f"ResNet-50, batch {rows[0]['batch']}; {rows[0]['device']}"
    for family, (words, colour, marker) in FAMILIES.items():
        own = [row for row in rows if any(word in row["method"] for word in words)]
        rows = [row for row in rows if row not in own]
        points = [(row["step_ms"], row["peak_mb"]) for row in own]
        axes.scatter(
            [x for x, _ in points], [y for _, y in points], c=colour, marker=marker, label=family
        )
        for row, point in zip(own, points, strict=True):
            axes.annotate(
                row["method"], point, (0, 6), textcoords="offset points", size=8, ha="center"
            )
    axes.set(xlabel="step time, ms", ylabel="peak above weights and gradients, MB", title=title)
    axes.margins(0.1)
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
