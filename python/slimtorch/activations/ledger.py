"""Counts the bytes that a context saves, in memory that does not grow with the number of steps."""

from collections import defaultdict, deque

from slimtorch.activations.report import Report, Row
from slimtorch.ops.packed import Size

_Key = tuple[str, str, str]  # layer, form, reason


class Ledger:
    def __init__(self) -> None:
        self.rows: defaultdict[_Key, list[int]] = defaultdict(lambda: [0, 0])  # before, after
        self.waiting: deque[Entry] = deque()  # for a size from the GPU

    def add_exact(self, layer: str, reason: str, before: int, after: int) -> None:
        row = self.rows[layer, "exact", reason]
        row[0] += before
        row[1] += after

    def collect(self, wait: bool) -> None:
        while self.waiting and self.waiting[0].resolve(wait):
            self.waiting.popleft()

    def report(self, wait: bool = True) -> Report:
        self.collect(wait)
        rows = [Row(*key, *sizes) for key, sizes in self.rows.items() if any(sizes)]
        return Report(tuple(rows))


class Entry:
    """One tensor's share of the ledger, under the first layer that saved it."""

    def __init__(self, ledger: Ledger, layer: str) -> None:
        self._ledger, self._key = ledger, (layer, "shape", "")
        self._before = self._after = 0
        self._size: Size | None = None

    def add_before(self, nbytes: int) -> None:
        self._before += nbytes
        self._ledger.rows[self._key][0] += nbytes

    def post(self, form: str, nbytes: int, size: Size | None = None, reason: str = "") -> None:
        """Replaces what the tensor costs with `nbytes` and `size`."""
        self._move(-1)
        self._key, self._after, self._size = (self._key[0], form, reason), nbytes, size
        self._move(1)
        if size is not None:
            self._ledger.waiting.append(self)

    def resolve(self, wait: bool) -> bool:
        if self._size is not None and (wait or self._size.known()):
            self.post(self._key[1], self._after + self._size.nbytes())
        return self._size is None

    def _move(self, sign: int) -> None:
        row = self._ledger.rows[self._key]
        row[0] += sign * self._before
        row[1] += sign * self._after
