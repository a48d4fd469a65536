"""The trainable binary layers."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slimtorch.checks import check_choice, check_integer
from slimtorch.nn.separable import Separable, Size
from slimtorch.ops import binary_conv, layouts, stages
from slimtorch.ops.prelu import PRelu
from slimtorch.ops.stages import Spec

Padding = tuple[tuple[int, ...], str] | None  # as `F.pad` takes it, where that is not zeros


def padded(x: Tensor, padding: Padding) -> Tensor:
    return x if padding is None else F.pad(x, *padding)


class BinaryConv2d(nn.Conv2d):
    """`binary_conv2d` as a layer, with `nn.Conv2d`'s arguments and parameters.

    With `binary_input=False` only the weight is replaced by its signs.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *args: Any,
        binary_input: bool = True,
        **kwargs: Any,
    ) -> None:
        check_integer("in_channels", in_channels, 1)
        check_integer("out_channels", out_channels, 1)
        check_choice("binary_input", binary_input, (True, False))
        super().__init__(in_channels, out_channels, kernel_size, *args, **kwargs)
        self.binary_input = binary_input
        self.geometry()

    def geometry(self) -> tuple[Padding, Spec]:
        """How to pad the input, and the convolution that follows."""
        spec = binary_conv.spec_of(
            self.weight.shape, self.stride, self.padding, self.dilation, self.groups
        )
        if self.padding_mode == "zeros":
            return None, spec
        return (spec.padding, self.padding_mode), spec._replace(before=(0, 0), after=(0, 0))

    def forward(self, input: Tensor) -> Tensor:
        padding, spec = self.geometry()
        x, weight = padded(binary_conv.batched(input), padding), self.weight
        binary_conv.check_operands(x, weight, self.bias, spec)
        dtype = binary_conv.output_dtype(x)
        if self.binary_input:
            out = binary_conv.convolve_signs(x, weight, self.bias, spec, dtype)
        else:
            out = stages.convolve(x, binary_conv.straight_through(weight, 1), self.bias, spec)
        return out if input.ndim == 4 else out[0]

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.binary_input else ", binary_input=False")


class Threshold(nn.Module):
    """Where each channel's sign changes: at its mean, plus a learned `offset` times its spread.

    The spread is the mean distance from the mean. Like a BatchNorm it uses the batch in training,
    and running statistics after. No gradient flows through them, so backward needs no input.
    """

    running_mean: Tensor
    running_spread: Tensor
    momentum = 0.1
    eps = 1e-3

    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.empty(channels, **factory))
        self.register_buffer("running_mean", torch.empty(channels, **factory))
        self.register_buffer("running_spread", torch.empty(channels, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.offset, 0.1)  # above a ReLU's zeros, even with no statistics
        nn.init.zeros_(self.running_mean)
        nn.init.ones_(self.running_spread)

    def _window(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        return mean.float() + self.offset.float() * spread.float(), spread.float() + self.eps

    def running(self) -> tuple[Tensor, Tensor]:
        return self._window(self.running_mean, self.running_spread)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The thresholds, and the distance from them within which gradients pass."""
        if not self.training or x.numel() == 0:
            return self.running()
        with torch.no_grad():
            mean = x.mean((0, 2, 3), dtype=torch.float32)
            spread = (x - stages.per_channel(mean)).abs_().mean((0, 2, 3))
            for running, batch in ((self.running_mean, mean), (self.running_spread, spread)):
                running.lerp_(batch.to(running.dtype), self.momentum)
        return self._window(mean, spread)


def folded(norm: Any) -> list[Tensor]:
    """The shift and the scale of a BatchNorm in `eval()`."""
    scale = 1 / (norm.running_var.float() + norm.eps).sqrt()
    scale = scale if norm.weight is None else scale * norm.weight.float()
    shift = -norm.running_mean.float() * scale
    return [shift if norm.bias is None else shift + norm.bias.float(), scale]


def _normalised(norm: Any, sums: Tensor) -> Tensor:
    if not norm.training:
        return stages.finish(sums, folded(norm))
    if norm.running_mean.dtype == norm.weight.dtype == sums.dtype:
        return norm(sums)
    state = {name: getattr(norm, name).float() for name in _NORM_STATE}
    out = torch.func.functional_call(norm, state, sums)
    for name in _NORM_STATE[2:]:
        getattr(norm, name).copy_(state[name])
    return out


_NORM_STATE = ("weight", "bias", "running_mean", "running_var")
Half = tuple[Threshold | None, BinaryConv2d, nn.BatchNorm2d]


class Binary(nn.Module):
    """Binary convolutions in turn, each with its threshold, norm and shortcut, and then a PReLU."""

    def _finish(self, binary_input: bool, shortcut: bool, factory: dict[str, Any]) -> None:
        check_choice("shortcut", shortcut, (True, False))
        self.binary_input, self.shortcut = binary_input, shortcut
        channels, is_bits_only = self.halves()[-1][1].out_channels, binary_input and not shortcut
        self.activation = None if is_bits_only else nn.PReLU(channels, **factory)
        if shortcut:  # which then carries more of the signal than the noisy convolutions do
            for _, _, norm in self.halves():
                nn.init.constant_(norm.weight, 0.3)

    def halves(self) -> list[Half]:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        x = binary_conv.batched(input)
        dtype, planar = binary_conv.output_dtype(x), layouts.is_planar(x)
        x = padded(x.to(dtype), self.halves()[0][1].geometry()[0])
        x = layouts.laid_out(x, False)
        with stages.without_autocast(x):
            for threshold, conv, norm in self.halves():
                x = self._half(x, threshold, conv, norm, dtype)
            if self.activation is not None:
                prelu = PRelu.apply if self.training else F.prelu
                x = prelu(x, self.activation.weight.float())
        x = layouts.laid_out(x.to(dtype), True) if planar else x.to(dtype)
        return x if input.ndim == 4 else x[0]

    def _half(
        self,
        x: Tensor,
        threshold: Threshold | None,
        conv: BinaryConv2d,
        norm: nn.BatchNorm2d,
        dtype: torch.dtype,
    ) -> Tensor:
        """Computes in float32, so that no sum is rounded before its threshold."""
        spec, weight = conv.geometry()[1], conv.weight
        binary_conv.check_operands(x, weight, None, spec)
        if (
            norm.training
            and type(norm) is nn.BatchNorm2d
            and (len(x), *spec.output_size(x.shape[2:])) == (1, 1, 1)
        ):
            raise ValueError(
                f"training needs more than 1 value per channel, got an input of {tuple(x.shape)}"
            )
        # Behind a norm, signs get a smaller gradient than weights of their usual size would.
        gain = spec.fan_in**0.5
        if self.binary_input:
            window = None if threshold is None else threshold(x)
            sums = binary_conv.convolve_signs(x, weight, None, spec, dtype, window, gain, False)
        else:
            signs = binary_conv.straight_through(weight, gain).to(dtype)
            sums = stages.convolve(x.to(dtype), signs, None, spec).float()
        out = _normalised(norm, sums)
        return out + stages.shortcut(x.to(dtype), spec) if self.shortcut else out

    def extra_repr(self) -> str:
        return "" if self.shortcut else "shortcut=False"


class BinarySeparableConv2d(Separable, Binary):
    """A trainable block that stands in for an `nn.Conv2d`, its BatchNorm and its activation.

        h = depthwise_norm(depthwise(sign(x - depthwise_threshold))) + x
        y = prelu(pointwise_norm(pointwise(sign(h - pointwise_threshold))) + h)

    `shortcut=False` leaves out both additions, the PReLU and the second threshold, so that frozen
    blocks pass only bits. `binary_input=False` leaves out the signs, so that only weights are
    binary. The last norm holds a bias, whatever `bias` says. `activation` may be set to None.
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
        binary_input: bool = True,
        shortcut: bool = True,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(
            functools.partial(BinaryConv2d, binary_input=binary_input, **factory),
            in_channels, out_channels, depth_multiplier, groups, False, kernel_size=kernel_size,
            stride=stride, padding=padding, dilation=dilation, padding_mode=padding_mode,
        )  # fmt: skip
        inner = self.depthwise.out_channels
        self.depthwise_threshold = Threshold(in_channels, **factory) if binary_input else None
        self.depthwise_norm = nn.BatchNorm2d(inner, **factory)
        self.pointwise_threshold = (
            Threshold(inner, **factory) if binary_input and shortcut else None
        )
        self.pointwise_norm = nn.BatchNorm2d(out_channels, **factory)
        self._finish(binary_input, shortcut, factory)

    def halves(self) -> list[Half]:
        return [
            (self.depthwise_threshold, self.depthwise, self.depthwise_norm),
            (self.pointwise_threshold, self.pointwise, self.pointwise_norm),
        ]
