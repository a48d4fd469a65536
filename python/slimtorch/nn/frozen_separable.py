"""What `freeze` makes of a `SeparableBlock`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights

from slimtorch.nn.binary import Padding, padded
from slimtorch.nn.separable import SeparableBlock
from slimtorch.ops import binary_conv, layouts, separable
from slimtorch.ops.stages import Spec


def _check(block: SeparableBlock) -> None:
    if not isinstance(block, SeparableBlock):
        raise TypeError(f"block must be a SeparableBlock, got {type(block).__name__}")
    for name in ("depthwise", "pointwise"):
        if type(conv := getattr(block, name)).forward is not nn.Conv2d.forward:
            raise TypeError(f"block.{name} must be an nn.Conv2d, got {type(conv).__name__}")
    if block.depthwise.bias is not None:
        raise ValueError(f"block.depthwise must have no bias, got {block.depthwise}")
    if (norm := block.norm) is None:
        return
    if type(norm).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        raise TypeError(f"block.norm must be a BatchNorm or None, got {type(norm).__name__}")
    if norm.running_mean is None:
        raise ValueError(f"block.norm must track running statistics, got {norm}")


def fold_norm(weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """A convolution's weight and bias with the BatchNorm behind it, rounded once."""
    exact = torch.promote_types(weight.dtype, torch.float32)
    terms = weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    wide: list[Any] = [t.to(exact) if isinstance(t, Tensor) else t for t in terms]
    folded, shift = fuse_conv_bn_weights(*wide)
    return folded.detach().to(weight.dtype), shift.detach().to(weight.dtype)


def _buffers(block: SeparableBlock, spec: Spec) -> list[Tensor | None]:
    depthwise, weight, bias = block.depthwise.weight, block.pointwise.weight, block.pointwise.bias
    dtype, norm = weight.dtype, block.norm
    if weight.is_meta:  # where the first arithmetic would import torch's compiler
        shapes = [(depthwise.numel() // len(depthwise), len(depthwise)), (weight.numel(),)]
        shapes += [] if bias is None and norm is None else [(len(weight),)]
        return [*(torch.empty(s, dtype=dtype, device="meta") for s in shapes), None][:3]
    if norm is not None:
        weight, bias = fold_norm(weight, bias, norm)
    tensors = (*separable.pack_weights(depthwise, weight, spec), bias)
    return [t if t is None else t.detach().to(dtype, copy=t is bias) for t in tensors]


class FrozenSeparable(nn.Module):
    """A `SeparableBlock` in `eval()` as one op, with its norm folded in. It passes no gradient.

    docs/separable.md gives its buffers.
    """

    def __init__(self, block: SeparableBlock) -> None:
        super().__init__()
        _check(block)
        window = block.depthwise
        self.in_channels, self.out_channels = window.groups, len(block.pointwise.weight)
        spec = binary_conv.spec_of(
            window.weight.shape, window.stride, window.padding, window.dilation, window.groups
        )._replace(out_channels=self.out_channels, groups=block.pointwise.groups)
        self._padding: Padding = None
        if window.padding_mode != "zeros":
            self._padding = spec.padding, window.padding_mode
            spec = spec._replace(before=(0, 0), after=(0, 0))
        self._spec, self._text = spec, spec.text()
        with torch.no_grad():
            tensors = _buffers(block, spec)
        for name, tensor in zip(("depthwise", "pointwise", "bias"), tensors, strict=True):
            self.register_buffer(name, tensor)

    def forward(self, input: Tensor) -> Tensor:
        x = binary_conv.batched(input, allow_float64=True)
        held: dict[str, Any] = self._buffers
        depthwise, pointwise, bias = held["depthwise"], held["pointwise"], held["bias"]
        planar = layouts.is_planar(x)
        x = padded(x.detach() if x.requires_grad else x, self._padding)
        out = separable.run(x, depthwise, pointwise, bias, self._spec, self._text, planar)
        return out if input.ndim == 4 else out[0]

    def extra_repr(self) -> str:
        window = f"kernel_size={self._spec.kernel}, stride={self._spec.stride}"
        return f"{self.in_channels}, {self.out_channels}, {window}"
