"""Depth for width: the binary zone loses layers, and gains channels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from slimtorch.graph.copying import clone
from slimtorch.graph.dataflow import Step
from slimtorch.graph.resizing import cut, resized
from slimtorch.graph.structure import Structure, analyse
from slimtorch.graph.ties import Ids
from slimtorch.nn.replacements import replacement, without
from slimtorch.partition.survey import Site, Survey

NOISE = 0.5  # on a copied filter, relative to the layer's weights. Equal filters would stay equal.


class Piece(NamedTuple):
    """A module that can go."""

    module: nn.Module
    sites: list[Site]
    result: Step


def _residual_blocks(survey: Survey, middle: Sequence[Site]) -> Iterator[Piece]:
    """The smallest modules that add their one input to their one result, of the same shape."""
    inside: dict[str, dict[Step, None]] = {}
    for step in survey.steps:
        for path in step.paths:
            inside.setdefault(path, {})[step] = None
    site_of, taken = {site.steps[0]: site for site in middle}, set[Step]()
    for path, steps in sorted(inside.items(), key=lambda item: (len(item[1]), -len(item[0]))):
        layers = [step for step in steps if step.macs is not None]
        if not layers or any(step not in site_of or step in taken for step in layers):
            continue
        sources = list({x for step in steps for x in step.inputs if x not in steps})
        results = [s for s in steps if s.is_output or any(u not in steps for u in s.users)]
        if len(sources) == len(results) == 1 and sources[0].shape == results[0].shape:
            adds = any(user.op == "add" and user in steps for user in sources[0].users)
            if adds and (module := survey.module_at(path)) is not survey.module_at(""):
                taken.update(layers)
                yield Piece(module, [site_of[step] for step in layers], results[0])


def _plain_layers(survey: Survey, middle: Sequence[Site]) -> Iterator[Piece]:
    """Convolutions that keep the shape, and that nothing passes by."""
    place, site_of = {s: i for i, s in enumerate(survey.steps)}, {s.steps[0]: s for s in middle}
    reach = 0  # of the results so far
    for at, step in enumerate(survey.steps):
        if step in site_of and reach == at and step.inputs[0].shape == step.shape:
            site = site_of[step]
            yield Piece(site.module, [site], step if site.norm is None else step.users[0])
        reach = max([reach, *(place[user] for user in step.users)])


def _to_remove(survey: Survey, middle: Sequence[Site], ratio: float) -> list[Piece]:
    """Evenly spaced pieces that hold as near to this share of the convolutions as can be."""
    pieces = list(_residual_blocks(survey, middle)) or list(_plain_layers(survey, middle))
    pieces.sort(key=lambda piece: piece.sites[0].index or 0)
    size = np.mean([len(piece.sites) for piece in pieces] or [1])
    count = min(int(ratio * len(middle) / size + 0.5), len(pieces))
    return [pieces[(2 * i + 1) * len(pieces) // (2 * count)] for i in range(count)]


def _copies(structure: Structure, ratio: float) -> Ids:
    """How often each unit is to appear. Groups grow in the steps in which they could shrink."""
    units = structure.units
    return 1 + (units.step_of_place() < np.floor(ratio * units.steps + 0.5)[units.group])


@torch.no_grad()
def _widened(model: nn.Module, survey: Survey, binary: Sequence[Site], ratio: float) -> nn.Module:
    """Only channels between binary convolutions grow."""
    scope = survey.scope
    structure = analyse(scope.of(model), scope.example, dict.fromkeys(scope.shared, "shared"))
    names = {site.name for site in binary}
    others = [layer for layer in structure.layers if scope.full_name(layer.name) not in names]
    last = [layer for layer in structure.layers if scope.full_name(layer.name) == binary[-1].name]
    fixed = [*(layer.inputs for layer in others), *(layer.outputs for layer in others + last)]
    structure = structure.keeping((ids, "they leave the zone") for ids in fixed)
    copies = _copies(structure, ratio)
    wide, random = resized(model, scope.path, structure, copies), torch.Generator().manual_seed(0)
    for layer in structure.filters():
        if (structure.copies_of(layer.outputs, copies) > 1).any():
            assert layer.weight is not None
            weight = scope.of(wide).get_parameter(layer.weight)
            rows = cut(structure, copies, layer.weight, torch.arange(len(layer.outputs)))
            is_copy = torch.ones(len(rows), dtype=torch.bool)
            is_copy[np.unique(rows, return_index=True)[1]] = False
            noise = torch.randn(weight.shape, generator=random) * is_copy.view(-1, 1, 1, 1)
            weight.add_(noise.to(weight) * NOISE * weight.std())
    return wide


def reshaped(survey: Survey, binary: Sequence[Site], ratio: float) -> nn.Module:
    """A float model that shares the tensors which stay. `binary`: that zone's convolutions."""
    gone: dict[int, nn.Module] = {}
    for module, sites, result in _to_remove(survey, binary[1:-1], ratio):
        # What changed the result in place must not now change the input.
        may_change = any(user.is_view for user in result.users)
        gone[id(module)] = replacement(module, "copy" if may_change else "nothing", {})
        if module is sites[0].module and sites[0].norm is not None:
            gone[id(sites[0].norm)] = without(sites[0].norm)
    return _widened(clone(survey.model, replaced=gone), survey, binary, ratio)
