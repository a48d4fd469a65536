"""Sees each torch call, and tells the store what backward needs of the tensors that it saved."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode

from slimtorch.activations import policy, relu
from slimtorch.activations.layers import Layers, Selector
from slimtorch.activations.needs import EXCLUDED, RECTIFIED, Approximate, Exact, Need
from slimtorch.activations.stash import Slot
from slimtorch.activations.store import Store

_PLAIN = (Tensor, nn.Parameter)
_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_OPAQUE = Exact("read by a custom autograd Function, a checkpoint or compiled code")


def _has_plain_memory(x: object) -> TypeGuard[Tensor]:
    """False for subclasses, and for sparse, nested, meta and functorch tensors."""
    return type(x) in _PLAIN and torch._C._has_storage(x) and not (x.is_nested or x.is_meta)  # type: ignore[arg-type, attr-defined]


def _tensors(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if _has_plain_memory(value):
            found.append(value)
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int):
            found += _tensors(value)
    return found


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_relu = policy.SOLE_NEED.get(func) is RECTIFIED
    if is_relu and args and _has_plain_memory(args[0]) and relu.suits(args[0]):
        return relu.MaskedRelu.apply(args[0], lambda: func(*args, **kwargs))
    return func(*args, **kwargs)


class Watcher(TorchFunctionMode):
    def __init__(self, store: Store, exclude: tuple[Selector, ...]) -> None:
        super().__init__()
        self.layers = Layers(exclude, _step_aside)
        self.paused = False  # by a context inside this one
        self._store = store
        self._slots: list[Slot] | None = None  # saved by the call in progress
        self._entered_in = self._whereabouts()
        self._first_node = torch._C._autograd._get_sequence_nr()

    @staticmethod
    def _whereabouts() -> tuple[int, int]:
        return threading.get_ident(), torch._C._current_graph_task_id()

    @_disable_dynamo
    def pack(self, tensor: Tensor) -> Slot:
        """The saved-tensor hook. What a backward pass saves is left alone."""
        slot = Slot(tensor)
        # Parameters, the most common case, are the caller's wherever they were made.
        if type(tensor) is not Tensor or self._whereabouts() != self._entered_in:
            return slot
        if not _has_plain_memory(tensor):
            return slot
        if self._made_unseen(tensor):
            self._store.note_made(tensor.untyped_storage())
        if self._slots is None:
            self._save(slot, _OPAQUE)
        else:
            self._slots.append(slot)
        return slot

    def _made_unseen(self, tensor: Tensor) -> bool:
        """Whether it looks like the work of compiled code or an extension, which no mode sees."""
        if tensor._base is not None or tensor._version != 0:
            return False
        if (node := tensor.grad_fn) is not None:
            return node._sequence_nr() >= self._first_node
        return self._slots is None and not tensor.requires_grad

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._whereabouts() != self._entered_in:
            return func(*args, **kwargs)
        first_node = torch._C._autograd._get_sequence_nr()
        slots: list[Slot] = []
        self._slots = slots
        try:
            result = _call(func, args, kwargs)
        finally:
            self._slots = None
        outputs = _tensors((result,))
        if slots or (outputs and getattr(func, "__name__", "") != "__get__"):
            self._note_made(
                func,
                _tensors((*args, *kwargs.values())),
                [*outputs, *(slot.tensor for slot in slots)],
            )
        if slots:
            self._save_call(func, slots, args[0] if args else None, outputs, first_node)
        return result

    def _note_made(self, func: object, inputs: list[Tensor], results: list[Tensor]) -> None:
        given = [x.untyped_storage() for x in inputs]
        from_weights = (
            bool(inputs) and func not in policy.LAYERS and all(map(self._store.is_weight, inputs))
        )
        for x in results:
            if (storage := x.untyped_storage()) not in given:
                self._store.note_made(storage, from_weights)

    def _save_call(
        self, func: object, slots: list[Slot], first: object, outputs: list[Tensor], first_node: int
    ) -> None:
        sole = policy.SOLE_NEED.get(func) if len(slots) == 1 else None
        verdicts = [(slots[0], sole)] if sole else policy.needs_in_call(func, outputs, first_node)
        needs = {id(slot): need for slot, need in verdicts}
        name = str(getattr(func, "__name__", func)).replace("__", "")
        for slot in slots:
            need = needs.get(id(slot)) or Exact(f"read by {name}")
            source = first if isinstance(need, Approximate) and _has_plain_memory(first) else None
            copied = source is not None and policy.copied_input(func, source, slot.tensor)
            self._save(slot, need, source if copied else None)
        self._store.catch_up(postponed=sole is RECTIFIED)

    def _save(self, slot: Slot, need: Need, source: Tensor | None = None) -> None:
        layer = self.layers.current
        self._store.save(
            slot, EXCLUDED if self.paused or layer.excluded else need, layer.name, source
        )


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
