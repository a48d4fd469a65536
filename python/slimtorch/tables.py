"""Plain-text tables for reports."""

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"([-+]?[\d.]+[x%]?|-|nan|inf)?")


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.3f}"


def times(before: float, after: float) -> str:
    return f"{before / after:.1f}x" if before and after else "-"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of numbers are aligned to the right."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        width = max(map(len, [title, *cells]))
        align = str.rjust if all(map(_NUMBER.fullmatch, cells)) else str.ljust
        columns.append([align(cell, width) for cell in (title, "-" * width, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
