"""The layers, in training and frozen. A peer is the same layer in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import slimtorch
import torch
from slimtorch.nn import (
    BinaryBlock,
    BinaryConv2d,
    BinaryLinear,
    BinarySeparableConv2d,
    SeparableBlock,
    SeparableConv2d,
)
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.binary import PlainBlock, plain_conv
from benchmarks.suite.contest import Functions, Setting, passes


class _PlainConv(nn.Module):
    def __init__(self, conv: BinaryConv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return plain_conv(self.conv, x)


class _PlainLinear(PlainBlock):
    def __init__(self, layer: BinaryLinear) -> None:
        super().__init__(layer.block)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)[..., None, None]).view(x.shape)


def _binary(name: str, make: Callable[[int], nn.Module], plain: Any = PlainBlock) -> None:
    def functions(setting: Setting, frozen: bool) -> Functions:
        x = setting.input()
        layer = setting.placed(make(x.size(1))).train(not frozen)
        x = x.movedim(1, -1).contiguous() if isinstance(layer, BinaryLinear) else x
        peer = plain(layer).train(not frozen)
        return Functions(x, slimtorch.freeze(layer) if frozen else layer, {"plain": peer})

    passes(name, "backward")(functools.partial(functions, frozen=False))
    passes(f"{name}, frozen", "forward")(functools.partial(functions, frozen=True))


def _block(channels: int, **options: bool) -> nn.Module:
    return BinarySeparableConv2d(channels, channels, 3, 1, 1, **options)  # type: ignore[arg-type]


_binary("BinaryConv2d", lambda n: BinaryConv2d(n, n, 3, 1, 1, bias=False), _PlainConv)
_binary("BinarySeparableConv2d", _block)
_binary("BinarySeparableConv2d, bits-only", functools.partial(_block, shortcut=False))
_binary("BinarySeparableConv2d, weights-only", functools.partial(_block, binary_input=False))
_binary("BinaryBlock", lambda n: BinaryBlock(n, n, 5, padding=2, groups=n))
_binary("BinaryLinear", lambda n: BinaryLinear(n, n), _PlainLinear)


@passes("FrozenSequential", "forward")
def _(setting: Setting) -> Functions:
    x = setting.input()
    blocks = setting.placed(nn.Sequential(*(_block(x.size(1)) for _ in range(3)))).eval()
    plain = nn.Sequential(*map(PlainBlock, blocks)).eval()
    return Functions(x, slimtorch.freeze(blocks), {"plain": plain})


def _separable(name: str, kind: type[SeparableConv2d]) -> None:
    @passes(name, "backward")
    def _(setting: Setting) -> Functions:
        x = setting.input()
        layer = setting.placed(kind(x.size(1), x.size(1), 3, 1, 1))
        return Functions(x, layer, {"plain": nn.Sequential(*layer.children())}, is_float=True)


_separable("SeparableConv2d", SeparableConv2d)
_separable("SeparableBlock", SeparableBlock)


def _frozen_separable(kernel: int) -> None:
    @passes(f"FrozenSeparable, {kernel} x {kernel}", "forward")
    def _(setting: Setting) -> Functions:
        x = setting.input()
        block = setting.placed(SeparableBlock(x.size(1), x.size(1), kernel, 1, kernel // 2)).eval()
        with torch.no_grad():
            folded = nn.Sequential(block.depthwise, fuse_conv_bn_eval(block.pointwise, block.norm))
        return Functions(x, slimtorch.freeze(block), {"folded": folded}, is_float=True)


_frozen_separable(3)
_frozen_separable(5)
