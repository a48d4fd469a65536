"""`freeze`: from trainable binary layers to frozen ones."""

import torch
from torch import nn

from slimtorch.checks import check_module
from slimtorch.graph.copying import clone
from slimtorch.nn import fusion
from slimtorch.nn.binary import Binary, BinaryConv2d, folded
from slimtorch.nn.folding import with_norms_folded
from slimtorch.nn.frozen import FrozenLayer, MaxPool2d, is_hooked
from slimtorch.nn.frozen_separable import FrozenSeparable
from slimtorch.nn.separable import SeparableBlock
from slimtorch.ops import stages
from slimtorch.ops.library import check_float_tensor
from slimtorch.ops.stages import Stage

FROZEN = (FrozenLayer, FrozenSeparable)


def _stage(conv: BinaryConv2d, has_shortcut: bool = False, is_inner: bool = False) -> Stage:
    spec = conv.geometry()[1]._replace(has_shortcut=has_shortcut, is_inner=is_inner)
    return Stage(spec, None, stages.pack_weight(conv.weight, spec), None)


def _frozen_conv(conv: BinaryConv2d) -> FrozenLayer:
    stage = _stage(conv).with_rows([] if conv.bias is None else [conv.bias])
    return FrozenLayer({"": stage}, conv.geometry()[0], conv.binary_input, conv.weight.dtype)


def _frozen_block(block: Binary) -> FrozenLayer:
    halves = block.halves()
    first, last = halves[0][1], halves[-1][1]
    *inner, outer = (
        _stage(conv, block.shortcut, is_inner=conv is not last)
        .with_threshold(None if threshold is None else threshold.running()[0])
        .with_rows(folded(norm))
        for threshold, conv, norm in halves
    )
    if inner and block.binary_input and not block.shortcut:
        rows = inner[0].rows()
        inner = [inner[0].with_cuts(lambda sums: stages.finish(sums, rows) < 0)]
    if block.activation is not None:
        outer = outer.with_rows([*outer.rows(), block.activation.weight])
    parts = {"depthwise_": inner[0], "pointwise_": outer} if inner else {"": outer}
    return FrozenLayer(parts, first.geometry()[0], block.binary_input, last.weight.dtype)


def _check(name: str, layer: nn.Module, kind: type[nn.Module]) -> None:
    if type(layer).forward is not kind.forward or "forward" in vars(layer):
        owner = "its block" if kind is Binary else kind.__name__
        raise TypeError(f"cannot freeze {name}: it replaces {owner}'s forward")
    if any(map(is_hooked, layer.modules())):
        raise ValueError(f"cannot freeze {name}: it has forward hooks, which must be removed first")
    for parameter in layer.parameters():
        check_float_tensor(f"a parameter of {name}", parameter, kind is SeparableBlock)


def frozen_copy(model: nn.Module) -> nn.Module:
    replaced: dict[int, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> None:
        if isinstance(module, Binary):
            _check(name, module, Binary)
            replaced[id(module)] = _frozen_block(module)
        elif isinstance(module, BinaryConv2d):
            _check(name, module, BinaryConv2d)
            replaced[id(module)] = _frozen_conv(module)
        elif isinstance(module, SeparableBlock):
            _check(name, module, SeparableBlock)
            replaced[id(module)] = FrozenSeparable(module)
        else:
            for child_name, child in module.named_children():
                visit(f"{name}.{child_name}", child)

    with torch.no_grad():
        visit("model", model)
        result = clone(model, None, replaced).eval()
        result.requires_grad_(False)
        fusion.fuse(result)
    for module in result.modules() if replaced else ():
        if type(module) is nn.MaxPool2d:
            module.__class__ = MaxPool2d
    return result


def freeze(model: nn.Module) -> nn.Module:
    """A copy of `model` for inference, in which each binary weight takes one bit.

    It agrees with `model.eval()`. Each binary layer becomes a `FrozenLayer`, and an `nn.Sequential`
    that has layers to fuse becomes a `FrozenSequential`. A `SeparableBlock` becomes a
    `FrozenSeparable`, and norms that `convert` found behind kept layers are folded into those.
    `model` is left as it was.
    """
    check_module("model", model)
    with torch.no_grad():
        return frozen_copy(with_norms_folded(model))
