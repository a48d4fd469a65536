"""Zeroes, or restores, the slices of many tensors by their units' ages, in one launch.

A program takes BLOCK adjacent elements of one dense tensor, and finds each one's index along the
sliced dimension from its offset. Only elements of chosen slices are touched.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)
ROW = tl.constexpr(7)  # tensor, elements, stride, size, first unit, is a scale, place in `saved`


@triton.jit(do_not_specialize=["floor", "patience"])
def erase_kernel(
    table: tl.tensor,
    work: tl.tensor,
    units: tl.tensor,
    ages: tl.tensor,
    like: tl.tensor,
    saved: tl.tensor,
    floor: tl.tensor,
    patience: tl.tensor,
    share: tl.tensor,
) -> None:
    """`work` has each program's row of `table` and its block there. `like` lends its dtype.

    Slices older than `floor` are zeroed. With a `share`, that of `saved` is put back instead.
    """
    row = table + tl.load(work + 2 * tl.program_id(0)) * ROW
    start = tl.load(work + 2 * tl.program_id(0) + 1) * BLOCK
    stride, size = tl.load(row + 2), tl.load(row + 3)
    lanes = tl.arange(0, BLOCK)
    # One 64-bit division for the block leaves 32-bit ones for its elements.
    beyond = (start % stride + lanes).to(tl.uint32) // stride.to(tl.uint32)
    index = ((start // stride % size).to(tl.uint32) + beyond) % size.to(tl.uint32)
    age = tl.load(ages + tl.load(units + tl.load(row + 4) + index))
    least = tl.where(tl.load(row + 5) != 0, patience, floor)
    chosen = (start + lanes < tl.load(row + 1)) & (age > least)
    resting = chosen & (age <= patience)
    place = tl.load(row).to(like.dtype) + start + lanes
    if saved is not None:
        saved += tl.load(row + 6) + start + lanes
    if share is None:
        if saved is not None:
            tl.store(saved, tl.load(place, resting), resting)
        tl.store(place, tl.zeros((BLOCK,), tl.float32), chosen)
    else:
        wide: tl.constexpr = tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32
        empty = resting & (tl.load(place, resting).to(wide) == 0)
        tl.store(place, tl.load(saved, empty).to(wide) * share, empty)
