"""A float depthwise convolution and the pointwise one after it, as one op.

Its `Spec` is that of the convolution that the pair stands in for. docs/separable.md gives the
layout of its weights.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.ops import chain, stages
from slimtorch.ops.layouts import layout
from slimtorch.ops.library import FLOAT_DTYPES, define, is_traced
from slimtorch.ops.stages import Spec, read_specs

PANEL = 64  # output channels whose weights are stored together
_CPU_MULTIPLIES_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def _regrouped(weight: Tensor, outer: int) -> Tensor:
    """Rows that are ordered by (outer, rest), in the order (rest, outer)."""
    return weight.unflatten(0, (outer, -1)).transpose(0, 1).flatten(0, 1)


def pack_weights(depthwise: Tensor, pointwise: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """Copies of the weights of two `nn.Conv2d`, in their stored form."""
    taps = _regrouped(depthwise.flatten(1), spec.in_channels).t()
    parts = [pointwise]
    if spec.groups == 1:
        parts = list(_regrouped(pointwise.flatten(1).t(), spec.in_channels).split(PANEL, 1))
    return taps.clone(memory_format=torch.contiguous_format), torch.cat(
        [p.flatten() for p in parts]
    )


def _matrix(pointwise: Tensor, spec: Spec) -> Tensor:
    """(inner channels in torch's order, output channels), from the panels."""
    inner, rest = len(pointwise) // spec.out_channels, spec.out_channels % PANEL
    if spec.out_channels <= PANEL:
        matrix = pointwise.view(inner, -1)
    else:
        whole = len(pointwise) - inner * rest
        matrix = pointwise[:whole].view(-1, inner, PANEL).transpose(0, 1).flatten(1)
        matrix = torch.cat([matrix, pointwise[whole:].view(inner, rest)], 1) if rest else matrix
    return matrix if inner == spec.in_channels else _regrouped(matrix, inner // spec.in_channels)


def _check(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, bias: Tensor | None, spec: Spec
) -> None:
    if x.ndim != 4:
        raise RuntimeError(f"input must have 4 dimensions, got {x.ndim}")
    chain.check_input(x, spec, depthwise=depthwise, pointwise=pointwise, bias=bias)
    inner = max(depthwise.size(-1) // spec.in_channels, 1) * spec.in_channels
    for name, tensor, shape in (
        ("depthwise", depthwise, (spec.kernel[0] * spec.kernel[1], inner)),
        ("pointwise", pointwise, (inner // spec.groups * spec.out_channels,)),
        ("bias", bias, (spec.out_channels,)),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.dtype != x.dtype):
            raise RuntimeError(
                f"{name} must be {x.dtype} of shape {shape}, got {tensor.dtype} of shape "
                f"{tuple(tensor.shape)}"
            )


def _filtered(x: Tensor, depthwise: Tensor, spec: Spec) -> Tensor:
    """The depthwise convolution, with its channels in torch's order."""
    filters = depthwise.view(*spec.kernel, -1, spec.in_channels).permute(3, 2, 0, 1)
    if not (x.is_cpu and x.dtype == torch.float64):
        window = Spec(spec.in_channels, depthwise.size(1), spec.in_channels, *spec[3:8])
        return stages.convolve(x, filters.contiguous().view(-1, 1, *spec.kernel), None, window)
    # Here torch would convolve one channel at a time.
    windows = stages.unfolded(F.pad(x, spec.padding), spec, 2)[:, :, None]
    filters, sums = filters[:, :, None, None], None
    for i, j in itertools.product(*map(range, spec.kernel)):
        terms = windows[..., i, j], filters[..., i, j]
        sums = torch.mul(*terms) if sums is None else sums.addcmul_(*terms)
    assert sums is not None
    return sums.flatten(1, 2)


def _repays_transposing(x: Tensor) -> bool:
    """The weights, for a CPU's convolution, which adds its bias faster than a product does."""
    return x.is_cpu and not is_traced() and x.numel() >= max(2**19, 8 * x.size(1) ** 2)


def in_torch(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, bias: Tensor | None, spec: Spec, planar: bool
) -> Tensor:
    """x: (images, channels, height, width). Returns contiguous if `planar`, or channels_last."""
    _check(x, depthwise, pointwise, bias, spec)
    x = _filtered(x, depthwise, spec)
    if spec.groups > 1:
        mixing = Spec(x.size(1), spec.out_channels, spec.groups)
        x = stages.convolve(x, pointwise.view(spec.out_channels, -1, 1, 1), bias, mixing)
    elif planar or _repays_transposing(x):
        x = F.conv2d(x, _matrix(pointwise, spec).t().contiguous()[..., None, None], bias)
    else:
        x = F.linear(x.permute(0, 2, 3, 1), _matrix(pointwise, spec).t(), bias).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=layout(planar)).detach()


def reference(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, bias: Tensor | None, spec: str, planar: bool
) -> Tensor:
    return in_torch(x, depthwise, pointwise, bias, read_specs(spec)[0], planar)


def _new_output(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, bias: Tensor | None, spec: str, planar: bool
) -> Tensor:
    parsed = read_specs(spec)[0]
    _check(x, depthwise, pointwise, bias, parsed)
    shape = (x.size(0), parsed.out_channels, *parsed.output_size(x.shape[2:]))
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout(planar))


def with_triton(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, bias: Tensor | None, spec: str, planar: bool
) -> Tensor:
    from slimtorch.kernels.separable import launch

    parsed = read_specs(spec)[0]
    if parsed.groups > 1 or x.dtype not in FLOAT_DTYPES:
        return in_torch(x, depthwise, pointwise, bias, parsed, planar)
    out = _new_output(x, depthwise, pointwise, bias, spec, planar)
    if out.numel():
        launch(
            x.contiguous(memory_format=layout(planar)), depthwise.contiguous(),
            pointwise.contiguous(), None if bias is None else bias.contiguous(), out, planar,
            KERNEL=parsed.kernel, STRIDE=parsed.stride, BEFORE=parsed.before,
            DILATION=parsed.dilation, PANEL=PANEL,
        )  # fmt: skip
    return out


# On a CPU it takes float32 and one group. `run` takes all.
separable_conv = define(
    "separable_conv(Tensor x, Tensor depthwise, Tensor pointwise, Tensor? bias, str spec, "
    "bool planar) -> Tensor",
    reference,
    _new_output,
    with_triton,
)


def _torch_is_faster(x: Tensor, planar: bool) -> bool:
    """At bfloat16 on a CPU. For contiguous input it must first transpose the weights."""
    if not (_CPU_MULTIPLIES_BFLOAT16 and planar):
        return _CPU_MULTIPLIES_BFLOAT16
    return not torch.compiler.is_compiling() and x.size(1) >= 128 and x.numel() >= 512 * x.size(1)


def run(
    x: Tensor,
    depthwise: Tensor,
    pointwise: Tensor,
    bias: Tensor | None,
    spec: Spec,
    text: str,
    planar: bool,
) -> Tensor:
    """The op, or torch's convolutions where it has no kernel. `text` is `spec.text()`."""
    dtype = stages.autocast_dtype(x)
    if dtype is None or torch.float64 in (x.dtype, pointwise.dtype):
        dtype = x.dtype
        if dtype != pointwise.dtype:
            raise TypeError(f"input must be {pointwise.dtype}, as the weights are, got {dtype}")
    has_kernel = spec.groups == 1 and dtype != torch.float64
    if dtype == torch.bfloat16 and x.is_cpu and _torch_is_faster(x, planar):
        has_kernel = False
    working = torch.float32 if has_kernel and x.is_cpu else dtype
    if not x.dtype == pointwise.dtype == working:
        x, depthwise, pointwise = x.to(working), depthwise.to(working), pointwise.to(working)
        bias = None if bias is None else bias.to(working)
    if not has_kernel:
        return in_torch(x, depthwise, pointwise, bias, spec, planar)
    out = separable_conv(x, depthwise, pointwise, bias, text, planar)
    return out if working == dtype else out.to(dtype)
