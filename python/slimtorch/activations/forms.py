"""The lossless forms of a saved tensor. Each fills a dense tensor like the one it was made from."""

import math

import torch
from torch import Tensor

from slimtorch.activations.needs import Between, Rectified, TwoValued, WindowIndices
from slimtorch.ops import fields
from slimtorch.ops.grouping import memory


def _inside(low: float, high: float) -> float:
    """A number between the bounds that does not overflow a dtype that holds the nearer one."""
    if low < 0 < high:
        return 0
    middle = (low + high) / 2
    return min(middle, low * 1.01 + 1) if low >= 0 else max(middle, high * 1.01 - 1)


class Mask:
    """One bit a value, which comes back as one of two levels that backward treats alike."""

    name = "mask"

    def __init__(self, x: Tensor, need: Between | Rectified | TwoValued) -> None:
        low, high = (need.low, need.high) if isinstance(need, Between) else (0, math.nan)
        self._bits = fields.pack_mask(memory(x), low, high)
        self._levels = x.new_full((2,), -math.inf if low else 0)
        if isinstance(need, TwoValued) and x.dtype != torch.bool:
            self._levels[1:].copy_(x.amax())
        else:
            self._levels[1:].fill_(_inside(low, math.inf if math.isnan(high) else high))

    def buffers(self) -> tuple[Tensor, ...]:
        return self._bits, self._levels

    def decode(self, out: Tensor, gradient: Tensor | None = None) -> None:
        """Given a `gradient` in the same layout, `out` gets that in place of the second level."""
        gradient = None if gradient is None else memory(gradient)
        fields.unpack_mask(memory(out), self._bits, self._levels, gradient)


class Indices:
    name = "indices"

    def __init__(self, x: Tensor, need: WindowIndices) -> None:
        self._pooling = (need.size, need.window, need.stride, need.padding)
        planes = (*[1] * (3 - need.dims), *x.shape[-need.dims :])
        inner = 1 if x.is_contiguous() else x.size(1)
        self._view = (x.numel() // (math.prod(planes) * inner), *planes, inner)
        self._fields = fields.pack_indices(memory(x, self._view), *self._pooling)

    @staticmethod
    def suits(x: Tensor, need: WindowIndices) -> bool:
        batched = x.ndim == need.dims + 2
        return x.is_contiguous() or (batched and x.movedim(1, -1).is_contiguous())

    def buffers(self) -> tuple[Tensor, ...]:
        return (self._fields,)

    def decode(self, out: Tensor) -> None:
        fields.unpack_indices(memory(out, self._view), *self._pooling, self._fields)
