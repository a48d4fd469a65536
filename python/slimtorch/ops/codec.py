"""The codec's two ops. `x` and `out` have a `Grouping`'s shape; `thresholds` is (2, channels)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimtorch.ops import codec_reference, derivation
from slimtorch.ops.grouping import Grouping
from slimtorch.ops.library import define, writes_in_place

_CODEC = "int[] window, Tensor thresholds, int channel_stride, int[] method, int seed"


def _fake_encode(x: Tensor, window: Sequence[int], *_: object) -> tuple[Tensor, Tensor, Tensor]:
    table = x.new_empty(Grouping(tuple(x.shape), tuple(window)).tiles, 2, dtype=torch.int64)
    data = x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int32)
    return table, data, table.new_empty(1)


# On a GPU `data` is a buffer for the worst case, of which `words` and one more are in use.
encode = define(
    f"encode(Tensor x, {_CODEC}) -> (Tensor table, Tensor data, Tensor words)",
    codec_reference.encode,
    _fake_encode,
)
decode = define(
    f"decode(Tensor(a!) out, {_CODEC}, Tensor table, Tensor data, Tensor? gradient, "
    f"{derivation.SCHEMA}) -> ()",
    codec_reference.decode,
    writes_in_place,
)
