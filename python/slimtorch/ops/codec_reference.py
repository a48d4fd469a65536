"""The codec in plain PyTorch: the specification that the kernels match bit for bit.

docs/format.md describes the format. Tensors here have a row for each group, padded to whole tiles.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimtorch.ops.bitstream import read_fields, write_fields
from slimtorch.ops.derivation import Derivation
from slimtorch.ops.grouping import TILE_GROUPS, Grouping, tiled_members
from slimtorch.ops.method import FULL, GRADED, PARTIAL, RAW, Method

Ints = Sequence[int]

HEAD_BITS, LONG, EXACT, MASKED = 16, 6, 7, 8
BASE_UNIT, STEP_UNIT, PADDING = 0.25, 255 / 2048, 1 + 2**-18
# Rounding to a dtype: its relative error, its absolute error, and the largest value coded.
ROUNDING = {
    torch.float32: (2**-23, 0.0, 2.0**120),
    torch.bfloat16: (2**-8 + 2**-22, 0.0, 2.0**120),
    torch.float16: (2**-11 + 2**-22, 2**-25, 65504.0),
}


class _Stats(NamedTuple):
    low: Tensor
    high: Tensor
    mean: Tensor
    finite: Tensor

    @classmethod
    def of(cls, values: Tensor, live: Tensor) -> "_Stats":
        total = sum(values.where(live, 0).split(1, dim=1), values.new_zeros(1))  # in order
        count = live.sum(1, keepdim=True)
        low = values.where(live, math.inf).amin(1, keepdim=True).where(count > 0, 0) + 0
        high = values.where(live, -math.inf).amax(1, keepdim=True).where(count > 0, 0) + 0
        return cls(low, high, (total / count.clamp(min=1)).clamp(low, high) + 0, total.isfinite())

    def representative(self, method: Method, dtype: torch.dtype) -> Tensor:
        return (self.mean, self.high, self.low)[method.representative].to(dtype).float()

    def within(self, value: Tensor, bound: Tensor) -> Tensor:
        return (self.low == self.high) | ((self.high - value).maximum(value - self.low) < bound)


class _Groups:
    """What the encoder and the decoder both know of the groups."""

    def __init__(
        self, x: Tensor, window: Ints, thresholds: Tensor, stride: int, method: Ints, seed: int
    ) -> None:
        self.offsets = offsets = tiled_members(Grouping(tuple(x.shape), tuple(window)), x.device)
        self.valid = self.offsets >= 0
        self.count = self.valid.sum(1, keepdim=True)
        channel = self.offsets[:, :1].clamp(min=0) // max(stride, 1) % thresholds.size(1)
        self.threshold, self.partial_threshold = thresholds[:, channel]
        self.method = Method(*method)
        self.dtype, self.bits = x.dtype, 8 * x.element_size()
        self.int_dtype = torch.int32 if self.bits == 32 else torch.int16
        self.place = torch.arange(offsets.size(1), device=x.device)
        self.place_bits = (offsets.size(1) - 1).bit_length()
        start = group_hashes(len(self.offsets), seed, x.device)
        self.dither = ((start + self.place * 5184445) & 0x7FFFFF) * 2**-23 + 1

    def to_bits(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).view(self.int_dtype).long() & ((1 << self.bits) - 1)

    def from_bits(self, bits: Tensor) -> Tensor:
        return bits.to(self.int_dtype).view(self.dtype)

    def grid(self, form: Tensor, head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The base and step of a short head, and the bits in each code of any group."""
        base = ((head >> 4 & 255) - 128) * (self.threshold * BASE_UNIT)
        step = ((head >> 12) + 1) * (self.threshold * STEP_UNIT)
        width = (torch.where(head & 7 == LONG, head >> 4 & 15, head & 7) + 1) * (form == GRADED)
        return base, step, width.masked_fill((form == RAW) | (head & 7 == EXACT), self.bits)

    def preamble_bits(self, form: Tensor, head: Tensor) -> Tensor:
        """The lengths of: representative, max, its place, min, its place, base, step."""
        shared, is_long = (form == FULL) | (form == PARTIAL), head & 7 == LONG
        lengths = [shared * self.bits]
        for kept in (self.method.keeps_max, self.method.keeps_min):
            lengths += [(form == PARTIAL) * kept * n for n in (self.bits, self.place_bits)]
        return torch.cat([*lengths, is_long * 32, is_long * 32], dim=1)


def mix(h: Tensor) -> Tensor:
    h = h & 0xFFFFFFFF
    for _ in range(2):
        h = (h ^ h >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return h ^ h >> 16


def group_hashes(groups: int, seed: int | Tensor, device: torch.device) -> Tensor:
    return mix(mix(torch.arange(groups, device=device) ^ seed) + (seed >> 32))[:, None]


def _width_for(steps: Tensor) -> Tensor:
    return (steps.ceil().clamp(min=1).view(torch.int32).long() >> 23) - 126


def _top_code(width: Tensor) -> Tensor:
    return ((1 << (width & 31)) - 1).float()


def _fit_grid(stats: _Stats, t: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a grid keeps the group within `t`, its head, and its step if the head is long."""
    roundoff, underflow, largest = ROUNDING[dtype]
    low, high = stats.low, stats.high
    reach = (-low).maximum(high) + t
    allowed = (t - (reach * roundoff + underflow)).maximum(t * 0.499)
    widest = (allowed - ((high - low) + t * 4) * 2**-20) * 2
    usable = (t >= 2**-100) & (reach <= largest) & (widest >= t * 0.5) & stats.finite

    base_unit, step_unit = t * BASE_UNIT, t * STEP_UNIT
    base = (low / base_unit).floor()
    base = base - (base * base_unit > low).float()
    span = (high - base * base_unit) * PADDING
    most_units = (widest / step_unit).floor().clamp(max=16)
    steps = span / (most_units * step_unit)
    width = _width_for(steps)
    units = (span / (_top_code(width) * step_unit)).ceil().clamp(min=1).minimum(most_units)
    short = (base >= -128) & (base <= 127) & (steps <= 63)
    short_head = width - 1 | (base + 128).long() << 4 | (units - 1).long() << 12

    span = (high - low) * PADDING
    steps = span / widest
    width = _width_for(steps)
    step = (span / _top_code(width)).maximum(widest * 2**-10)
    head = torch.where(short, short_head, LONG | width - 1 << 4)
    return usable & (short | (steps <= 65535)), head, step


def _choose_forms(g: _Groups, values: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's form, its head, and the fields of its preamble."""
    method, t = g.method, g.threshold
    stats = _Stats.of(values, live)
    present = live.sum(1, keepdim=True)
    has_zeros = present != g.count
    low, high, mean, _ = stats
    difference = (high - low, high - low, high - mean, mean - low)[method.difference]

    quantised, head, step = _fit_grid(stats, t, g.dtype)
    coded = (head & 7 == LONG) * 64 + present * g.grid(torch.full_like(head, GRADED), head)[2]
    quantised &= coded < present * g.bits
    head = head.where(quantised, EXACT) | has_zeros * MASKED
    graded_bits = HEAD_BITS + has_zeros * g.count + coded.where(quantised, present * g.bits)
    form = torch.where((graded_bits < g.count * g.bits) & bool(method.graded), GRADED, RAW)

    shared = stats.representative(method, g.dtype)
    full = stats.finite & (difference < t) if method.difference else stats.finite
    if method.graded:
        full = full & stats.within(shared, t) & ~has_zeros & (shared != 0) | (present == 0)

    is_max = g.valid & (values == high) & bool(method.keeps_max)
    is_max &= is_max.cumsum(1) == 1
    is_min = g.valid & (values == low) & ~is_max & bool(method.keeps_min)
    is_min &= is_min.cumsum(1) == 1
    others = _Stats.of(values, g.valid & ~is_max & ~is_min)
    rest = others.representative(method, g.dtype)
    kept = method.keeps_max + method.keeps_min
    partial = stats.finite & (g.count > kept) & (difference < g.partial_threshold) & (kept > 0)
    if method.graded:
        smaller = graded_bits.minimum(g.count * g.bits) > g.bits + kept * (g.bits + g.place_bits)
        nonzero = ~has_zeros & (rest != 0) & (low != 0) & (high != 0)
        partial &= others.within(rest, t) & smaller & nonzero

    form = form.masked_fill(partial, PARTIAL).masked_fill(full, FULL).masked_fill(g.count == 0, RAW)
    preamble = [g.to_bits(shared.where(full, rest))]
    for extreme, found in ((high, is_max), (low, is_min)):
        preamble += [g.to_bits(extreme), (found * g.place).sum(1, keepdim=True)]
    preamble += [v.view(torch.int32).long() & 0xFFFFFFFF for v in (low, step)]
    return form, head * (form == GRADED), torch.cat(preamble, dim=1)


def _by_tile(fields: Tensor) -> Tensor:
    return fields.unflatten(0, (-1, TILE_GROUPS)).flatten(1)


def encode(
    x: Tensor, window: Ints, thresholds: Tensor, channel_stride: int, method: Ints, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the table (tiles, 2), the data, and the number of words that the records take."""
    g = _Groups(x, window, thresholds, channel_stride, method, seed)
    stored = x.flatten()[g.offsets]
    values, bits = stored.float(), g.to_bits(stored)
    live = g.valid
    if g.method.graded:
        live = live & torch.where(g.threshold > 0, bits & ((1 << g.bits - 1) - 1), bits).bool()
    form, head, preamble = _choose_forms(g, values, live)

    base, step, width = g.grid(form, head)
    long_base, long_step = preamble[:, -2:].to(torch.int32).view(torch.float32).split(1, dim=1)
    base, step = base.where(head & 7 != LONG, long_base), step.where(head & 7 != LONG, long_step)
    codes = bits.where(width == g.bits, 0)
    quantised = (form == GRADED) & (head & 7 != EXACT)
    codes = codes.where(~quantised, ((values - base) * (1 / step) + g.dither).long() - 1)
    masked = head & MASKED != 0
    code_bits = live.where(masked, g.valid) * width
    sections = [
        (head, (form == GRADED) * HEAD_BITS),
        (live.long(), (masked & g.valid).long()),
        (torch.cat([preamble, codes], 1), torch.cat([g.preamble_bits(form, head), code_bits], 1)),
    ]
    fields, lengths = (torch.cat([_by_tile(s[i]) for s in sections], dim=1) for i in range(2))

    sizes = (lengths.sum(1) + 31) // 32
    starts = sizes.cumsum(0) - sizes
    positions = starts[:, None] * 32 + lengths.cumsum(1) - lengths
    data = write_fields(fields * (lengths > 0), positions, int(sizes.sum()) + 1)
    lane = torch.arange(TILE_GROUPS, device=x.device)
    forms = ((_by_tile(form) & 1) << lane | (_by_tile(form) >> 1) << lane + 32).sum(1)
    return torch.stack([starts, forms], dim=1), data, sizes.sum(0, keepdim=True)


def read_forms(table: Tensor) -> Tensor:
    """The form of each group, padding included."""
    planes = table[:, 1:] >> torch.arange(TILE_GROUPS, device=table.device)
    return (planes & 1 | planes >> 31 & 2).flatten()


def decode(
    out: Tensor,
    window: Ints,
    thresholds: Tensor,
    channel_stride: int,
    method: Ints,
    seed: int,
    table: Tensor,
    data: Tensor,
    gradient: Tensor | None,
    *derivation: Any,
) -> None:
    """Fills `out`. Given a gradient, that is what it gets, but 0 wherever a zero was packed."""
    g = _Groups(out, window, thresholds, channel_stride, method, seed)
    cursor = table[:, :1] * 32

    def read(lengths: Tensor) -> Tensor:
        tiled = _by_tile(lengths)
        fields = read_fields(data, cursor + tiled.cumsum(1) - tiled, tiled)
        cursor.add_(tiled.sum(1, keepdim=True))
        return fields.view(lengths.shape)

    form = read_forms(table)[:, None]
    head = read((form == GRADED) * HEAD_BITS)
    masked = head & MASKED != 0
    present = read((masked & g.valid).long()).bool().where(masked, g.valid)
    base, step, width = g.grid(form, head)
    body = read(torch.cat([g.preamble_bits(form, head), present * width], dim=1))
    shared, high, high_place, low, low_place = body[:, :5].split(1, dim=1)
    long_base, long_step = body[:, 5:7].to(torch.int32).view(torch.float32).split(1, dim=1)
    base, step = base.where(head & 7 != LONG, long_base), step.where(head & 7 != LONG, long_step)
    codes = body[:, 7:]

    restored = (codes + 1.5 - g.dither) * step + base
    if gradient is not None:
        restored.fill_(1)
    bits = g.to_bits(restored).where((form == GRADED) & (head & 7 != EXACT), codes)
    bits = bits.where(width > 0, shared)
    for kept, value, place in (
        (g.method.keeps_min, low, low_place),
        (g.method.keeps_max, high, high_place),
    ):
        bits = torch.where((form == PARTIAL) & (g.place == place) & bool(kept), value, bits)
    out.view(-1)[g.offsets[g.valid]] = g.from_bits(bits * present)[g.valid]
    if gradient is not None:
        out.copy_(gradient.masked_fill(out == 0, 0))
    elif derivation and not Derivation(*derivation).is_empty():
        out.copy_(Derivation(*derivation).apply(out))
