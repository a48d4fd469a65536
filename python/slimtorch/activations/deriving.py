"""Decides whether a value can be rebuilt from what is stored anyway, and binds it to that."""

import math

from torch import Tensor

from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import Tolerance
from slimtorch.activations.stash import Stash
from slimtorch.activations.values import Call, Fused, Operand, Recipe
from slimtorch.ops.derivation import Derivation

_RECTIFIED_SPREAD = 0.75  # a ReLU leaves less spread than it gets


def _is_norm(step: Fused | Call) -> bool:
    return isinstance(step, Fused) and step.grouping is not None


def _passed_on(tolerance: Tolerance, step: Fused | Call) -> Tolerance:
    """What the operands must meet. A bend behind a norm differs by channel, and goes in `caps`."""
    share, bend = tolerance.share, math.inf if _is_norm(step) else tolerance.bend
    if isinstance(step, Fused) and step.derivation.gate is not None:
        share *= _RECTIFIED_SPREAD
    if isinstance(step, Call) and bend < math.inf:
        bend /= step.gain
    return Tolerance(share, tolerance.floor, bend=bend)


def _gain(norm: Derivation) -> Tensor:
    """By which each channel's error grows."""
    assert norm.rstd is not None
    if norm.affine is None:
        return norm.rstd
    return norm.rstd * (norm.affine[0].abs().amax() if norm.rowwise else norm.affine[0].abs())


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
        return needed.bend > 0 and all(_can_give(operand, needed) for operand in operands)
    root = operands[0].value.stash
    if root is None or not _has(root, needed):
        return False
    if root.tensor is None and root.codes is None:
        return False
    if step.grouping is None:
        return True
    if tolerance.bend < math.inf and root.tensor is None:
        return False
    return root.grouping == step.grouping and not root.any_grouping


def _can_give(operand: Operand, tolerance: Tolerance) -> bool:
    stash = operand.value.stash
    if operand.mask is not None:
        return stash is not None and operand.mask in stash.forms
    if _has(stash, tolerance):
        return True
    wanted = tolerance if stash is None or stash.wanted is None else tolerance & stash.wanted
    return can_follow(operand.value.recipe, wanted)


def prepare(recipe: Recipe | None, tolerance: Tolerance) -> bool:
    """For a norm's result that is about to be saved: asks now for what its input will need."""
    if recipe is None or not _is_norm(recipe.step):
        return False
    root = recipe.operands[0].value.stash
    if root is None or root.tensor is None or root.holds or root.exact:
        return False
    root.want(_passed_on(tolerance, recipe.step))
    return True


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
    if isinstance(step, Fused) and _is_norm(step) and tolerance.bend < math.inf:
        sources[0].caps.append((tolerance.bend, _gain(step.derivation)))
    stash.derive(recipe, sources)
