"""Draws accuracy against file size from the rows of `benchmarks.convert_accuracy`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.convert_accuracy import options_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--epochs", type=int, default=3, help="draw the rows with so many")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    rows = [row for row in rows if row["epochs"] == args.epochs]
    figure = Figure((7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    curves: dict[str, list[tuple[int, float, float]]] = {}
    for row in rows:
        point = row["file_bytes"] / 1e6, row["accuracy"]
        if row["method"] == "float":
            axes.axhline(point[1], c="grey", ls="--", label=f"float, {point[0]:.1f} MB")
            axes.axvline(point[0] / 20, c="grey", ls=":", label="20x smaller")
        else:
            options = options_of(row["method"])
            split = options.pop("split")
            name = ", ".join(f"{key}={value}" for key, value in options.items()) or "default"
            curves.setdefault(name, []).append((split, *point))
    for name, points in curves.items():
        _, sizes, scores = zip(*sorted(points), strict=True)
        axes.plot(sizes, scores, "o-", label=name)
        for split, size, score in points:
            axes.annotate(str(split), (size, score), (5, -9), textcoords="offset points", size=7)
    first = rows[0]
    title = f"{first['model']}, {first['first_epochs']} + {args.epochs} epochs; numbers are splits"
    axes.set(xscale="log", xlabel="file, MB", ylabel="CIFAR-10 accuracy, %", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(fontsize=8, loc="lower right")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
