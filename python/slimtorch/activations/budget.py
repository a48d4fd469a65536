"""Packs saved tensors at the rates that meet a memory budget. Their sizes follow from shapes."""

from collections import Counter

import torch
from torch import Tensor

from slimtorch.activations.allocation import allocate
from slimtorch.activations.forms import Fixed, Gate
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import RECTIFIED
from slimtorch.activations.planner import Item, Planner
from slimtorch.activations.stash import Stash
from slimtorch.ops import fixed, streams
from slimtorch.ops.derivation import Derivation
from slimtorch.ops.grouping import TILE_GROUPS, memory
from slimtorch.ops.seeds import fresh_seed, seeds_from

_MOST_ITEMS = 20000  # in a pass that can be planned


def _pivots(norm: Derivation) -> Tensor | None:
    """Where the norm's output is 0, or two deviations out if that is farther."""
    if norm.affine is None or norm.mean is None or norm.rstd is None:
        return norm.mean
    distance = (norm.affine[1] / norm.affine[0]).nan_to_num_().clamp_(-2, 2)
    return torch.addcdiv(norm.mean, distance, norm.rstd, value=-1)


class Budget:
    """One pass. It follows the planner's rates for as long as it saves what the last pass saved.

    Beyond that it pays as it goes: each tensor gets what keeps the totals so far at the ratio.
    """

    is_lossless, has_fixed_sizes = False, True

    def __init__(self, planner: Planner, ledger: Ledger) -> None:
        self._planner, self._ledger = planner, ledger
        self._plan = planner.rates()
        self._seeds = seeds_from(fresh_seed() + (planner.passes << 32))
        self._counters: dict[torch.device, Tensor] = {}
        self._ordinals: Counter[str] = Counter()
        self._items: list[Item] = []
        self._spent = self._least = 0  # on codes, and what they would take at their floors

    def pack(self, stashes: list[Stash]) -> None:
        items = [self._item(stash) for stash in stashes]
        planned = self._plan[len(self._items) : len(self._items) + len(items)]
        if [step[:2] for step in planned] == [(item.key, item.floor) for item in items]:
            rates = [rate for _, _, rate in planned]
        else:
            self._plan = []
            before, after = self._ledger.totals
            pairs = zip(stashes, items, strict=True)
            gates = sum(item.tiles * TILE_GROUPS * 8 for s, item in pairs if s.rectified)
            rates = allocate(
                self._planner.claims(items), self._planner.allows(before) - after - gates
            )
        if len(self._items) < _MOST_ITEMS:
            self._items += items
        for stash, item, rate in zip(stashes, items, rates, strict=True):
            self._spent += fixed.nbytes(item.tiles, rate)
            self._least += fixed.nbytes(item.tiles, item.floor)
            with streams.on(stash.stream):
                self._pack(stash, item.key, rate)

    def _item(self, stash: Stash) -> Item:
        assert stash.grouping is not None
        assert stash.wanted is not None
        layer = stash.entry.layer
        self._ordinals[layer] += 1
        return Item(f"{layer}#{self._ordinals[layer]}", stash.grouping.tiles, stash.wanted.floor)

    def _pack(self, stash: Stash, key: str, rate: int) -> None:
        assert stash.tensor is not None
        assert stash.grouping is not None
        x = memory(stash.readable(stash.tensor), stash.grouping.shape)
        mirror: tuple[Tensor, Tensor] | tuple[None, None] = None, None
        norm = None if stash.rectified else stash.mirror
        if norm and norm.gate is not None and (pivots := _pivots(norm)) is not None:
            mirror = norm.gate, pivots
        seed = next(self._seeds), self._counter(x.device)
        codes = Fixed(x, key, rate, seed, mirror, stash.rectified)
        if stash.rectified:
            assert codes.gate is not None
            stash.forms[RECTIFIED] = Gate(codes.gate, stash.grouping, RECTIFIED)
        stash.store(codes)

    def _counter(self, device: torch.device) -> Tensor | None:
        """A CUDA graph repeats the host's seeds, so it counts its replays on the device."""
        replays = self._planner.replays(device)
        if not streams.is_capturing(device):
            return None
        if device not in self._counters:
            self._counters[device] = replays.add_(1).clone()
        return self._counters[device]

    def catch_up(self, closing: bool) -> None:
        """Nothing is on the way."""

    def finish(self, slack: int) -> float:
        """Hands the pass to the planner, and returns the highest ratio that is safe for it.

        `slack` is the bytes that compiled graphs hold above their floors.
        """
        before, after = self._ledger.totals
        if 0 < len(self._items) < _MOST_ITEMS:
            self._planner.record(self._items, before, after - self._spent)
        return self._planner.ratio_for(before, after - self._spent + self._least - slack)
