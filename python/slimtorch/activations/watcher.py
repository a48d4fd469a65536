"""Sees each torch call, and tells the store what its backward needs of the tensors that it saved."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slimtorch.activations import policy
from slimtorch.activations.layers import Layers, Selector
from slimtorch.activations.needs import EXCLUDED, Exact, Need, Rectified
from slimtorch.activations.stash import Slot
from slimtorch.activations.store import Store, has_plain_memory

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_OPAQUE = Exact("read by a custom autograd Function, a checkpoint or compiled code")


def _tensors(values: object) -> Iterator[Tensor]:
    if isinstance(values, tuple | list):
        for value in values:
            yield from _tensors(value)
    elif isinstance(values, Tensor) and has_plain_memory(values):
        yield values


class Watcher(TorchFunctionMode):
    def __init__(self, store: Store, exclude: tuple[Selector, ...]) -> None:
        super().__init__()
        self.layers = Layers(exclude, self._before_module)
        self.paused = False  # by a context inside this one
        self.bypassed = False  # by the threads of nn.DataParallel
        self._store = store
        self._slots: list[Slot] | None = None  # saved by the call in progress
        self._entered_in = self._whereabouts()

    @staticmethod
    def _whereabouts() -> tuple[int, int]:
        return threading.get_ident(), torch._C._current_graph_task_id()

    def pack(self, tensor: Tensor) -> Slot:
        """The saved-tensor hook. What a backward pass saves is left alone."""
        slot = Slot(tensor)
        if self._whereabouts() == self._entered_in and has_plain_memory(tensor):
            if self._slots is None:
                self._save(slot, _OPAQUE)
            else:
                self._slots.append(slot)
        return slot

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
            result = func(*args, **kwargs)
        finally:
            self._slots = None
        outputs = list(_tensors(result))
        if not (outputs or slots) or getattr(func, "__name__", "") == "__get__" and not slots:
            return result

        inputs = list(_tensors((args, list(kwargs.values()))))
        given = [x.untyped_storage() for x in inputs]
        for x in (*outputs, *_tensors([slot.tensor for slot in slots])):
            if x.untyped_storage() not in given:
                self._store.note_made(x)
        if slots:
            self._save_call(func, slots, list(_tensors(args[:1])), outputs, first_node)
        return result

    def _save_call(
        self,
        func: object,
        slots: list[Slot],
        inputs: list[Tensor],
        outputs: list[Tensor],
        first_node: int,
    ) -> None:
        default = policy.SOLE_NEED.get(func) if len(slots) == 1 else None
        needs = {}
        if default is None:
            default = Exact(f"read by {getattr(func, '__name__', func)}".replace("__", ""))
            needs = {
                id(slot): need for slot, need in policy.needs_in_call(func, outputs, first_node)
            }
        for slot in slots:
            self._save(
                slot, needs.get(id(slot), default), policy.copied_input(func, inputs, slot.tensor)
            )
        self._store.catch_up(postponed=isinstance(default, Rectified))

    def _save(self, slot: Slot, need: Need, source: Tensor | None = None) -> None:
        layer = self.layers.current
        self._store.save(
            slot, EXCLUDED if self.paused or layer.excluded else need, layer.name, source
        )

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> Callable[[], None] | None:
        """Steps aside for a frozen transformer layer, whose fast path any mode would turn off."""
        if isinstance(module, nn.DataParallel):
            self.bypassed |= len(module.device_ids) > 1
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
