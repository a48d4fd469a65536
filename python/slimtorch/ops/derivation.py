"""What an unpack kernel computes from the values that it restores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slimtorch.ops import gates

SCHEMA = (
    "Tensor? mean, Tensor? rstd, Tensor? affine, bool rowwise, Tensor? gate, float[] activation"
)

SILU = (1.0, 0.0)
GELU = (1.5976, 0.070566)  # within 4e-4 of the erf form
GELU_TANH = (1.5957691, 0.0713548)


class Derivation(NamedTuple):
    """A normalisation and then an activation function, of (outer, channels, inner) values.

    Each part may be absent. The tensors, the gate apart, are float32.
    """

    mean: Tensor | None = None  # (channels)
    rstd: Tensor | None = None  # (channels)
    affine: Tensor | None = None  # weight and bias: (2, channels), or if rowwise (2, positions)
    rowwise: bool = False
    gate: Tensor | None = None
    activation: Sequence[float] = ()  # with a gate (low, high, slope), without (linear, cubic)

    def is_empty(self) -> bool:
        return self.rstd is None and self.affine is None and not self.activation

    def tensors(self) -> list[Tensor]:
        return [term for term in self if isinstance(term, Tensor)]

    def apply(self, x: Tensor) -> Tensor:
        """The reference. The result is float32."""
        y = x.float()
        if self.mean is not None:
            y = y - self.mean.view(-1, 1)
        if self.rstd is not None:
            y = y * self.rstd.view(-1, 1)
        if self.affine is not None:
            shape = (len(x), 1, -1) if self.rowwise else (-1, 1)
            y = torch.addcmul(self.affine[1].view(shape), y, self.affine[0].view(shape))
        if self.gate is not None:
            low, high, slope = self.activation
            shut = (y * slope + low).masked_fill(y > (low + high) / 2, high)
            return y.where(gates.is_open(self.gate, x), shut)
        if self.activation:
            linear, cubic = self.activation
            return y * (y * (y * y * cubic + linear)).sigmoid()
        return y


NOTHING = Derivation()
