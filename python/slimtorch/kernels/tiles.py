"""How the binary kernels share out their work.

A program takes a tile of pixels by words of 32 channels. Its floats have the shape (pixels, bytes,
8), so that a thread moves 16 bytes of a 16-bit row and packs their bits with no other's help.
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
    size, widest, warps = (256, 4, 8) if has_floats else (1024, 8, 4)
    width = min(words & -words, widest)
    return {"PIXELS": size // width, "WORDS": width, "num_warps": warps}


def launch(
    kernel: Any,
    pixels: int,
    channels: int,
    *tensors: Tensor | None,
    has_floats: bool = True,
    **arguments: Any,
) -> None:
    words = triton.cdiv(channels, 32)
    shape = tile(words, has_floats)
    if programs := triton.cdiv(pixels, shape["PIXELS"]) * (words // shape["WORDS"]):
        with torch.cuda.device_of(tensors[0]):
            kernel[(programs,)](*tensors, pixels, CHANNELS=channels, **shape, **arguments)


@triton.jit
def places(
    pixels: tl.tensor, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, WORDS: tl.constexpr
) -> tl.tuple:
    """This program's first pixel, its number of pixels, and its first word."""
    COLUMNS: tl.constexpr = (CHANNELS + 31) // 32 // WORDS
    first = (tl.program_id(0) // COLUMNS).to(tl.int64) * PIXELS
    count = tl.minimum(pixels - first, PIXELS).to(tl.int32)
    return first, count, tl.program_id(0) % COLUMNS * WORDS


@triton.jit
def channels_from(word: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return 32 * word + 8 * tl.arange(0, 4 * WORDS)[None, :, None] + tl.arange(0, 8)[None, None, :]


@triton.jit
def is_real(channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.full(channel.shape, True, tl.int1) if CHANNELS % 32 == 0 else channel < CHANNELS


@triton.jit
def per_channel(
    row: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, OTHERWISE: tl.constexpr
) -> tl.tensor:
    """A row of floats, which may be stored as int32."""
    if row is None:
        values = OTHERWISE
    else:
        values = tl.load(row + channel, is_real(channel, CHANNELS)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_bits(
    out: tl.tensor, bits: tl.tensor, first: tl.tensor, count: tl.tensor, word: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """bits: (pixels, bytes, 8)."""
    PITCH: tl.constexpr = (CHANNELS + 31) // 32 * 4
    bits = bits & is_real(channels_from(word, bits.shape[1] // 4), CHANNELS)
    packed = tl.sum(tl.where(bits, 1 << tl.arange(0, 8)[None, None, :], 0), 2)
    pixel, byte = tl.arange(0, bits.shape[0])[:, None], tl.arange(0, bits.shape[1])[None, :]
    origin = out.to(tl.pointer_type(tl.uint8)) + first * PITCH + 4 * word
    tl.store(origin + (pixel * PITCH + byte), packed.to(tl.uint8), pixel < count)
