"""`binary_conv2d`, and the straight-through estimator that trains it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimtorch.checks import check_choice, check_integer
from slimtorch.ops import chain, layouts, signs, stages
from slimtorch.ops.library import FLOAT_DTYPES, check_float_tensor, define, is_traced
from slimtorch.ops.stages import Pair, Spec, Stage

Sizes = int | Sequence[int]


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    threshold: Tensor | None,
    width: Tensor | None,
    spec: str,
    gain: float,
    dtype: int,
    rounds: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution of sign(x - threshold) and sign(weight), and the bits that backward needs.

    x's gradient passes within `width` of the threshold, and is divided by it. The weight's passes
    within 1 of 0, times `gain`. Backward computes in `dtype`, a place in FLOAT_DTYPES. The result
    has that dtype if it `rounds`, or else float32.
    """
    bits, window = signs.pack_signs(layouts.channels_innermost(x), threshold, width, True)
    out = _run(
        bits, weight, bias, None, stages.read_specs(spec)[0], dtype * rounds, layouts.is_planar(x)
    )
    return out, bits, window


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    threshold: Tensor | None,
    spec: Spec,
    dtype: int,
    planar: bool,
) -> Tensor:
    stage = Stage(spec, None, stages.pack_weight(weight, spec), None)
    if threshold is not None:
        stage = stage.with_threshold(threshold)
    if bias is not None:
        stage = stage.with_rows([bias])
    return chain.binary_chain(x, stage.tensors(), stage.spec.text(), dtype, planar)


binary_conv = define(
    "binary_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? threshold, Tensor? width, "
    "str spec, float gain, int dtype, bool rounds) -> (Tensor, Tensor, Tensor)",
    _forward,
    _forward,
    _forward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, _, _, width, ctx.text, ctx.gain, dtype, _ = inputs
    ctx.dtype, ctx.planar = FLOAT_DTYPES[dtype], layouts.is_planar(x)
    ctx.save_for_backward(weight, width, *output[1:])


def _convolution_backward(
    grad: Tensor, bits: Tensor, weight: Tensor, text: str, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the signs, with their channels innermost, and of the weight.

    One that is not asked for is empty. As an op, this keeps Inductor from choosing slow layouts.
    """
    [spec], dtype = stages.read_specs(text), grad.dtype
    working = stages.working_dtype(grad)
    grad, weight = layouts.laid_out(grad.to(working), False), weight.to(working)
    x = signs.to_signs(bits, spec.in_channels, working).permute(0, 3, 1, 2)
    x, padding = stages.padded_if_uneven(x, spec)
    window = (spec.stride, padding, spec.dilation, False, (0, 0), spec.groups)
    with stages.without_autocast(x):
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
            grad, x, weight, None, *window, (for_x, for_weight, False)
        )
    if for_x and spec.before != spec.after:
        grad_x = F.pad(grad_x, [-side for side in spec.padding])
    grad_x = grad_x.permute(0, 2, 3, 1) if for_x else grad.new_empty(0)
    grad_weight = grad_weight if for_weight else grad.new_empty(0)
    return grad_x.to(dtype).contiguous(), grad_weight.to(dtype).contiguous()


binary_conv_backward = define(
    "binary_conv_backward(Tensor grad, Tensor bits, Tensor weight, str spec, bool for_x, "
    "bool for_weight) -> (Tensor, Tensor)",
    *[_convolution_backward] * 3,
)


@once_differentiable
def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    weight, width, bits, window = ctx.saved_tensors
    [spec], dtype = stages.read_specs(ctx.text), ctx.dtype
    for_x, for_weight, for_bias, for_threshold = ctx.needs_input_grad[:4]
    filters = weight.reshape(1, spec.groups, -1, spec.fan_in).contiguous()
    weight_bits, weight_window = signs.pack_signs(filters, None, None, True)
    passed = signs.to_signs(weight_bits, spec.fan_in, dtype)
    if width is not None:  # cheaper here than on the input's gradient
        passed.view(spec.groups, -1, *weight.shape[1:]).div_(width.view(spec.groups, 1, -1, 1, 1))
    operands = grad.to(dtype), bits, passed.view_as(weight), ctx.text
    grad_x, grad_weight = binary_conv_backward(*operands, for_x or for_threshold, for_weight)
    gradients: list[Tensor | None] = [None] * 9
    if for_x or for_threshold:
        grad_x = signs.where_set(window, grad_x).permute(0, 3, 1, 2)
        gradients[0] = layouts.laid_out(grad_x, ctx.planar)
    if for_weight:
        grad_weight = signs.where_set(weight_window, grad_weight.reshape(filters.shape))
        grad_weight = grad_weight.to(weight.dtype).view_as(weight)
        gradients[1] = grad_weight if ctx.gain == 1 else grad_weight.mul_(ctx.gain)
    if for_bias:
        gradients[2] = grad.sum((0, 2, 3), dtype=torch.float32)
    if for_threshold:
        gradients[3] = -grad_x.sum((0, 2, 3), dtype=torch.float32)
    return tuple(gradients)


torch.library.register_autograd("slimtorch::binary_conv", _backward, setup_context=_save)


class _BinaryConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _backward(ctx, *grads)


def sign(x: Tensor) -> Tensor:
    return 1 - 2 * (x < 0).to(x.dtype)


def straight_through(weight: Tensor, gain: float) -> Tensor:
    """The signs of a weight, with the gradient that `binary_conv` gives it."""
    if not (weight.requires_grad and torch.is_grad_enabled()) or torch.onnx.is_in_onnx_export():
        return sign(weight)
    passed = torch.where(weight.abs() <= 1, weight, 0) * gain
    return sign(weight) + (passed - passed.detach())


def convolve_signs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    spec: Spec,
    dtype: torch.dtype,
    window: tuple[Tensor, Tensor] | None = None,
    gain: float = 1.0,
    rounds: bool = True,
) -> Tensor:
    """`binary_conv` on checked arguments. `window` is its threshold and width."""
    threshold, width = window or (None, None)
    if torch.onnx.is_in_onnx_export():
        x = x.float() if threshold is None else x.float() - stages.per_channel(threshold)
        sums = stages.convolve(sign(x), sign(weight.float()), None, spec)
        return stages.finish(sums, [] if bias is None else [bias]).to(dtype if rounds else x.dtype)
    code = FLOAT_DTYPES.index(dtype)
    if not (torch.is_grad_enabled() or is_traced()):
        return _run(x, weight, bias, threshold, spec, code * rounds, layouts.is_planar(x))
    inputs = (x, weight, bias, threshold, width, spec.text(), gain, code, rounds)
    return binary_conv(*inputs)[0] if is_traced() else _BinaryConv.apply(*inputs)


def pair(name: str, value: Sizes, least: int) -> Pair:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be an integer or a pair, got {value!r}")
    return check_integer(name, values[0], least), check_integer(name, values[-1], least)


def spec_of(
    weight: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Spec:
    """From a weight's shape and the other arguments of `F.conv2d`."""
    if len(weight) != 4 or 0 in weight:
        raise ValueError(f"weight must have 4 dimensions, none empty, got shape {tuple(weight)}")
    out_channels, in_channels, height, width = (int(size) for size in weight)
    if out_channels % check_integer("groups", groups, 1):
        raise ValueError(f"groups must divide weight's {out_channels} filters, got {groups}")
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    if isinstance(padding, str):
        is_same = check_choice("padding", padding, ("valid", "same"))
        if is_same and stride != (1, 1):
            raise ValueError(f"stride must be 1 with padding='same', got {stride}")
        rows, columns = is_same * dilation[0] * (height - 1), is_same * dilation[1] * (width - 1)
        before, after = (rows // 2, columns // 2), (rows - rows // 2, columns - columns // 2)
    else:
        before = after = pair("padding", padding, 0)
    spec = Spec(
        in_channels * groups, out_channels, groups, (height, width), stride, before, after, dilation
    )
    if max(spec.fan_in, *spec[:2]) > stages.MAX_FAN_IN:
        raise ValueError(
            f"weight must have at most 2**22 channels and values a filter, got {tuple(weight)}"
        )
    return spec


def batched(x: Tensor, allow_float64: bool = False) -> Tensor:
    check_float_tensor("input", x, allow_float64)
    if x.ndim not in (3, 4):
        raise ValueError(f"input must have 3 or 4 dimensions, got shape {tuple(x.shape)}")
    return x if x.ndim == 4 else x[None]


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec) -> None:
    check_float_tensor("weight", weight)
    if bias is not None:
        check_float_tensor("bias", bias)
        if bias.shape != (spec.out_channels,):
            raise ValueError(
                f"bias must have shape ({spec.out_channels},), got {tuple(bias.shape)}"
            )
    chain.check_input(x, spec, weight=weight, bias=bias)


def output_dtype(x: Tensor) -> torch.dtype:
    return stages.autocast_dtype(x) or x.dtype


def binary_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d` on the signs of `input` and `weight`, exactly. A sign is -1 below 0, or else +1.

    The result has the input's dtype, or autocast's. Gradients pass straight through each sign where
    its argument lies within [-1, 1]. Backward keeps two bits of each input.
    """
    x = batched(input)
    check_float_tensor("weight", weight)
    spec = spec_of(weight.shape, stride, padding, dilation, groups)
    check_operands(x, weight, bias, spec)
    out = convolve_signs(x, weight, bias, spec, output_dtype(x))
    return out if input.ndim == 4 else out[0]
