"""What a context with a ratio learns from one pass for the next."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimtorch.activations.allocation import Claim, allocate, prior
from slimtorch.activations.probe import Probe
from slimtorch.ops import streams
from slimtorch.ops.fixed_reference import MAX_RATE

_SHARE = 0.975  # of the budget; the rest is for the graph and the allocator's rounding
FIRST_PROBES, _PROBE_PERIOD = 2, 256  # in passes


class Item(NamedTuple):
    """A packed tensor: its layer and its number there, its size, and its lowest safe rate."""

    key: str
    tiles: int
    floor: int


class Planner:
    def __init__(self, ratio: float) -> None:
        self.ratio, self.passes = ratio, 0
        self._sensitivities: dict[str, float] = {}
        self._last: tuple[list[Item], int, int] = [], 0, 0  # items, bytes before, other bytes after
        self._rates: list[tuple[str, int, int]] | None = None
        self._probes: list[Probe] = []
        self._replays: dict[torch.device, Tensor] = {}

    def allows(self, before: int) -> float:
        return before / self.ratio * _SHARE

    def ratio_for(self, before: int, after: int) -> float:
        """The setting that allows `after` bytes."""
        return before * _SHARE / after if after else math.inf

    def claims(self, items: Sequence[Item]) -> list[Claim]:
        known = self._sensitivities
        return [Claim(tiles, floor, known.get(key, prior(floor))) for key, tiles, floor in items]

    def rates(self) -> list[tuple[str, int, int]]:
        """The key, floor and rate of each item of the last pass."""
        self._learn()
        if self._rates is None:
            items, before, others = self._last
            rates = allocate(self.claims(items), self.allows(before) - others)
            self._rates = [(i.key, i.floor, rate) for i, rate in zip(items, rates, strict=True)]
        return self._rates

    def record(self, items: list[Item], before: int, others: int) -> None:
        self.passes += 1
        if (items, before, others) != self._last:
            self._last, self._rates = (items, before, others), None

    def probe(self) -> Probe | None:
        """A probe for the coming pass, if one is due."""
        if (self.passes >= FIRST_PROBES and self.passes % _PROBE_PERIOD) or streams.is_capturing():
            return None
        self._probes = [*self._probes[-1:], Probe()]
        return self._probes[-1]

    def _learn(self) -> None:
        if streams.is_capturing():
            return
        for probe in self._probes:
            for key, found in probe.take().items():
                self._sensitivities[key] = math.sqrt(found * self._sensitivities.get(key, found))
                self._rates = None

    def replays(self, device: torch.device) -> Tensor:
        """One int64 that outlives each pass. Made during a capture, a fill would be replayed."""
        if device not in self._replays:
            make = torch.empty if streams.is_capturing(device) else torch.zeros
            self._replays[device] = make(1, dtype=torch.int64, device=device)
        return self._replays[device]

    def state_dict(self) -> dict[str, Any]:
        self._learn()
        items, before, others = self._last
        return {
            "passes": self.passes,
            "sensitivities": dict(self._sensitivities),
            "items": [list(item) for item in items],
            "bytes_before": before,
            "other_bytes": others,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            sensitivities = {str(k): float(s) for k, s in state["sensitivities"].items()}
            items = [Item(str(key), int(n), int(floor)) for key, n, floor in state["items"]]
            counts = [int(state[key]) for key in ("passes", "bytes_before", "other_bytes")]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f"state is damaged: {error!r}") from None
        wrong: list[object] = [i for i in items if i.tiles < 1 or not 1 <= i.floor <= MAX_RATE]
        wrong += [pair for pair in sensitivities.items() if not 0 < pair[1] < math.inf]
        if wrong:
            raise ValueError(f"state is damaged: it holds {wrong[0]}")
        self.passes, self._sensitivities = counts[0], sensitivities
        self._last, self._rates, self._probes = (items, counts[1], counts[2]), None, []
