"""The fixed-rate codec's ops, whose sizes are known before launch.

`x` and `out` are (outer, channels, inner). `rate` is in quarters of a bit a value. `counter`, one
int64, changes the seed from the device. `sides` is a gate: values where it is shut are zeros, or
with a `pivot` for each channel, they lie on the other side of that.
"""

import torch
from torch import Tensor

from slimtorch.ops import derivation, fixed_reference, gates
from slimtorch.ops.fixed_reference import head_units, widths
from slimtorch.ops.grouping import TILE_GROUPS
from slimtorch.ops.library import define, writes_in_place

_CODEC = "int rate, int seed, Tensor? counter, Tensor? sides, Tensor? pivot"
# The mean squared error of a normal variable, by the width of its code.
_ERRORS = (1, 0.3634, 0.1188, 0.03744, 0.01154, 0.00349, 0.00104, 0.000304, 0.0000877)


def nbytes(tiles: int, rate: int) -> int:
    return tiles * (head_units(rate) + rate) * TILE_GROUPS * 2


def noise(rate: int) -> float:
    """The variance of a value's error, as a share of its group's variance."""
    error = sum(_ERRORS[width] for width in widths(rate)) / 4
    return error / (1 - error)


def _fake_encode(x: Tensor, rate: int, *rest: object) -> tuple[Tensor, Tensor]:
    tiles = gates.whole_runs(x).tiles
    data = x.new_empty(tiles, head_units(rate) + rate, TILE_GROUPS, dtype=torch.int16)
    return data, gates.empty(x, tiles if rest[-1] else 0)


# With `rectified` it also returns the gate of x > 0, which is then the decoder's `sides`.
encode_fixed = define(
    f"encode_fixed(Tensor x, {_CODEC}, bool rectified) -> (Tensor data, Tensor gate)",
    fixed_reference.encode,
    _fake_encode,
)
decode_fixed = define(
    f"decode_fixed(Tensor(a!) out, {_CODEC}, Tensor data, {derivation.SCHEMA}) -> ()",
    fixed_reference.decode,
    writes_in_place,
)
