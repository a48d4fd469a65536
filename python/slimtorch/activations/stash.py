"""Holds a value once, in the smallest forms that serve all the ops that saved it."""

import weakref

import torch
from torch import Tensor

from slimtorch.activations.forms import Fixed, Gate, Indices, Mask, probing
from slimtorch.activations.ledger import Entry
from slimtorch.activations.needs import (
    LOSSY,
    RECTIFIED,
    SHAPE,
    Approximate,
    Lossless,
    Need,
    Tolerance,
    WindowIndices,
)
from slimtorch.activations.slot import Slot, unchanged
from slimtorch.activations.values import Fused, Layout, Recipe, Value, dense_like
from slimtorch.ops import codec, streams
from slimtorch.ops.derivation import NOTHING, Derivation
from slimtorch.ops.grouping import Grouping, is_dense, memory, runs
from slimtorch.ops.method import Method
from slimtorch.ops.packed import PackedTensor


class Stash:
    """It holds the tensor until the store settles it, and for good if a reader needs it exact.

    Its work runs on the stream of the first op that saved it, where it is known to be ready.
    """

    def __init__(self, value: Value, like: Tensor, device: torch.device, entry: Entry) -> None:
        self.value, self.entry, value.stash = value, entry, self
        self.dense, self.dtype, self.device = is_dense(like), like.dtype, device
        self.stream = streams.current(device)
        self.tensor: Tensor | None = None
        self.version = 0
        self.exact = False
        self.holds = 0  # provisional readers that are not yet confirmed
        self.is_read = False  # for its values, by an op of its own

        self.rectified = False  # whether a ReLU needs its zeros
        self.wanted: Tolerance | None = None
        self.grouping: Grouping | None = None
        self.any_grouping = True  # whether no reader insists on `grouping`
        self.caps: list[tuple[float, Tensor]] = []  # limits on its error times a gain
        self.mirror: Derivation | None = None  # a norm and the gate of the ReLU behind it

        self.met: Tolerance | None = None
        self.forms: dict[Need, Mask | Gate | Indices] = {}
        self.codes: PackedTensor | Fixed | None = None
        self._recipe: Recipe | None = None
        self.sources: list[Stash] = []
        self._lent: tuple[Tensor, streams.Stream | None] | None = None

    def hold(self, x: Tensor) -> None:
        self.tensor, self.version = x, x._version

    def keep(self, x: Tensor, reason: str, nbytes: int) -> None:
        """From now on every reader gets `x` itself, which costs `nbytes`."""
        self.hold(x)
        self.exact, self.forms = True, {}
        self.codes, self._recipe, self.sources = None, None, []
        self.entry.post("exact", nbytes, reason=reason)

    def want(self, tolerance: Tolerance) -> None:
        self.wanted = tolerance if self.wanted is None else self.wanted & tolerance

    def add_lossless(self, x: Tensor, need: Lossless) -> None:
        if need not in self.forms:
            with streams.on(self.stream):
                x = self.readable(x)
                is_indices = isinstance(need, WindowIndices)
                self.forms[need] = Indices(x, need) if is_indices else Mask(x, need)  # type: ignore[arg-type]
        self.post()

    def readable(self, x: Tensor) -> Tensor:
        streams.protect(x, self.stream)
        return x if self.dense else x.clone()

    def store(self, codes: PackedTensor | Fixed) -> None:
        self.codes, self._recipe, self.sources = codes, None, []
        self.tensor, self.met = None, self.wanted
        self.post()

    def derive(self, recipe: Recipe, sources: list["Stash"]) -> None:
        self.codes, self._recipe, self.sources = None, recipe, sources
        self.tensor, self.met = None, self.wanted
        self.post()

    def roots(self) -> list["Stash"]:
        """The stashes whose stored values it comes from."""
        return [root for source in self.sources for root in source.roots()] or [self]

    def post(self) -> None:
        if self.holds:
            return
        nbytes = 0
        for form in self.forms.values():
            for buffer in form.buffers():
                nbytes += buffer.nbytes
        if isinstance(self.codes, PackedTensor):
            self.entry.post("packed", nbytes, self.codes.pending_size())
        elif self.codes is not None:
            self.entry.post("packed", nbytes + sum(b.nbytes for b in self.codes.buffers()))
        elif self._recipe is not None:
            self.entry.post("derived", nbytes)
        else:
            self.entry.post(next(iter(self.forms.values())).name if self.forms else "shape", nbytes)

    def restore(self, slot: Slot) -> Tensor:
        layout = Layout(slot.shape, slot.strides, self.dtype)
        if slot.need is SHAPE:
            return layout.empty(self.device)
        if slot.need is RECTIFIED and self.tensor is None:
            out = layout.empty(self.device)
            return out.copy_(self.gate(slot, torch.ones_like(out)))
        mask = None if isinstance(slot.need, LOSSY) else slot.need
        values = self._read(layout, mask)
        if mask is None and not probing.is_on:
            self._lent = None
        if self.dense or values.stride() == slot.strides or _attends_alike(slot):
            return values
        return layout.empty(self.device).copy_(values)

    def has_mask(self, need: Need) -> bool:
        return need in self.forms or self.tensor is None

    def gate(self, slot: Slot, gradient: Tensor) -> Tensor:
        """The backward of the ReLU whose output this is, straight from the stored mask."""
        out = self._empty(Layout(slot.shape, slot.strides, self.dtype))
        if gradient.stride() != out.stride():
            gradient = torch.empty_like(out).copy_(gradient)
        holder = self._form(slot.need) if slot.need in self.forms else self.codes
        assert isinstance(holder, Mask | Gate | PackedTensor)
        holder.decode(out, gradient)
        return out

    def _empty(self, layout: Layout) -> Tensor:
        """Dense, in the order of the stored values."""
        if self.dense:
            return layout.empty(self.device)
        return Layout.of(dense_like(layout)).empty(self.device)

    def _form(self, need: Need) -> Mask | Gate | Indices:
        streams.follow(self.stream, self.forms[need].buffers())
        return self.forms[need]

    def _read(self, layout: Layout, mask: Need | None = None) -> Tensor:
        if mask is not None and mask in self.forms:
            self._form(mask).decode(out := self._empty(layout))
            return out
        if self.tensor is not None:
            return unchanged(self.tensor, self.version).as_strided(layout.shape, layout.strides)
        if self._lent and self._lent[1] == streams.current(self.device) and not probing.is_on:
            values = self._lent[0]
        elif self._recipe is not None:
            values = self._rebuild(self._recipe)
        else:
            return self._decode(self._empty(layout), NOTHING)
        return values.as_strided(layout.shape, layout.strides) if self.dense else values

    def _decode(self, out: Tensor, derivation: Derivation) -> Tensor:
        assert self.codes is not None
        if self.stream is not None:
            streams.follow(self.stream, [*self.codes.buffers(), *derivation.tensors()])
        self.codes.decode(out, derivation=derivation)
        return out

    def _rebuild(self, recipe: Recipe) -> Tensor:
        step, operands, layout = recipe
        streams.follow(self.stream, ())
        if isinstance(step, Fused):
            [source] = self.sources
            if isinstance(source.codes, Fixed) and source.tensor is None:  # decodes to any dtype
                return source._decode(layout.empty(self.device), step.derivation)
            if source.codes is not None and source.tensor is None:
                out = layout._replace(dtype=source.dtype).empty(self.device)
                source._decode(out, step.derivation)
                return out if source.dtype is layout.dtype else out.to(layout.dtype)
            out = source._read(operands[0].layout).clone()
            _derive_in_place(out, step.grouping or runs(out, None), step.derivation)
            return out.as_strided(layout.shape, layout.strides).to(layout.dtype)

        pairs = zip(self.sources, operands, strict=True)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = step.function(*(source._lend(*operand[1:]) for source, operand in pairs))
        if Layout.of(values) == layout:
            return values
        return layout.empty(self.device).copy_(values)

    def _lend(self, layout: Layout, mask: Need | None) -> Tensor:
        """Values for a recipe. They are kept for this stash's own reader, whose turn comes next."""
        values = self._read(layout, mask)
        lasting = mask is None and self.is_read and self.tensor is None and not probing.is_on
        if lasting and self._lent is None and torch._C._current_graph_task_id() >= 0:
            self._lent, reference = (values, streams.current(self.device)), weakref.ref(self)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: _recall(reference()))
        return values


def _derive_in_place(x: Tensor, grouping: Grouping, derivation: Derivation) -> None:
    """For an exact source, which a lossless copy takes through the kernel that derives.

    A `PackedTensor` would send its size to the host, which a CUDA graph cannot capture.
    """
    view = memory(x, grouping.shape)
    settings = grouping.window, x.new_zeros(2, 1, dtype=torch.float32), 1, Method(), 0
    table, data, _ = codec.encode(view, *settings)
    codec.decode(view, *settings, table, data, None, *derivation)


def _attends_alike(slot: Slot) -> bool:
    """Whether attention would choose the same kernel for a dense copy of this slice."""
    is_operand = isinstance(slot.need, Approximate) and slot.need.by == "steps"
    return is_operand and not any(n % 8 for n in (slot.shape[-1], *slot.strides[:-1]))


def _recall(stash: Stash | None) -> None:
    if stash is not None:
        stash._lent = None
