"""Holds a saved tensor once, in the smallest forms that serve all the ops that saved it."""

import math

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from slimtorch.activations.forms import Indices, Mask
from slimtorch.activations.ledger import Entry
from slimtorch.activations.needs import (
    RECTIFIED,
    SHAPE,
    Approximate,
    Between,
    Need,
    Rectified,
    TwoValued,
    WindowIndices,
)
from slimtorch.ops import streams
from slimtorch.ops.grouping import Grouping, is_dense, memory, row_runs, runs
from slimtorch.ops.method import DIFFERENCES, Method
from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.spread import channel_thresholds

# A collapsed group is biased, so only those that are flat well within the bound collapse.
_METHOD = Method(difference=DIFFERENCES.index("max-min"))


class Slot:
    """What one autograd node holds in place of one tensor: the tensor itself, until `release`."""

    __slots__ = ("has_history", "need", "shape", "stash", "strides", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.version = tensor._version
        self.has_history = tensor.grad_fn is not None
        self.stash: Stash | None = None

    def release(self, stash: "Stash", need: Need) -> None:
        self.stash, self.need = stash, need
        self.shape, self.strides = self.tensor.shape, self.tensor.stride()
        del self.tensor

    @_disable_dynamo
    def restore(self) -> Tensor:
        if self.stash is None:
            return _unchanged(self.tensor, self.version)
        return self.stash.restore(self)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch's own check, which saved-tensor hooks switch off."""
    if tensor._version != version:
        shape = "" if tensor.is_nested else f" of shape {list(tensor.shape)}"
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor{shape} is at version {tensor._version}; "
            f"expected version {version} instead."
        )
    return tensor


class Stash:
    """One stretch of memory, or one slice of it, at one version.

    Its work runs on the stream of the first op that saved it, where it is known to be ready.
    """

    def __init__(self, x: Tensor, entry: Entry) -> None:
        self.entry = entry
        self.exact = False
        self._dtype, self._device, self._dense = x.dtype, x.device, is_dense(x)
        self._stream = streams.current(self._device)
        self._tensor: Tensor | None = None  # exact, or a ReLU's output that awaits the next op
        self._version = 0
        self._forms: dict[Need, Mask | Indices] = {}
        self._packed: PackedTensor | None = None
        self._grouping: Grouping | None = None
        self._tolerance = math.inf, math.inf  # the share and the limit of `_packed`

    def keep(self, x: Tensor, reason: str, nbytes: int) -> None:
        """From now on every reader gets `x` itself, which costs `nbytes`."""
        self.exact, self._packed, self._forms = True, None, {}
        self._tensor, self._version = x, x._version
        self.entry.post("exact", nbytes, reason=reason)

    def postpone_mask(self, x: Tensor) -> None:
        """Holds a ReLU's output until `settle`, so that mask and values can take one pass."""
        self._tensor, self._version = x, x._version

    def settle(self) -> None:
        x = self._tensor
        if self.exact or x is None:
            return
        if x._version == self._version:
            self._tensor = None
            self.add_lossless(x, RECTIFIED)
        else:
            self.exact = True  # and backward will raise
            self.entry.post("exact", x.nbytes, reason="changed in place")

    def add_lossless(
        self, x: Tensor, need: Between | Rectified | TwoValued | WindowIndices
    ) -> None:
        if need in self._forms or (need is RECTIFIED and self._packed is not None):
            return
        with streams.on(self._stream):
            x = self._readable(x)
            self._forms[need] = (
                Indices(x, need) if isinstance(need, WindowIndices) else Mask(x, need)
            )
        self._post()

    def add_approximate(self, x: Tensor, need: Approximate, threshold: float, seed: int) -> bool:
        """Returns False if the tensor is packed already, along other channels."""
        like = x if self._dense else torch.empty_like(x, device="meta")
        grouping = row_runs(like, need.channel_dim) if need.rows else runs(like, need.channel_dim)
        if self._packed is not None and grouping != self._grouping:
            return False
        tolerance = min(need.share, self._tolerance[0]), min(need.limit, self._tolerance[1])
        if tolerance != self._tolerance:  # the first reader, or a stricter one
            scale, limit = (threshold and threshold * factor for factor in tolerance)
            with streams.on(self._stream):
                x = self._readable(x)
                thresholds = channel_thresholds(memory(x, grouping.shape), scale, limit)
                self._packed = PackedTensor(
                    x, grouping, thresholds, grouping.shape[2], _METHOD, seed
                )
            self._grouping, self._tolerance, self._tensor = grouping, tolerance, None
            if self._forms:
                self._forms.pop(RECTIFIED, None)
            self._post()
        return True

    def trim(self, wait: bool) -> bool:
        """As `PackedTensor.trim`."""
        return self._packed is None or self._packed.trim(wait)

    def restore(self, slot: Slot) -> Tensor:
        if self._tensor is not None:
            return _unchanged(self._tensor, self._version).as_strided(slot.shape, slot.strides)
        out = self._empty(slot)
        if slot.need is SHAPE:
            return out
        if slot.need is RECTIFIED:
            return out.copy_(self.rectify(slot, torch.ones_like(out)))
        dense = out if self._dense else torch.empty_like(out)
        self._holder(slot.need).decode(dense)
        return out if self._dense else out.copy_(dense)

    def rectify(self, slot: Slot, gradient: Tensor) -> Tensor:
        """The backward of the ReLU whose output this is, straight from the stored mask."""
        if self._tensor is not None:
            return torch.ops.aten.threshold_backward(gradient, self.restore(slot), 0)
        out = self._empty(slot) if self._dense else torch.empty_like(self._empty(slot))
        if gradient.stride() != out.stride():
            gradient = torch.empty_like(out).copy_(gradient)
        holder = self._holder(RECTIFIED)
        assert not isinstance(holder, Indices)
        holder.decode(out, gradient)
        return out

    def _empty(self, slot: Slot) -> Tensor:
        return torch.empty_strided(slot.shape, slot.strides, dtype=self._dtype, device=self._device)

    def _holder(self, need: Need) -> Mask | Indices | PackedTensor:
        if self._forms and (form := self._forms.get(need)):
            streams.follow(self._stream, form.buffers())
            return form
        assert self._packed is not None
        return self._packed

    def _readable(self, x: Tensor) -> Tensor:
        streams.protect(x, self._stream)
        return x if self._dense else x.clone()

    def _post(self) -> None:
        forms = self._forms.values()
        nbytes = sum(buffer.nbytes for form in forms for buffer in form.buffers())
        if self._packed is None:
            self.entry.post(next(iter(forms)).name, nbytes)
        else:
            self.entry.post("packed", nbytes, self._packed.pending_size())
