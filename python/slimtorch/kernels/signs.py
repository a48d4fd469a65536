"""Packs signs into bits, and repeats those for a depthwise convolution with a multiplier."""

import triton
import triton.language as tl

from slimtorch.kernels.tiles import channels_from, is_real, per_channel, places, store_bits


@triton.jit(do_not_specialize=["pixels"])
def pack_kernel(
    x: tl.tensor, threshold: tl.tensor, width: tl.tensor, signs: tl.tensor, window: tl.tensor,
    pixels: tl.tensor, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    first, count, word = places(pixels, CHANNELS, PIXELS, WORDS)
    pixel, channel = tl.arange(0, PIXELS)[:, None, None], channels_from(word, WORDS)
    exists = (pixel < count) & is_real(channel, CHANNELS)
    values = tl.load(x + first * CHANNELS + (pixel * CHANNELS + channel), exists).to(tl.float32)
    centre = per_channel(threshold, channel, CHANNELS, 0.0)
    store_bits(signs, values < centre, first, count, word, CHANNELS)
    if window is not None:
        inside = tl.abs(values - centre) <= per_channel(width, channel, CHANNELS, 1.0)
        store_bits(window, inside, first, count, word, CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def repeat_kernel(
    bits: tl.tensor, out: tl.tensor, pixels: tl.tensor, IN_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    first, count, word = places(pixels, CHANNELS, PIXELS, WORDS)
    pixel = tl.arange(0, PIXELS)[:, None, None]
    source = channels_from(word, WORDS) // (CHANNELS // IN_CHANNELS)
    # The sources of a byte lie in one word.
    offset = (first + pixel) * ((IN_CHANNELS + 31) // 32) + tl.min(source, 2, keep_dims=True) // 32
    is_set = (tl.load(bits + offset, pixel < count) >> (source % 32) & 1) != 0
    store_bits(out, is_set, first, count, word, CHANNELS)
