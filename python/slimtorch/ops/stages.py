"""A stage is a binary convolution with what follows it. This is its description and reference."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.ops import layouts, signs
from slimtorch.ops.library import is_traced

MAX_FAN_IN = 2**22  # and the most channels, so that offsets within a tile take 32 bits
CUTS = 4
_CACHED = 1024  # specs whose text is kept
Pair = tuple[int, int]


class Spec(NamedTuple):
    """All of a stage but its tensors. Padding lies `before` and `after` the rows and columns."""

    in_channels: int
    out_channels: int
    groups: int = 1
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)
    has_shortcut: bool = False
    is_inner: bool = False  # the next stage takes the signs of results that are not yet rounded
    has_threshold: bool = False
    terms: int = 0  # how many of shift, scale and slope it has, or CUTS

    def text(self) -> str:
        """As ops take it. The dispatcher passes a string far faster than a list of numbers."""
        return _text(self) if torch.compiler.is_compiling() else _cached_text(self)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels

    @property
    def has_cuts(self) -> bool:
        return self.terms == CUTS

    @property
    def is_pointwise(self) -> bool:
        """Whether an output pixel follows from all the channels of one input pixel."""
        is_plain = self.groups == 1 and self.kernel == (1, 1) and not any(self.padding)
        pools = self.has_shortcut and self.stride != (1, 1)
        return is_plain and not (pools or self.is_depthwise)

    @property
    def fan_in(self) -> int:
        return self.in_channels // self.groups * self.kernel[0] * self.kernel[1]

    @property
    def planes(self) -> int:
        return self.fan_in.bit_length() + 1

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """As `F.pad` takes it."""
        return self.before[1], self.after[1], self.before[0], self.after[0]

    def centre(self, axis: int) -> int:
        """Where the middle of the first window lies in the input."""
        return self.dilation[axis] * (self.kernel[axis] - 1) // 2 - self.before[axis]

    def output_size(self, size: Sequence[int]) -> Pair:
        sides = []
        for axis, side in enumerate(size):
            padded = side + self.before[axis] + self.after[axis]
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            if side == 0 or padded < span:
                raise RuntimeError(
                    f"input has a side of {side}, or {padded} with padding, which is too small "
                    f"for a kernel that spans {span}"
                )
            sides.append((padded - span) // self.stride[axis] + 1)
        return sides[0], sides[1]


def _text(spec: Spec) -> str:
    pairs = (*spec.kernel, *spec.stride, *spec.before, *spec.after, *spec.dilation)
    # `index` makes a compiler's symbol a constant.
    numbers = [operator.index(int(n)) for n in (*spec[:3], *pairs, *spec[8:])]
    return " ".join([str(number) for number in numbers]) + ";"


_cached_text = functools.lru_cache(_CACHED)(_text)


def _read_spec(text: str) -> Spec:
    a, b, groups, *pairs, shortcut, inner, threshold, terms = map(int, text.split())
    kernel, stride, before, after, dilation = zip(pairs[::2], pairs[1::2], strict=True)
    flags = bool(shortcut), bool(inner), bool(threshold)
    return Spec(a, b, groups, kernel, stride, before, after, dilation, *flags, terms)


_cached_spec = functools.lru_cache(_CACHED)(_read_spec)


def read_specs(text: str) -> list[Spec]:
    read = _read_spec if torch.compiler.is_compiling() else _cached_spec
    return [read(part) for part in text.split(";")[:-1]]


class Stage(NamedTuple):
    """Its tensors are all int32, so that casting a model leaves them alone."""

    spec: Spec
    threshold: Tensor | None  # (in_channels) floats, below which an input is -1; by default 0
    weight: Tensor  # from `pack_weight`
    terms: Tensor | None  # (spec.terms, out_channels) floats, or from `find_cuts`

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.threshold, self.weight, self.terms) if t is not None]

    def rows(self) -> list[Tensor]:
        """Its shift, scale and slope, as far as it has them."""
        return [] if self.terms is None else list(self.terms.view(torch.float32))

    def with_rows(self, rows: Sequence[Tensor]) -> "Stage":
        terms = torch.stack([row.float() for row in rows]).view(torch.int32) if rows else None
        return self._replace(spec=self.spec._replace(terms=len(rows)), terms=terms)

    def with_cuts(self, is_negative: Callable[[Tensor], Tensor]) -> "Stage":
        cuts = find_cuts(self.spec, is_negative, self.weight.device)
        return self._replace(spec=self.spec._replace(terms=CUTS), terms=cuts)

    def with_threshold(self, threshold: Tensor | None) -> "Stage":
        spec = self.spec._replace(has_threshold=threshold is not None)
        stored = None if threshold is None else threshold.view(torch.int32)
        return self._replace(spec=spec, threshold=stored)


def as_floats(stored: Tensor | None) -> Tensor | None:
    return None if stored is None else stored.view(torch.float32)


def pack_weight(weight: Tensor, spec: Spec) -> Tensor:
    return signs.pack_weight(weight.detach(), spec.is_depthwise)


def unpack_weight(words: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    if spec.is_depthwise:
        taps = signs.to_signs(words[None, None], spec.out_channels, dtype)
        return taps.mT.contiguous().view(spec.out_channels, *spec.kernel, 1).permute(0, 3, 1, 2)
    rows = signs.to_signs(words.t().contiguous()[None, None], spec.fan_in, dtype)
    return rows.view(spec.out_channels, *spec.kernel, -1).permute(0, 3, 1, 2)


def find_cuts(spec: Spec, is_negative: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """A monotonic test of each channel's sum, as (fan_in - sum < limit) != flip.

    `is_negative` takes (1, channels, 1, 1) sums. Returns the limits' bit planes, then the flips.
    """

    def test(distance: Tensor) -> Tensor:
        return is_negative((spec.fan_in - distance).float().view(1, -1, 1, 1)).flatten()

    limit = torch.zeros(spec.out_channels, dtype=torch.int32, device=device)
    flip, planes = test(limit + 2 * spec.fan_in), []
    for bit in reversed(range(spec.planes)):
        planes.append(test((limit + 2**bit - 1).clamp(max=2 * spec.fan_in)) != flip)
        limit = limit + planes[-1].int() * 2**bit
    return signs.to_words(torch.stack([*reversed(planes), flip]))


def per_channel(row: Tensor) -> Tensor:
    return row.view(-1, 1, 1)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return (
        torch.get_autocast_dtype(kind)
        if kind != "meta" and torch.is_autocast_enabled(kind)
        else None
    )


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(x) is None:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def padded_if_uneven(x: Tensor, spec: Spec) -> tuple[Tensor, Pair]:
    """The input and the padding for torch's convolution, which pads both sides alike."""
    return (x, spec.before) if spec.before == spec.after else (F.pad(x, spec.padding), (0, 0))


def working_dtype(x: Tensor) -> torch.dtype:
    """For torch's convolutions, which are slow in float16 on a CPU with no instructions for it."""
    return torch.float32 if x.dtype == torch.float16 and x.is_cpu else x.dtype


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec) -> Tensor:
    x, padding = padded_if_uneven(x, spec)
    window = spec.stride, padding, spec.dilation, spec.groups
    if working_dtype(x) == x.dtype or weight.dtype != x.dtype or is_traced():
        return F.conv2d(x, weight, bias, *window)
    out = F.conv2d(x.float(), weight.float(), None if bias is None else bias.float(), *window)
    return out if autocast_dtype(x) else out.to(x.dtype)


def unfolded(padded: Tensor, spec: Spec, rows: int) -> Tensor:
    """A view of each window's taps, in two more dimensions. `rows` is the dimension of the rows."""
    for axis, dilation in enumerate(spec.dilation):
        span = dilation * (spec.kernel[axis] - 1) + 1
        padded = padded.unfold(rows + axis, span, spec.stride[axis])[..., ::dilation]
    return padded


def shortcut(x: Tensor, spec: Spec) -> Tensor:
    """x in the shape of the stage's output, with no parameters.

    A pixel is the mean over a cell of the stride, from its window's middle on; outside x lies 0.
    Channels repeat to fill a wider output. For a narrower one, those that are equal modulo its
    width are averaged.
    """
    dtype, (height, width) = x.dtype, spec.output_size(x.shape[2:])
    top, left = spec.centre(0), spec.centre(1)
    bottom, right = top + height * spec.stride[0], left + width * spec.stride[1]
    if (top, left, bottom, right) != (0, 0, *x.shape[2:]):
        x = F.pad(x, (-left, right - x.size(3), -top, bottom - x.size(2)))
    if spec.stride != (1, 1):
        x = F.avg_pool2d(x.float(), spec.stride)
    if spec.in_channels < spec.out_channels:
        copies, rest = divmod(spec.out_channels, spec.in_channels)
        x = torch.cat([x] * copies + ([x[:, :rest]] if rest else []), 1)
    elif spec.in_channels > spec.out_channels:
        padded = F.pad(x.float(), (0, 0, 0, 0, 0, -spec.in_channels % spec.out_channels))
        first, *others = padded.split(spec.out_channels, 1)
        x = sum(others, first) * (1 / (1 + len(others)))
    return x.to(dtype)


def finish(sums: Tensor, rows: Sequence[Tensor], added: Tensor | None = None) -> Tensor:
    """prelu(sums * scale + shift + added). Kernels round each step as this does."""
    values = sums * per_channel(rows[1]) if len(rows) > 1 else sums
    values = values + per_channel(rows[0]) if rows else values
    values = values if added is None else values + added
    return F.prelu(values, rows[2]) if len(rows) > 2 else values


class Wanted(NamedTuple):
    """What a stage is to give."""

    dtype: torch.dtype
    floats: bool
    bits: bool
    threshold: Tensor | None  # of those bits, as a stage stores it


Results = tuple[Tensor | None, Tensor | None]


def float_sums(stage: Stage, bits: Tensor) -> Tensor:
    spec = stage.spec
    x = signs.to_signs(bits, spec.in_channels, torch.float32).permute(0, 3, 1, 2)
    # A Winograd or FFT convolution is not exact.
    return convolve(x, unpack_weight(stage.weight, spec, x.dtype), None, spec).round_()


def reference(
    stage: Stage,
    bits: Tensor,
    floats: Tensor | None,
    wanted: Wanted,
    find_sums: Callable[[Stage, Tensor], Tensor] = float_sums,
) -> Results:
    """bits, floats: the input, with its channels innermost. Returns the floats and the bits."""
    spec = stage.spec
    with without_autocast(bits):
        sums = find_sums(stage, bits)
        if spec.has_cuts:
            assert stage.terms is not None
            *planes, flip = signs.to_bits(stage.terms, spec.out_channels)
            limit = sum(plane.int() << bit for bit, plane in enumerate(planes))
            distance = spec.fan_in - sums.permute(0, 2, 3, 1).int()
            return None, signs.to_words((distance < limit) != flip)
        added = None if floats is None else shortcut(floats.permute(0, 3, 1, 2), spec)
        values = layouts.channels_innermost(finish(sums, stage.rows(), added))
    rounded = values.to(wanted.dtype)
    compared, threshold = values if spec.is_inner else rounded, as_floats(wanted.threshold)
    out_bits = signs.pack_signs(compared, threshold, None, False)[0] if wanted.bits else None
    return rounded if wanted.floats else None, out_bits


def new_results(stage: Stage, bits: Tensor, floats: Tensor | None, wanted: Wanted) -> Results:
    spec = stage.spec
    shape = (bits.size(0), *spec.output_size(bits.shape[1:3]))
    return (
        bits.new_empty(*shape, spec.out_channels, dtype=wanted.dtype) if wanted.floats else None,
        bits.new_empty(*shape, signs.words_of(spec.out_channels)) if wanted.bits else None,
    )
