"""The forms of a saved tensor. Each fills a dense tensor like the one it was made from."""

import math
import threading

import torch
from torch import Tensor

from slimtorch.activations.needs import Between, Rectified, TwoValued, WindowIndices
from slimtorch.ops import fields, fixed, gates
from slimtorch.ops.derivation import NOTHING, Derivation
from slimtorch.ops.grouping import Grouping, memory


def _bounds(need: Between | Rectified | TwoValued) -> tuple[float, float]:
    return (need.low, need.high) if isinstance(need, Between) else (0, math.nan)


def _levels(low: float, high: float) -> tuple[float, float]:
    """A value outside the bounds, and one inside."""
    return -math.inf if low else 0, _inside(low, math.inf if math.isnan(high) else high)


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
        bounds = _bounds(need)
        self._bits = fields.pack_mask(memory(x), *bounds)
        outside, inside = _levels(*bounds)
        self._levels = x.new_full((2,), outside)
        if isinstance(need, TwoValued) and x.dtype != torch.bool:
            self._levels[1:].copy_(x.amax())
        else:
            self._levels[1:].fill_(inside)

    def buffers(self) -> tuple[Tensor, ...]:
        return self._bits, self._levels

    def decode(self, out: Tensor, gradient: Tensor | None = None) -> None:
        """Given a `gradient` in the same layout, `out` gets that in place of the second level."""
        gradient = None if gradient is None else memory(gradient)
        fields.unpack_mask(memory(out), self._bits, self._levels, gradient)


class Gate:
    """As `Mask`, in the order of a grouping's runs, so that a codec can read it too."""

    name = "mask"

    def __init__(self, bits: Tensor, grouping: Grouping, need: Between | Rectified) -> None:
        self.bits, self._view, self._levels = bits, grouping.shape, _levels(*_bounds(need))

    @classmethod
    def of(cls, x: Tensor, grouping: Grouping, need: Between | Rectified) -> "Gate":
        return cls(gates.pack_gate(memory(x, grouping.shape), *_bounds(need)), grouping, need)

    def buffers(self) -> tuple[Tensor, ...]:
        return (self.bits,)

    def decode(self, out: Tensor, gradient: Tensor | None = None) -> None:
        gradient = None if gradient is None else memory(gradient, self._view)
        gates.apply_gate(memory(out, self._view), self.bits, *self._levels, gradient)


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


class _Probing(threading.local):
    """While it is on, a `Fixed` adds a second draw of its noise to the values that it decodes."""

    is_on = False


probing = _Probing()


class Fixed:
    """Values in the fixed-rate codec. `key` names the tensor from one step to the next."""

    def __init__(
        self,
        x: Tensor,
        key: str,
        rate: int,
        seed: tuple[int, Tensor | None],
        mirror: tuple[Tensor, Tensor] | tuple[None, None],
        rectified: bool,
    ) -> None:
        """`x` is (outer, channels, inner), and `mirror` a gate and its pivots."""
        self.key, self.rate, self._seed, self._view = key, rate, seed, x.shape
        self._data, gate = fixed.encode_fixed(x, rate, *seed, *mirror, rectified)
        self.gate: Tensor | None = gate if rectified else mirror[0]
        self._pivot = mirror[1]

    def buffers(self) -> tuple[Tensor, ...]:
        """All but the gate, which is another form's."""
        return (self._data,) if self._pivot is None else (self._data, self._pivot)

    def decode(self, out: Tensor, *, derivation: Derivation = NOTHING) -> None:
        view, data, (seed, counter) = memory(out, self._view), self._data, self._seed
        codec = self.rate, seed, counter, self.gate, self._pivot
        if probing.is_on:
            fixed.decode_fixed(view, *codec, data, *NOTHING)
            codec = self.rate, seed ^ 1 << 40, *codec[2:]
            data, _ = fixed.encode_fixed(view, *codec, False)
        fixed.decode_fixed(view, *codec, data, *derivation)
