"""Maps a tensor of any rank and strides to the shapes that the kernels take."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_GROUP = 64
MAX_WINDOW_DIMS = 3
TILE_GROUPS = 32


class Grouping(NamedTuple):
    """A dense tensor's memory as a contiguous `shape`, and the groups in it.

    Runs: `shape` is (outer, channels, inner) and `window` is (length,).
    Windows: `shape` is (outer, depth, height, width, inner) and `window` spans the middle three.
    """

    shape: tuple[int, ...]
    window: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of groups along each dimension, in the order of their numbering."""
        outer, *middle, inner = self.shape
        if len(self.window) == 1:
            return -(-outer * inner // self.window[0]), middle[0]
        return outer, *(-(-n // k) for n, k in zip(middle, self.window, strict=True)), inner

    @property
    def groups(self) -> int:
        return math.prod(self.counts)

    @property
    def tiles(self) -> int:
        return -(-self.groups // TILE_GROUPS)


def memory_order(x: Tensor) -> list[int]:
    """The dimensions of `x` from the slowest to the fastest."""
    return sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)


def is_dense(x: Tensor) -> bool:
    """Whether `x` fills a stretch of memory, with no gaps and no overlaps."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return True
    return x.permute(memory_order(x)).is_contiguous()


def dense(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.clone()


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def memory(x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """The memory of a dense tensor, flat or as a contiguous `shape`."""
    if shape is None:
        return x.as_strided((x.numel(),), (1,))
    return x.as_strided(shape, _contiguous_strides(shape))


def runs(x: Tensor, channel_dim: int | None) -> Grouping:
    """Runs of up to 64 consecutive values of each channel of the dense tensor `x`."""
    count = x.numel()
    channels, inner = 1, count
    if channel_dim is not None and count and x.size(channel_dim) > 1:
        channels, inner = x.size(channel_dim), x.stride(channel_dim)
    positions = count // channels
    return Grouping((positions // (inner or 1), channels, inner), (min(positions or 1, MAX_GROUP),))


def row_runs(x: Tensor, first_dim: int) -> Grouping:
    """Runs in the contiguous `x`, a channel being a block of the dimensions from `first_dim` on."""
    length = math.prod(x.shape[first_dim:])
    return Grouping((1, x.numel() // length, length), (min(length, MAX_GROUP),))


def step_runs(x: Tensor, time_dim: int) -> Grouping:
    """Runs along `time_dim` of the dense `x`, a channel being each place in one step's memory."""
    channels = x.stride(time_dim) if x.size(time_dim) > 1 else 1
    steps = x.numel() // channels
    return Grouping((steps, channels, 1), (min(steps, MAX_GROUP),))


def window_of(x: Tensor, group: int | Sequence[int]) -> list[int]:
    """The extent of the window `group` in every dimension of `x`."""
    given = list(group) if isinstance(group, Sequence) else [group]
    if not given or not all(isinstance(k, numbers.Integral) and int(k) > 0 for k in given):
        raise ValueError(f"group must be a positive int or a tuple of them, got {group!r}")
    if len(given) > max(x.ndim, 1):
        raise ValueError(f"group {group!r} has more dimensions than x, of shape {tuple(x.shape)}")
    if math.prod(given) > MAX_GROUP or sum(k > 1 for k in given) > MAX_WINDOW_DIMS:
        raise ValueError(
            f"group may hold {MAX_GROUP} values and span {MAX_WINDOW_DIMS} dimensions at most, "
            f"got {group!r}"
        )
    window = ([1] * x.ndim + given)[len(given) :]
    return [min(int(k), max(n, 1)) for k, n in zip(window, x.shape, strict=True)]


def windows(x: Tensor, window: Sequence[int]) -> tuple[Tensor, Grouping]:
    """`x`, or a copy if its memory does not suit, and the windows in it."""
    x = dense(x)
    sizes, extents = [1], [1]  # neighbouring dimensions that the window does not span are merged
    for dim in memory_order(x):
        if window[dim] > 1:
            sizes.append(x.size(dim))
            extents.append(window[dim])
        elif extents[-1] == 1:
            sizes[-1] *= x.size(dim)
        elif x.size(dim) != 1:
            sizes.append(x.size(dim))
            extents.append(1)
    if len(sizes) == 1 or extents[-1] > 1:
        sizes.append(1)
        extents.append(1)
    missing = MAX_WINDOW_DIMS + 2 - len(sizes)
    if missing < 0:
        spanned = [dim for dim, k in enumerate(window) if k > 1]
        last = list(range(-len(spanned), 0))
        return windows(x.movedim(spanned, last).contiguous().movedim(last, spanned), window)
    padding = [1] * missing
    return x, Grouping((sizes[0], *padding, *sizes[1:]), (*padding, *extents[1:-1]))


def members(grouping: Grouping, device: torch.device) -> Tensor:
    """(groups, size): the offsets of each group's values in order, then -1s."""
    offsets = torch.arange(math.prod(grouping.shape), device=device).view(grouping.shape)
    size = math.prod(grouping.window)
    if len(grouping.window) == 1:
        lines = offsets.transpose(0, 1).flatten(1)
        lines = torch.nn.functional.pad(lines, (0, -lines.size(1) % size), value=-1)
        return lines.unflatten(1, (grouping.counts[0], size)).transpose(0, 1).reshape(-1, size)
    boxes = split_windows(offsets, grouping, -1).permute(0, 1, 3, 5, 7, 2, 4, 6).reshape(-1, size)
    return boxes.gather(1, (boxes < 0).to(torch.uint8).argsort(dim=1, stable=True))


def tiled_members(grouping: Grouping, device: torch.device) -> Tensor:
    """As `members`, with empty groups up to a whole tile."""
    padding = (0, 0, 0, -grouping.groups % TILE_GROUPS)
    return torch.nn.functional.pad(members(grouping, device), padding, value=-1)


def split_windows(x: Tensor, grouping: Grouping, fill: float) -> Tensor:
    """`x` padded to whole windows, with each middle dimension split into (windows, extent)."""
    outer, *counts, inner = grouping.counts
    pairs = list(zip(counts, grouping.window, strict=True))
    lacking = [n * k - size for (n, k), size in zip(pairs, grouping.shape[1:-1], strict=True)]
    if any(lacking):
        x = torch.nn.functional.pad(x, [p for n in (0, *lacking[::-1]) for p in (0, n)], value=fill)
    return x.reshape(outer, *(n for pair in pairs for n in pair), inner)
