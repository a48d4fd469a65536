"""Binds a structure to a model's tensors, to score and zero them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from slimtorch.graph.structure import Structure
from slimtorch.graph.ties import Ids
from slimtorch.ops.erase import Eraser, Sliced
from slimtorch.ops.scores import ModelScores, Scored

Score = Callable[[Tensor, Tensor], Tensor]


class Piece(NamedTuple):
    """Indices along one dimension of a tensor. A grouped weight's columns have one a group."""

    name: str
    dim: int
    part: int
    parts: int
    units: Ids

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.parts == 1 else tensor.chunk(self.parts)[self.part]


def _pieces_of(name: str, dim: int, units: Ids) -> Iterator[Piece]:
    return (Piece(name, dim, part, len(units), row) for part, row in enumerate(units))


class Pieces:
    """Which pieces of a structure's tensors are scored and which are zeroed."""

    def __init__(self, structure: Structure) -> None:
        found, units = structure.found, structure.units
        self.found, self.stays = found, units.count
        self.scored: list[Piece] = []
        for layer in structure.filters():
            own = units.of_id[found.axes[str(layer.weight), layer.filter_dim]]
            if (own < self.stays).any():
                self.scored += _pieces_of(str(layer.weight), layer.filter_dim, own)
        masks = {(name, 0): np.array(True) for name in sorted(found.scales)} | found.zeroed
        self.zeroed = [
            piece
            for axis, mask in sorted(masks.items(), key=lambda item: item[0][1])
            for piece in _pieces_of(
                *axis, np.where(mask, units.of_id[found.axes[axis]], self.stays)
            )
            if (piece.units < self.stays).any()
        ]
        gammas = [found.gammas[p.name][0] for p in self.scored if p.name in found.gammas]
        self.betas = {
            g: found.shifts[g] for g in gammas if g in found.rectified and g in found.shifts
        }
        self._owners: dict[tuple[str, ...], list[str]] = {}
        for name in dict.fromkeys(
            [*(p.name for p in self.scored + self.zeroed), *gammas, *self.betas.values()]
        ):
            *path, own_name = name.split(".")
            self._owners.setdefault(tuple(path), []).append(own_name)
        self.names = [".".join([*path, n]) for path, own in self._owners.items() for n in own]
        self.filter_units = np.concatenate([np.arange(0), *(p.units for p in self.scored)])

    def tensors(self, name: str, model: nn.Module) -> list[Tensor]:
        """In the order of `names`. This runs at every optimizer step, so it avoids getattr."""
        found: list[Tensor] = []
        for path, names in self._owners.items():
            try:
                module: Any = model
                for part in path:
                    module = module._modules[part]
                parameters, buffers = module._parameters, module._buffers
                found += [parameters[own] if own in parameters else buffers[own] for own in names]
            except KeyError:
                missing = ".".join([*path, names[0]])
                raise ValueError(
                    f"{name} must have the layers that were analysed: {missing} is missing"
                ) from None
        return found

    def bind(self, name: str, model: nn.Module) -> "Bound":
        return Bound(self, name, self.tensors(name, model))


class Bound:
    """Holds views of the tensors, so their addresses are not reused while it lives."""

    def __init__(self, pieces: Pieces, name: str, tensors: list[Tensor]) -> None:
        self.pieces, self.addresses = pieces, [tensor.data_ptr() for tensor in tensors]
        self.tensors = dict(zip(pieces.names, tensors, strict=True))
        self.identities = set(map(id, tensors))
        self.data = {key: tensor.data for key, tensor in self.tensors.items()}
        for key, tensor in self.data.items():
            if tensor.shape != (shape := pieces.found.shapes[key]):
                raise ValueError(
                    f"{name} must have the shapes that were analysed: {key} was {tuple(shape)}, "
                    f"got {tuple(tensor.shape)}"
                )
        gpu = bool(tensors) and tensors[0].is_cuda
        self.device = tensors[0].device if gpu else torch.device("cpu")  # for ages and selection
        scales = pieces.found.scales
        self.slices = [
            Sliced(p.of(self.data[p.name]), p.dim, p.units, p.name in scales) for p in pieces.zeroed
        ]
        self.eraser = Eraser(self.slices)

    def _scored(self, piece: Piece) -> Scored:
        weight = piece.of(self.data[piece.name]).transpose(0, piece.dim)
        scale, offset = self.pieces.found.gammas.get(piece.name, ("", 0))
        first = offset + piece.part * len(weight)
        gamma, beta = (
            self.data[name].flatten()[first : first + len(weight)] if name else None
            for name in (scale, self.pieces.betas.get(scale))
        )
        return Scored(weight, gamma, beta)

    def scorer(self, power: int, score: Score | None) -> Callable[[], Tensor]:
        layers = [self._scored(piece) for piece in self.pieces.scored]
        if score is None:
            return ModelScores(layers, power)
        return lambda: torch.cat([_custom(score, *layer[:2]).to(self.device) for layer in layers])


def _custom(score: Score, weight: Tensor, gamma: Tensor | None) -> Tensor:
    scores = score(weight, weight.new_ones(len(weight)) if gamma is None else gamma)
    if not isinstance(scores, Tensor) or scores.shape != weight.shape[:1]:
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"score must return a tensor of shape ({len(weight)},), got {got}")
    if (scores < 0).any():
        raise ValueError(f"score must return no negative values, got {float(scores.min())}")
    return scores
