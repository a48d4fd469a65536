"""A pruner's checkpoint. It names filters by layer, and not by the units' numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimtorch.checks import check_state
from slimtorch.graph.structure import Structure
from slimtorch.ops.erase import Rested, compact
from slimtorch.pruning.masks import Masks
from slimtorch.pruning.tensors import Pieces

VERSION = 1


def _keys(pieces: Pieces) -> list[str]:
    return [f"{piece.name}:{piece.dim}:{piece.part}" for piece in pieces.zeroed]


def dump(structure: Structure, pieces: Pieces, masks: Masks, steps: int) -> dict[str, Any]:
    ages, units, keys = masks.ages.cpu(), structure.units.of_id, _keys(pieces)
    return {
        "version": VERSION,
        "steps": steps,
        "held": masks.held,
        "ages": {layer.name: ages[units[layer.outputs]] for layer in structure.filters()},
        "resting": {keys[place]: list(item) for place, item in compact(masks.rested).items()},
    }


def parse(structure: Structure, pieces: Pieces, state: Mapping[str, Any]) -> tuple[Tensor, Rested]:
    """The units' ages, and the values of those that rest."""
    check_state(state, "FilterPruner", {"steps", "held", "ages", "resting"}, VERSION)
    units = {layer.name: structure.units.of_id[layer.outputs] for layer in structure.filters()}
    stored = {name: ages.cpu().numpy() for name, ages in state["ages"].items()}
    ages = np.zeros(pieces.stays + 1, np.int32)
    for name in units | stored:
        if len(units.get(name, ())) != len(stored.get(name, ())):
            raise ValueError(
                f"state must be of this model, in which {name} has {len(units.get(name, ()))} "
                f"filters, got {len(stored.get(name, ()))}"
            )
        ages[units[name]] = stored[name]
    ages[-1] = 0
    for name, own in units.items():
        if (ages[own] != stored[name]).any():
            raise ValueError(
                f"state must be of a pruner with these settings, got one that zeroed filters of "
                f"{name} which stay here"
            )
    resting = state["resting"]
    rested = {i: tuple(resting[key]) for i, key in enumerate(_keys(pieces)) if key in resting}
    return torch.from_numpy(ages), rested
