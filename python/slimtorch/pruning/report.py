"""What a step did, and what a pruner removes from each layer."""

import functools
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from slimtorch.graph.scope import Scope
from slimtorch.graph.structure import Structure
from slimtorch.graph.ties import Ids
from slimtorch.graph.walk import Mask
from slimtorch.tables import table


@dataclass(frozen=True, repr=False, eq=False)
class StepResult:
    """Counts of filters. The host waits for a GPU only when one is read."""

    _before: Tensor
    _after: Tensor
    _patience: int
    _filter_units: Ids

    def _count(self, units: Tensor) -> int:
        return int(units.cpu().numpy()[self._filter_units].sum())

    @functools.cached_property
    def zeroed(self) -> int:
        return self._count(self._after > 0)

    @functools.cached_property
    def came_back(self) -> int:
        """Those that the previous step zeroed and this one did not."""
        return self._count((self._before > 0) & (self._after == 0))

    @functools.cached_property
    def retired(self) -> int:
        """Those of the zeroed that stay so."""
        return self._count(self._after > self._patience)

    def __repr__(self) -> str:
        return f"{self.zeroed} filters zeroed, {self.retired} for good; {self.came_back} came back"


@dataclass(frozen=True)
class Row:
    layer: str
    filters: int
    kept: int
    removable: int  # filters that are not bound to stay
    reason: str  # why the others stay


@dataclass(frozen=True, repr=False)
class PruningReport:
    """Multiply-accumulates are those of convolutions and linear layers, on the example inputs."""

    rows: tuple[Row, ...]
    macs_before: int
    macs_after: int
    params_before: int
    params_after: int

    def __repr__(self) -> str:
        lines = [[r.layer, str(r.filters), str(r.kept), r.reason and _stay(r)] for r in self.rows]
        totals = [
            [name, str(before), str(after), f"{after / max(before, 1):.1%} left"]
            for name, before, after in (
                ("parameters", self.params_before, self.params_after),
                ("multiply-accumulates", self.macs_before, self.macs_after),
            )
        ]
        return table(["layer", "before", "after", "note"], lines + totals)


def _stay(row: Row) -> str:
    return f"{f'{row.filters - row.removable} stay' if row.removable else 'whole'}: {row.reason}"


def report_of(structure: Structure, removed: Mask, scope: Scope) -> PruningReport:
    rows = []
    for layer in structure.layers:
        reasons = Counter(filter(None, structure.units.reasons[layer.outputs]))
        count, kept = len(layer.outputs), int(structure.kept(layer.outputs, removed).sum())
        reason = reasons.most_common(1)[0][0] if reasons else ""
        name = scope.full_name(layer.name)
        rows.append(Row(name, count, kept, count - reasons.total(), reason))
    costs = (structure.cost(m, r) for m in ("macs", "params") for r in (removed & False, removed))
    return PruningReport(tuple(rows), *costs)
