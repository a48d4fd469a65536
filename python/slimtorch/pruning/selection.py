"""From filters' scores to the units that go, in a fixed number of ops that never wait for a GPU.

A filter counts by its share of its layer's total score, so that layers of any scale compare, and a
unit by the sum over its filters. One sort orders each cell's units. Which places of that order
go is known beforehand for a rate, and follows from a second sort for a budget.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimtorch.graph.structure import Structure
from slimtorch.graph.ties import Ids
from slimtorch.ops.launching import upload
from slimtorch.pruning.tensors import Pieces

MOST = 0.9  # of a group that a budget may take
MAX_LEVELS = 32  # that a budget tells apart in one group
WIDTH_POWER = 1 / 3  # a layer is worth its width to this power, so wide ones are spared a little
_TINY, _ROUNDING, _LAST_RESORT = 1e-30, 1e-12, 1e30


class _Constants:
    """Arrays, as attributes, copied once to each device."""

    def __init__(self, **arrays: Any) -> None:
        self.on = functools.cache(
            lambda device: SimpleNamespace(**{k: upload(v, device) for k, v in arrays.items()})
        )


class Rate:
    """Each group loses the allowed share that is nearest to the rate."""

    def __init__(self, structure: Structure, levels: list[Ids], rate: float) -> None:
        self._units, self._levels, self._rate = structure.units, levels, rate
        self._last: tuple[object, Tensor] | None = None

    def places(self, keys: Tensor, progress: float) -> Tensor:
        if self._last is None or self._last[0] != (progress, keys.device):
            units = self._units
            goals = zip(self._levels, progress * self._rate * units.steps, strict=True)
            lost = np.array([levels[np.abs(levels - goal).argmin()] for levels, goal in goals])
            taken = np.append(units.step_of_place() < lost[units.group], False)
            self._last = (progress, keys.device), upload(taken, keys.device)
        return self._last[1]


class Budget:
    """Takes the slices of groups that lose the least score for their cost, until the cost is met.

    A slice is the units between two levels of a group, and a group's last slice is the rest, which
    stays. A slice's loss is its share of what its group still has. A group is left with less than
    the whole model's share only if the cost cannot be met otherwise.
    """

    def __init__(
        self, structure: Structure, levels: list[Ids], measure: str, share: float, offsets: Ids
    ) -> None:
        units, matrix = structure.units, structure.cost_matrix(measure)
        self._total, self._share = matrix.sum(), share
        # The channels that stay come last, as a group of one step.
        steps, costs = np.append(units.steps, 1), 2 * matrix.sum(1)
        group_of_place = np.append(units.group, len(levels))
        step_of_place = np.append(units.step_of_place(), 0)
        bounds = []
        for allowed, count, cost in zip([*levels, np.arange(1)], steps, costs, strict=True):
            usable = allowed[allowed <= MOST * count * (cost > 0)]
            bounds.append(usable[:: -(-len(usable) // MAX_LEVELS)])
        counts, start = [len(own) for own in bounds], np.concatenate(bounds)
        group = np.arange(len(bounds)).repeat(counts)
        end = np.concatenate([np.append(own[1:], own[-1]) for own in bounds])
        size = (end - start) / steps[group]

        lost = np.zeros((len(group), len(matrix)))
        lost[np.arange(len(group)), group] = size
        left = 1 - lost.sum(0)
        if (least := left @ matrix @ left / self._total) > share + _ROUNDING:
            raise ValueError(
                f"{measure} must be {least:.3f} or more for this model, got {share}. "
                "With rate=0, report() shows which layers stay whole"
            )
        worth = np.zeros(len(matrix))
        for layer in structure.filters():
            worth += structure.shares(layer.outputs) * len(layer.outputs) ** WIDTH_POWER
        deep = end / steps[group] > 1 - share + _ROUNDING
        prices = np.where(deep, _LAST_RESORT, 1) * worth[group]
        starts, places = group * steps.max() + start, group_of_place * steps.max() + step_of_place
        self._constants = _Constants(
            slice_of_place=np.searchsorted(starts, places, "right") - 1,
            offsets=offsets,
            zeros=np.zeros(len(group)),
            prices=np.divide(
                prices, costs[group] * size, np.full(len(group), np.inf), where=size > 0
            ),
            lasts=(np.cumsum(counts) - 1)[group],
            lost=lost,
            matrix=matrix,
        )

    def places(self, keys: Tensor, progress: float) -> Tensor:
        fixed = self._constants.on(keys.device)
        scores = keys - fixed.offsets  # negative for retired units, which have to go
        must = fixed.zeros.index_add(0, fixed.slice_of_place, scores.clamp(max=0)) < 0
        loss = fixed.zeros.index_add(0, fixed.slice_of_place, scores.clamp(min=1e-9))
        upto = loss.cumsum(0)
        ratio = loss / (upto[fixed.lasts] - upto + loss) * fixed.prices
        order = ratio.masked_fill(must, -1).argsort(stable=True)
        lost = fixed.lost[order]
        before = 1 - (lost.cumsum(0) - lost)
        goal = self._total * (1 - progress * (1 - self._share) + _ROUNDING)
        needed = torch.linalg.vecdot(before @ fixed.matrix, before) > goal
        return (needed.scatter(0, order, needed) | must)[fixed.slice_of_place]


class Selection:
    def __init__(
        self, structure: Structure, pieces: Pieces, levels: list[Ids], measure: str, amount: float
    ) -> None:
        units = structure.units
        names = {name: i for i, name in enumerate(dict.fromkeys(p.name for p in pieces.scored))}
        layers = np.array([names[piece.name] for piece in pieces.scored], np.int64)
        spacing = len(names) + 2  # more than any unit's score, so that cells sort apart
        offsets = spacing * np.append(units.cell, len(units.group_of_cell))
        self._constants = _Constants(
            layers=layers.repeat([len(piece.units) for piece in pieces.scored]),
            units=pieces.filter_units,
            tiny=np.full(len(names), _TINY),
            offsets=offsets.astype(float),
            first=offsets - 1.0,
        )
        self._target = (
            Rate(structure, levels, amount)
            if measure == "rate"
            else Budget(structure, levels, measure, amount, offsets)
        )

    def choose(self, scores: Tensor, retired: Tensor, progress: float) -> Tensor:
        """scores: (filters,). retired and the result: (units + 1,), of which the last stays."""
        fixed = self._constants.on(retired.device)
        scores = scores.to(retired.device).double().nan_to_num(0, 0)
        shares = scores / fixed.tiny.index_add(0, fixed.layers, scores)[fixed.layers]
        keys = fixed.first.where(retired, fixed.offsets.index_add(0, fixed.units, shares))
        keys, order = keys.sort(stable=True)
        taken = self._target.places(keys, progress)
        return taken.scatter(0, order, taken)
