"""Blocks for layers that are not to be separated: depthwise, pointwise, linear and removed ones."""

from typing import Any

import torch
from torch import Tensor, nn

from slimtorch.nn.binary import Binary, BinaryConv2d, Half, Threshold
from slimtorch.nn.separable import Size
from slimtorch.ops.library import check_float_tensor


class BinaryBlock(Binary):
    """Half a `BinarySeparableConv2d`, for a convolution that is depthwise or pointwise already.

        y = prelu(norm(conv(sign(x - threshold))) + x)

    It takes the same options, and the arguments of `nn.Conv2d` by name from `stride` on.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        binary_input: bool = True,
        shortcut: bool = True,
        **window: Any,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_channels, self.out_channels = in_channels, out_channels
        self.conv = BinaryConv2d(
            in_channels, out_channels, kernel_size, bias=False, binary_input=binary_input,
            **window, **factory,
        )  # fmt: skip
        self.threshold = Threshold(in_channels, **factory) if binary_input else None
        self.norm = nn.BatchNorm2d(out_channels, **factory)
        self._finish(binary_input, shortcut, factory)

    def halves(self) -> list[Half]:
        return [(self.threshold, self.conv, self.norm)]


class BinaryLinear(nn.Module):
    """Stands in for a hidden `nn.Linear`: a pointwise `BinaryBlock` over the last dimension."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.block = BinaryBlock(in_features, out_features, 1, **options)

    def forward(self, input: Tensor) -> Tensor:
        check_float_tensor("input", input)
        if input.shape[-1:] != (self.in_features,):
            raise RuntimeError(
                f"input must end in {self.in_features} features, got shape {tuple(input.shape)}"
            )
        # One image whose pixels are the rows, so that they share each pass over the weights.
        rows = input.numel() // self.in_features
        image = input.reshape(min(rows, 1), 1, max(rows, 1), self.in_features)
        out = self.block(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return out.reshape(*input.shape[:-1], self.out_features)


class Copy(nn.Module):
    """Stands in for a removed layer whose result is changed in place."""

    def forward(self, input: Tensor) -> Tensor:
        return input.clone()
