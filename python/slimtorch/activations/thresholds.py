"""Packs saved tensors to within a threshold. Their sizes depend on the data."""

import weakref
from collections import deque

import torch

from slimtorch.activations.needs import RECTIFIED
from slimtorch.activations.stash import Stash
from slimtorch.ops import streams
from slimtorch.ops.grouping import memory
from slimtorch.ops.method import DIFFERENCES, Method
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.seeds import fresh_seed, seeds_from
from slimtorch.ops.spread import channel_thresholds

DEFAULT_THRESHOLD = 0.6
SCRATCH_BUDGET = 2  # times the largest tensor, for GPU packs whose sizes are on the way
# A collapsed group is biased, so only those that are flat well within the bound collapse.
_METHOD = Method(difference=DIFFERENCES.index("max-min"))


class Thresholds:
    has_fixed_sizes = False

    def __init__(self, threshold: float) -> None:
        self._threshold, self.is_lossless = threshold, threshold == 0
        self._untrimmed: deque[tuple[weakref.ref[PackedTensor], int]] = deque()
        self._scratch = self._largest = 0
        self.reseed()

    def reseed(self) -> None:
        self._seeds = seeds_from(fresh_seed())

    def pack(self, stashes: list[Stash]) -> None:
        for stash in stashes:
            x, grouping, wanted = stash.tensor, stash.grouping, stash.wanted
            assert x is not None
            assert grouping is not None
            assert wanted is not None
            t = self._threshold
            with streams.on(stash.stream):
                x = stash.readable(x)
                view = memory(x, grouping.shape)
                limit = t and t * min(wanted.limit, wanted.bend)
                thresholds = channel_thresholds(view, t * wanted.share, limit)
                for cap, gain in stash.caps:
                    torch.fmin(thresholds, t * cap / gain, out=thresholds)
                seed = next(self._seeds)
                packed = PackedTensor(x, grouping, thresholds, grouping.shape[2], _METHOD, seed)
            stash.forms.pop(RECTIFIED, None)  # the zeros are the mask
            stash.store(packed)
            self._untrimmed.append((weakref.ref(packed), x.nbytes))
            self._scratch += x.nbytes
            self._largest = max(self._largest, x.nbytes)

    def catch_up(self, closing: bool) -> None:
        """Frees the GPU's scratch buffers.

        The host waits for a size only when scratch is over its budget or the context is closing,
        and never for the newest, so the GPU always has work queued behind the size awaited.
        A CUDA graph's capture allows no waiting.
        """
        while self._untrimmed and not streams.is_capturing():
            reference, nbytes = self._untrimmed[0]
            pressed = closing or self._scratch > SCRATCH_BUDGET * self._largest
            packed = reference()
            if packed is not None and not packed.trim(wait=pressed and len(self._untrimmed) > 1):
                break
            self._untrimmed.popleft()
            self._scratch -= nbytes
