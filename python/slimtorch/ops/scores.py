"""Filter scores: the norm of a filter's attention map, times its BatchNorm's scale."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimtorch.checks import check_choice
from slimtorch.ops.grouping import memory_order
from slimtorch.ops.launching import has_kernels, upload, work_list
from slimtorch.ops.library import FLOAT_DTYPES, define, is_traced

MAX = 0  # the power that stands for the maximum
POWERS = ("max", 1, 2)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def power_of(p: object) -> int:
    return check_choice("p", p, POWERS)


def _sum_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _maps(weight: Tensor, power: int) -> Tensor:
    """(filters, channels, ...) to (filters, 1, ...)."""
    sizes = weight.square() if power == 2 else weight.abs()
    return sizes.amax(1, keepdim=True) if power == MAX else sizes.sum(1, keepdim=True)


def reference(weight: Tensor, gamma: Tensor | None, power: int) -> Tensor:
    norms = torch.linalg.vector_norm(_maps(weight.to(_sum_dtype(weight)), power).flatten(1), dim=1)
    return norms if gamma is None else norms.mul_(gamma.abs())


def _norms_reference(weights: Sequence[Tensor], power: int) -> Tensor:
    """The scores of all the weights' filters, end to end and with no gamma."""
    return torch.cat([reference(weight, None, power).to(weights[0].device) for weight in weights])


attention_norms = define(
    "attention_norms(Tensor[] weights, int power) -> Tensor", *[_norms_reference] * 3
)


def _norms(weights: Sequence[Tensor], power: int) -> Tensor:
    has_kernel = all(weight.is_cpu and weight.dtype in FLOAT_DTYPES for weight in weights)
    return (attention_norms if has_kernel else _norms_reference)(weights, power)


def _on_cpu(weight: Tensor, gamma: Tensor | None, power: int) -> Tensor:
    norms = _norms([weight], power)
    return norms if gamma is None else norms.mul_(gamma.abs())


def _flat(weight: Tensor) -> Tensor:
    """(filters, channels, positions), with the positions in any order: a view if there is one."""
    order = [dim for dim in memory_order(weight) if dim > 1]
    return weight.permute(0, 1, *order).reshape(*weight.shape[:2], math.prod(weight.shape[2:]))


def on_triton(weight: Tensor, gamma: Tensor | None, power: int) -> Tensor:
    from slimtorch.kernels.scores import filter_scores_kernel

    out, flat = _empty(weight, gamma, power), _flat(weight)
    step = 0 if gamma is None else gamma.stride(0)
    with torch.cuda.device_of(weight):
        filter_scores_kernel[(len(out),)](
            out, flat, gamma, *flat.shape[1:], *flat.stride(), step, power, num_warps=1
        )
    return out


def _empty(weight: Tensor, gamma: Tensor | None, power: int) -> Tensor:
    return weight.new_empty(weight.size(0), dtype=_sum_dtype(weight))


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor | None, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.power = inputs[2]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
    """A filter of zeros gets a gradient of zero."""
    weight, gamma = ctx.saved_tensors
    wide = weight.to(gradient.dtype)
    maps = _maps(wide, ctx.power)
    norms = torch.linalg.vector_norm(maps.flatten(1), dim=1)
    scale = (gradient if gamma is None else gradient * gamma.abs()) / norms.where(norms > 0, 1)
    of_maps = maps * scale.view(-1, *[1] * (weight.ndim - 1))
    if ctx.power == MAX:
        largest = wide.abs() == maps
        of_weight = wide.sign() * largest * (of_maps / largest.sum(1, keepdim=True))
    else:
        of_weight = wide * (2 * of_maps) if ctx.power == 2 else wide.sign() * of_maps
    of_gamma = None if gamma is None else (gradient * norms * gamma.sign()).to(gamma.dtype)
    return of_weight.to(weight.dtype), of_gamma, None


filter_scores_op = define(
    "filter_scores(Tensor weight, Tensor? gamma, int power) -> Tensor",
    reference,
    _empty,
    on_triton,
    _on_cpu,
)
torch.library.register_autograd(filter_scores_op, _backward, setup_context=_setup)


def _check_float(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES:
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a float tensor of 16 bits or more, got {got}")


def filter_scores(weight: Tensor, gamma: Tensor | None = None, *, p: int | str = 2) -> Tensor:
    """One score for each filter: `(weight.abs() ** p).sum(1).flatten(1).norm(dim=1) * gamma.abs()`.

    weight: (filters, channels, ...), in any layout. gamma: (filters,), or None for ones.
    p: 2, 1, or "max" for the maximum over the channels in place of the sum.
    The result is float32, or float64 for such a weight. It is differentiable in both arguments.
    """
    _check_float("weight", weight)
    if weight.ndim < 2 or 0 in weight.shape:
        raise ValueError(f"weight must be (filters, channels, ...), got {tuple(weight.shape)}")
    if gamma is not None:
        _check_float("gamma", gamma)
        if gamma.shape != weight.shape[:1] or gamma.device != weight.device:
            raise ValueError(
                f"gamma must have shape ({weight.size(0)},) on {weight.device}, "
                f"got {tuple(gamma.shape)} on {gamma.device}"
            )
    if weight.is_cpu and not (torch.is_grad_enabled() or is_traced()):
        return _on_cpu(weight, gamma, power_of(p))
    return filter_scores_op(weight, gamma, power_of(p))


class Scored(NamedTuple):
    """A `beta` multiplies the score by the chance that gamma * noise + beta is positive."""

    weight: Tensor
    gamma: Tensor | None = None
    beta: Tensor | None = None


class ModelScores:
    """The scores of many weights, end to end. A GPU takes one launch for each dtype."""

    def __init__(self, layers: Sequence[Scored], power: int) -> None:
        self._layers, self._power = layers, power
        self._launches: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        starts = [0, *itertools.accumulate(len(layer.weight) for layer in layers)]
        self._count = starts.pop()
        flats = [_flat(layer.weight) for layer in layers]
        suited = all(
            flat.data_ptr() == weight.data_ptr() and (beta is None or beta.dtype == gamma.dtype)  # type: ignore[union-attr]
            for flat, (weight, gamma, beta) in zip(flats, layers, strict=True)
        )
        if not (suited and has_kernels([t for layer in layers for t in layer if t is not None])):
            return
        batches: dict[object, tuple[Tensor, Tensor, list[list[int]], list[int]]] = {}
        for flat, layer, start in zip(flats, layers, starts, strict=True):
            like = flat if layer.gamma is None else layer.gamma
            *_, rows, counts = batches.setdefault((flat.dtype, like.dtype), (flat, like, [], []))
            addresses = (0 if tensor is None else tensor.data_ptr() for tensor in layer)
            rows.append([*addresses, start, *flat.shape[1:], *flat.stride()])
            counts.append(len(flat))
        self._launches = [
            (upload(rows, flat.device), work_list(counts, flat.device), flat, like)
            for flat, like, rows, counts in batches.values()
        ]

    def _without_table(self, device: torch.device) -> Tensor:
        scores = _norms([layer.weight for layer in self._layers], self._power)
        gammas, betas = [], []
        for weight, gamma, beta in self._layers:
            gammas.append(scores.new_ones(len(weight)) if gamma is None else gamma.to(device))
            betas.append(
                scores.new_full([len(weight)], math.inf) if beta is None else beta.to(device)
            )
        scales = torch.cat(gammas).abs().to(scores.dtype)
        return scores * scales * torch.special.ndtr(torch.cat(betas) / scales)

    def __call__(self) -> Tensor:
        first = self._layers[0].weight
        if not self._launches:
            return self._without_table(first.device)
        from slimtorch.kernels.scores import model_scores_kernel

        out = first.new_empty(self._count, dtype=torch.float64)
        with torch.cuda.device_of(first):
            for table, work, weight, gamma in self._launches:
                model_scores_kernel[(len(work),)](
                    out, table, work, weight, gamma, self._power, num_warps=1
                )
        return out
