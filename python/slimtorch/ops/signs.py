"""Signs as bits: 32 channels to an int32 word, the first in its lowest bit. A set bit is -1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.ops.fields import unpack_mask
from slimtorch.ops.library import define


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


def channels_innermost(x: Tensor) -> Tensor:
    """(images, channels, height, width) as a contiguous (images, height, width, channels)."""
    return x.permute(0, 2, 3, 1).contiguous()


def _unpack(words: Tensor, channels: int, levels: Tensor, passed: Tensor | None = None) -> Tensor:
    out = levels.new_empty(*words.shape[:-1], 32 * words.size(-1))
    unpack_mask(out, words.reshape(-1).view(torch.uint8), levels, passed)
    return out[..., :channels]


def unpack_signs(words: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """(..., words) to (..., channels) of +1 and -1."""
    return _unpack(words, channels, torch.arange(1, -2, -2, dtype=dtype, device=words.device))


def where_set(words: Tensor, x: Tensor) -> Tensor:
    """x, of shape (..., channels), where its bit is set, and 0 elsewhere."""
    channels = x.size(-1)
    padded = F.pad(x, (0, -channels % 32)) if channels % 32 else x
    return _unpack(words, channels, x.new_zeros(2), padded.contiguous())
