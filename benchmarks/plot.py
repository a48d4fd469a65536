"""Draws peak memory against step time for the run of `benchmarks.step` with most methods."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FAMILIES = {  # in the order in which they are matched against a method's name
    "slimtorch": (("slimtorch", "ratio", "threshold"), "#d1495b", "o"),
    "activation_memory_budget": (("budget",), "#00798c", "^"),
    "checkpointing": (("checkpoint",), "#edae49", "s"),
    "plain": (("plain", "compile"), "#30343f", "D"),
}


def widest_run(file: Path) -> list[dict[str, Any]]:
    runs: list[list[dict[str, Any]]] = []
    for row in map(json.loads, file.read_text().splitlines()):
        if row["method"] == "plain":
            runs.append([])
        runs[-1].append(row)
    return max(reversed(runs), key=len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    rows, figure = widest_run(args.rows), Figure((7.5, 4.2), layout="constrained")
    axes, title = (
        figure.subplots(),
        f"{rows[0]['model']}, batch {rows[0]['batch']}; {rows[0]['device']}",
    )
    for family, (words, colour, marker) in FAMILIES.items():
        own = [row for row in rows if any(word in row["method"] for word in words)]
        rows = [row for row in rows if row not in own]
        points = [(row["step_ms"], row["peak_mb"]) for row in own]
        axes.scatter(
            [x for x, _ in points], [y for _, y in points], c=colour, marker=marker, label=family
        )
        ordered = sorted(
            zip(points, (row["method"] for row in own), strict=True), key=lambda p: p[0][1]
        )
        for place, (point, name) in enumerate(ordered):  # below and above in turn
            offset = (0, 6 if place % 2 else -13)
            axes.annotate(name, point, offset, textcoords="offset points", size=8, ha="center")
    axes.set(xlabel="step time, ms", ylabel="peak above weights and gradients, MB", title=title)
    axes.margins(0.12)
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
