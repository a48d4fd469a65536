"""Turns each saved tensor and its reader's need into a stash, one for each stretch of memory."""

import weakref
from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from slimtorch.activations.forms import Indices
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import (
    EXCLUDED,
    RECTIFIED,
    SMALL,
    TWO_VALUED,
    WEIGHT,
    Approximate,
    Exact,
    Need,
    Shape,
    WindowIndices,
)
from slimtorch.activations.stash import Slot, Stash
from slimtorch.ops import streams
from slimtorch.ops.grouping import is_dense
from slimtorch.ops.library import FLOAT_DTYPES
from slimtorch.ops.seeds import fresh_seed

MIN_VALUES = 4096  # in a tensor
MIN_POSITIONS = 8  # in a channel
SCRATCH_BUDGET = 2  # times the largest tensor, for GPU packs whose sizes are on the way
_IMAGE_CHANNELS = 4


def _overlaps(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _region(x: Tensor) -> Hashable:
    """Equal for two views of one storage that show the same values."""
    extent = x.numel() if is_dense(x) else (x.shape, x.stride())
    return x.storage_offset(), extent, x.dtype, x._version


def _feasible(slot: Slot, need: Need) -> Need:
    """The need as it will be met."""
    x = slot.tensor
    if x.dtype == torch.bool and need is not EXCLUDED:
        need = TWO_VALUED
    if isinstance(need, Exact):
        return need
    if x._version != slot.version:
        return Exact("changed in place")
    if x.numel() < MIN_VALUES:
        return SMALL
    if not is_dense(x) and _overlaps(x):
        return Exact("an expanded tensor")
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return Exact("CUDA graph capture")
    if isinstance(need, WindowIndices):
        return need if Indices.suits(x, need) else Exact("indices in an unusual layout")
    if x.dtype not in (*FLOAT_DTYPES, torch.bool) and not isinstance(need, Shape):
        return Exact(f"dtype {x.dtype}")
    if isinstance(need, Approximate):
        channels = x.size(need.channel_dim)
        if x.numel() < MIN_POSITIONS * channels and not need.rows:
            return SMALL
        if channels <= _IMAGE_CHANNELS and not slot.has_history:
            return Exact("the network's input")
    return need


class _Storage:
    """What is known of a storage that was made inside the context."""

    __slots__ = ("counted", "from_weights", "pinned", "stashes")

    def __init__(self, from_weights: bool = False) -> None:
        self.from_weights = from_weights
        self.counted = False
        self.pinned = False  # all of it is held for an exact reader
        self.stashes: weakref.WeakValueDictionary[Hashable, Stash] = weakref.WeakValueDictionary()


class Store:
    def __init__(self, threshold: float, ledger: Ledger) -> None:
        self._threshold, self._ledger = threshold, ledger
        self._seed = fresh_seed()
        # Keyed by the storage object, which unlike its address is never used again.
        self._made: weakref.WeakKeyDictionary[UntypedStorage, _Storage | None]
        self._made = weakref.WeakKeyDictionary()
        self._postponed: list[weakref.ref[Stash]] = []
        self._untrimmed: deque[tuple[weakref.ref[Stash], int]] = deque()
        self._scratch = self._largest = 0

    def note_made(self, storage: UntypedStorage, from_weights: bool = False) -> None:
        self._made.setdefault(storage, _Storage(from_weights=True) if from_weights else None)

    def is_weight(self, x: Tensor) -> bool:
        """Whether `x` is a parameter, a view of one, or computed from nothing else."""
        if isinstance(x, Parameter) or isinstance(x._base, Parameter):
            return True
        known = self._made.get(x.untyped_storage())
        return known is not None and known.from_weights

    def _known(self, storage: UntypedStorage) -> _Storage | None:
        """None for a storage from before the context, which is the caller's."""
        if storage not in self._made:
            return None
        known = self._made[storage]
        if known is None:
            known = self._made[storage] = _Storage()
        return known

    def save(self, slot: Slot, need: Need, layer: str, source: Tensor | None = None) -> None:
        """`source` is the argument of which the call saved a cast or reshaped copy, if any."""
        x = slot.tensor
        known = self._known(storage := x.untyped_storage())
        if known is None or known.pinned:
            return
        nbytes = storage.nbytes()
        before, known.counted = 0 if known.counted else nbytes, True
        if known.from_weights and isinstance(need, Approximate):
            need = WEIGHT
        need = _feasible(slot, need)
        if isinstance(need, Exact):
            self._pin(known, x, need.reason, layer, before, nbytes)
            return

        home, key = known, _region(x)
        if source is not None and isinstance(need, Approximate):
            home = self._known(source.untyped_storage()) or known
            key = (_region(source), source.shape, source.stride(), x.shape, x.stride(), x.dtype)
        stash = home.stashes.get(key)
        if stash is None:
            stash = home.stashes[key] = Stash(x, self._ledger.entry(layer))
        stash.entry.add_before(before)
        if stash.exact or self._add(stash, x, need):
            # Plain training holds x until backward, which hides a stream that is still reading it.
            streams.protect(x, streams.current(x.device))
            slot.release(stash, need)
        else:
            known.pinned = True
            stash.keep(x, "read along two different dimensions", nbytes)

    def _pin(
        self, known: _Storage, x: Tensor, reason: str, layer: str, before: int, nbytes: int
    ) -> None:
        """An exact reader holds all of a storage, so any other form of its tensor is waste."""
        known.pinned = True
        stash = known.stashes.get(_region(x)) if known.stashes else None
        if stash is None or stash.exact:
            self._ledger.add_exact(layer, reason, before, nbytes)
        else:
            stash.keep(x, reason, nbytes)

    def _add(self, stash: Stash, x: Tensor, need: Need) -> bool:
        if isinstance(need, Approximate):
            self._seed = (self._seed + 0x9E3779B97F4A7C15) % 2**63
            if not stash.add_approximate(x, need, self._threshold, self._seed):
                return False
            self._untrimmed.append((weakref.ref(stash), x.nbytes))
            self._scratch += x.nbytes
            self._largest = max(self._largest, x.nbytes)
        elif need is RECTIFIED:
            stash.postpone_mask(x)
            self._postponed.append(weakref.ref(stash))
        elif not isinstance(need, Exact | Shape):
            stash.add_lossless(x, need)
        self._ledger.unresolved.append(stash.entry)
        return True

    def catch_up(self, postponed: int = 0, closing: bool = False) -> None:
        """Settles all but the newest `postponed` masks, and frees the GPU's scratch buffers.

        The host waits for a size only when scratch is over its budget or the context is closing,
        and never for the newest, so the GPU always has work queued behind the size awaited.
        """
        while len(self._postponed) > postponed:
            if stash := self._postponed.pop(0)():
                stash.settle()
        while self._untrimmed:
            reference, nbytes = self._untrimmed[0]
            pressed = closing or self._scratch > SCRATCH_BUDGET * self._largest
            stash = reference()
            if stash is not None and not stash.trim(wait=pressed and len(self._untrimmed) > 1):
                break
            self._untrimmed.popleft()
            self._scratch -= nbytes
        self._ledger.collect(wait=False)
