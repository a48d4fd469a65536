"""Turns each saved tensor and its reader's need into a stash, one for each value."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from slimtorch.activations import deriving, recipes
from slimtorch.activations.forms import Gate, Indices
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import (
    EXCLUDED,
    LOSSY,
    RECTIFIED,
    SMALL,
    TWO_VALUED,
    WEIGHT,
    Approximate,
    Exact,
    Need,
    Provisional,
    Shape,
    Tolerance,
    WindowIndices,
)
from slimtorch.activations.slot import Recast, Slot
from slimtorch.activations.stash import Stash
from slimtorch.activations.values import (
    MIN_VALUES,
    Layout,
    Memories,
    Memory,
    Operand,
    Value,
    dense_like,
)
from slimtorch.ops import streams
from slimtorch.ops.grouping import Grouping, is_dense, row_runs, runs, step_runs
from slimtorch.ops.library import FLOAT_DTYPES

MIN_POSITIONS = 8  # in a channel
_MOST_PENDING = 8
IMAGE_CHANNELS = 4


class Coder(Protocol):
    """Chooses each tensor's precision, and packs it."""

    is_lossless: bool
    has_fixed_sizes: bool

    def pack(self, stashes: list[Stash]) -> None: ...

    def catch_up(self, closing: bool) -> None: ...


def _overlaps(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _grouping(x: Tensor, need: Approximate) -> Grouping:
    like = x if is_dense(x) else dense_like(Layout.of(x))
    if need.dim is None:
        dim = 1 if x.ndim > 3 else -1
        return runs(like, dim if x.numel() >= 8 * MIN_POSITIONS * x.size(dim) else None)
    return {"index": runs, "rows": row_runs, "steps": step_runs}[need.by](like, need.dim)


def _feasible(slot: Slot, need: Need, has_fixed_sizes: bool) -> Need:
    """The need as it will be met."""
    x = slot.tensor
    if x.dtype is torch.bool and need is not EXCLUDED:
        need = TWO_VALUED
    if isinstance(need, Exact):
        return need
    if x._version != slot.version:
        return Exact("changed in place")
    if x.numel() < MIN_VALUES:
        return SMALL
    if not is_dense(x) and _overlaps(x):
        return Exact("an expanded tensor")
    if not has_fixed_sizes and streams.is_capturing(x.device):
        return Exact("CUDA graph capture without ratio=")
    if isinstance(need, WindowIndices):
        return need if Indices.suits(x, need) else Exact("indices in an unusual layout")
    if x.dtype not in (*FLOAT_DTYPES, torch.bool) and not isinstance(need, Shape):
        return Exact(f"dtype {x.dtype}")
    lossy = need.then if isinstance(need, Provisional) else need
    if isinstance(lossy, Approximate) and lossy.dim is not None:
        size = x.size(lossy.dim)
        if lossy.by == "index" and x.numel() < MIN_POSITIONS * size:
            return SMALL
        if lossy.by == "rows" and x.shape[lossy.dim :].numel() < 2 * MIN_POSITIONS:
            return SMALL
        if size <= IMAGE_CHANNELS and not slot.has_history:
            return Exact("the network's input")
    return need


def _can_recast(recast: Recast, x: Tensor, need: Need) -> bool:
    return need is not EXCLUDED and not (x._version or x.storage_offset()) and recast.is_current()


class Store:
    def __init__(self, coder: Coder, ledger: Ledger) -> None:
        self.coder, self.ledger, self.memories = coder, ledger, Memories()
        self._pending: dict[weakref.ref[Stash], None] = {}

    def save(
        self,
        slot: Slot,
        need: Need,
        layer: str,
        reader: str,
        original: Operand | None,
        gate: Gate | None,
        stands_in: bool,
    ) -> Stash | None:
        """Returns the stash that the slot now reads, if any.

        `original` is the argument of which the call saved a copy. `gate` is the mask that the need
        asks for, ready made. With `stands_in`, plain training saves another tensor of this size.
        """
        x = slot.tensor
        known = self.memories.of(x)
        if known is None or known.pinned:
            return None
        nbytes = x.untyped_storage().nbytes()
        before = x.nbytes if stands_in else 0 if known.counted else nbytes
        known.counted |= not stands_in
        if known.recast is not None and _can_recast(known.recast, x, need):
            self.ledger.add(layer, "derived", "", before, 0)
            slot.release(known.recast, need)
            return None
        if known.from_weights and isinstance(need, LOSSY):
            need = WEIGHT
        need = _feasible(slot, need, self.coder.has_fixed_sizes)
        if isinstance(need, Exact):
            self._pin(known, x, need.reason, layer, before, nbytes)
            return None

        stash = self._stash(known, x, original if isinstance(need, Approximate) else None, layer)
        stash.entry.add_before(before)
        if not (stash.exact or self._add(stash, x, need, gate, reader)):
            known.pinned = True
            stash.keep(x, "read along two different dimensions", nbytes)
            return None
        # Plain training holds x until backward, which hides a stream that is still reading it.
        streams.protect(x, streams.current(x.device))
        slot.release(stash, need)
        return stash

    def _stash(self, known: Memory, x: Tensor, original: Operand | None, layer: str) -> Stash:
        if original is None or original.layout == Layout.of(x):
            value = known.value(x) if original is None else original.value
            return value.stash or Stash(value, x, x.device, self.ledger.entry(layer))
        copies, key = original.value.copies, (original.layout, Layout.of(x))
        if key in copies and (stash := copies[key]()):
            return stash
        stash = Stash(Value(), x, x.device, self.ledger.entry(layer))
        if stash.dense and not self.coder.is_lossless:
            stash.value.follow(recipes.copy_of(original, x))
        copies[key] = weakref.ref(stash)
        return stash

    def _pin(
        self, known: Memory, x: Tensor, reason: str, layer: str, before: int, nbytes: int
    ) -> None:
        """An exact reader holds all of a storage, so any other form of its tensor is waste."""
        known.pinned = True
        stash = known.value(x).stash if known.values else None
        if stash is None or stash.exact:
            self.ledger.add(layer, "exact", reason, before, nbytes)
        else:
            stash.entry.add_before(before)
            stash.keep(x, reason, nbytes)

    def _add(self, stash: Stash, x: Tensor, need: Need, gate: Gate | None, reader: str) -> bool:
        """Returns False if the tensor is grouped already, along other channels."""
        if isinstance(need, Provisional):
            stash.hold(x)
            stash.holds += 1
            if need.then.dim is not None and stash.grouping is None:  # a norm can derive from it
                stash.grouping, stash.any_grouping = _grouping(x, need.then), False
            stash.is_read = True
            stash.entry.post("exact", x.nbytes, reason=f"read by {reader}")
        elif isinstance(need, Approximate):
            stash.is_read = True
            return self._approximate(stash, x, need)
        elif isinstance(need, Exact | Shape):
            pass
        elif gate is not None:
            stash.forms[need], stash.rectified = gate, need is RECTIFIED
            stash.post()
        elif need is RECTIFIED:  # waits for the next op, so that mask and values take one pass
            stash.rectified = True
            self._postpone(stash, x)
        else:
            stash.add_lossless(x, need)
        return True

    def _approximate(self, stash: Stash, x: Tensor, need: Approximate) -> bool:
        if need.dim is not None:
            grouping = _grouping(x, need)
            if grouping != stash.grouping:
                if not stash.any_grouping:
                    return False
                stash.grouping, stash.met = grouping, None
            stash.any_grouping = False
        stash.want(need.tolerance)
        if stash.met is None or stash.tensor is not None or not stash.met.covers(need.tolerance):
            self._postpone(stash, x)
        return True

    def _postpone(self, stash: Stash, x: Tensor) -> None:
        if stash.tensor is None:
            stash.hold(x)
        self._pending[weakref.ref(stash)] = None

    def confirm(self, stash: Stash, need: Provisional) -> None:
        x, tolerance = stash.tensor, need.then.tolerance
        if stash.exact or x is None:
            return
        if need.derived_only and not deriving.can_follow(stash.value.recipe, tolerance):
            return
        if need.as_roots and not self.coder.is_lossless:
            self._store_roots(stash, x, need.then)
        if self._approximate(stash, x, need.then):
            stash.holds -= 1

    def _store_roots(self, stash: Stash, x: Tensor, need: Approximate) -> None:
        with streams.on(stash.stream):
            roots = x.sqrt()
        source = Stash(Value(), roots, x.device, self.ledger.entry(stash.entry.layer))
        source.stream, source.value.depth = stash.stream, -1  # so that the order of settling holds
        self._approximate(source, roots, need)
        stash.sources = [source]
        stash.value.follow(recipes.from_roots(Operand(source.value, Layout.of(roots))))

    def expect(self, x: Operand, tolerance: Tolerance) -> None:
        """A layer is about to save `x`. Its source is freed before the layer allocates."""
        if deriving.prepare(x.value.recipe, tolerance):
            own = {ref: None for ref in self._pending if ref() is x.value.stash}
            self._pending = {ref: None for ref in self._pending if ref not in own}
            self.settle()
            self._pending = own

    def is_crowded(self) -> bool:
        return len(self._pending) > _MOST_PENDING

    def settle(self, closing: bool = False) -> None:
        """Gives every pending stash its form: derived values first, as they bind their sources."""
        pending = [stash for reference in self._pending if (stash := reference())]
        pending.sort(key=lambda stash: -stash.value.depth)
        self._pending = {}
        to_pack = [stash for stash in pending if self._needs_codes(stash)]
        if to_pack:
            self.coder.pack(to_pack)
            self.ledger.unresolved.extend(stash.entry for stash in to_pack)
        self.coder.catch_up(closing)
        self.ledger.collect(wait=False)

    def _needs_codes(self, stash: Stash) -> bool:
        x = stash.tensor
        if x is None or stash.exact or stash.holds:
            return False
        if x._version != stash.version:
            stash.exact = True  # and backward will raise
            stash.entry.post("exact", x.nbytes, reason="changed in place")
            return False
        derived = stash.wanted is not None and deriving.can_follow(stash.value.recipe, stash.wanted)
        if stash.wanted is not None and not derived:
            stash.grouping = stash.grouping or _grouping(x, Approximate(stash.wanted))
            stash.post()
            return True
        if stash.rectified:
            stash.add_lossless(x, RECTIFIED)
        if derived:
            deriving.follow(stash, self.ledger)
        stash.tensor = None
        return False
