"""Runs the surgery, as a trace cannot show a size that is written into the code."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from slimtorch.graph.copying import clone, stored_tensors
from slimtorch.graph.resizing import resized
from slimtorch.graph.structure import Structure
from slimtorch.graph.tracing import Example, TraceError, first_line, in_mode
from slimtorch.graph.walk import Mask
from slimtorch.pruning.tensors import Pieces

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3}
_SLACK = 30  # for the user's own weights, so that rounding cannot fail what the trial passed
_PLAIN = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}


def _results(model: nn.Module, example: Example) -> list[tuple[str, Tensor]]:
    """The outputs, after each layer's total, since a deep network may damp an early fault.

    Removed filters give zeros, which leave a layer's total as it is.
    """
    results: list[tuple[str, Tensor]] = []

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            results.append((f"the result of {name}", torch.linalg.vector_norm(output, 1)))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if type(module).forward in _PLAIN:
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        outputs = tree_leaves(example.run(model))
    return results + [("the output", t) for t in outputs if isinstance(t, Tensor)]


def _attempt(run: Callable[[], object]) -> str | None:
    """The error that it raises. A lack of memory says nothing about the model, and is passed on."""
    try:
        run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return first_line(error)
    return None


def _differs(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return not a.equal(b)
    limit = tolerance * float(a.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(a, b, 0, limit, equal_nan=True)


class Trial:
    """A copy of the model in the most precise dtype that it runs in."""

    def __init__(
        self, model: nn.Module, example: Example, structure: Structure, perturb: bool
    ) -> None:
        self._structure = structure
        self._random = np.random.default_rng(0)
        changed = {*structure.found.parameters, *(name for name, _ in structure.found.axes)}
        self._perturbed = changed if perturb else set()
        own = stored_tensors(model)[str(structure.filters()[0].weight)].dtype
        for self._dtype in dict.fromkeys([*_TOLERANCES, own]):  # forward may cast to float32
            if (error := _attempt(functools.partial(self._copy, model, example))) is None:
                return
        raise TraceError(f"a copy of the model fails: {error}")

    def _copy(self, model: nn.Module, example: Example) -> None:
        self._example, self._model = example.map(self._converted), clone(model, self._value).eval()
        self._example.run(self._model)

    def _converted(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    def _value(self, name: str, tensor: Tensor) -> Tensor:
        """Weights keep a signal's size. Vectors are positive, as variances have to be."""
        value = self._converted(tensor)
        if name in self._perturbed and value.is_floating_point():
            noise = self._random.random(tensor.numel(), np.float32)
            value.copy_(torch.from_numpy(noise).view(tensor.shape))
            if sum(size > 1 for size in tensor.shape) < 2:
                return value.add_(0.5)
            value.sub_(0.5).mul_(math.sqrt(12 * len(tensor) / tensor.numel()))
        return value

    def _slim(self, removed: Mask) -> nn.Module:
        return resized(self._model, "", self._structure, ~removed)

    def _masked(self, removed: Mask) -> nn.Module:
        pieces, ages = Pieces(self._structure), np.append(removed, False).astype(np.int32)
        changed = {piece.name for piece in pieces.zeroed if ages[piece.units].any()}
        masked = clone(self._model, lambda name, t: t.clone() if name in changed else t)
        bound = pieces.bind("model", masked)
        bound.eraser.erase(torch.from_numpy(ages).to(bound.device), 1)
        return masked

    def fault(self, removed: Mask, zeroed: bool = False) -> str | None:
        """How the model without these units differs from the one with them zeroed."""
        actual: list[tuple[str, Tensor]] = []
        if error := _attempt(lambda: actual.extend(_results(self._slim(removed), self._example))):
            return f"the model fails without them ({error})"
        wanted = _results(self._model if zeroed else self._masked(removed), self._example)
        tolerance = _TOLERANCES.get(self._dtype, 0.03) * (_SLACK if zeroed else 1)
        for (name, a), (_, b) in zip(wanted, actual, strict=False):
            if _differs(a, b, tolerance):
                return f"{name} changes without them"
        return None if len(wanted) == len(actual) else "the model takes another path without them"

    def _training_error(self, model: nn.Module) -> str | None:
        error = _attempt(lambda: self._example.run(in_mode(model, training=True)))
        return error and f"training fails without them ({error})"

    def _draw(self, groups: list[int]) -> Mask:
        """Shares differ between groups, so that equal widths cannot pass for each other."""
        units = self._structure.units
        lost = np.zeros_like(units.steps)
        lost[groups] = self._random.integers(1, (units.steps[groups] + 1) // 2, endpoint=True)
        removed = np.zeros(units.count, bool)
        order = np.lexsort((self._random.random(units.count), units.cell))
        removed[order] = units.step_of_place() < lost[units.group]
        return removed

    def _fault_of(self, groups: list[int]) -> str | None:
        if fault := self.fault(self._draw(groups)):
            return fault
        error = self._training_error(self._slim(self._draw(groups)))
        return error if error and not self._training_error(clone(self._model)) else None

    def faulty_groups(self) -> dict[int, str]:
        """Bisects to the groups that cannot be removed. The others have passed together."""
        passed: list[int] = []
        faults: dict[int, str] = {}
        waiting = [list(range(len(self._structure.units.steps)))]
        while waiting:
            groups = waiting.pop()
            if (fault := self._fault_of(passed + groups)) is None:
                passed += groups
            elif len(groups) == 1:
                faults[groups[0]] = fault
            else:
                waiting += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
        return faults


def proven(model: nn.Module, example: Example, structure: Structure) -> Structure:
    """The structure, less the groups whose removal is not exact on a perturbed copy."""
    units = structure.units
    if not units.count:
        return structure
    faults = Trial(model, example, structure, perturb=True).faulty_groups()
    group = np.append(units.group, -1)[units.of_id]
    return structure.keeping((np.flatnonzero(group == g), fault) for g, fault in faults.items())
