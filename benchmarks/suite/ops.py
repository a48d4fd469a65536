"""The ops. A codec's peer rounds to int8 in plain PyTorch, which saves less and bounds nothing."""

import functools
from typing import Any

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.nn import CompressGradient, CompressOutput, compress_gradient, compress_output
from torch import Tensor

from benchmarks.binary import sign
from benchmarks.prune_speed import eager_scores
from benchmarks.suite.contest import Contest, Functions, Setting, case, passes

_EAGER = ("size", "dtype", "layout")  # a packed size depends on the data, which breaks a graph
_WEIGHTS = {"small": (24, 7, 3, 3), "usual": (440, 360, 3, 3), "large": (1400, 1130, 3, 3)}


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    step = x.abs().amax((0, 2, 3), keepdim=True) / 127
    return (x / step).round_().to(torch.int8), step


def _from_int8(codes: Tensor, step: Tensor) -> Tensor:
    return codes.to(step.dtype).mul_(step)


@case("pack", *_EAGER)
def _(setting: Setting) -> Contest:
    x = setting.input().relu_()
    ours = functools.partial(slimtorch.pack, x, 0.3)
    return Contest(ours, {"int8": lambda: _to_int8(x)}, x.numel(), moved=x.nbytes + ours().nbytes)


@case("unpack", *_EAGER)
def _(setting: Setting) -> Contest:
    x = setting.input().relu_()
    packed, codes = slimtorch.pack(x, 0.3), _to_int8(x)
    peers: Any = {"int8": lambda: _from_int8(*codes)}
    return Contest(
        lambda: slimtorch.unpack(packed), peers, x.numel(), moved=x.nbytes + packed.nbytes
    )


def _round_trip(name: str, compress: Any, in_backward: bool) -> None:
    """Compresses a tensor or its gradient, and reads that once."""

    @case(name, *_EAGER)
    def _(setting: Setting) -> Contest:
        x = setting.input().relu_().requires_grad_(in_backward)
        values = x.detach()

        def ours() -> Tensor:
            out = compress(x)
            return (torch.autograd.grad(out, x, values)[0] if in_backward else out).sum()

        def peer() -> Tensor:
            out = torch.autograd.grad(x.view_as(x), x, values)[0] if in_backward else x
            return _from_int8(*_to_int8(out)).sum()

        return Contest(ours, {"int8": peer}, x.numel(), moved=3 * x.nbytes)


_round_trip("CompressOutput", CompressOutput(0.3).eval(), False)
_round_trip("compress_output", lambda x: compress_output(x, 0.3), False)
_round_trip("CompressGradient", CompressGradient(0.3), True)
_round_trip("compress_gradient", lambda x: compress_gradient(x, 0.3), True)


@passes("group_stats")
def _(setting: Setting) -> Functions:
    def pooled(x: Tensor) -> list[Tensor]:
        low, high = -F.max_pool2d(-x, 3, ceil_mode=True), F.max_pool2d(x, 3, ceil_mode=True)
        return [low, high, F.avg_pool2d(x, 3, ceil_mode=True)]

    return Functions(setting.input(), lambda x: slimtorch.group_stats(x, (3, 3)), {"pools": pooled})


@passes("filter_scores")
def _(setting: Setting) -> Functions:
    weight = setting.placed(torch.randn(_WEIGHTS[setting.size]))
    gamma = weight[:, 0, 0, 0].clone()
    ours = functools.partial(slimtorch.filter_scores, gamma=gamma)
    return Functions(weight, ours, {"formula": functools.partial(eager_scores, gamma=gamma)})


class _Convolution(torch.nn.Module):
    def __init__(self, conv2d: Any, weight: Tensor, groups: int) -> None:
        super().__init__()
        self.conv2d, self.weight, self.groups = conv2d, torch.nn.Parameter(weight), groups

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2d(x, self.weight, None, 1, self.weight.size(2) // 2, 1, self.groups)


def _on_signs(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return F.conv2d(sign(x), sign(weight), *options)


def _binary_conv2d(kind: str, kernel: int, groups: int | None) -> None:
    @passes(f"binary_conv2d, {kind}")
    def _(setting: Setting) -> Functions:
        x = setting.input()
        channels, parts = x.size(1), groups or x.size(1)
        weight = setting.placed(torch.randn(channels, channels // parts, kernel, kernel) / 2)
        ours, peer = (_Convolution(f, weight, parts) for f in (slimtorch.binary_conv2d, _on_signs))
        return Functions(x, ours, {"signs": peer})


_binary_conv2d("depthwise", 3, None)
_binary_conv2d("pointwise", 1, 1)
_binary_conv2d("dense", 3, 1)
_binary_conv2d("grouped", 3, 4)
