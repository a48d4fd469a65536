"""Decides whether a value can be rebuilt from what is stored anyway, and binds it to that."""

import dataclasses
import math

from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import Tolerance
from slimtorch.activations.stash import Stash
from slimtorch.activations.values import Call, Fused, Operand, Recipe

_RECTIFIED_SPREAD = 0.75  # a ReLU leaves less spread than it gets


def _passed_on(tolerance: Tolerance, step: Fused | Call) -> Tolerance:
    """What the operands must meet. A limit behind a norm differs by channel, and goes in `bend`."""
    if isinstance(step, Fused) and step.derivation.gate is not None:
        tolerance = dataclasses.replace(tolerance, share=tolerance.share * _RECTIFIED_SPREAD)
    through_norm = isinstance(step, Fused) and step.grouping is not None
    if through_norm or not tolerance.bends:
        return dataclasses.replace(tolerance, limit=math.inf, bends=False)
    gain = step.gain if isinstance(step, Call) else 1
    return dataclasses.replace(tolerance, limit=tolerance.limit / gain)


def _has(stash: Stash | None, tolerance: Tolerance) -> bool:
    if stash is None:
        return False
    if stash.tensor is not None:
        return stash.tensor._version == stash.version
    return stash.met is not None and stash.met.covers(tolerance)


def can_follow(recipe: Recipe | None, tolerance: Tolerance) -> bool:
    if recipe is None:
        return False
    step, operands, _ = recipe
    needed = _passed_on(tolerance, step)
    if isinstance(step, Call):
        return needed.limit > 0 and all(_can_give(operand, needed) for operand in operands)
    root = operands[0].value.stash
    if root is None or not _has(root, needed):
        return False
    if root.tensor is None and root.codes is None:
        return False
    if step.grouping is None:
        return True
    if tolerance.bends and (root.tensor is None or root.bend or step.derivation.rowwise):
        return False
    return root.grouping == step.grouping and not root.any_grouping


def _can_give(operand: Operand, tolerance: Tolerance) -> bool:
    stash = operand.value.stash
    if operand.mask is not None:
        return stash is not None and operand.mask in stash.forms
    return _has(stash, tolerance) or can_follow(operand.value.recipe, tolerance)


def follow(stash: Stash, ledger: Ledger) -> None:
    """Makes the stash derive its values, given `can_follow`. Its sources settle after it."""
    recipe, tolerance = stash.value.recipe, stash.wanted
    assert recipe is not None
    assert tolerance is not None
    needed, sources = _passed_on(tolerance, recipe.step), []
    for value, layout, mask in recipe.operands:
        source = value.stash or Stash(
            value, layout.empty("meta"), stash.device, ledger.entry(stash.entry.layer)
        )
        sources.append(source)
        if mask is not None:
            continue
        had = _has(source, needed)
        source.want(needed)
        if source.grouping is None and layout[:2] == recipe.layout[:2]:
            source.grouping = stash.grouping
        if not had:
            follow(source, ledger)
    step = recipe.step
    if isinstance(step, Fused) and step.grouping is not None and tolerance.bends:
        sources[0].bend = step.derivation, tolerance.limit
    stash.derive(recipe, sources)
