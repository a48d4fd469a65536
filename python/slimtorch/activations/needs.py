"""What the backward of an op needs of a tensor that the op saved."""

import math
from dataclasses import dataclass

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Exact:
    """Its values as they are."""

    reason: str


@dataclass(frozen=True)
class Approximate:
    """Its values, to within the context's threshold times min(share * spread, limit).

    The spread is that of a channel. A channel is an index of `channel_dim`, or with `rows`, each
    block of the dimensions from `channel_dim` on.
    """

    channel_dim: int
    share: float = 1.0
    limit: float = math.inf
    rows: bool = False


@dataclass(frozen=True)
class Between:
    """Only which values lie strictly between two bounds. A bound that is NaN is no bound."""

    low: float
    high: float = math.nan


@dataclass(frozen=True)
class Rectified:
    """Only which values are not zero; none is negative. The next op often wants the values too."""


@dataclass(frozen=True)
class TwoValued:
    """Its values, each of which is zero or one positive number."""


@dataclass(frozen=True)
class WindowIndices:
    """Its values, each of which points into one window of a max pooling's input."""

    size: Triple
    window: Triple
    stride: Triple
    padding: Triple
    dims: int


@dataclass(frozen=True)
class Shape:
    """No values."""


Need = Exact | Approximate | Between | Rectified | TwoValued | WindowIndices | Shape

RECTIFIED, TWO_VALUED, SHAPE = Rectified(), TwoValued(), Shape()
WEIGHT = Exact("a weight")
STATISTICS = Exact("statistics")
SMALL = Exact("small")
EXCLUDED = Exact("excluded")
