"""`FilterPruner`."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slimtorch.checks import check_integer, check_number
from slimtorch.graph.copying import stored_tensors
from slimtorch.graph.resizing import cut, resized
from slimtorch.graph.scope import Scope, find_scope, selected, unwrapped
from slimtorch.graph.structure import Structure, analyse
from slimtorch.graph.tracing import Example, scratch
from slimtorch.graph.walk import Mask
from slimtorch.layer_selectors import Selector
from slimtorch.ops.scores import power_of
from slimtorch.pruning import optimizers as moving
from slimtorch.pruning import state, statistics
from slimtorch.pruning.levels import allowed_levels
from slimtorch.pruning.masks import FOREVER, Masks
from slimtorch.pruning.report import PruningReport, StepResult, report_of
from slimtorch.pruning.selection import Selection
from slimtorch.pruning.tensors import Bound, Pieces, Score
from slimtorch.pruning.trial import Trial, proven


def _target(**given: float | None) -> tuple[str, float]:
    chosen = {name: check_number(name, value) for name, value in given.items() if value is not None}
    if len(chosen) != 1:
        raise ValueError(f"give one of rate, macs and params, got {' and '.join(chosen) or 'none'}")
    [(name, value)] = chosen.items()
    if not (0 <= value < 1 if name == "rate" else 0 < value <= 1):
        bounds = "from 0 to below 1" if name == "rate" else "a share above 0, up to 1"
        raise ValueError(f"{name} must be {bounds}, got {given[name]!r}")
    return name, value


def _structure(part: nn.Module, scope: Scope, ignored: list[nn.Module]) -> Structure:
    pinned = dict.fromkeys(scope.shared, "they are used outside the submodule")
    structure = analyse(part, scope.example, pinned)
    own = {id(tensor) for module in ignored for tensor in stored_tensors(module).values()}
    names = {name for name, tensor in stored_tensors(part).items() if id(tensor) in own}
    weights = {layer.weight: layer.filter_dim for layer in structure.filters()}
    kept = [
        (ids, f"{name.rpartition('.')[0] or name} is ignored")
        for (name, dim), ids in structure.found.axes.items()
        if name in names and weights.get(name, dim) == dim
    ]
    return proven(part, scope.example, structure.keeping(kept))


class FilterPruner:
    """Prunes a model's filters while it trains.

    Call `step()` after each epoch, and `finalize()` at the end for the smaller model.

    model: It may be inside DistributedDataParallel or torch.compile.
    args, kwargs: Example inputs. A batch of one is enough.
    rate: The share of each layer's filters to remove. Or give one of these:
    macs, params: The share of the multiply-accumulates or parameters to keep.
    ramp: The number of steps over which the target is reached.
    ignore: Modules, classes or names whose outputs keep their widths.
    round_to: Pruned widths are multiples of this. The default is 1 for a rate, and else up to 16.
    submodule: The part to prune, if the whole cannot be exported. Its outputs keep their widths.
    p: As in `filter_scores`.
    score: A function of (weight, gamma), such as `filter_scores`. The default is that one times the
        chance that the channel passes the ReLU behind its norm.
    patience: How many chances a zeroed filter has to come back; None for no end. The choice is
        held from step `ramp + patience` on.
    restart: The share of its old values from which it trains again; 0 to regrow from zero.
    """

    def __init__(
        self,
        model: nn.Module,
        args: tuple[Any, ...] | Tensor,
        kwargs: Mapping[str, Any] | None = None,
        *,
        rate: float | None = None,
        macs: float | None = None,
        params: float | None = None,
        ramp: int = 1,
        ignore: Selector | Iterable[Selector] = (),
        round_to: int | None = None,
        submodule: str | nn.Module | None = None,
        p: int | str = 2,
        score: Score | None = None,
        patience: int | None = 1,
        restart: float = 0.9,
    ) -> None:
        self._model, example = unwrapped("model", model), Example.of(args, kwargs)
        measure, amount = _target(rate=rate, macs=macs, params=params)
        self._ramp, self._power, self._score = check_integer("ramp", ramp, 1), power_of(p), score
        if round_to is not None:
            check_integer("round_to", round_to, 1)
        if score is not None and not callable(score):
            raise TypeError(f"score must be a function of (weight, gamma), got {score!r}")
        chances = FOREVER if patience is None else check_integer("patience", patience, 0)
        if not 0 <= check_number("restart", restart) <= 1:
            raise ValueError(f"restart must be from 0 to 1, got {restart!r}")
        ignored = selected("ignore", self._model, ignore)
        self._inputs = len(example.args)
        self._ranks = next(
            (m.process_group for m in model.modules() if isinstance(m, DistributedDataParallel)),
            None,
        )

        self._scope = find_scope(self._model, example, submodule)
        part = self._scope.of(self._model)
        self._structure = _structure(part, self._scope, ignored)
        self._pieces = Pieces(self._structure)
        levels = allowed_levels(self._structure, round_to or (1 if measure == "rate" else None))
        self._selection = Selection(self._structure, self._pieces, levels, measure, amount)
        self._masks = Masks(part, self._pieces, min(chances, FOREVER - 1), restart)
        self._scorer: tuple[Bound, Callable[[], Tensor]] | None = None
        self._steps = 0
        if unseen := self._structure.unseen():
            warnings.warn(
                f"the example inputs do not reach {self._scope.full_name(unseen[0])}, so it keeps "
                "its shape. If it reads channels that may be pruned, ignore their layers",
                stacklevel=2,
            )
        if not self._pieces.scored:
            warnings.warn("no filter of this model can be removed: report() says why", stacklevel=2)

    def _scores(self, bound: Bound) -> Tensor:
        if self._scorer is None or self._scorer[0] is not bound:
            self._scorer = bound, bound.scorer(self._power, self._score)
        return self._scorer[1]()

    @torch.no_grad()
    def step(self) -> StepResult:
        """Scores the filters and zeroes the weakest. The model then equals the slim one."""
        masks = self._masks
        bound = masks.bound()
        before = ages = masks.ages
        steps = self._steps + 1
        if not masks.held and self._pieces.scored:
            masks.wake(bound, 1)  # if no optimizer has
            progress = 1 - max(1 - steps / self._ramp, 0) ** 3
            chosen = self._selection.choose(self._scores(bound), ages > masks.patience, progress)
            # Else filters may displace each other for ever, and the last step cuts some in use.
            masks.held = steps >= self._ramp + masks.patience
            ages = (torch.full_like(ages, FOREVER) if masks.held else ages + 1) * chosen
            if self._ranks is not None:
                dist.broadcast(ages, group=self._ranks, group_src=0)
        self._steps = steps
        masks.any_retired |= steps > masks.patience
        masks.erase(bound, ages)
        return StepResult(before, ages, masks.patience, self._pieces.filter_units)

    def hold(self) -> None:
        """Fixes the last step's choice: those filters are zeroed, and stay so through training."""
        if not self._steps:
            self.step()
        masks = self._masks
        bound = masks.bound()
        # Ages that are final keep their address, which a CUDA graph may have captured.
        ages = masks.ages if masks.held else masks.ages.clamp(max=1) * FOREVER
        masks.held = masks.any_retired = True
        masks.erase(bound, ages)

    def _removed(self) -> Mask:
        return self._masks.ages.cpu().numpy()[:-1] > 0

    def report(self) -> PruningReport:
        """The filters that the last step keeps in each layer, and why some layers stay whole."""
        return report_of(self._structure, self._removed(), self._scope)

    def _own_or(self, model: nn.Module | None) -> nn.Module:
        return self._model if model is None else unwrapped("model", model)

    def apply(self, model: nn.Module) -> None:
        """Zeroes the chosen filters in a copy of the model, such as a moving average."""
        bound = self._pieces.bind("model", self._scope.of(self._own_or(model)))
        bound.eraser.erase(self._masks.ages.to(bound.device), 0)

    def recalibrate(self, batches: Iterable[Any], model: nn.Module | None = None) -> None:
        """Measures the BatchNorm statistics of the model, or of the one given, on these batches.

        A batch is a tensor, a dict of keyword inputs, or a sequence that starts with the inputs.
        """
        statistics.recalibrate(self._own_or(model), batches, self._inputs)

    def _check_zero(self, part: nn.Module, removed: Mask, remedy: str) -> None:
        bound, chosen = self._pieces.bind("model", part), np.append(removed, False)
        for piece, sliced in zip(self._pieces.zeroed, bound.slices, strict=True):
            learned = piece.name in self._structure.found.parameters and not sliced.is_scale
            indices = sliced.indices(chosen) if learned else None
            if indices is not None and sliced.tensor.index_select(sliced.dim, indices).any():
                raise RuntimeError(
                    f"zeroed filters have grown back in {self._scope.full_name(piece.name)}, and "
                    f"cutting them would change the output: {remedy}"
                )

    def finalize(self, *optimizers: Optimizer, model: nn.Module | None = None) -> nn.Module:
        """A copy of the model, or of the one given, without the zeroed filters.

        The optimizers, with their state, train the copy from now on.
        """
        if not self._steps:
            raise RuntimeError("no filters are chosen yet: call step() before finalize()")
        source, structure, removed = self._own_or(model), self._structure, self._removed()
        part = self._scope.of(source)
        moving.check_movable(optimizers, set(source.parameters()))
        own = "call step() to choose again, or hold() to keep the choice"
        self._check_zero(part, removed, own if source is self._model else "call apply(model) first")
        if removed.any():
            trial = Trial(part, self._scope.example, structure, perturb=False)
            if fault := trial.fault(removed, zeroed=True):
                raise RuntimeError(f"the zeroed filters cannot be removed: {fault}")
        slim = scratch(resized(source, self._scope.path, structure, ~removed))
        names = {tensor: name for name, tensor in part.named_parameters()}
        moved: moving.Moved = {
            old: (new, functools.partial(cut, structure, ~removed, names.get(old)))
            for old, new in zip(source.parameters(), slim.parameters(), strict=True)
        }
        for optimizer in optimizers:
            moving.move(optimizer, moved)
        return slim

    def state_dict(self) -> dict[str, Any]:
        """The choice and its progress, as tensors and plain values. The settings are not in it."""
        return state.dump(self._structure, self._pieces, self._masks, self._steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Leaves the model's tensors to its own `load_state_dict`."""
        masks = self._masks
        ages, rested = state.parse(self._structure, self._pieces, state_dict)
        masks.ages, masks.rested = ages.to(masks.bound().device), rested
        masks.any_retired = bool((ages > masks.patience).any())
        self._steps, masks.held = int(state_dict["steps"]), bool(state_dict["held"])
