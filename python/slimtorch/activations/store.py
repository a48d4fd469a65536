"""Turns each saved tensor and its reader's need into a stash, one for each stretch of memory."""

import weakref
from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor

from slimtorch.activations.forms import Indices
from slimtorch.activations.ledger import Entry, Ledger
from slimtorch.activations.needs import (
    EXCLUDED,
    SMALL,
    Approximate,
    Exact,
    Need,
    Rectified,
    Shape,
    TwoValued,
    WindowIndices,
)
from slimtorch.activations.stash import Slot, Stash
from slimtorch.ops.grouping import is_dense
from slimtorch.ops.library import FLOAT_DTYPES
from slimtorch.ops.seeds import fresh_seed

MIN_VALUES = 4096  # in a tensor
MIN_POSITIONS = 8  # in a channel
MAX_UNTRIMMED = 2  # GPU scratch buffers held while their sizes are on the way
_IMAGE_CHANNELS = 4


def has_plain_memory(x: object) -> bool:
    """False for subclasses, and for sparse, nested, meta and functorch tensors."""
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(x)
        and not (x.is_nested or x.is_meta)
    )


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


class _Storage:
    """What is known of a storage that was made inside the context."""

    __slots__ = ("counted", "pinned", "stashes")

    def __init__(self) -> None:
        self.counted = False
        self.pinned: Exact | None = None  # why all of it is held anyway
        self.stashes: dict[Hashable, weakref.ref[Stash]] = {}

    def find(self, key: Hashable) -> Stash | None:
        return self.stashes[key]() if key in self.stashes else None


class Store:
    def __init__(self, threshold: float, ledger: Ledger) -> None:
        self._threshold, self._ledger = threshold, ledger
        self._seed = fresh_seed()
        # Keyed by the storage object, which unlike its address is never used again.
        self._made: weakref.WeakKeyDictionary[object, _Storage] = weakref.WeakKeyDictionary()
        self._postponed: list[weakref.ref[Stash]] = []
        self._untrimmed: deque[weakref.ref[Stash]] = deque()

    def note_made(self, x: Tensor) -> None:
        self._made.setdefault(x.untyped_storage(), _Storage())

    def was_made(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._made

    def save(self, slot: Slot, need: Need, layer: str, source: Tensor | None = None) -> None:
        """`source` is the argument of which the call saved a cast or reshaped copy, if any."""
        x = slot.tensor
        assert x is not None
        storage = self._made.get(x.untyped_storage())
        if storage is None:
            return
        need = storage.pinned or self._feasible(slot, x, need)
        home, key = storage, _region(x)
        if source is not None and isinstance(need, Approximate) and self.was_made(source):
            home = self._made[source.untyped_storage()]
            key = (_region(source), source.shape, source.stride(), x.shape, x.stride(), x.dtype)
        stash = home.find(key)
        if stash is None:
            stash = Stash(x, Entry(self._ledger, layer))
            home.stashes[key] = weakref.ref(stash)
        nbytes = x.untyped_storage().nbytes()
        if not storage.counted:
            storage.counted = True
            stash.entry.add_before(nbytes)

        if isinstance(need, Approximate) and not stash.exact:
            self._seed += 0x9E3779B97F4A7C15
            if stash.add_approximate(x, need, self._threshold, self._seed % 2**63):
                self._untrimmed.append(weakref.ref(stash))
            else:
                need = Exact("read along two different dimensions")
        if isinstance(need, Exact):
            stash.keep(x, need, 0 if storage.pinned else nbytes)
            storage.pinned = need
            return
        if isinstance(need, Rectified) and not stash.exact:
            stash.postpone(x)
            self._postponed.append(weakref.ref(stash))
        elif not isinstance(need, Approximate) and not stash.exact:
            stash.add_lossless(x, need)
        slot.release(stash, need)

    def catch_up(self, postponed: int = 0, untrimmed: int = MAX_UNTRIMMED) -> None:
        """Finishes all but the newest few of the jobs that were put off."""
        while len(self._postponed) > postponed:
            if stash := self._postponed.pop(0)():
                stash.settle()
        while self._untrimmed:
            stash = self._untrimmed[0]()
            if stash is not None and not stash.trim(wait=len(self._untrimmed) > untrimmed):
                break
            self._untrimmed.popleft()

    def _feasible(self, slot: Slot, x: Tensor, need: Need) -> Need:
        """The need as it will be met."""
        if x.dtype == torch.bool and need != EXCLUDED:
            need = TwoValued()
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
            if x.numel() < MIN_POSITIONS * channels:
                return SMALL
            if channels <= _IMAGE_CHANNELS and not slot.has_history:
                return Exact("the network's input")
        return need
