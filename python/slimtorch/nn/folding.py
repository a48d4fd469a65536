"""Folds the norms that conversion left behind kept convolutions into those."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from slimtorch.graph.copying import clone, in_order
from slimtorch.nn.frozen import is_hooked
from slimtorch.nn.frozen_separable import fold_norm
from slimtorch.nn.replacements import replacement, without

PAIR = "_slimtorch_pair"  # the same on a convolution and on the norm that alone takes its output


def _folded(conv: Any, norm: Any) -> nn.Module:
    """oneDNN is slow on a pointwise convolution with a stride, so that becomes a separable one."""
    options = {name: getattr(conv, name) for name in ("in_channels", "out_channels", "groups")}
    is_strided = conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.groups == 1
    form, options = ("separable", options | {"norm": False}) if is_strided else ("folded", options)
    new: Any = replacement(conv, form, options, dtype=conv.weight.dtype)
    layer, weight = new.pointwise if is_strided else new, conv.weight
    if not weight.is_meta:
        weight, bias = fold_norm(weight, conv.bias, norm)
        layer.bias = nn.Parameter(bias)
        if is_strided:
            new.depthwise.weight = nn.Parameter(weight.new_ones(new.depthwise.weight.shape))
    layer.weight = nn.Parameter(in_order(weight, conv.weight.dim_order()))
    return new


def with_norms_folded(model: nn.Module) -> nn.Module:
    """It shares the other tensors with `model`. A pair that has been changed since stays."""
    pairs: dict[str, list[nn.Module]] = {}
    for module in model.modules():
        if PAIR in vars(module):
            pairs.setdefault(vars(module)[PAIR], []).append(module)
    new: dict[int, nn.Module] = {}
    for pair in pairs.values():
        conv, norm = pair[0], pair[-1]
        conv, norm = (norm, conv) if isinstance(conv, _BatchNorm) else (conv, norm)
        is_whole = len(pair) == 2 and isinstance(conv, nn.Conv2d) and isinstance(norm, _BatchNorm)
        if is_whole and not any(map(is_hooked, pair)):
            new[id(conv)], new[id(norm)] = _folded(conv, norm), without(norm)
    return clone(model, replaced=new) if new else model
