"""Lossless packing of masks, at one bit a value, and of max pooling's indices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slimtorch.ops.bitstream import pack_fixed, unpack_fixed
from slimtorch.ops.library import define, writes_in_place

Ints = Sequence[int]


def passes(x: Tensor, low: float, high: float) -> Tensor:
    """False where x <= low or x >= high. A bound that is NaN is no bound."""
    return ~((x.float() <= low) | (x.float() >= high))


def pack_mask_reference(x: Tensor, low: float, high: float) -> Tensor:
    return pack_fixed(passes(x, low, high), 1)


def unpack_mask_reference(
    out: Tensor, mask: Tensor, levels: Tensor, gradient: Tensor | None
) -> None:
    """levels: (2), the values of a 0 bit and of a 1 bit. A gradient replaces the second."""
    bits = unpack_fixed(mask, 1, out.numel()).view(out.shape).bool()
    out.copy_(torch.where(bits, levels[1] if gradient is None else gradient, levels[0]))


def _width(window: Ints) -> int:
    return math.prod(window).bit_length()


def _corners(indices: Tensor, stride: Ints, padding: Ints) -> list[Tensor]:
    steps = [torch.arange(n, device=indices.device) for n in indices.shape[1:4]]
    return [(steps[d] * stride[d] - padding[d]).view(-1, *[1] * (3 - d)) for d in range(3)]


def pack_indices_reference(
    indices: Tensor, size: Ints, window: Ints, stride: Ints, padding: Ints
) -> Tensor:
    """indices: (outer, depth, height, width, inner), into planes of `size`.

    A field is 1 plus the index's place in its window. 0 stands for index 0 outside the window.
    """
    places = (indices // (size[1] * size[2]), indices // size[2] % size[1], indices % size[2])
    code, inside = torch.zeros_like(indices), torch.ones_like(indices, dtype=torch.bool)
    for place, corner, k in zip(places, _corners(indices, stride, padding), window, strict=True):
        code = code * k + place - corner
        inside &= (place >= corner) & (place < corner + k)
    return pack_fixed((code + 1) * inside, _width(window))


def unpack_indices_reference(
    out: Tensor, size: Ints, window: Ints, stride: Ints, padding: Ints, fields: Tensor
) -> None:
    code = unpack_fixed(fields, _width(window), out.numel()).view(out.shape) - 1
    places = (code // (window[1] * window[2]), code // window[2] % window[1], code % window[2])
    z, y, x = (p + c for p, c in zip(places, _corners(out, stride, padding), strict=True))
    out.copy_(((z * size[1] + y) * size[2] + x) * (code >= 0))


def _fake_fields(x: Tensor, width: int) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8 * width, dtype=torch.uint8)


_POOLING = "int[] size, int[] window, int[] stride, int[] padding"

pack_mask = define(
    "pack_mask(Tensor x, float low, float high) -> Tensor",
    pack_mask_reference,
    lambda x, low, high: _fake_fields(x, 1),
)
unpack_mask = define(
    "unpack_mask(Tensor(a!) out, Tensor mask, Tensor levels, Tensor? gradient) -> ()",
    unpack_mask_reference,
    writes_in_place,
)
pack_indices = define(
    f"pack_indices(Tensor indices, {_POOLING}) -> Tensor",
    pack_indices_reference,
    lambda indices, size, window, stride, padding: _fake_fields(indices, _width(window)),
)
unpack_indices = define(
    f"unpack_indices(Tensor(a!) out, {_POOLING}, Tensor fields) -> ()",
    unpack_indices_reference,
    writes_in_place,
)
