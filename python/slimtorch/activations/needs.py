"""What the backward of an op needs of a tensor that the op saved."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Exact:
    """Its values as they are."""

    reason: str


class Tolerance(NamedTuple):
    """Under a threshold, an error of up to the threshold times min(share * spread, limit, bend).

    Under a budget, a rate of `floor` or more, in quarters of a bit a value.
    """

    share: float
    floor: int
    limit: float = math.inf
    bend: float = math.inf  # for a function's curvature, so it also binds what a value derives from

    def covers(self, other: "Tolerance") -> bool:
        is_as_fine = self.share <= other.share and self.floor >= other.floor
        return is_as_fine and self.limit <= other.limit and self.bend <= other.bend

    def __and__(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(
            min(self.share, other.share),
            max(self.floor, other.floor),
            min(self.limit, other.limit),
            min(self.bend, other.bend),
        )


# An error in a layer's input reaches one weight's gradient. The others reach all earlier layers.
LAYER = Tolerance(1, 2)
DEPTHWISE = Tolerance(0.6, 2)
PROJECTION = Tolerance(0.7, 2)
NORM = Tolerance(0.3, 8)
GATED = Tolerance(0.5, 8, limit=1)  # masked scores have no gradient, but would swell the spread
SMOOTH = Tolerance(1, 12, bend=0.25)
PRODUCT = Tolerance(0.25, 12, limit=0.5)
SOFTMAX = Tolerance(0.1, 20)
ATTENTION = Tolerance(0.1, 24)
SCORE_LIMIT = 0.4  # on the error of a query or a key, times the size of what it multiplies
RECOMPUTED = Tolerance(0.03, 32)


@dataclass(frozen=True)
class Approximate:
    """Its values, to within a tolerance. The spread is that of a channel.

    A channel is an index of `dim`. By "rows" it is each block of the dimensions from `dim` on. By
    "steps", `dim` is time, and a channel is each place in one step. With no `dim`, any will do.
    """

    tolerance: Tolerance
    dim: int | None = None
    by: Literal["index", "rows", "steps"] = "index"


@dataclass(frozen=True)
class Provisional:
    """Exact until the op's result is seen to flow into a layer, and from then on `then`."""

    then: Approximate
    derived_only: bool = False  # and only if it can be rebuilt from the op's input
    as_roots: bool = False  # for rows of probabilities: their square roots are what is stored


@dataclass(frozen=True)
class Between:
    """Only which values lie strictly between two bounds. A bound that is NaN is no bound."""

    low: float
    high: float = math.nan


@dataclass(eq=False)
class Rectified:
    """Only which values are not zero; none is negative. The next op often wants the values too."""


@dataclass(eq=False)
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


@dataclass(eq=False)
class Shape:
    """No values."""


Lossless = Between | Rectified | TwoValued | WindowIndices
LOSSY = Approximate, Provisional
Need = Exact | Approximate | Provisional | Lossless | Shape

RECTIFIED, TWO_VALUED, SHAPE = Rectified(), TwoValued(), Shape()  # the only ones of each
WEIGHT = Exact("a weight")
STATISTICS = Exact("statistics")
SMALL = Exact("small")
EXCLUDED = Exact("excluded")
