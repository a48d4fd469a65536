"""Moves images between the contiguous and the channels_last layout."""

from typing import Any

import torch
from torch import Tensor

from slimtorch.ops.library import FLOAT_DTYPES, define, is_traced

_WORTHWHILE = 16384  # values


def is_planar(x: Tensor) -> bool:
    """Whether a convolution of x is contiguous, and not channels_last."""
    return x.is_contiguous() or x.stride(1) != 1


def layout(planar: bool) -> torch.memory_format:
    return torch.contiguous_format if planar else torch.channels_last


def _copy(x: Tensor, planar: bool) -> Tensor:
    return torch.empty_like(x, memory_format=layout(planar)).copy_(x)


relayout = define("relayout(Tensor x, bool planar) -> Tensor", _copy, _copy, _copy)


class _Relayout(torch.autograd.Function):
    """Returns the gradient in the input's layout: torch is slow on a mix of the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, planar: bool) -> Tensor:
        ctx.planar = planar
        return relayout(x, planar)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return laid_out(grad, not ctx.planar), None


def laid_out(x: Tensor, planar: bool) -> Tensor:
    """`x.contiguous(memory_format=layout(planar))`, which torch does value by value on a CPU."""
    if is_traced() or not x.is_cpu or x.numel() < _WORTHWHILE or x.dtype not in FLOAT_DTYPES:
        return x.contiguous(memory_format=layout(planar))
    if x.is_contiguous(memory_format=layout(planar)):
        return x
    return _Relayout.apply(x, planar)


def channels_innermost(x: Tensor) -> Tensor:
    """(images, channels, height, width) as a contiguous (images, height, width, channels)."""
    return laid_out(x, False).permute(0, 2, 3, 1)
