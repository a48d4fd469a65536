"""`Plan`: what a conversion will be, as numbers, a table and a plot."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slimtorch.tables import megabytes, table, times

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"input": "#30343f", "separable": "#00798c", "binary": "#d1495b", "output": "#edae49"}


@dataclass(frozen=True)
class Row:
    """A layer, with the norm behind it. Operations are multiply-accumulates on the example."""

    layer: str
    index: int | None  # as `split` counts convolutions
    zone: str  # input, separable, binary or output
    form: str  # kept, separable, binary separable, binary or removed
    reason: str  # why the form is not the zone's
    original_bytes: int
    weight_bytes: int
    activation_bytes: int  # alive at the peak, from this layer up to the next
    float_ops: int
    binary_ops: int


@dataclass(frozen=True, repr=False)
class Plan:
    """Sizes are those of the frozen model. The totals count other modules' tensors too."""

    split: int
    rows: tuple[Row, ...]
    weight_bytes: int
    file_bytes: int
    original_bytes: int
    original_file_bytes: int
    original_activation_bytes: int
    original_ops: int
    max_bytes: int | None
    fits: tuple[int, ...] | None  # the splits whose files take `max_bytes` or less

    @property
    def activation_bytes(self) -> int:
        return max(row.activation_bytes for row in self.rows)

    @property
    def float_ops(self) -> int:
        return sum(row.float_ops for row in self.rows)

    @property
    def binary_ops(self) -> int:
        return sum(row.binary_ops for row in self.rows)

    def __repr__(self) -> str:
        header = [
            "#", "layer", "zone", "form", "MB before", "MB", "peak MB", "float Mops", "binary Mops",
            "note",
        ]  # fmt: skip
        layers = [
            [
                "-" if r.index is None else str(r.index), r.layer, r.zone, r.form,
                *map(megabytes, (r.original_bytes, r.weight_bytes, r.activation_bytes)),
                f"{r.float_ops / 1e6:.2f}", f"{r.binary_ops / 1e6:.2f}", r.reason,
            ]
            for r in self.rows
        ]  # fmt: skip
        totals = [
            [name, megabytes(before), megabytes(after), times(before, after)]
            for name, before, after in (
                ("weights, MB", self.original_bytes, self.weight_bytes),
                ("file, MB", self.original_file_bytes, self.file_bytes),
                ("peak activations, MB", self.original_activation_bytes, self.activation_bytes),
                ("float Mops", self.original_ops, self.float_ops),
                ("binary Mops", 0, self.binary_ops),
            )
        ]
        parts = [
            table(header, layers),
            table([f"split {self.split}", "before", "after", "less"], totals),
        ]
        if self.fits is not None:
            splits = ", ".join(map(str, self.fits)) or "none"
            parts.append(f"splits that fit {self.max_bytes} bytes: {splits}")
        return "\n\n".join(parts)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each layer's weights, activations and operations. Needs matplotlib.

        Saves the figure if given a `path`.
        """
        from matplotlib.figure import Figure

        rows, places = self.rows, range(len(self.rows))
        figure = Figure((max(7, 0.15 * len(rows)), 7), layout="constrained")
        weights, activations, ops = figure.subplots(3, sharex=True)
        weights.bar(places, [r.original_bytes for r in rows], color="#dddddd", label="original")
        for zone, colour in _COLOURS.items():
            own = [place for place in places if rows[place].zone == zone]
            if own:
                weights.bar(own, [rows[i].weight_bytes for i in own], color=colour, label=zone)
                activations.bar(own, [rows[i].activation_bytes / 1e6 for i in own], color=colour)
        floats = [r.float_ops / 1e6 for r in rows]
        ops.bar(places, floats, color=_COLOURS["separable"], label="float")
        binary = [r.binary_ops / 1e6 for r in rows]
        ops.bar(places, binary, bottom=floats, color=_COLOURS["binary"], label="binary")
        weights.set(yscale="log", ylabel="weights, bytes", title=f"split {self.split}")
        activations.set(ylabel="peak activations, MB")
        ops.set(ylabel="operations, millions")
        ops.set_xticks(places, [r.layer for r in rows], rotation=90, size=7, parse_math=False)
        weights.legend(ncols=5, fontsize=8)
        ops.legend()
        if path is not None:
            figure.savefig(path)
        return figure
