"""Holds a saved tensor once, in the smallest forms that serve all the ops that saved it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from slimtorch.activations.forms import Form, lossless_form
from slimtorch.activations.needs import Approximate, Exact, Lossless, Need, Rectified, Shape
from slimtorch.activations.ledger import Entry
from slimtorch.ops.grouping import Grouping, dense, is_dense, memory, runs
from slimtorch.ops.method import DIFFERENCES, Method
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.spread import channel_thresholds

# A collapsed group is biased, so only those that are flat well within the bound collapse.
_METHOD = Method(difference=DIFFERENCES.index("max-min"))


class Slot:
    """What one autograd node holds in place of one tensor."""

    __slots__ = ("has_history", "need", "shape", "stash", "strides", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = tensor._version
        self.has_history = tensor.grad_fn is not None
        self.shape = None if tensor.is_nested else tensor.shape
        self.stash: Stash | None = None

    def release(self, stash: "Stash", need: Need) -> None:
        assert self.tensor is not None
        self.stash, self.need, self.strides = stash, need, self.tensor.stride()
        self.tensor = None

    def restore(self) -> Tensor:
        if self.stash is not None:
            return self.stash.restore(self)
        assert self.tensor is not None
        return unchanged(self.tensor, self.version)


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch's own check, which saved-tensor hooks switch off."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version "
            f"{tensor._version}; expected version {version} instead."
        )
    return tensor


class Stash:
    """One stretch of memory, or one slice of it, at one version."""

    def __init__(self, x: Tensor, entry: Entry) -> None:
        self.entry = entry
        self.exact = False
        self._like = (x.dtype, x.device)
        self._dense = is_dense(x)
        self._stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        self._tensor: Tensor | None = None  # exact, or a ReLU's output that awaits the next op
        self._version = 0
        self._forms: dict[Need, Form] = {}
        self._packed: PackedTensor | None = None
        self._grouping: Grouping | None = None

    def keep(self, x: Tensor, need: Exact, nbytes: int) -> None:
        """From now on every reader gets `x` itself, which costs `nbytes` more."""
        if not self.exact:
            self.exact, self._packed, self._forms = True, None, {}
            self._tensor, self._version = x, x._version
            self.entry.post("exact", nbytes, reason=need.reason)

    def postpone(self, x: Tensor) -> None:
        """Holds a ReLU's output until `settle`, so that mask and values can take one pass."""
        self._tensor, self._version = x, x._version

    def settle(self) -> None:
        x = self._tensor
        if self.exact or x is None:
            return
        if x._version == self._version:
            self.add_lossless(x, Rectified())
            self._tensor = None
        else:
            self.exact = True  # and backward will raise
            self.entry.post("exact", x.nbytes, reason="changed in place")

    def add_lossless(self, x: Tensor, need: Lossless) -> None:
        with self._own_stream(x):
            if need not in self._forms and not (self._packed and isinstance(need, Rectified)):
                self._forms[need] = lossless_form(x if need == Shape() else dense(x), need)
        self._post()

    def add_approximate(self, x: Tensor, need: Approximate, scale: float, seed: int) -> bool:
        """Returns False if the tensor is packed already, along other channels."""
        grouping = runs(x if self._dense else torch.empty_like(x, device="meta"), need.channel_dim)
        with self._own_stream(x):
            if self._packed is None:
                x = dense(x)
                thresholds = channel_thresholds(memory(x, grouping.shape), scale)
                self._packed = PackedTensor(
                    x, grouping, thresholds, grouping.shape[2], _METHOD, seed
                )
                self._grouping, self._tensor = grouping, None
                self._forms.pop(Rectified(), None)
                self._post()
        return grouping == self._grouping

    def trim(self, wait: bool) -> bool:
        """As `PackedTensor.trim`."""
        return self._packed is None or self._packed.trim(wait)

    def restore(self, slot: Slot) -> Tensor:
        assert slot.shape is not None
        if self._tensor is not None:
            return unchanged(self._tensor, self._version).as_strided(slot.shape, slot.strides)
        dtype, device = self._like
        out = torch.empty_strided(slot.shape, slot.strides, dtype=dtype, device=device)
        if isinstance(slot.need, Shape):
            return out
        if (
            self._stream is not None
            and (current := torch.cuda.current_stream(device)) != self._stream
        ):
            current.wait_stream(self._stream)
            for buffer in self._buffers():
                buffer.record_stream(current)
        flat = out if self._dense else torch.empty_like(out)
        if form := self._forms.get(slot.need):
            form.decode(flat)
        else:
            assert self._packed is not None
            self._packed.decode(flat, support=isinstance(slot.need, Rectified))
        return out if self._dense else out.copy_(flat)

    @contextlib.contextmanager
    def _own_stream(self, x: Tensor) -> Iterator[None]:
        """Runs on the stream of the first op that saved the tensor, where it is known to be ready.

        Plain training would have held `x` until backward, so its memory must not be reused while
        any stream that has an op on it may still be behind.
        """
        if self._stream is None:
            yield
            return
        x.record_stream(torch.cuda.current_stream(x.device))
        x.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield

    def _buffers(self) -> list[Tensor]:
        holders: list[Form | PackedTensor] = [*self._forms.values()]
        if self._packed is not None:
            holders.append(self._packed)
        return [buffer for holder in holders for buffer in holder.buffers()]

    def _post(self) -> None:
        forms = list(self._forms.values())
        nbytes = sum(buffer.nbytes for form in forms for buffer in form.buffers())
        if self._packed is None:
            self.entry.post(min((form.name for form in forms), default="mask"), nbytes)
        else:
            self.entry.post("packed", nbytes, self._packed._size)
