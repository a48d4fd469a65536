"""The result of the analysis: which channels of which tensors go together, and what they cost."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from slimtorch.graph.rules import rule_of
from slimtorch.graph.ties import Ids, Units
from slimtorch.graph.tracing import Example, traces
from slimtorch.graph.walk import Axis, Findings, Layer, Mask, Walk
from slimtorch.graph.widths import Width

Copies = Ids | Mask  # how often each unit appears: 0 if it is removed
Term = tuple[int, list[Ids]]  # a cost, which shrinks with each of up to two sets of channels


@dataclass(frozen=True)
class Structure:
    found: Findings
    calls: list[Layer]  # in eval mode, in the order of execution
    layers: list[Layer]  # each once, with those that run only in training
    widths: list[Width]
    kept_channels: tuple[tuple[Ids, str], ...] = ()  # besides those that the graph keeps, and why

    @functools.cached_property
    def units(self) -> Units:
        filters = np.concatenate([np.arange(0), *(layer.outputs for layer in self.filters())])
        return self.found.ties.resolve(filters, self.kept_channels)

    def filters(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.weight is not None]

    def unseen(self) -> list[str]:
        """Weights that no traced op reads."""
        found = self.found
        seen = {*found.pinned, *(name for name, _ in found.axes)}
        weights = (name for name in found.parameters if name.rpartition(".")[2] == "weight")
        return [name for name in weights if len(found.shapes[name]) > 1 and name not in seen]

    def keeping(self, channels: Iterable[tuple[Ids, str]]) -> "Structure":
        """The structure in which these channels stay too, each set for its reason."""
        return replace(self, kept_channels=(*self.kept_channels, *channels))

    def terms(self, measure: str) -> list[Term]:
        """The parts of the count of "macs" or of "params"."""
        if measure == "macs":
            return [(layer.macs, [layer.outputs, layer.inputs]) for layer in self.calls]
        axes, shapes = self.found.axes, self.found.shapes
        return [
            (shapes[name].numel(), [axes[a].ravel() for a in _axes_of(name, shapes) if a in axes])
            for name in self.found.parameters
        ]

    def kept(self, ids: Ids, removed: Mask) -> Mask:
        """Which of these channels are left. `removed` has an entry for each unit."""
        return self.copies_of(ids, ~removed) > 0

    def copies_of(self, ids: Ids, copies: Copies) -> Ids:
        return np.append(copies, 1)[self.units.of_id[ids]]

    def cost(self, measure: str, removed: Mask) -> int:
        return round(
            sum(
                cost * math.prod(self.kept(ids, removed).mean() for ids in sets if len(ids))
                for cost, sets in self.terms(measure)
            )
        )

    def shares(self, ids: Ids) -> NDArray[np.float64]:
        """The share of these channels in each group, and last the share that stays."""
        groups = len(self.units.steps)
        if not len(ids):
            return np.eye(1, groups + 1, groups)[0]
        group = np.append(self.units.group, groups)[self.units.of_id[ids]]
        return np.bincount(group, minlength=groups + 1) / len(ids)

    def cost_matrix(self, measure: str) -> NDArray[np.float64]:
        """Symmetric Q for which the cost is k Q k, where k holds each group's share left, and 1."""
        terms, none = self.terms(measure), np.arange(0)
        first, second = (
            np.stack([self.shares([*sets, none, none][i]) for _, sets in terms]) for i in (0, 1)
        )
        matrix = (first.T * [cost for cost, _ in terms]) @ second
        return (matrix + matrix.T) / 2


def _axes_of(name: str, shapes: Mapping[str, tuple[int, ...]]) -> list[Axis]:
    return [(name, dim) for dim in range(len(shapes[name]))]


def analyse(model: nn.Module, example: Example, pinned: Mapping[str, str]) -> Structure:
    """`pinned` names the tensors that must keep their shapes, with the reasons."""
    found = Findings.empty(model)
    calls, *in_training = (Walk(found, rule_of).run(trace) for trace in traces(model, example))
    if not calls:
        raise ValueError(
            f"model must run a convolution or linear layer, got {type(model).__name__} with none"
        )
    for (name, _), ids in found.axes.items():
        found.ties.place(ids)
        if reason := pinned.get(name) or found.pinned.get(name):
            found.ties.keep(ids, reason)
    layers: dict[str, Layer] = {}
    for layer in itertools.chain(calls, *in_training):
        layers.setdefault(layer.name, layer)
    return Structure(found, calls, list(layers.values()), found.widths.finish())
