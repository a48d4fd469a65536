"""The fixed-rate codec in plain PyTorch: the specification that the kernels match bit for bit.

docs/format.md describes it. Tensors here have a row for each group, padded to whole tiles.
"""

import math
from typing import Any

import torch
from torch import Tensor

from slimtorch.ops import gates
from slimtorch.ops.codec_reference import group_hashes, mix
from slimtorch.ops.derivation import Derivation

MAX_RATE, MAX_SHORT_RATE = 32, 9
STEPS = (1.596, 1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)  # by width
_OFFSET, _OFFSET_BITS = 0.25, 0x3E800000


def head_units(rate: int) -> int:
    return 2 if rate > MAX_SHORT_RATE else 1


def widths(rate: int) -> list[int]:
    """The bits of a code in each quarter of the coefficients."""
    return [(rate + 3 - quarter) // 4 for quarter in range(4)]


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32).long() & 0xFFFFFFFF


def _float(bits: Tensor) -> Tensor:
    return bits.to(torch.int32).view(torch.float32)


def _total(x: Tensor, block: int) -> Tensor:
    """Each row's sum: in order within each block, and then of the blocks in order."""
    zero = x.new_zeros(1)
    return sum((sum(part.split(1, 1), zero) for part in x.split(block, 1)), zero)


def _hadamard(x: Tensor, spans: tuple[int, ...]) -> Tensor:
    for span in spans:
        a, b = x.unflatten(1, (-1, 2, span)).unbind(2)
        x = torch.stack([a + b, a - b], 2).flatten(1)
    return x


def _transposed(x: Tensor) -> Tensor:
    return x.unflatten(1, (8, 8)).mT.flatten(1)


class _Groups:
    """What the encoder and the decoder both know of the groups."""

    def __init__(
        self,
        x: Tensor,
        rate: int,
        seed: int,
        counter: Tensor | None,
        sides: Tensor | None,
        pivot: Tensor | None,
    ) -> None:
        self.values, self.live = gates.to_groups(x)
        golden = 0x9E3779B97F4A7C15 - 2**64
        start = group_hashes(
            len(self.live), seed if counter is None else counter * golden + seed, x.device
        )
        place = torch.arange(64, device=x.device)
        self.signs = 1.0 - 2 * (torch.where(place < 32, start, mix(start + 1)) >> place % 32 & 1)
        self.random = mix(start + 2)
        self.pivot, self.mirror = x.new_zeros(1, dtype=torch.float32), torch.ones_like(self.signs)
        if sides is not None and pivot is not None:
            self.pivot = pivot[torch.arange(len(self.live), device=x.device) % len(pivot), None]
            self.mirror = 2.0 * gates.from_words(sides) - 1
        elif sides is not None:
            self.live &= gates.from_words(sides)

        self.width = torch.tensor(widths(rate), device=x.device).repeat_interleave(16)
        self.step = torch.tensor(STEPS, dtype=torch.float32, device=x.device)[self.width]
        self.top = ((1 << self.width) - 1).float()
        self.used = torch.arange(8, device=x.device) < self.width[:, None]  # bits of each code
        self.head_bits, self.kept = 16 * head_units(rate), 2.0 * min(rate, 4)
        self.mean_shift, self.scale_bits = (21, 5) if self.head_bits == 16 else (16, 16)
        self.scale_shift = 26 - self.scale_bits

    def level(self, codes: Tensor) -> Tensor:
        return (codes - self.top * 0.5) * self.step

    def rounded_mean(self, values: Tensor) -> Tensor:
        total, peak = _total(values, 8), values.abs().amax(1, keepdim=True)
        mean = total / self.live.sum(1, keepdim=True).clamp(min=1)
        size = mean.abs().maximum(peak / 16)
        rounded = _bits(size) + (1 << self.mean_shift - 1) >> self.mean_shift << self.mean_shift
        mean = _float(rounded).copysign(mean).where(size >= 2**-120, 0)
        return mean.where(total.abs() + peak < 2.0**126, math.nan)


def encode(
    x: Tensor,
    rate: int,
    seed: int,
    counter: Tensor | None,
    sides: Tensor | None,
    pivot: Tensor | None,
    rectified: bool,
) -> tuple[Tensor, Tensor]:
    gate = gates.pack_reference(x, 0, math.nan) if rectified else gates.empty(x, 0)
    g = _Groups(x, rate, seed, counter, gate if rectified else sides, pivot)
    values = ((g.values.float() - g.pivot) * g.mirror).where(g.live, 0)
    mean = g.rounded_mean(values)
    distances = ((values - mean) * (1 / mean.abs())).where(g.live & (mean.abs() > 0), 0)
    energy = _total(distances * distances, 8)
    h = _transposed(_hadamard(distances * g.signs, (1, 2, 4, 8, 16, 32)))

    gain = (1 / energy.sqrt()).where(energy > 0, 0) / g.step
    codes = (h * gain + (g.top + 1) * 0.5).clamp(min=0).minimum(g.top).long()
    dot = _total(h * g.level(codes), 16)
    scale = (energy / dot).where(dot > 0, 0) * g.kept
    scale = _bits(scale + _OFFSET) - _OFFSET_BITS + (g.random >> 32 - g.scale_shift)
    head = _bits(mean) >> g.mean_shift << g.scale_bits
    head |= (scale >> g.scale_shift).clamp(max=(1 << g.scale_bits) - 1)

    places = torch.arange(g.head_bits, device=x.device)
    bits = [head >> places & 1, (codes[..., None] >> places[:8] & 1)[:, g.used]]
    return gates.to_words(torch.cat(bits, 1), torch.int16), gate


def decode(
    out: Tensor,
    rate: int,
    seed: int,
    counter: Tensor | None,
    sides: Tensor | None,
    pivot: Tensor | None,
    data: Tensor,
    *derivation: Any,
) -> None:
    g = _Groups(out, rate, seed, counter, sides, pivot)
    bits, places = gates.from_words(data).long(), torch.arange(g.head_bits, device=out.device)
    head = (bits[:, : g.head_bits] << places).sum(1, keepdim=True)
    planes = bits.new_zeros(len(bits), 64, 8)
    planes[:, g.used] = bits[:, g.head_bits :]
    levels = _transposed(g.level((planes << places[:8]).sum(2)))

    mean = _float(head >> g.scale_bits << g.mean_shift)
    scale = _float(((head & (1 << g.scale_bits) - 1) << g.scale_shift) + _OFFSET_BITS) - _OFFSET
    scale = scale / scale.new_tensor(g.kept) * mean.abs()
    values = _hadamard(levels, (8, 16, 32, 1, 2, 4)) * g.signs * scale + mean
    values = (values * g.mirror + g.pivot).where(g.live, 0)
    if out.dtype == torch.float16:
        values = values.clamp(-65504, 65504)
    out.copy_(Derivation(*derivation).apply(gates.from_groups(values, out)))
