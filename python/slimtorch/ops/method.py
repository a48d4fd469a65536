"""The options of the codec, as its ops take them."""

from typing import NamedTuple

FORMS = ("full", "partial", "raw", "graded")
FULL, PARTIAL, RAW, GRADED = range(4)

DIFFERENCES = (None, "max-min", "max-mean", "mean-min")
REPRESENTATIVES = ("mean", "max", "min")
KEEPS = ("both", "max", "min")


class Method(NamedTuple):
    """`difference` and `representative` index the tuples above; the rest are flags."""

    graded: int = 1
    difference: int = 0
    representative: int = 0
    keeps_max: int = 0
    keeps_min: int = 0


OPTION_COUNTS = Method(2, len(DIFFERENCES), len(REPRESENTATIVES), 2, 2)
