"""A float depthwise convolution and the pointwise one after it.

A program takes a tile of pixels by up to 256 output channels, so that it seldom repeats another's
depthwise sums. For a few inner channels at a time it adds up the taps in float32 registers, and
multiplies the result into its tile with `tl.dot`. Neighbouring windows share their loads through
the L1 cache. For contiguous tensors each tile is transposed, so that threads run along memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimtorch.kernels.depthwise import is_within, locate


def tile(in_channels: int, out_channels: int, value_bytes: int, planar: bool) -> dict[str, int]:
    """Pixels by output channels, and the input channels of one step."""
    columns = min(max(triton.next_power_of_2(out_channels), 16), 256)
    has_wide_loads = in_channels % 8 == 0 and not planar
    warps = 8 if columns > 128 else 4
    deepest = 16 * warps // value_bytes if has_wide_loads else 16  # 32 bytes a thread and tap
    depth = min(max(triton.next_power_of_2(in_channels), 16), deepest)
    return {"PIXELS": 64, "COLUMNS": columns, "DEPTH": depth, "num_warps": warps, "num_stages": 1}


def launch(
    x: Tensor,
    depthwise: Tensor,
    pointwise: Tensor,
    bias: Tensor | None,
    out: Tensor,
    planar: bool,
    **constants: Any,
) -> None:
    (images, channels, height, width), (_, out_channels, *size) = x.shape, out.shape
    shape, pixels = (
        tile(channels, out_channels, x.element_size(), planar),
        images * size[0] * size[1],
    )
    programs = triton.cdiv(pixels, shape["PIXELS"]) * triton.cdiv(out_channels, shape["COLUMNS"])
    convolutions: Any = torch.backends.cudnn
    is_exact = x.dtype == torch.float32 and (
        torch.version.hip or convolutions.conv.fp32_precision != "tf32"
    )
    with torch.cuda.device_of(x):
        separable_kernel[(programs,)](
            x, depthwise, pointwise, bias, out, pixels, height, width, *size, CHANNELS=channels,
            INNER=depthwise.size(1), OUT_CHANNELS=out_channels, PLANAR=planar,
            PRECISION="ieee" if is_exact else None, **shape, **constants,
        )  # fmt: skip


@triton.jit
def is_below(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.full(index.shape, True, tl.int1) if SIZE % STEP == 0 else index < SIZE


@triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])
def separable_kernel(
    x: tl.tensor, depthwise: tl.tensor, pointwise: tl.tensor, bias: tl.tensor, out: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor,
    out_width: tl.tensor, CHANNELS: tl.constexpr, INNER: tl.constexpr, OUT_CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, BEFORE: tl.constexpr, DILATION: tl.constexpr,
    PANEL: tl.constexpr, PLANAR: tl.constexpr, PRECISION: tl.constexpr, PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # `expand_dims` along ROW gives a tile's pixels, and along COLUMN its channels.
    ROW: tl.constexpr = 0 if PLANAR else 1
    COLUMN: tl.constexpr = 1 - ROW
    ACROSS: tl.constexpr = (OUT_CHANNELS + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH
    # The taps whose loads are in flight together: a small window of wide loads, or else one row.
    IS_SMALL: tl.constexpr = KERNEL[0] * KERNEL[1] <= 9 and CHANNELS % 8 == 0 and not PLANAR
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] if IS_SMALL else KERNEL[1]
    first = (tl.program_id(0) // ACROSS).to(tl.int64) * PIXELS
    pixel = tl.expand_dims(tl.arange(0, PIXELS), ROW)
    exists = pixel < tl.minimum(pixels - first, PIXELS).to(tl.int32)
    image, row, column = locate(first, pixel, out_height, out_width)
    top, left = row * STRIDE[0] - BEFORE[0], column * STRIDE[1] - BEFORE[1]
    plane, corner = height.to(tl.int64) * width, top.to(tl.int64) * width + left
    PITCH: tl.constexpr = 1 if PLANAR else CHANNELS
    origin = x + image * plane * CHANNELS + corner * PITCH

    target = tl.expand_dims(tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS), COLUMN)
    is_target = is_below(target, OUT_CHANNELS, COLUMNS)
    panel = target // PANEL * PANEL
    weights = pointwise + panel.to(tl.int64) * INNER + target % PANEL
    panel_width = PANEL if OUT_CHANNELS % PANEL == 0 else tl.minimum(OUT_CHANNELS - panel, PANEL)

    sums = tl.zeros((COLUMNS, PIXELS) if PLANAR else (PIXELS, COLUMNS), tl.float32)
    for step in range(INNER // CHANNELS * STEPS):
        copy, channels = step // STEPS * CHANNELS, step % STEPS * DEPTH + tl.arange(0, DEPTH)
        channel = tl.expand_dims(channels, COLUMN)
        is_real = is_below(channel, CHANNELS, DEPTH)
        source = origin + (channel * plane if PLANAR else channel)
        inner = tl.zeros(source.shape, tl.float32)
        place = tl.expand_dims(channels, ROW)
        mask = is_below(place, CHANNELS, DEPTH) & is_target
        mixing = tl.load(weights + (copy + place) * panel_width, mask, 0.0)
        # Triton unwraps a `for` of one turn, and then passes each tap through shared memory.
        start = 0
        while start < KERNEL[0] * KERNEL[1]:
            for offset in tl.static_range(TAPS):
                down = (start // KERNEL[1] + offset // KERNEL[1]) * DILATION[0]
                across = offset % KERNEL[1] * DILATION[1]
                inside = exists & is_within(top + down, height) & is_within(left + across, width)
                moved = (down * width.to(tl.int64) + across) * PITCH
                seen = tl.load(source + moved, inside & is_real, 0.0)
                tap = tl.load(depthwise + (start + offset) * INNER + copy + channel, is_real, 0.0)
                inner += seen.to(tl.float32) * tap.to(tl.float32)
            start += TAPS
        if PLANAR:
            sums = tl.dot(mixing, inner.to(mixing.dtype), sums, input_precision=PRECISION)
        else:
            sums = tl.dot(inner.to(mixing.dtype), mixing, sums, input_precision=PRECISION)

    if bias is not None:
        sums += tl.load(bias + target, is_target).to(tl.float32)
    if PLANAR:
        out_plane = out_height.to(tl.int64) * out_width
        out += first + pixel + (image * (OUT_CHANNELS - 1) + target) * out_plane
    else:
        out += first * OUT_CHANNELS + (pixel * OUT_CHANNELS + target)
    tl.store(out, sums.to(out.dtype.element_ty), exists & is_target)
