"""Sees each torch call, and tells the store what backward needs of the tensors that it saved."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slimtorch.activations import attention, compiled, policy, recipes, relu
from slimtorch.activations.flow import Flow
from slimtorch.activations.forms import Gate
from slimtorch.activations.layers import Layers
from slimtorch.activations.needs import (
    EXCLUDED,
    GATED,
    LOSSY,
    WEIGHT,
    Approximate,
    Between,
    Exact,
    Need,
    Provisional,
)
from slimtorch.activations.probe import Probe
from slimtorch.activations.slot import Slot
from slimtorch.activations.stash import Stash
from slimtorch.activations.store import Store
from slimtorch.activations.values import Operand, has_plain_memory, is_parameter
from slimtorch.layer_selectors import Selector

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_OPAQUE = Exact("read by a custom autograd Function, a checkpoint or compiled code")
_EXPOSING = {Tensor.data.__get__, Tensor.data_ptr, Tensor.numpy, Tensor.untyped_storage}  # type: ignore[attr-defined]
# Frequent calls that neither save nor allocate.
_IDLE = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad")
    ),
    *(Tensor.size, Tensor.dim, Tensor.view, Tensor.transpose, Tensor.permute, Tensor.expand),
    *(Tensor.unsqueeze, Tensor.unbind, Tensor.chunk, Tensor.split),
}
_SAVE_A_CLONE = {F.silu, F.mish, F.hardswish}  # of their input, when they work in place


def _tensors(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if has_plain_memory(value):
            found.append(value)
        elif isinstance(value, (tuple, list)) and value and not isinstance(value[0], int):
            found += _tensors(value)
    return found


def top_pack_hook() -> object:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


class Watcher(TorchFunctionMode):
    def __init__(self, store: Store, exclude: tuple[Selector, ...], probe: Probe | None) -> None:
        super().__init__()
        self.layers = Layers(exclude, _step_aside)
        self.paused = False  # by a context inside this one
        self.store = store
        self._memories, self._flow, self._probe = store.memories, Flow(), probe
        self._slots: list[Slot] | None = None  # saved by the call in progress
        self._bases: list[Tensor] = []  # of those
        self._declared: list[tuple[weakref.ref[Any], weakref.ref[Tensor], Need]] = []
        self._entered_in = self._whereabouts()
        self._first_node = torch._C._autograd._get_sequence_nr()

    @staticmethod
    def _whereabouts() -> tuple[int, int]:
        return threading.get_ident(), torch._C._current_graph_task_id()

    def takes_saves(self) -> bool:
        """Whether what is saved now comes here, to be compressed."""
        return (
            top_pack_hook() == self.pack
            and not (self.paused or self.layers.current.excluded)
            and self._whereabouts() == self._entered_in
        )

    def declare(self, owner: object, needs: Iterable[tuple[Tensor, Need]]) -> None:
        """Each tensor is about to be saved once, if `owner` lives, by code that no rule covers."""
        self._declared = [
            entry for entry in self._declared if entry[0]() and entry[1]() is not None
        ]
        self._declared += [
            (weakref.ref(owner), weakref.ref(x), need) for x, need in needs if not is_parameter(x)
        ]

    def _declared_need(self, tensor: Tensor) -> Need | None:
        for place, (owner, declared, need) in enumerate(self._declared):
            if owner() and (x := declared()) is not None and x.is_set_to(tensor):
                del self._declared[place]
                return need
        return None

    @compiled.inlined_or_eager
    def pack(self, tensor: Tensor) -> Slot:
        """The saved-tensor hook. What a backward pass saves is left alone."""
        if self._slots is not None:
            return self._pack(tensor)
        with torch._C.DisableTorchFunction():
            return self._pack(tensor)

    def _pack(self, tensor: Tensor) -> Slot:
        slot = Slot(tensor)
        # Parameters, the most common case, are the caller's wherever they were made.
        if type(tensor) is not Tensor or self._whereabouts() != self._entered_in:
            return slot
        if not has_plain_memory(tensor) or is_parameter(tensor) or compiled.has_counted(tensor):
            return slot
        if self._made_unseen(tensor):
            self._memories.note_made(tensor.untyped_storage())
        if self._slots is None:
            self._save(slot, self._declared_need(tensor) or _OPAQUE)
            if self.store.is_crowded():
                self.store.settle()
        else:
            self._slots.append(slot)
            self._bases.append(tensor if tensor._base is None else tensor._base)
        return slot

    def _made_unseen(self, tensor: Tensor) -> bool:
        """Whether it looks like the work of compiled code or an extension, which no mode sees."""
        if tensor._base is not None or tensor._version != 0:
            return False
        if (node := tensor.grad_fn) is not None:
            return node._sequence_nr() >= self._first_node
        return self._slots is None and not tensor.requires_grad

    @compiled.inlined_or_eager
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if compiled.is_tracing() or func in _IDLE or self._whereabouts() != self._entered_in:
            return func(*args, **kwargs)
        if func in _EXPOSING and has_plain_memory(args[0]):
            self._memories.forget(args[0])
        elif func is F.multi_head_attention_forward and all(t is Tensor for t in types):  # type: ignore[attr-defined]
            with self:
                return attention.opened(func)(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            call = attention.Attention(*args, **kwargs)
            if self._recomputes() and call.suits():
                return self._attend(call)
        return self._watch(func, args, kwargs)

    def _recomputes(self) -> bool:
        return not self.store.coder.is_lossless and relu.is_plain_autograd() and self.takes_saves()

    def _attend(self, call: attention.Attention) -> Tensor:
        self.declare(call, call.needs())
        result = call.run()
        self._memories.note_made(result.untyped_storage())
        for x, limit, gain in () if self.store.coder.has_fixed_sizes else call.caps():
            if (operand := self._memories.operand(x)) and (stash := operand.value.stash):
                stash.caps.append((limit, gain))
        self._after_layer(call.operands)
        return result

    def _before_layer(self, x: object, weight: object) -> None:
        trains = has_plain_memory(weight) and weight.requires_grad and torch.is_grad_enabled()
        if trains and (operand := self._memories.operand(x)):
            self.store.expect(operand, policy.layer_tolerance(weight))  # type: ignore[arg-type]

    def _after_layer(self, inputs: list[Tensor]) -> None:
        for stash, need in self._flow.into_layer(inputs):
            self.store.confirm(stash, need)
        self.store.settle()

    def _watch(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_cheap = func in recipes.MAKERS
        derives = is_cheap and not self.store.coder.is_lossless
        derives = derives and (torch.is_grad_enabled() or func is torch.batch_norm_elemt)
        first = self._memories.operand(args[0]) if derives and args else None
        layer = policy.layer_operands(func, args, kwargs, self._memories.is_weight)
        if layer is not None:
            self._before_layer(*layer)
        first_node = torch._C._autograd._get_sequence_nr()
        slots: list[Slot] = []
        bases: list[Tensor] = []
        self._slots, self._bases = slots, bases
        try:
            result, sole = self._call(func, args, kwargs)
        finally:
            self._slots, self._bases = None, []
        if not (slots or is_cheap or layer) and args and result is args[0]:
            return result
        outputs = _tensors((result,))
        if not slots and (not outputs or getattr(func, "__name__", "") == "__get__"):
            return result

        inputs = _tensors((*args, *kwargs.values()))
        self._note_made(inputs, outputs + [slot.tensor for slot in slots], layer is not None)
        if func in recipes.CASTS and inputs and has_plain_memory(result):
            self._memories.note_cast(inputs[0], result)
        event = recipes.Event(func, args, kwargs, first, result, slots, self._memories)
        if derives and has_plain_memory(result):
            recipes.offer(event)
        if sole and len(slots) == 1:
            self._save_sole(slots[0], sole, event)
        elif slots:
            readers = policy.needs_in_call(func, layer is not None, outputs, first_node)
            self._save_call(event, readers, layer, bases)
        if layer is not None:
            self._after_layer(_tensors(layer[:1]))
        elif slots and (self.store.is_crowded() or not is_cheap):
            self.store.settle()
        return result

    def _call(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Need | None]:
        """The result, and the need of its one saved tensor if that takes no rule."""
        sole = policy.SOLE_NEED.get(func)
        if func in relu.RECTIFIERS and args and has_plain_memory(args[0]) and relu.suits(args[0]):
            clamp = relu.clamp_of(func, args, kwargs)
            if clamp and not clamp.slope and (math.isnan(clamp.high) or self.takes_saves()):
                result = relu.MaskedRelu.apply(args[0], lambda: func(*args, **kwargs), clamp.high)
                return result, sole or Between(0, clamp.high)
        return func(*args, **kwargs), sole

    def _note_made(self, inputs: list[Tensor], results: list[Tensor], is_layer: bool) -> None:
        given = [x.untyped_storage() for x in inputs]
        from_weights = bool(inputs) and not is_layer and all(map(self._memories.is_weight, inputs))
        for x in results:
            if (storage := x.untyped_storage()) not in given:
                self._memories.note_made(storage, from_weights)

    def _save_sole(self, slot: Slot, need: Need, event: recipes.Event) -> None:
        """torch's ReLU6 saves its input, so its result must stay free to change in place."""
        stands_in = isinstance(need, Between)
        stash = self._save(slot, need, gate=event.gate, stands_in=stands_in)
        if stands_in and stash is None:
            slot.tensor, slot.version = slot.tensor.clone(), 0

    def _save_call(
        self,
        event: recipes.Event,
        readers: dict[int, tuple[Need, policy.Node]],
        layer: tuple[Any, Any] | None,
        bases: list[Tensor],
    ) -> None:
        name = str(getattr(event.func, "__name__", event.func)).replace("__", "")
        probed = set()
        for slot, base in zip(event.slots, bases, strict=True):
            if self._memories.of(slot.tensor) is None:  # the caller's
                continue
            need, node = readers.get(id(slot)) or (Exact(f"read by {name}"), None)
            is_gated = isinstance(need, Approximate) and need.tolerance is GATED
            if is_gated and self.store.coder.has_fixed_sizes:  # which cannot keep its limit
                need = Provisional(need)  # type: ignore[arg-type]
            if isinstance(need, Provisional) and self._may_be_a_weight(slot.tensor, event):
                need = WEIGHT
            if layer is not None and need is WEIGHT and has_plain_memory(layer[1]):
                self._memories.note_cast(layer[1], base)
            original = self._original(slot, event, layer) if isinstance(need, Approximate) else None
            stash = self._save(slot, need, name, original, event.gate)
            if stash is None or not isinstance(slot.need, LOSSY):
                continue
            if isinstance(slot.need, Provisional) and not stash.exact:
                self._flow.wait(node, stash, slot.need)
            if self._probe is not None and node not in probed:
                self._probe.watch(node, stash)
                probed.add(node)

    def _may_be_a_weight(self, saved: Tensor, event: recipes.Event) -> bool:
        """A product such as einsum saves copies of its operands, which cannot be told apart."""
        inputs = _tensors((*event.args, *event.kwargs.values()))
        if not any(x.ndim > 1 and self._memories.is_weight(x) for x in inputs):
            return False
        return saved.untyped_storage() not in [x.untyped_storage() for x in inputs]

    def _original(
        self, slot: Slot, event: recipes.Event, layer: tuple[Any, Any] | None
    ) -> Operand | None:
        """The argument of which the slot holds a clone, or a cast or reshaped copy."""
        if layer is None and event.func not in _SAVE_A_CLONE:
            return None
        x, saved = event.args[0] if layer is None else layer[0], slot.tensor
        if not has_plain_memory(x) or x.numel() != saved.numel():
            return None
        if x.untyped_storage() is saved.untyped_storage():
            return None
        return event.first if layer is None else self._memories.operand(x)

    def _save(
        self,
        slot: Slot,
        need: Need,
        reader: str = "",
        original: Operand | None = None,
        gate: Gate | None = None,
        stands_in: bool = False,
    ) -> Stash | None:
        layer = self.layers.current
        need = EXCLUDED if self.paused or layer.excluded else need
        return self.store.save(slot, need, layer.name, reader, original, gate, stands_in)


def _step_aside(module: nn.Module, args: tuple[Any, ...]) -> Callable[[], None] | None:
    """Steps aside for a frozen transformer layer, whose fast path any mode would turn off."""
    if not isinstance(module, _HAVE_FAST_PATHS) or module.training:
        return None
    if torch.is_grad_enabled() and any(
        x.requires_grad for x in (*_tensors(args), *module.parameters())
    ):
        return None
    lifted = []
    while isinstance(torch.overrides._get_current_function_mode(), Watcher):
        lifted.append(torch.overrides._pop_mode())

    def put_back() -> None:
        for watcher in reversed(lifted):
            torch.overrides._push_mode(watcher)

    return put_back
