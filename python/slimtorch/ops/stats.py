"""The min, max and mean of each group."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimtorch.ops.grouping import Grouping, memory_order, split_windows, window_of, windows
from slimtorch.ops.library import check_float_tensor, define

_WITHIN = (2, 4, 6)  # the dimensions of `split_windows` that run inside a window


class GroupStats(NamedTuple):
    min: Tensor
    max: Tensor
    mean: Tensor


def _sizes(grouping: Grouping, like: Tensor) -> Tensor:
    """The number of values in each window, shaped to broadcast against `split_windows`."""
    sample = Grouping((1, *grouping.shape[1:-1], 1), grouping.window)
    ones = like.new_ones(sample.shape, dtype=torch.float32)
    return split_windows(ones, sample, 0).sum(_WITHIN, keepdim=True)


def reference(x: Tensor, window: Sequence[int]) -> Tensor:
    """x: (outer, depth, height, width, inner). Returns (3, groups)."""
    grouping = Grouping(tuple(x.shape), tuple(window))
    low = split_windows(x, grouping, math.inf).amin(_WITHIN)
    high = split_windows(x, grouping, -math.inf).amax(_WITHIN)
    mean = split_windows(x.float(), grouping, 0).sum(_WITHIN, keepdim=True) / _sizes(grouping, x)
    return torch.stack([low.flatten(), high.flatten(), mean.to(x.dtype).flatten()])


def _fake(x: Tensor, window: Sequence[int]) -> Tensor:
    return x.new_empty(3, Grouping(tuple(x.shape), tuple(window)).groups)


def _setup(ctx: Any, inputs: tuple[Tensor, Sequence[int]], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.window = tuple(inputs[1])


def backward_reference(grad: Tensor, x: Tensor, stats: Tensor, window: Sequence[int]) -> Tensor:
    """Values that tie for the min or the max share its gradient, as in `torch.amax`."""
    grouping = Grouping(tuple(x.shape), tuple(window))
    outer, depth, height, width, inner = grouping.counts
    per_window = (3, outer, depth, 1, height, 1, width, 1, inner)
    stats, grad = stats.view(per_window), grad.float().view(per_window)
    values = split_windows(x, grouping, math.nan)
    total = grad[2] / _sizes(grouping, x)
    for extreme, extreme_grad in zip(stats[:2], grad[:2], strict=True):
        ties = (values == extreme).float()
        total = torch.addcmul(total, ties, extreme_grad / ties.sum(_WITHIN, keepdim=True))
    total = total.flatten(5, 6).flatten(3, 4).flatten(1, 2)
    return total[:, : x.size(1), : x.size(2), : x.size(3)].to(x.dtype).contiguous()


group_stats_backward = define(
    "group_stats_backward(Tensor grad, Tensor x, Tensor stats, int[] window) -> Tensor",
    backward_reference,
    lambda grad, x, *_: x.new_empty(x.shape),
)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    """Only the reference has a derivative of its own."""
    run = backward_reference if torch.is_grad_enabled() else group_stats_backward
    x, stats = ctx.saved_tensors
    return run(grad.contiguous(), x, stats, ctx.window), None


group_stats_op = define("group_stats(Tensor x, int[] window) -> Tensor", reference, _fake)
torch.library.register_autograd("slimtorch::group_stats", _backward, setup_context=_setup)


def group_stats(x: Tensor, group: int | Sequence[int]) -> GroupStats:
    """The min, max and mean of each group of `x`, with gradients.

    `group` is a window over the last dimensions: 8 takes eight steps of the last one, and (2, 2)
    a square of the last two. Windows at an edge are cut short, as in pooling with `ceil_mode`, and
    each result has the pooled shape.
    """
    check_float_tensor("x", x)
    window = window_of(x, group)
    x, grouping = windows(x, window)
    order = memory_order(x)
    stats = group_stats_op(x.permute(order).reshape(grouping.shape), grouping.window)
    pooled = stats.view(3, *(-(-x.size(dim) // window[dim]) for dim in order))
    return GroupStats(*pooled.permute(0, *(order.index(dim) + 1 for dim in range(x.ndim))))
