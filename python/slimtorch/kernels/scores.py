"""score = |gamma| * ||F||, where F[s] = sum over c of |w[c, s]|^p, or the maximum for p = 0 here.

One warp scores one filter and reads each weight once. Its lanes run along the channels where those
are adjacent in memory, and else along the kernel's positions, so that loads coalesce in either
layout. Filters are a few kilobytes, so many small programs keep more loads in flight than few
large ones.
"""

import triton
import triton.language as tl

ROW = tl.constexpr(9)  # weight, gamma, beta, first filter, channels, positions, three strides


@triton.jit
def _fold(total: tl.tensor, w: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER == 0:
        return tl.maximum(total, tl.abs(w), tl.PropagateNan.ALL)
    return total + (w * w if POWER == 2 else tl.abs(w))


@triton.jit
def _squares(
    weight: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    channel_stride: tl.tensor,
    position_stride: tl.tensor,
    POWER: tl.constexpr,
    SUM: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tl.tensor:
    squares = tl.zeros((POSITIONS,), SUM)
    first = 0
    while first < positions:
        s = first + tl.arange(0, POSITIONS)[None, :]
        total = tl.zeros((CHANNELS, POSITIONS), SUM)
        start = 0
        while start < channels:
            c = start + tl.arange(0, CHANNELS)[:, None]
            place = weight + c.to(tl.int64) * channel_stride + s.to(tl.int64) * position_stride
            total = _fold(total, tl.load(place, (c < channels) & (s < positions), 0).to(SUM), POWER)
            start += CHANNELS
        if POWER == 0:  # tl.max drops NaN
            attention = tl.max(total, 0) + tl.sum(tl.where(total == total, 0, total), 0)
        else:
            attention = tl.sum(total, 0)
        squares += attention * attention
        first += POSITIONS
    return tl.sum(squares)


@triton.jit
def _norm(
    weight: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    channel_stride: tl.tensor,
    position_stride: tl.tensor,
    POWER: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    if channel_stride == 1:
        squares = _squares(weight, channels, positions, 1, position_stride, POWER, SUM, 512, 1)
    else:
        squares = _squares(
            weight, channels, positions, channel_stride, position_stride, POWER, SUM, 32, 16
        )
    return tl.sqrt(squares)


@triton.jit
def filter_scores_kernel(
    out: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    filter_stride: tl.tensor,
    channel_stride: tl.tensor,
    position_stride: tl.tensor,
    gamma_stride: tl.tensor,
    POWER: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    sums: tl.constexpr = out.dtype.element_ty
    weight += index * filter_stride
    score = _norm(weight, channels, positions, channel_stride, position_stride, POWER, sums)
    if gamma is not None:
        score *= tl.abs(tl.load(gamma + index * gamma_stride).to(sums))
    tl.store(out + index, score)


@triton.jit
def model_scores_kernel(
    out: tl.tensor,
    table: tl.tensor,
    work: tl.tensor,
    like_weight: tl.tensor,
    like_gamma: tl.tensor,
    POWER: tl.constexpr,
) -> None:
    """`work` has each program's row of `table` and its filter there. The `like_` lend dtypes."""
    sums: tl.constexpr = tl.float64 if like_weight.dtype.element_ty == tl.float64 else tl.float32
    row = table + tl.load(work + 2 * tl.program_id(0)) * ROW
    index = tl.load(work + 2 * tl.program_id(0) + 1)
    weight = tl.load(row).to(like_weight.dtype) + index * tl.load(row + 6)
    channels, positions = tl.load(row + 4).to(tl.int32), tl.load(row + 5).to(tl.int32)
    score = _norm(weight, channels, positions, tl.load(row + 7), tl.load(row + 8), POWER, sums)
    gamma, beta = tl.load(row + 1), tl.load(row + 2)
    if gamma != 0:
        scale = tl.abs(tl.load(gamma.to(like_gamma.dtype) + index).to(sums))
        score *= scale
        if beta != 0:
            shift = tl.load(beta.to(like_gamma.dtype) + index).to(sums)
            score *= 0.5 + 0.5 * tl.erf(shift / scale * 0.7071067811865476)
    tl.store(out + tl.load(row + 3) + index, score)
