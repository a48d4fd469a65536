"""How the result of a cheap call can be computed again from its large operands.

A recipe is only an offer: deriving.py takes it up if the result is saved and the operands are too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.activations import policy, relu
from slimtorch.activations.forms import Gate
from slimtorch.activations.needs import TWO_VALUED, Between
from slimtorch.activations.slot import Slot, unchanged
from slimtorch.activations.values import (
    Call,
    Fused,
    Layout,
    Memories,
    Operand,
    Recipe,
    Value,
    dense_like,
    has_plain_memory,
)
from slimtorch.ops import derivation
from slimtorch.ops.derivation import Derivation
from slimtorch.ops.grouping import Grouping, is_dense, row_runs, runs
from slimtorch.ops.library import FLOAT_DTYPES

_MAX_DEPTH = 10
_SMALL = 16  # an operand this many times smaller than the result is simply held


@dataclass
class Event:
    """A call that has just returned."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first: Operand | None  # its first argument, as that was before the call
    result: Tensor
    slots: list[Slot]
    memories: Memories
    gate: Gate | None = None  # its mask, if a recipe has made that


def offer(event: Event) -> None:
    if not event.result.requires_grad and event.func is not torch.batch_norm_elemt:
        return
    result = event.memories.operand(event.result)
    if result is None or result.layout.dtype not in FLOAT_DTYPES or not is_dense(event.result):
        return
    if event.first is not None and event.first.value is result.value:
        return
    recipe = MAKERS[event.func](event, *event.args, **event.kwargs)
    if recipe is not None and all(x.value.depth < _MAX_DEPTH for x in recipe.operands):
        result.value.follow(recipe)


def _same_order(operand: Operand, result: Tensor) -> bool:
    if operand.layout[:2] == (result.shape, result.stride()):
        return True
    like = dense_like(operand.layout)
    return (like.shape, like.stride()) == (result.shape, result.stride())


def _norm_behind(operand: Operand | None, result: Tensor) -> tuple[Fused, Operand] | None:
    """The norm that gave `operand` and its input, if the same kernel can go on to `result`."""
    if operand is None or (recipe := operand.value.recipe) is None:
        return None
    step = recipe.step
    if not isinstance(step, Fused) or step.derivation.activation:
        return None
    return (step, recipe.operands[0]) if _same_order(operand, result) else None


def _extended(norm: tuple[Fused, Operand], result: Tensor, **terms: Any) -> Recipe:
    step, root = norm
    fused = Fused(step.derivation._replace(**terms), step.grouping)
    return Recipe(fused, (root,), Layout.of(result))


def _as_norm(
    x: Operand | None, result: Tensor, grouping: Grouping, terms: Derivation
) -> Recipe | None:
    if x is None or x.layout[:2] != (result.shape, result.stride()):
        return None
    x.value.recipe, x.value.depth = None, 0  # a kernel can derive only from what it unpacks
    return Recipe(Fused(terms, grouping), (x,), Layout.of(result))


def _flat(x: Tensor) -> Tensor:
    """An op costs microseconds even where it changes nothing."""
    x = x.detach() if x.requires_grad else x
    x = x if x.ndim == 1 else x.reshape(-1)
    return x if x.dtype is torch.float32 else x.float()


def _affine(weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """A copy, since sharded parameters may be gone when a later layer needs them."""
    if weight is None and bias is None:
        return None
    weight = torch.ones_like(bias) if weight is None else weight  # type: ignore[arg-type]
    bias = torch.zeros_like(weight) if bias is None else bias
    pair = torch.stack((weight.detach(), bias.detach()))
    pair = pair if pair.ndim == 2 else pair.flatten(1)
    return pair if pair.dtype is torch.float32 else pair.float()


def _statistics(event: Event) -> tuple[Tensor, Tensor] | None:
    node = event.result.grad_fn
    if not event.slots or not hasattr(node, "_raw_saved_result2"):
        return None
    return _flat(policy.saved(node, "result1")), _flat(policy.saved(node, "result2"))


def _input(event: Event) -> Operand | None:
    """What a norm saved of its input, which autocast or a change of layout may have copied."""
    node = event.result.grad_fn
    if event.slots and hasattr(node, "_raw_saved_input"):
        return event.memories.operand(policy.saved(node, "input"))
    return event.first


def _batch_norm(
    event: Event,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0,
    eps: float = 1e-5,
) -> Recipe | None:
    if training:
        statistics = _statistics(event)
    else:
        statistics = _flat(running_mean).clone(), (_flat(running_var) + eps).rsqrt_()
    return statistics and _normalised_maps(event, input, weight, bias, *statistics)


def _normalised_maps(
    event: Event, x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics: Any
) -> Recipe | None:
    """The arguments are those of `batch_norm_elemt`, which SyncBatchNorm calls."""
    terms = Derivation(_flat(statistics[0]), _flat(statistics[1]), _affine(weight, bias))
    return _as_norm(_input(event), event.result, runs(event.result, 1), terms)


def _layer_norm(
    event: Event,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
) -> Recipe | None:
    first_dim, statistics = -len(normalized_shape), _statistics(event)
    if statistics is None or not policy.has_rows(input, first_dim):
        return _repeated(event)
    terms = Derivation(*statistics, _affine(weight, bias), rowwise=True)
    return _as_norm(_input(event), event.result, row_runs(input, first_dim), terms)


def _rms_norm(
    event: Event,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Recipe | None:
    """Where it is not one kernel, it also saves its input as float32, and that times rstd."""
    first_dim, saved = -len(normalized_shape), [slot.tensor for slot in event.slots]
    rstd = [x for x in saved if x.ndim == input.ndim and x.size(-1) == 1]
    if not rstd or saved[0].shape != input.shape or not policy.has_rows(input, first_dim):
        return _repeated(event)
    root, *others = (event.memories.operand(x) for x in saved if x.shape == input.shape)
    grouping, terms = row_runs(input, first_dim), Derivation(rstd=_flat(rstd[0]), rowwise=True)
    for other in others:
        if root and other and other.value is not root.value:
            other.value.follow(Recipe(Fused(terms, grouping), (root,), other.layout))
    return _as_norm(root, event.result, grouping, terms._replace(affine=_affine(weight, None)))


def _group_norm(
    event: Event,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
) -> Recipe | None:
    statistics = _statistics(event)
    if statistics is None or not policy.has_rows(input, 2):
        return _repeated(event)
    affine = _affine(weight, bias)
    mean, rstd = (x.repeat_interleave(input.size(1) // num_groups) for x in statistics)
    terms = Derivation(mean, rstd, None if affine is None else affine.repeat(1, len(input)))
    return _as_norm(_input(event), event.result, row_runs(input, 2), terms)


def _rectifier(event: Event, *_: Any, **__: Any) -> Recipe | None:
    norm = _norm_behind(event.first, event.result)
    clamp = relu.clamp_of(event.func, event.args, event.kwargs)
    if norm is None or clamp is None or len(event.slots) != 1:
        return None
    (terms, grouping), root = norm[0], norm[1].value.stash
    if root is None or root.wanted is None or grouping is None:
        return None
    event.gate = Gate.of(event.result, grouping, Between(0, clamp.high))
    if root.mirror is None and not terms.rowwise:
        root.mirror = terms._replace(gate=event.gate.bits)
    return _extended(norm, event.result, gate=event.gate.bits, activation=(0.0, *clamp))


def _smooth(event: Event, activation: Sequence[float]) -> Recipe | None:
    if norm := _norm_behind(event.first, event.result):
        return _extended(norm, event.result, activation=activation)
    x = event.first
    if x is None or x.value.recipe is not None or not _same_order(x, event.result):
        return _repeated(event)
    return Recipe(Fused(Derivation(activation=activation), None), (x,), Layout.of(event.result))


def _silu(event: Event, *_: Any, **__: Any) -> Recipe | None:
    return _smooth(event, derivation.SILU)


def _gelu(event: Event, *_: Any, approximate: str = "none", **__: Any) -> Recipe | None:
    return _smooth(event, derivation.GELU if approximate == "none" else derivation.GELU_TANH)


def _origins(value: Value) -> set[Value]:
    if value.recipe is None:
        return {value}
    return set().union(*(_origins(operand.value) for operand in value.recipe.operands))


def _repeated(event: Event, *_: Any, **__: Any) -> Recipe | None:
    """The same call again, out of place and in the result's dtype."""
    func, layout, limit = event.func, Layout.of(event.result), event.result.numel() // _SMALL
    named = {name: x for name, x in event.kwargs.items() if name != "inplace"}
    if "out" in named:
        return None
    places: list[Any] = [*event.args, *named.values()]
    operands: dict[int, Operand] = {}
    held: dict[int, tuple[Tensor, int]] = {}
    for place, x in enumerate(places):
        if not isinstance(x, Tensor):
            continue
        places[place] = None
        if not has_plain_memory(x):
            return None
        if x.numel() <= limit:
            small = x.detach().clone() if event.memories.is_weight(x) else x.detach()
            held[place] = small, small._version
        elif operand := event.first if place == 0 else event.memories.operand(x):
            operands[place] = operand
        else:
            return None
    count, names = len(event.args), list(named)

    def function(*large: Tensor) -> Tensor:
        given = dict(zip(operands, large, strict=True))
        given |= {place: unchanged(*pair) for place, pair in held.items()}
        filled = [given[i].to(layout.dtype) if i in given else x for i, x in enumerate(places)]
        return func(*filled[:count], **dict(zip(names, filled[count:], strict=True)))

    scalars = [abs(x) for x in places if isinstance(x, int | float)]
    gain = math.inf if held else max([1, *scalars]) if func in policy.MULTIPLICATIONS else 1
    return Recipe(Call(function, gain), tuple(operands.values()), layout) if operands else None


def _sum(event: Event, *_: Any, **kwargs: Any) -> Recipe | None:
    """Not a residual sum: its errors would add up, and its chain would have no end."""
    recipe = None if kwargs else _repeated(event)
    if recipe is None or len({frozenset(_origins(x.value)) for x in recipe.operands}) > 1:
        return None
    return recipe


def _power(event: Event, _: Any = None, exponent: Any = None, **__: Any) -> Recipe | None:
    return _repeated(event) if isinstance(exponent, int | float) and exponent in (2, 3) else None


def _product(event: Event, *args: Any, **kwargs: Any) -> Recipe | None:
    """A scale for each row, and then one for each column, is an RMSNorm written out."""
    result = event.result
    if kwargs or not all(map(has_plain_memory, args)) or not policy.has_rows(result, -1):
        return _repeated(event)
    large, factor = sorted(args, key=Tensor.numel, reverse=True)
    x = event.memories.operand(large) if large.shape == result.shape else None
    norm = _norm_behind(x, result)
    if norm and norm[0].derivation.rowwise and norm[0].derivation.affine is None:
        if factor.shape == result.shape[-1:] and norm[0].grouping == row_runs(result, -1):
            return _extended(norm, result, affine=_affine(factor, None))
    elif factor.shape == (*result.shape[:-1], 1) and factor.grad_fn is not None:
        terms = Derivation(rstd=_flat(factor), rowwise=True)
        return _as_norm(x, result, row_runs(result, -1), terms)
    return _repeated(event)


def _dropout(event: Event, *_: Any, p: float = 0.5, **__: Any) -> Recipe | None:
    mask = event.memories.operand(event.slots[0].tensor) if len(event.slots) == 1 else None
    if event.first is None or mask is None or p == 1:
        return None
    scale = 1 / (1 - p) if mask.layout.dtype == torch.bool else None
    step = Call(lambda x, mask: x * mask if scale is None else (x * mask).mul_(scale), 1 / (1 - p))
    return Recipe(step, (event.first, mask._replace(mask=TWO_VALUED)), Layout.of(event.result))


def copy_of(x: Operand, copy: Tensor) -> Recipe:
    """For the same values in the same order of indices, in any dtype, shape and layout."""
    recipe, layout = x.value.recipe, Layout.of(copy)
    in_order = x.layout[:2] == layout[:2] or (
        copy.is_contiguous() and x.layout.empty("meta").is_contiguous()
    )
    if recipe is not None and isinstance(recipe.step, Fused) and in_order:
        return recipe._replace(layout=layout)
    return Recipe(Call(lambda values: values.reshape(layout.shape)), (x,), layout)


def from_roots(roots: Operand) -> Recipe:
    """Probabilities from their square roots. Small ones keep more of their precision, and the sum
    is 1 again, without which a peaked softmax's small gradient is lost in the noise."""

    def probabilities(x: Tensor) -> Tensor:
        squares = x.float().square()
        return squares.div_(squares.sum(-1, keepdim=True))

    return Recipe(Call(probabilities), (roots,), roots.layout)


def _copy(event: Event, x: Tensor, *_: Any, **__: Any) -> Recipe | None:
    if event.first is None or x.device != event.result.device or x.dtype not in FLOAT_DTYPES:
        return None
    return copy_of(event.first, event.result)


CASTS = {Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.bfloat16, Tensor.half}
MAKERS: dict[object, Callable[..., Recipe | None]] = {
    F.batch_norm: _batch_norm,
    torch.batch_norm_elemt: _normalised_maps,
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    **dict.fromkeys(policy.RMS_NORMS, _rms_norm),
    **dict.fromkeys(relu.RECTIFIERS, _rectifier),
    F.silu: _silu,
    F.gelu: _gelu,
    **dict.fromkeys((F.mish, F.hardswish), _repeated),
    **dict.fromkeys((torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid), _repeated),
    **dict.fromkeys(policy.MULTIPLICATIONS, _product),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), _sum),
    **dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__), _power),
    F.dropout: _dropout,
    **dict.fromkeys((*CASTS, Tensor.contiguous, Tensor.clone), _copy),
}
