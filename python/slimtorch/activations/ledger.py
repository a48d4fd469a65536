"""Counts the bytes that a context saves, in memory that does not grow with the number of steps."""

from collections import defaultdict, deque

from slimtorch.activations.report import Report, Row
from slimtorch.ops.packed import Size

_Rows = defaultdict[tuple[str, str, str], list[int]]  # (layer, form, reason): [before, after]


class Entry:
    """One tensor's share of the rows, under the first layer that saved it."""

    def __init__(self, rows: _Rows, totals: list[int], layer: str) -> None:
        self.layer = layer
        self._rows, self._totals, self._key = rows, totals, (layer, "shape", "")
        self._before = self._after = 0
        self._size: Size | None = None

    def add_before(self, nbytes: int) -> None:
        self._before += nbytes
        self._rows[self._key][0] += nbytes
        self._totals[0] += nbytes

    def post(self, form: str, nbytes: int, size: Size | None = None, reason: str = "") -> None:
        """Replaces what the tensor costs with `nbytes`, and `size` once it is resolved."""
        self._move(-1)
        self._totals[1] += nbytes - self._after
        self._key, self._after, self._size = (self._key[0], form, reason), nbytes, size
        self._move(1)

    def resolve(self, wait: bool) -> bool:
        if self._size is not None and (wait or self._size.known()):
            self.post(self._key[1], self._after + self._size.nbytes())
        return self._size is None

    def _move(self, sign: int) -> None:
        row = self._rows[self._key]
        row[0] += sign * self._before
        row[1] += sign * self._after


class Ledger:
    def __init__(self) -> None:
        self._rows: _Rows = defaultdict(lambda: [0, 0])
        self.totals = [0, 0]  # before and after, less the sizes that are unresolved
        self.unresolved: deque[Entry] = deque()  # whose sizes may still be on a GPU

    def entry(self, layer: str) -> Entry:
        return Entry(self._rows, self.totals, layer)

    def add(self, layer: str, form: str, reason: str, before: int, after: int) -> None:
        for counts in (self._rows[layer, form, reason], self.totals):
            counts[0] += before
            counts[1] += after

    def collect(self, wait: bool) -> None:
        while self.unresolved and self.unresolved[0].resolve(wait):
            self.unresolved.popleft()

    def report(self, wait: bool = True) -> Report:
        self.collect(wait)
        return Report(tuple(Row(*key, *sizes) for key, sizes in self._rows.items() if any(sizes)))
