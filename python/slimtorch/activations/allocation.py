"""Shares out a number of bytes among tensors, so that the gradient's error is least."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from slimtorch.ops import fixed
from slimtorch.ops.fixed_reference import MAX_RATE

_NOISE = {rate: fixed.noise(rate) for rate in range(1, MAX_RATE + 1)}


class Claim(NamedTuple):
    """One tensor's claim on the budget. Rates are in quarters of a bit a value."""

    tiles: int
    floor: int  # the lowest rate that is safe
    sensitivity: float  # the squared error of the gradients for each unit of the codec's noise


def prior(floor: int) -> float:
    """The sensitivity to assume where none is measured. It is four times as much for each bit
    that a reader needs, up to a bound past which the floor itself is enough."""
    return min(2 ** (floor / 2 - 1), 32.0)


def allocate(claims: Sequence[Claim], nbytes: float) -> list[int]:
    """A rate for each claim. They fit in `nbytes` unless the floors alone do not."""
    rates = [claim.floor for claim in claims]
    left = nbytes - sum(fixed.nbytes(claim.tiles, claim.floor) for claim in claims)

    def offer(index: int) -> tuple[float, int, int]:
        (tiles, _, sensitivity), rate = claims[index], rates[index]
        cost = fixed.nbytes(tiles, rate + 1) - fixed.nbytes(tiles, rate)
        return sensitivity * (_NOISE[rate + 1] - _NOISE[rate]) / cost, cost, index

    offers = sorted(offer(index) for index, rate in enumerate(rates) if rate < MAX_RATE)
    while offers:
        _, cost, index = heapq.heappop(offers)
        if cost <= left:
            left -= cost
            rates[index] += 1
            if rates[index] < MAX_RATE:
                heapq.heappush(offers, offer(index))
    return rates
