"""Zeroes chosen slices of many tensors, and can give some of them their values back.

Each slice belongs to a unit, and each unit has an age. A unit is *resting* at an age from 1 to
`patience`, and *retired* above that. What resting slices held is kept.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slimtorch.ops.grouping import memory_order
from slimtorch.ops.launching import has_kernels, upload, work_list


class Sliced(NamedTuple):
    tensor: Tensor
    dim: int
    units: NDArray[np.int64]  # of each index along dim
    is_scale: bool  # then it is zeroed only once its unit is retired

    def indices(self, chosen: NDArray[np.bool_]) -> Tensor | None:
        found = np.flatnonzero(chosen[self.units])
        return upload(found, self.tensor.device) if len(found) else None


Rested = dict[int, tuple[Tensor, Tensor]]  # by a tensor's place: its resting indices, and values


class _Launch(NamedTuple):
    members: list[int]
    starts: list[int]  # of each member's saved values, and their end
    table: Tensor
    work: Tensor
    units: Tensor


@dataclass(frozen=True)
class RestedOnGpu:
    """The values lie at their own offsets in a buffer for each launch."""

    eraser: "Eraser"
    buffers: list[Tensor | None]
    ages: Tensor
    patience: int


def _select(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor.index_select(dim, indices)
    order = memory_order(tensor)  # whole runs of memory are copied much faster
    values = tensor.permute(order).index_select(order.index(dim), indices)
    return values.permute([order.index(dim) for dim in range(len(order))])


def compact(rested: Rested | RestedOnGpu) -> Rested:
    """This alone waits for a GPU."""
    if isinstance(rested, dict):
        return rested
    resting = ((rested.ages > 0) & (rested.ages <= rested.patience)).cpu().numpy()
    found = {}
    for launch, buffer in zip(rested.eraser.launches, rested.buffers, strict=True):
        for place, start in zip(launch.members, launch.starts, strict=False):
            sliced = rested.eraser.slices[place]
            indices = None if sliced.is_scale else sliced.indices(resting)
            if buffer is not None and indices is not None:
                source = buffer.as_strided(sliced.tensor.shape, sliced.tensor.stride(), start)
                found[place] = indices, _select(source, sliced.dim, indices)
    return found


class Eraser:
    """On a GPU, rows take one launch for each dtype, and columns another, as they cross rows."""

    def __init__(self, slices: Sequence[Sliced]) -> None:
        self.slices = slices
        first: dict[object, int] = {}  # most tensors have the units of some other
        self._twins = [
            first.setdefault((sliced.units.tobytes(), sliced.tensor.device), place)
            for place, sliced in enumerate(slices)
        ]
        batches: dict[object, list[int]] = {}
        if has_kernels([sliced.tensor for sliced in slices]):
            for place, sliced in enumerate(slices):
                batches.setdefault((sliced.tensor.dtype, sliced.dim), []).append(place)
        self.launches = [self._plan(members) for members in batches.values()]

    def _plan(self, members: list[int]) -> _Launch:
        from slimtorch.kernels.erase import BLOCK

        slices = [self.slices[place] for place in members]
        sizes, device = [sliced.tensor.numel() for sliced in slices], slices[0].tensor.device
        starts = [0, *itertools.accumulate(sizes)]
        firsts = itertools.accumulate((len(sliced.units) for sliced in slices), initial=0)
        rows = [
            [t.data_ptr(), t.numel(), max(t.stride(dim), 1), len(units), first, is_scale, start]
            for (t, dim, units, is_scale), first, start in zip(slices, firsts, starts, strict=False)
        ]
        work = work_list([-(-size // BLOCK.value) for size in sizes], device)
        units = np.concatenate([sliced.units for sliced in slices]).astype(np.int32)
        return _Launch(members, starts, upload(rows, device), work, upload(units, device))

    def _like(self, launch: _Launch) -> Tensor:
        return self.slices[launch.members[0]].tensor

    def _launch(self, ages: Tensor, buffers: Sequence[Tensor | None], *settings: object) -> None:
        from slimtorch.kernels.erase import erase_kernel

        with torch.cuda.device_of(ages):
            for launch, buffer in zip(self.launches, buffers, strict=True):
                erase_kernel[(len(launch.work),)](
                    launch.table,
                    launch.work,
                    launch.units,
                    ages,
                    self._like(launch),
                    buffer,
                    *settings,
                )

    def erase(self, ages: Tensor, patience: int, floor: int = 0) -> Rested | RestedOnGpu:
        """Zeroes the units that are older than `floor`."""
        if self.launches:
            buffers = [
                self._like(launch).new_empty(launch.starts[-1]) if patience > floor else None
                for launch in self.launches
            ]
            self._launch(ages, buffers, floor, patience, None)
            return RestedOnGpu(self, buffers, ages, patience) if patience > floor else {}
        chosen, retired = (ages > floor).cpu().numpy(), (ages > patience).cpu().numpy()
        states = {"chosen": chosen, "retired": retired, "resting": chosen & ~retired}
        indices = functools.cache(lambda twin, state: self.slices[twin].indices(states[state]))
        rested = {}
        for place, (tensor, dim, _, is_scale) in enumerate(self.slices):
            twin = self._twins[place]
            if not is_scale and (resting := indices(twin, "resting")) is not None:
                rested[place] = resting, _select(tensor, dim, resting)
            if (zeroed := indices(twin, "retired" if is_scale else "chosen")) is not None:
                tensor.index_fill_(dim, zeroed, 0)
        return rested

    def restore(self, rested: Rested | RestedOnGpu, share: float) -> None:
        """Elements of resting slices that are still zero get this share of their old values."""
        if isinstance(rested, RestedOnGpu) and rested.eraser is self:
            self._launch(rested.ages, rested.buffers, 0, rested.patience, float(share))
            return
        for place, (indices, values) in compact(rested).items():
            tensor, dim, *_ = self.slices[place]
            now = _select(tensor, dim, indices := indices.to(tensor.device))
            tensor.index_copy_(dim, indices, now.where(now != 0, values.to(tensor) * share))
