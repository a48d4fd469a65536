"""A tensor in the codec's format."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimtorch.ops import codec, streams
from slimtorch.ops.codec_reference import read_forms
from slimtorch.ops.derivation import NOTHING, Derivation
from slimtorch.ops.grouping import Grouping, memory
from slimtorch.ops.method import FORMS
from slimtorch.ops.packed_state import FORMAT_VERSION, check_packed_state

_STORED = {  # keys of the saved state, and their attributes
    "shape": "shape",
    "dtype": "dtype",
    "strides": "_strides",
    "array": "_view",
    "window": "_window",
    "settings": "_settings",
    "thresholds": "_thresholds",
    "table": "_table",
    "data": "_data",
}


class Size:
    """The bytes of a packed tensor. On a GPU they reach the host behind the kernel that packs."""

    def __init__(self, words: Tensor, other_bytes: int, stream: streams.Stream | None) -> None:
        self._other_bytes = other_bytes
        self._words, self._event = words, None
        if stream is not None:
            self._words = words.to("cpu", non_blocking=True)
            self._event = stream.record_event()

    def known(self) -> bool:
        """A query would end a CUDA graph's capture with an error."""
        return self._event is None or (not streams.is_capturing() and self._event.query())

    def words(self) -> int:
        """Blocks until that kernel is done. Work that was queued after it keeps the GPU busy."""
        if self._event is not None:
            self._event.synchronize()
        return int(self._words) + 1  # the padding

    def nbytes(self) -> int:
        return 4 * self.words() + self._other_bytes


class PackedTensor:
    """What `pack` returns and `unpack` restores. `torch.save` and `torch.load` handle it."""

    def __init__(
        self,
        x: Tensor,
        grouping: Grouping,
        thresholds: Tensor,
        channel_stride: int,
        method: Sequence[int],
        seed: int,
    ) -> None:
        """Encodes the dense tensor `x`. On a GPU a scratch buffer is held until `trim`."""
        self.shape, self.dtype, self._strides = x.shape, x.dtype, x.stride()
        self._view, self._window = grouping
        self._thresholds = thresholds
        self._settings = (channel_stride, tuple(method), seed)
        self._table: Tensor
        self._data: Tensor
        self._table, self._data, words = codec.encode(
            memory(x, self._view), self._window, thresholds, *self._settings
        )
        self._stream = streams.current(x.device)  # where the buffers are written
        self._size = Size(words, self._table.nbytes + thresholds.nbytes, self._stream)
        self._trimmed = False

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, after `trim`."""
        self.trim()
        return sum(t.nbytes for t in self.buffers())

    @property
    def shares(self) -> dict[str, float]:
        """The share of groups in each form: full, partial, raw and graded."""
        groups = Grouping(self._view, self._window).groups
        streams.follow(self._stream, self.buffers())
        counts = read_forms(self._table)[:groups].bincount(minlength=len(FORMS)).tolist()
        return {form: count / (groups or 1) for form, count in zip(FORMS, counts, strict=True)}

    def stride(self) -> tuple[int, ...]:
        """The strides that `unpack` gives."""
        return self._strides

    def pending_size(self) -> Size:
        """Gives `nbytes` later on, without holding the buffers."""
        return self._size

    def buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        """The table, the data and the thresholds."""
        return self._table, self._data, self._thresholds

    def trim(self, wait: bool = True) -> bool:
        """Frees the scratch buffer of a GPU pack. Returns False if that means waiting and `wait`
        forbids it."""
        if self._trimmed or not (wait or self._size.known()):
            return self._trimmed
        words = self._size.words()
        if self._data.numel() > words:
            with streams.on(self._stream):
                self._data = self._data[:words].clone()
        self._trimmed = True
        return True

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedTensor":
        """The same packed tensor on `device`."""
        device = torch.device(device)
        moved = copy.copy(self)  # trims, and waits for the stream that packed
        moved._table, moved._data, moved._thresholds = (
            t.to(device, non_blocking=non_blocking) for t in self.buffers()
        )
        moved._stream = streams.current(moved.device)
        return moved

    def empty(self) -> Tensor:
        """An uninitialised tensor like the original."""
        return torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device=self.device)

    def decode(
        self, out: Tensor, gradient: Tensor | None = None, derivation: Derivation = NOTHING
    ) -> Tensor:
        """Fills the memory of the dense tensor `out`.

        Given a `gradient` in the same layout, `out` gets that, but 0 wherever a zero was packed.
        """
        streams.follow(self._stream, self.buffers())
        flat = memory(out, self._view)
        gradient = None if gradient is None else memory(gradient, self._view)
        settings = self._window, self._thresholds, *self._settings
        codec.decode(flat, *settings, self._table, self._data, gradient, *derivation)
        return out

    def __getstate__(self) -> dict[str, Any]:
        self.trim()
        streams.follow(self._stream, self.buffers())
        return {"version": FORMAT_VERSION, **{key: getattr(self, a) for key, a in _STORED.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_packed_state(state, _STORED)
        for key, attribute in _STORED.items():
            setattr(self, attribute, state[key])
        self.shape, self._stream, self._trimmed = torch.Size(self.shape), None, True

    def __repr__(self) -> str:
        return (
            f"PackedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', nbytes={self.nbytes})"
        )


torch.serialization.add_safe_globals([PackedTensor])
