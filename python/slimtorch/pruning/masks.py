"""Keeps a model's tensors in line with the units' ages, from one `step()` to the next.

A zeroed filter cannot regrow well by itself. Behind a ReLU it has no gradient, and elsewhere its
BatchNorm divides the gradient by the root of a variance of zero. So a resting unit restarts from
its old values at the next optimizer step, and a retired one is zeroed again after every step.
"""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from slimtorch.ops import streams
from slimtorch.ops.erase import Eraser, Rested, RestedOnGpu, Sliced
from slimtorch.pruning.optimizers import observe_steps, parameters_of
from slimtorch.pruning.tensors import Bound, Pieces

FOREVER = 2**30  # an age above any patience


class Masks:
    def __init__(self, model: nn.Module, pieces: Pieces, patience: int, restart: float) -> None:
        self._model, self._pieces = model, pieces
        self.patience, self._restart = patience, restart
        self._bound = pieces.bind("model", model)
        self.ages = torch.zeros(pieces.stays + 1, dtype=torch.int32, device=self._bound.device)
        self.rested: Rested | RestedOnGpu = {}
        self.any_retired = False  # the host's bound on it
        self.held = False  # whether the ages are final
        observe_steps(self)

    def bound(self) -> Bound:
        """Follows the model to another device, dtype or layout."""
        tensors = self._pieces.tensors("model", self._model)
        if [tensor.data_ptr() for tensor in tensors] != self._bound.addresses:
            self._bound = Bound(self._pieces, "model", tensors)
            self.ages = self.ages.to(self._bound.device)
        return self._bound

    def erase(self, bound: Bound, ages: Tensor) -> None:
        """Once the choice is held no unit rests, so a GPU needs no buffer for their values."""
        rested = bound.eraser.erase(ages, 0 if self.held else self.patience)
        self.ages, self.rested = ages, rested if self._restart else {}

    def wake(self, bound: Bound, share: float) -> None:
        bound.eraser.restore(self.rested, share)
        self.rested = {}

    def _trained_by(self, optimizer: Optimizer) -> bool:
        return not self._bound.identities.isdisjoint(map(id, parameters_of(optimizer)))

    def before_step(self, optimizer: Optimizer) -> None:
        if not self.held and streams.is_capturing(self.ages.device) and self._trained_by(optimizer):
            raise RuntimeError(
                "a CUDA graph would repeat the pruner's present choice, which is not final: call "
                "hold() before the capture, or leave the optimizer's step out of it"
            )
        if self.rested and self._trained_by(optimizer):
            bound = self.bound()
            self.wake(bound, self._restart)
            gradients = [
                Sliced(piece.of(gradient.data), piece.dim, piece.units, False)
                for piece in self._pieces.zeroed
                if (gradient := bound.tensors[piece.name].grad) is not None
            ]
            Eraser(gradients).erase(self.ages, 0)

    def after_step(self, optimizer: Optimizer) -> None:
        if self.any_retired and self._trained_by(optimizer):
            self.bound().eraser.erase(self.ages, self.patience, floor=self.patience)
