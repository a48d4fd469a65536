"""Depthwise binary convolution, bit-sliced.

XOR finds the taps that disagree, 32 channels at once, and full adders count them into the bit
planes of each output's distance: its fan-in less its sum. A tap in the padding adds 1 to a
distance, so plane 0 tells whether their number is odd, and every second one counts as a
disagreement. Cuts compare the planes as they are. For floats, they become a byte for each channel.
"""

import triton
import triton.language as tl

from slimtorch.kernels.tiles import channels_from, is_real, per_channel, places, store_bits

MAX_TAPS = 127  # the taps are unrolled, and a distance fits a byte


@triton.jit
def majority(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return (a & b) | (c & (a ^ b))


@triton.jit
def added(planes: tl.tuple, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    """The planes after three more taps."""
    ones, twos = a ^ b ^ c, majority(a, b, c)
    carried = planes[1] & ones
    carry = majority(planes[2], twos, carried)
    result: tl.tuple = (planes[0], planes[1] ^ ones, planes[2] ^ twos ^ carried)
    for place in tl.static_range(3, 8):
        result = result + (planes[place] ^ carry,)  # noqa: RUF005
        carry = carry & planes[place]
    return result


@triton.jit
def locate(
    first: tl.tensor, pixel: tl.tensor, out_height: tl.tensor, out_width: tl.tensor
) -> tl.tuple:
    """The image, row and column of pixels `first + pixel`. Only `first` takes 64-bit divisions."""
    first_row = first // out_width
    image = first_row // out_height
    column = (first - first_row * out_width + pixel).to(tl.uint32)
    rows = column // out_width.to(tl.uint32)
    row = (first_row - image * out_height).to(tl.uint32) + rows
    images = row // out_height.to(tl.uint32)
    return (
        image + images,
        (row - images * out_height).to(tl.int32),
        (column - rows * out_width).to(tl.int32),
    )


@triton.jit
def is_within(place: tl.tensor, size: tl.tensor) -> tl.tensor:
    return place.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def count_taps(
    bits: tl.tensor, weight: tl.tensor, image: tl.tensor, top: tl.tensor, left: tl.tensor,
    exists: tl.tensor, word: tl.tensor, height: tl.tensor, width: tl.tensor, KERNEL: tl.constexpr,
    DILATION: tl.constexpr, ALL_WORDS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Eight planes of (pixels, words), for windows with corners (top, left)."""
    corner = (image * height + top) * width + left
    origin = bits + corner * ALL_WORDS + word
    zero = tl.zeros((top.shape[0], word.shape[1]), tl.int32)
    planes = (zero, zero, zero, zero, zero, zero, zero, zero)
    odd = tl.zeros(top.shape, tl.int32)
    for start in tl.static_range(0, KERNEL[0] * KERNEL[1], 3):
        taps: tl.tuple = ()
        for tap in tl.static_range(start, start + 3):
            counted = zero
            if tap < KERNEL[0] * KERNEL[1]:
                down, across = tap // KERNEL[1] * DILATION[0], tap % KERNEL[1] * DILATION[1]
                inside = exists & is_within(top + down, height) & is_within(left + across, width)
                seen = tl.load(origin + (down * width.to(tl.int64) + across) * ALL_WORDS, inside)
                counted = tl.where(inside, seen ^ tl.load(weight + tap * ALL_WORDS + word), odd)
                odd = tl.where(inside, odd, ~odd)
            taps = taps + (counted,)  # noqa: RUF005
        planes = added(planes, taps[0], taps[1], taps[2])
    return (zero | odd,) + planes[1:]  # noqa: RUF005


@triton.jit
def gathered(planes: tl.tuple, BIT: tl.constexpr, PLANES: tl.constexpr) -> tl.tensor:
    """Words whose four bytes are the distances of channels BIT, 8 + BIT, 16 + BIT and 24 + BIT."""
    total = planes[0] & 0x01010101
    for place in tl.static_range(1, PLANES):
        total |= (planes[place] >> BIT & 0x01010101) << place
    return total


@triton.jit
def sums(planes: tl.tuple, FAN_IN: tl.constexpr, PLANES: tl.constexpr) -> tl.tensor:
    """Planes of (pixels, words) to floats of (pixels, bytes, 8)."""
    pairs: tl.tuple = ()
    for bit in tl.static_range(4):
        pair = tl.join(gathered(planes, bit, PLANES), gathered(planes, bit + 4, PLANES))
        pairs = pairs + (pair,)  # noqa: RUF005
    PIXELS: tl.constexpr = planes[0].shape[0]
    WORDS: tl.constexpr = planes[0].shape[1]
    octets = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    distances = (
        octets.reshape(PIXELS, WORDS, 1, 8) >> 8 * tl.arange(0, 4)[None, None, :, None] & 0xFF
    )
    # In the mantissa of 2^23 a number needs no conversion.
    biased = (distances | 0x4B000000).to(tl.float32, bitcast=True)
    return (8388608.0 + FAN_IN - biased).reshape(PIXELS, 4 * WORDS, 8)


@triton.jit
def resampled(
    floats: tl.tensor, image: tl.tensor, top: tl.tensor, left: tl.tensor, exists: tl.tensor,
    channel: tl.tensor, height: tl.tensor, width: tl.tensor, STRIDE: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean over the cell of the stride with corner (top, left)."""
    CELL: tl.constexpr = STRIDE[0] * STRIDE[1]
    origin = floats + ((image * height + top) * width + left) * IN_CHANNELS + channel % IN_CHANNELS
    total = tl.zeros(origin.shape, tl.float32)
    for place in tl.range(CELL, loop_unroll_factor=4):
        down, across = place // STRIDE[1], place % STRIDE[1]
        inside = exists & is_within(top + down, height) & is_within(left + across, width)
        step = (down * width.to(tl.int64) + across) * IN_CHANNELS
        total += tl.load(origin + step, inside, 0).to(tl.float32)
    if CELL & (CELL - 1) == 0:
        total *= 1 / CELL
    else:
        total = tl.div_rn(total, 1.0 * CELL)
    return total.to(floats.dtype.element_ty)


@triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])
def depthwise_kernel(
    bits: tl.tensor, weight: tl.tensor, cuts: tl.tensor, shift: tl.tensor, scale: tl.tensor,
    slope: tl.tensor, threshold: tl.tensor, floats: tl.tensor, out: tl.tensor, out_bits: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor,
    out_width: tl.tensor, IN_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr, KERNEL: tl.constexpr,
    STRIDE: tl.constexpr, BEFORE: tl.constexpr, DILATION: tl.constexpr, PLANES: tl.constexpr,
    IDENTITY: tl.constexpr, ROUNDED: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """`bits` has a channel for each output. `out_bits` come from values ROUNDED to that dtype."""
    ALL_WORDS: tl.constexpr = (CHANNELS + 31) // 32
    first, count, first_word = places(pixels, CHANNELS, PIXELS, WORDS)
    pixel, word = tl.arange(0, PIXELS)[:, None], first_word + tl.arange(0, WORDS)[None, :]
    image, row, column = locate(first, pixel, out_height, out_width)
    top, left = row * STRIDE[0] - BEFORE[0], column * STRIDE[1] - BEFORE[1]
    planes = count_taps(
        bits, weight, image, top, left, pixel < count, word, height, width, KERNEL, DILATION,
        ALL_WORDS,
    )  # fmt: skip
    if cuts is not None:
        less = tl.zeros((PIXELS, WORDS), tl.int32)
        for place in tl.static_range(PLANES):
            less = majority(~planes[place], tl.load(cuts + place * ALL_WORDS + word), less)
        less ^= tl.load(cuts + PLANES * ALL_WORDS + word)
        tl.store(out_bits + first * ALL_WORDS + (pixel * ALL_WORDS + word), less, pixel < count)
    else:
        channel = channels_from(first_word, WORDS)
        offset = pixel[:, :, None] * CHANNELS + channel
        exists = (pixel[:, :, None] < count) & is_real(channel, CHANNELS)
        if IDENTITY:
            shortcut = tl.load(floats + first * CHANNELS + offset, exists)
        elif floats is not None:
            top = top[:, :, None] + DILATION[0] * (KERNEL[0] - 1) // 2
            left = left[:, :, None] + DILATION[1] * (KERNEL[1] - 1) // 2
            shortcut = resampled(
                floats, image[:, :, None], top, left, exists, channel, height, width, STRIDE,
                IN_CHANNELS,
            )  # fmt: skip
        values = sums(planes, KERNEL[0] * KERNEL[1], PLANES)
        if scale is not None:
            values *= per_channel(scale, channel, CHANNELS, 1.0)
        if shift is not None:
            values += per_channel(shift, channel, CHANNELS, 0.0)
        if floats is not None:
            values += shortcut.to(tl.float32)
        if slope is not None:
            values = tl.where(
                values < 0, values * per_channel(slope, channel, CHANNELS, 1.0), values
            )
        if out is not None:
            tl.store(out + first * CHANNELS + offset, values, exists)
        if out_bits is not None:
            centre = per_channel(threshold, channel, CHANNELS, 0.0)
            if ROUNDED == "torch.bfloat16":
                values = values.to(tl.bfloat16).to(tl.float32)
            elif ROUNDED == "torch.float16":
                values = values.to(tl.float16).to(tl.float32)
            store_bits(out_bits, values < centre, first, count, first_word, CHANNELS)
