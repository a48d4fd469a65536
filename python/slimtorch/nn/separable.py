"""The depthwise separable convolution, in floats."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slimtorch.checks import check_flag, check_integer

Size = int | tuple[int, int]


class Separable(nn.Module):
    """A depthwise convolution and the pointwise one after it, from `nn.Conv2d`'s arguments."""

    depthwise: Any
    pointwise: Any

    def __init__(
        self,
        conv: Callable[..., nn.Conv2d],
        in_channels: int,
        out_channels: int,
        depth_multiplier: int,
        groups: int,
        bias: bool,
        **window: Any,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels, 1)
        self.out_channels = check_integer("out_channels", out_channels, 1)
        inner = in_channels * check_integer("depth_multiplier", depth_multiplier, 1)
        if in_channels % check_integer("groups", groups, 1):
            raise ValueError(f"groups must divide in_channels={in_channels}, got {groups}")
        self.depthwise = conv(in_channels, inner, groups=in_channels, bias=False, **window)
        self.pointwise = conv(inner, out_channels, 1, groups=groups, bias=bias)


class SeparableConv2d(Separable):
    """Stands in for an `nn.Conv2d` with the same arguments.

    `depthwise` has `depth_multiplier` filters for each input channel. `pointwise` mixes their
    outputs, within `groups`, and adds the bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        depth_multiplier: int = 1,
    ) -> None:
        super().__init__(
            functools.partial(nn.Conv2d, device=device, dtype=dtype),
            in_channels, out_channels, depth_multiplier, groups, bias, kernel_size=kernel_size,
            stride=stride, padding=padding, dilation=dilation, padding_mode=padding_mode,
        )  # fmt: skip

    def forward(self, input: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(input))


class SeparableBlock(SeparableConv2d):
    """A `SeparableConv2d` and, if `norm`, the BatchNorm behind it. `freeze` makes them one op."""

    def __init__(self, *args: Any, norm: bool = True, **kwargs: Any) -> None:
        check_flag("norm", norm)
        super().__init__(*args, **kwargs)
        like = self.pointwise.weight
        self.norm = (
            nn.BatchNorm2d(self.out_channels, device=like.device, dtype=like.dtype)
            if norm
            else None
        )

    def forward(self, input: Tensor) -> Tensor:
        out = super().forward(input)
        return out if self.norm is None else self.norm(out)
