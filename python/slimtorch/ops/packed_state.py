"""Checks the saved state of a `PackedTensor`, before anything is allocated on its word.

The buffers' contents need no check: the decoder stays inside them whatever they hold.
"""

import math
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from slimtorch.ops.grouping import MAX_GROUP, MAX_WINDOW_DIMS, Grouping, is_dense
from slimtorch.ops.library import FLOAT_DTYPES
from slimtorch.ops.method import OPTION_COUNTS
from slimtorch.ops.seeds import SEEDS

FORMAT_VERSION = 1
_MOST_VALUES = 2**60  # so that no product of sizes, in bytes, overflows


def _damaged(name: str, wanted: str, got: object) -> ValueError:
    shown = (
        f"a {got.dtype} tensor of shape {tuple(got.shape)} on {got.device}"
        if isinstance(got, Tensor)
        else reprlib.repr(got)
    )
    return ValueError(f"this PackedTensor is damaged: {name} must be {wanted}, got {shown}")


def _are_below(values: object, limits: Sequence[int]) -> bool:
    """Whether it is a tuple with one integer, from 0 on, for each limit."""
    if not isinstance(values, tuple) or len(values) != len(limits):
        return False
    return all(type(n) is int and 0 <= n < limit for n, limit in zip(values, limits, strict=True))


def _sizes(name: str, values: object) -> tuple[int, ...]:
    if not (isinstance(values, tuple) and _are_below(values, [_MOST_VALUES] * len(values))):
        raise _damaged(name, "a tuple of sizes", values)
    return values


def _count(name: str, values: object) -> int:
    """A size of 0 excuses no other: kernels multiply the rest."""
    sizes, reach = _sizes(name, values), 1
    for size in sizes:
        if (reach := reach * max(size, 1)) >= _MOST_VALUES:
            raise _damaged(name, "of fewer than 2**60 values", values)
    return math.prod(sizes)


def _check_layout(state: dict[str, Any]) -> None:
    shape, strides, array = state["shape"], _sizes("strides", state["strides"]), state["array"]
    if _count("shape", shape) != _count("array", array):
        raise _damaged("shape", f"of as many values as the array {reprlib.repr(array)}", shape)
    if not (isinstance(dtype := state["dtype"], torch.dtype) and dtype in FLOAT_DTYPES):
        raise _damaged("dtype", "float32, bfloat16 or float16", dtype)
    fits = len(strides) == len(shape) and all(
        (size - 1) * stride < _MOST_VALUES // len(shape)
        for size, stride in zip(shape, strides, strict=True)
    )
    if not (fits and is_dense(torch.empty_strided(shape, strides, device="meta"))):
        raise _damaged("strides", f"dense for the shape {reprlib.repr(tuple(shape))}", strides)


def _grouping(state: dict[str, Any]) -> Grouping:
    array, window = state["array"], _sizes("window", state["window"])
    if len(window) not in (1, MAX_WINDOW_DIMS) or not 1 <= math.prod(window) <= MAX_GROUP:
        raise _damaged("window", f"1 or 3 extents that span 1 to {MAX_GROUP} values", window)
    if len(array) != len(window) + 2:
        raise _damaged("array", f"of {len(window) + 2} dimensions", array)
    return Grouping(array, window)


def _check_settings(settings: object) -> None:
    if not (
        isinstance(settings, tuple)
        and len(settings) == 3
        and _are_below(settings[::2], (_MOST_VALUES, SEEDS))
        and _are_below(settings[1], OPTION_COUNTS)
    ):
        raise _damaged("settings", "a stride, a method and a seed", settings)


def _buffer(state: dict[str, Any], name: str, dtype: torch.dtype, rank: int) -> Tensor:
    """Being contiguous, it takes the memory that its shape claims."""
    x = state[name]
    if type(x) is not Tensor or x.is_nested:
        raise _damaged(name, "a plain tensor", type(x))
    if (x.dtype, x.ndim, x.layout, x.requires_grad) != (dtype, rank, torch.strided, False):
        raise _damaged(name, f"a strided {dtype} tensor of rank {rank}, with no gradient", x)
    if not x.is_contiguous():
        raise _damaged(name, "contiguous", x)
    return x


def _check_buffers(state: dict[str, Any], tiles: int) -> None:
    data = _buffer(state, "data", torch.int32, 1)
    table = _buffer(state, "table", torch.int64, 2)
    thresholds = _buffer(state, "thresholds", torch.float32, 2)
    if table.shape != (tiles, 2) or table.device != data.device:
        raise _damaged("table", f"of shape ({tiles}, 2) on {data.device}", table)
    if len(thresholds) != 2 or not thresholds.numel() or thresholds.device != data.device:
        raise _damaged("thresholds", f"of shape (2, channels) on {data.device}", thresholds)
    if len(data) <= tiles:  # a record is never empty, and the padding follows
        raise _damaged("data", f"of more than {tiles} words", data)


def check_packed_state(state: object, keys: Collection[str]) -> None:
    if not isinstance(state, dict):
        raise _damaged("its state", "a dict", type(state))
    if type(version := state.get("version")) is not int or version < FORMAT_VERSION:
        raise _damaged("version", "a positive integer", version)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this PackedTensor has format version {version}, and this slimtorch reads "
            f"version {FORMAT_VERSION}: upgrade slimtorch"
        )
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"this PackedTensor is damaged: it lacks {missing}")
    _check_layout(state)
    _check_settings(state["settings"])
    _check_buffers(state, _grouping(state).tiles)
