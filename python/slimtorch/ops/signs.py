"""Signs as bits: 32 channels to an int32 word, the first in its lowest bit. A set bit is -1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.ops.fields import unpack_mask
from slimtorch.ops.library import FLOAT_DTYPES, define


def words_of(channels: int) -> int:
    return (channels + 31) // 32


def to_words(bits: Tensor) -> Tensor:
    """(..., channels) bools to (..., words)."""
    padded = F.pad(bits.int(), (0, -bits.size(-1) % 32)).unflatten(-1, (-1, 32))
    places = torch.arange(32, dtype=torch.int32, device=bits.device)
    return (padded << places).sum(-1, dtype=torch.int32).contiguous()


def to_bits(words: Tensor, channels: int) -> Tensor:
    places = torch.arange(32, dtype=torch.int32, device=words.device)
    return (words[..., None] >> places & 1).flatten(-2)[..., :channels].bool()


def reference(
    x: Tensor, threshold: Tensor | None, width: Tensor | None, with_window: bool
) -> tuple[Tensor, Tensor]:
    """x: (images, height, width, channels). threshold, width: (channels), by default 0 and 1.

    Returns the bits of x < threshold, and those of |x - threshold| <= width or none.
    """
    x, centre = x.float(), 0.0 if threshold is None else threshold
    inside = ((x if with_window else x[:0]) - centre).abs() <= (1.0 if width is None else width)
    return to_words(x < centre), to_words(inside)


def _new_bits(
    x: Tensor, threshold: Tensor | None, width: Tensor | None, with_window: bool
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[1:3], words_of(x.size(3)))
    signs = x.new_empty(x.size(0), *shape, dtype=torch.int32)
    return signs, signs.new_empty(x.size(0) if with_window else 0, *shape)


def with_triton(
    x: Tensor, threshold: Tensor | None, width: Tensor | None, with_window: bool
) -> tuple[Tensor, Tensor]:
    from slimtorch.kernels.signs import pack_kernel
    from slimtorch.kernels.tiles import launch

    signs, window = _new_bits(x, threshold, width, with_window)
    tensors = (x.contiguous(), threshold, width, signs, window if with_window else None)
    launch(pack_kernel, x.shape[:3].numel(), x.size(3), *tensors)
    return signs, window


pack_signs = define(
    "pack_signs(Tensor x, Tensor? threshold, Tensor? width, bool with_window) -> (Tensor, Tensor)",
    reference,
    _new_bits,
    with_triton,
)


def _unpack(bits: Tensor, channels: int, passed: Tensor | None, dtype: int) -> Tensor:
    """bits: (images, height, width, words). Returns (images, height, width, channels) floats.

    They are -1 where a bit is set and +1 elsewhere, or else those of `passed` and 0. `dtype` is a
    place in FLOAT_DTYPES.
    """
    levels = torch.arange(1, -2, -2, dtype=FLOAT_DTYPES[dtype], device=bits.device)
    if passed is not None:
        levels.zero_()
        passed = F.pad(passed, (0, -channels % 32)) if channels % 32 else passed
    out = levels.new_empty(*bits.shape[:-1], 32 * bits.size(-1))
    unpack_mask(out, bits.reshape(-1).view(torch.uint8), levels, passed)
    return out[..., :channels].contiguous()


def _new_values(bits: Tensor, channels: int, passed: Tensor | None, dtype: int) -> Tensor:
    return bits.new_empty(*bits.shape[:-1], channels, dtype=FLOAT_DTYPES[dtype])


unpack_signs = define(
    "unpack_signs(Tensor bits, int channels, Tensor? passed, int dtype) -> Tensor",
    _unpack,
    _new_values,
    _unpack,
)


def to_signs(bits: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    return unpack_signs(bits, channels, None, FLOAT_DTYPES.index(dtype))


def where_set(bits: Tensor, x: Tensor) -> Tensor:
    """x where its bit is set, and 0 elsewhere."""
    return unpack_signs(bits, x.size(3), x.contiguous(), FLOAT_DTYPES.index(x.dtype))


def _pack_weight(weight: Tensor, is_depthwise: bool) -> Tensor:
    """(taps, words of filters) if depthwise, or else (words of a filter, filters)."""
    rows = weight.permute(0, 2, 3, 1).flatten(1)
    rows = rows.t() if is_depthwise else rows
    words: Tensor = pack_signs(rows.contiguous()[None, None], None, None, False)[0][0, 0]
    return (words if is_depthwise else words.t()).clone(memory_format=torch.contiguous_format)


pack_weight = define("pack_weight(Tensor weight, bool is_depthwise) -> Tensor", *[_pack_weight] * 3)
