"""Channels, and the conditions on removing them.

Every channel has an id. Tied channels form a *unit*, which is removed whole. Units that appear in
the same places form a *cell*, within which any may be chosen. Cells that must lose the same share,
such as the halves of a chunk, form a *group*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Units:
    """Removable units are numbered cell by cell. Channels that stay have the number `count`."""

    of_id: Ids
    reasons: NDArray[np.object_]  # why each id stays; empty if it need not
    cell: Ids  # of each unit
    group_of_cell: Ids
    steps: Ids  # of each group: it can lose any multiple of 1 / steps

    @property
    def count(self) -> int:
        return len(self.cell)

    @property
    def group(self) -> Ids:
        return self.group_of_cell[self.cell]

    def step_of_place(self) -> Ids:
        """With each cell's units in any order, the step of its group that removes each place."""
        sizes = np.bincount(self.cell)
        rank = np.arange(self.count) - (sizes.cumsum() - sizes)[self.cell]
        return rank * self.steps[self.group] // sizes[self.cell]


def _components(count: int, pairs: list[tuple[Ids, Ids]]) -> Ids:
    """The least member of each node's component."""
    root = np.arange(count)
    a, b = (np.concatenate([root[:0], *(pair[i] for pair in pairs)]) for i in (0, 1))
    while (root[a] != root[b]).any():
        np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
        while (root[root] != root).any():
            root = root[root]
    return root


class Ties:
    def __init__(self) -> None:
        self._count = 0
        self._pairs: list[tuple[Ids, Ids]] = []
        self._kept: list[tuple[Ids, str]] = []
        self._balances: list[tuple[list[Ids], str]] = []
        self._places: list[Ids] = []

    def new(self, count: int) -> Ids:
        self._count += count
        return np.arange(self._count - count, self._count)

    def tie(self, a: Ids, b: Ids) -> None:
        a, b = np.broadcast_arrays(a, b)
        self._pairs.append((a.ravel(), b.ravel()))

    def keep(self, ids: Ids, reason: str) -> None:
        self._kept.append((ids.ravel(), reason))

    def place(self, ids: Ids) -> None:
        """These channels make up a width, so they cannot stand in for others."""
        self._places.append(ids.ravel())

    def balance(self, parts: list[Ids], where: str) -> None:
        """The parts must all lose the same share."""
        self._places += parts
        self._balances.append((parts, where))

    def resolve(self, filters: Ids, kept: Sequence[tuple[Ids, str]]) -> Units:
        """Only a unit that holds one of the `filters`, and none of `kept`, can be removed."""
        root = _components(self._count, self._pairs)
        reasons = np.full(self._count, "no layer's filters make them", object)
        reasons[root[filters]] = ""
        for ids, reason in reversed([*self._kept, *kept]):
            reasons[root[ids]] = reason

        # A cell is named by a hash of the places where its units appear.
        marks = np.zeros(self._count, np.uint64)
        random = np.random.default_rng(0).integers(2**64, size=len(self._places), dtype=np.uint64)
        for ids, mark in zip(self._places, random, strict=True):
            np.add.at(marks, root[ids], mark)
        free = np.flatnonzero((root == np.arange(self._count)) & (reasons == ""))
        _, firsts, cells, sizes = np.unique(marks[free], True, True, True)
        head = np.arange(self._count)  # the first unit of each unit's cell
        head[free] = free[firsts][cells]

        uneven = [
            (head[root[np.concatenate(parts)]], where)
            for parts, where in self._balances
            if any(not np.array_equal(np.sort(root[parts[0]]), np.sort(root[p])) for p in parts)
        ]
        group = _components(self._count, [(ids, np.full_like(ids, ids[0])) for ids, _ in uneven])
        steps = np.zeros(self._count, np.int64)
        np.gcd.at(steps, group[free[firsts]], sizes)
        stuck = np.where(steps == 1, "they can only go all at once", "").astype(object)
        for ids, where in uneven:
            if (cause := max(reasons[ids], key=bool)) or steps[group[ids[0]]] == 1:
                stuck[group[ids[0]]] = f"{where} cannot shrink evenly" + (cause and f": {cause}")
        reasons[free] = stuck[group[head[free]]]

        free = free[reasons[free] == ""]
        free = free[np.argsort(head[free], kind="stable")]
        heads, cell = np.unique(head[free], return_inverse=True)
        groups, group_of_cell = np.unique(group[heads], return_inverse=True)
        number = np.full(self._count, len(free))
        number[free] = np.arange(len(free))
        return Units(number[root], reasons[root], cell, group_of_cell, steps[groups])
