"""`pack` and `unpack`: the codec as users call it."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from slimtorch.checks import check_choice, check_number
from slimtorch.ops import streams
from slimtorch.ops.grouping import dense, runs, window_of, windows
from slimtorch.ops.launching import upload
from slimtorch.ops.library import check_float_tensor
from slimtorch.ops.method import DIFFERENCES, KEEPS, REPRESENTATIVES, Method
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.seeds import SEEDS, fresh_seed

_LARGEST = torch.finfo(torch.float32).max


def check_threshold(name: str, value: object) -> float:
    if not (number := check_number(name, value)) >= 0:
        raise ValueError(f"{name} must be 0 or more, got {value!r}")
    return number


def _rounded_down(exact: np.ndarray) -> np.ndarray:
    """To float32, so that the bound holds for the number given."""
    row = np.minimum(exact, _LARGEST).astype(np.float32)
    return np.where(row > exact, np.nextafter(row, np.float32(0)), row)


@functools.lru_cache(256)
def _single_row(threshold: float) -> np.ndarray:
    return _rounded_down(np.array([threshold]))


def _threshold_row(name: str, value: float | Tensor, channels: int) -> np.ndarray:
    if isinstance(value, Tensor):
        if value.numel() not in (1, channels):
            raise ValueError(
                f"{name} must be a number or hold one for each of {channels} channels, "
                f"got shape {tuple(value.shape)}"
            )
        exact = value.detach().cpu().double().numpy().reshape(-1)
        check_threshold(name, float(exact.min(initial=0)))
        return _rounded_down(exact)
    return _single_row(check_threshold(name, value))


def _thresholds(first: float | Tensor, second: float | Tensor | None, channels: int) -> np.ndarray:
    full = _threshold_row("threshold", first, channels)
    partial = _threshold_row("partial_threshold", 0 if second is None else second, channels)
    if second is not None and (partial < full).any():
        raise ValueError(f"partial_threshold must be at least threshold ({first}), got {second}")
    rows = np.zeros((2, max(len(full), len(partial))), np.float32)
    rows[0], rows[1] = full, partial
    return rows


def pack(
    x: Tensor,
    threshold: float | Tensor,
    *,
    group: int | Sequence[int] | None = None,
    channel_dim: int | None = None,
    graded: bool = True,
    difference: Literal["max-min", "max-mean", "mean-min"] | None = None,
    representative: Literal["mean", "max", "min"] = "mean",
    partial_threshold: float | Tensor | None = None,
    keep: Literal["both", "max", "min"] = "both",
    seed: int | None = None,
    non_blocking: bool = False,
) -> PackedTensor:
    """Compresses `x` so that every value comes back within `threshold`.

    Zeros, infinities and NaNs come back as they were, and threshold 0 is lossless.

    Args:
        x: A float32, bfloat16 or float16 tensor of any shape and strides.
        threshold: The largest absolute error, or a tensor with one for each channel.
        group: A window over the last dimensions, of up to 64 values. By default a group is a run
            of 64 consecutive values of one channel.
        channel_dim: By default 1; but under one threshold, a matrix or vector is one channel.
        graded: With False there are only the full, partial and raw forms, chosen by `difference`
            alone. docs/codec.md gives the bound that then holds.
        difference: What must be below `threshold` for a group to collapse. By default any group
            collapses that stays within the bound; with `graded=False` it is "max-min".
        representative: The value that a collapsed group keeps.
        partial_threshold: Allows the partial form for groups whose difference is below it.
        keep: The extremes that the partial form keeps.
        seed: Of the dither. By default it is new in each call and follows `torch.manual_seed`.
        non_blocking: On a GPU, return without waiting for the packed size. A scratch buffer as
            large as `x` is then held until `trim()`.
    """
    check_float_tensor("x", x)
    if streams.is_capturing(x.device):
        raise RuntimeError(
            "pack cannot be captured in a CUDA graph: the size of its result depends on the values"
        )
    partial = partial_threshold is not None
    check_choice("keep", keep, KEEPS)
    method = Method(
        graded=check_choice("graded", graded, (False, True)),
        difference=check_choice("difference", difference, DIFFERENCES) or int(not graded),
        representative=check_choice("representative", representative, REPRESENTATIVES),
        keeps_max=int(partial and keep != "min"),
        keeps_min=int(partial and keep != "max"),
    )
    if seed is not None and not (type(seed) is int and 0 <= seed < SEEDS):
        raise ValueError(f"seed must be an int from 0 to 2**63 - 1, got {seed!r}")
    if channel_dim is None:
        several = any(
            isinstance(t, Tensor) and t.numel() > 1 for t in (threshold, partial_threshold)
        )
        channel_dim = 1 if x.ndim >= (2 if several else 3) else None
    elif type(channel_dim) is not int or not -x.ndim <= channel_dim < x.ndim:
        raise ValueError(
            f"channel_dim must be a dimension of x, of shape {tuple(x.shape)}, got {channel_dim!r}"
        )
    channels = 1 if channel_dim is None else max(x.size(channel_dim), 1)
    thresholds = _thresholds(threshold, partial_threshold, channels)

    if group is None:
        x = dense(x.detach())
        grouping = runs(x, channel_dim)
    else:
        window = window_of(x, group)
        if channel_dim is not None and thresholds.shape[1] > 1 and window[channel_dim] > 1:
            raise ValueError(
                f"group {group!r} spans channels (dimension {channel_dim}), "
                "which have a threshold each"
            )
        x, grouping = windows(x.detach(), window)
    packed = PackedTensor(
        x,
        grouping,
        upload(thresholds, x.device),
        1 if channel_dim is None else x.stride(channel_dim),
        method,
        fresh_seed() if seed is None else seed,
    )
    if not non_blocking:
        packed.trim()
    return packed


def unpack(packed: PackedTensor, *, out: Tensor | None = None) -> Tensor:
    """Restores a packed tensor, with the original's shape, dtype and order of dimensions in memory.

    `out`, if given, is filled and returned. It must have that shape, dtype and device.
    """
    if not isinstance(packed, PackedTensor):
        raise TypeError(f"packed must be a PackedTensor, got {type(packed).__name__}")
    if out is None:
        return packed.decode(packed.empty())
    check_float_tensor("out", out)
    wanted, got = ((tuple(t.shape), t.dtype, t.device) for t in (packed, out))
    if got != wanted or out.requires_grad:
        raise ValueError(
            f"out must have shape, dtype and device {wanted} and not require grad, "
            f"got {got} with requires_grad={out.requires_grad}"
        )
    if out.stride() != packed.stride():
        return out.copy_(unpack(packed))
    torch.autograd.graph.increment_version(out)
    return packed.decode(out)
