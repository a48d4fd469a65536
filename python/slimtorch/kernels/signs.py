"""Packs signs, and holds what all binary kernels share.

A program takes a tile of pixels by words. Its floats have the shape (pixels, bytes, 8), so that a
thread moves 16 bytes of a 16-bit row and packs their bits without asking its neighbours.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def tile(words: int, has_floats: bool = True) -> dict[str, int]:
    """Pixels by words, with no word that lies wholly outside the channels.

    With floats, a tile has fewer channels than threads. Triton then loads each channel's terms
    into the threads that need them, and does not pass the floats through shared memory.
    """
    width = min(words & -words, 4 if has_floats else 8)
    return {
        "PIXELS": (256 if has_floats else 1024) // width,
        "WORDS": width,
        "num_warps": 8 if has_floats else 4,
    }


def launch(kernel: Any, pixels: int, words: int, *tensors: Tensor | None, **arguments: Any) -> None:
    programs = triton.cdiv(pixels, arguments["PIXELS"]) * (words // arguments["WORDS"])
    with torch.cuda.device_of(tensors[0]):
        if programs:
            kernel[(programs,)](*tensors, pixels, **arguments)


@triton.jit
def places(pixels, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr):
    """This program's first pixel, its number of pixels, and its first word."""
    COLUMNS: tl.constexpr = (CHANNELS + 31) // 32 // WORDS
    first = (tl.program_id(0) // COLUMNS).to(tl.int64) * PIXELS
    return (
        first,
        tl.minimum(pixels - first, PIXELS).to(tl.int32),
        tl.program_id(0) % COLUMNS * WORDS,
    )


@triton.jit
def channels_from(word, WORDS: tl.constexpr):
    return 32 * word + 8 * tl.arange(0, 4 * WORDS)[None, :, None] + tl.arange(0, 8)[None, None, :]


@triton.jit
def is_real(channel, CHANNELS: tl.constexpr):
    if CHANNELS % 32 == 0:
        real = tl.full(channel.shape, True, tl.int1)
    else:
        real = channel < CHANNELS
    return real


@triton.jit
def per_channel(row, channel, CHANNELS: tl.constexpr, otherwise: tl.constexpr):
    if row is None:
        values = otherwise
    else:
        values = tl.load(row + channel, is_real(channel, CHANNELS)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_bits(out, bits, first, count, word, CHANNELS: tl.constexpr):
    """bits: (pixels, bytes, 8)."""
    PITCH: tl.constexpr = (CHANNELS + 31) // 32 * 4
    bits = bits & is_real(channels_from(word, bits.shape[1] // 4), CHANNELS)
    packed = tl.sum(tl.where(bits, 1 << tl.arange(0, 8)[None, None, :], 0), 2)
    pixel, byte = tl.arange(0, bits.shape[0])[:, None], tl.arange(0, bits.shape[1])[None, :]
    origin = out.to(tl.pointer_type(tl.uint8)) + first * PITCH + 4 * word
    tl.store(origin + (pixel * PITCH + byte), packed.to(tl.uint8), pixel < count)


@triton.jit(do_not_specialize=["pixels"])
def pack_kernel(
    x, threshold, width, signs, window, pixels,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    first, count, word = places(pixels, CHANNELS, PIXELS, WORDS)
    pixel, channel = tl.arange(0, PIXELS)[:, None, None], channels_from(word, WORDS)
    exists = (pixel < count) & is_real(channel, CHANNELS)
    values = tl.load(x + first * CHANNELS + (pixel * CHANNELS + channel), exists).to(tl.float32)
    centre = per_channel(threshold, channel, CHANNELS, 0.0)
    store_bits(signs, values < centre, first, count, word, CHANNELS)
    if window is not None:
        inside = tl.abs(values - centre) <= per_channel(width, channel, CHANNELS, 1.0)
        store_bits(window, inside, first, count, word, CHANNELS)


def pack(
    x: Tensor, threshold: Tensor | None, width: Tensor | None, signs: Tensor, window: Tensor | None
) -> None:
    words, tensors = signs.size(3), (x, threshold, width, signs, window)
    launch(pack_kernel, x.shape[:3].numel(), words, *tensors, CHANNELS=x.size(3), **tile(words))


@triton.jit(do_not_specialize=["pixels"])
def repeat_kernel(
    bits, out, pixels,
    IN_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    first, count, word = places(pixels, CHANNELS, PIXELS, WORDS)
    pixel = tl.arange(0, PIXELS)[:, None, None]
    source = channels_from(word, WORDS) // (CHANNELS // IN_CHANNELS)
    # The sources of a byte lie in one word.
    origin = (
        bits
        + (first + pixel) * ((IN_CHANNELS + 31) // 32)
        + tl.min(source, 2, keep_dims=True) // 32
    )
    store_bits(
        out, tl.load(origin, pixel < count) >> source % 32 & 1 != 0, first, count, word, CHANNELS
    )


def repeat(bits: Tensor, in_channels: int, channels: int) -> Tensor:
    """Repeats each channel's bit, for a depthwise convolution with a multiplier."""
    words = triton.cdiv(channels, 32)
    out = bits.new_empty(*bits.shape[:3], words)
    launch(
        repeat_kernel, bits.shape[:3].numel(), words, bits, out,
        IN_CHANNELS=in_channels, CHANNELS=channels, **tile(words),
    )  # fmt: skip
    return out
