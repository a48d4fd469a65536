"""What a context saved, layer by layer."""

from collections import Counter
from dataclasses import dataclass

from slimtorch.tables import megabytes, table, times


@dataclass(frozen=True)
class Row:
    """The tensors that one layer was first to save, and that are stored in one form."""

    layer: str
    form: str  # "packed", "mask", "indices", "derived", "shape" or "exact"
    reason: str  # why they are exact
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True, repr=False)
class Report:
    """Parameters and other tensors from before the context are the caller's, and not counted."""

    rows: tuple[Row, ...]

    @property
    def bytes_before(self) -> int:
        return sum(row.bytes_before for row in self.rows)

    @property
    def bytes_after(self) -> int:
        return sum(row.bytes_after for row in self.rows)

    @property
    def ratio(self) -> float:
        return self.bytes_before / self.bytes_after if self.bytes_after else 1.0

    def exact_bytes(self) -> Counter[str]:
        """The bytes that stayed exact, by reason."""
        totals: Counter[str] = Counter()
        for row in self.rows:
            if row.form == "exact":
                totals[row.reason] += row.bytes_after
        return totals

    def by_layer(self) -> dict[str, "Report"]:
        rows: dict[str, list[Row]] = {}
        for row in self.rows:
            rows.setdefault(row.layer, []).append(row)
        return {layer: Report(tuple(own)) for layer, own in rows.items()}

    def cells(self) -> list[str]:
        """Before, after, saving and forms, as text."""
        forms = dict.fromkeys(row.form for row in self.rows if row.form != "exact")
        exact = [f"exact ({reason})" for reason, _ in self.exact_bytes().most_common()]
        before, after = self.bytes_before, self.bytes_after
        return [
            megabytes(before),
            megabytes(after),
            times(before, after),
            ", ".join([*forms, *exact]),
        ]

    def __repr__(self) -> str:
        lines = [[layer, *own.cells()] for layer, own in self.by_layer().items()]
        total = ["total", *self.cells()[:3], ""]
        return table(["layer", "before MB", "after MB", "saving", "stored as"], [*lines, total])
