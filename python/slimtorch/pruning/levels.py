"""How many steps each group may lose, so that the widths that are left are round."""

import numpy as np

from slimtorch.graph.structure import Structure
from slimtorch.graph.ties import Ids

VECTOR = 16  # float32 channels in an AVX-512 register, and 32 bytes of float16


def _multiple(width: int, round_to: int | None) -> int:
    """With none given: the largest power of two up to VECTOR that leaves eight widths to choose."""
    return round_to or min(VECTOR, 1 << max(width // 8, 1).bit_length() - 1)


def allowed_levels(structure: Structure, round_to: int | None) -> list[Ids]:
    """For each group, from 0 upward. None of them empties it."""
    steps = structure.units.steps
    widths = np.zeros_like(steps)
    for layer in structure.filters():
        counts = structure.shares(layer.outputs)[:-1] * len(layer.outputs)
        widths = np.gcd(widths, counts.round().astype(np.int64))
    levels = []
    for count, width in zip(steps.tolist(), widths.tolist(), strict=True):
        lost = np.arange(count)
        left = width * (count - lost) // count
        levels.append(lost[(lost == 0) | (left % _multiple(width, round_to) == 0)])
    return levels
