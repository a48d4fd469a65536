"""A module as plain data."""

import re
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from slimtorch.graph.resizing import ORIGINAL
from slimtorch.graph.widths import is_width_name

# These change what a layer computes and leave no mark on its tensors' shapes.
_SETTINGS = (
    "kernel_size", "stride", "padding", "output_padding", "dilation", "padding_mode", "groups",
    "num_groups", "ceil_mode", "output_size", "eps", "negative_slope",
)  # fmt: skip


def _plain(value: object) -> Any:
    """As JSON would give it back, or None."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if type(value) in (int, float, str, bool) else None


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {k: t for k, t in (module._parameters | module._buffers).items() if t is not None}


def _kind(module: nn.Module) -> str:
    """A model trained with SyncBatchNorm loads into one without."""
    name = type(module).__name__
    return re.sub(r"^Sync|\dd$", "", name) if isinstance(module, _BatchNorm) else name


def describe_module(module: nn.Module) -> dict[str, Any]:
    own, original = vars(module), vars(module).get(ORIGINAL, {})
    widths = {
        name: _plain(value)
        for name, value in own.items()
        if name in original or (type(value) is int and is_width_name(name))
    }
    return {
        "class": _kind(module),
        "settings": {k: _plain(own[k]) for k in _SETTINGS if k in own and k not in widths},
        "widths": widths,
        "shapes": {name: list(tensor.shape) for name, tensor in _own_tensors(module).items()},
        "original": original,
    }
