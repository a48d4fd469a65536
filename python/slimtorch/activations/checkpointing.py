"""`checkpoint`: activation checkpointing from compressed inputs."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    checkpoint as torch_checkpoint,  # which ours may be put in place of
)

from slimtorch.activations import compiled, policy
from slimtorch.activations.context import innermost
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import RECOMPUTED, Approximate, Need
from slimtorch.activations.slot import Slot
from slimtorch.activations.store import Store
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD, Thresholds
from slimtorch.activations.values import has_plain_memory
from slimtorch.activations.watcher import Watcher, top_pack_hook


class _Own(threading.local):
    """For checkpoints outside any context. It lasts, so that they share inputs and scratch."""

    def __init__(self) -> None:
        self.coder = Thresholds(DEFAULT_THRESHOLD)
        self.store = Store(self.coder, Ledger())


_own = _Own()


def _need(x: Tensor) -> Need:
    if x.ndim > 3:
        return Approximate(RECOMPUTED, 1)
    return policy.by_rows(x, -1, -1, RECOMPUTED)


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """As `torch.utils.checkpoint.checkpoint`, but the inputs that it holds are compressed.

    Those are the positional tensors that have a gradient history. Inside `compress_activations`
    their precision follows that context. `use_reentrant` is False by default.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")

    def run() -> Any:
        return torch_checkpoint(function, *args, use_reentrant=bool(use_reentrant), **kwargs)

    if compiled.is_tracing() or not torch.is_grad_enabled():
        return run()
    with contextlib.ExitStack() as stack:
        watcher = innermost.watcher
        with torch._C.DisableTorchFunction():
            inputs = [x for x in args if has_plain_memory(x) and x.grad_fn is not None and x.ndim]
            if not innermost.is_open and not top_pack_hook():
                watcher = Watcher(_own.store, (), None)
                _own.coder.reseed()
                for x in inputs:
                    _own.store.memories.note_made(x.untyped_storage())
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(watcher.pack, Slot.restore)
                )
            if watcher is not None and watcher.takes_saves():
                watcher.declare(run, [(x, _need(x)) for x in inputs])
                stack.callback(_settle, watcher.store)
        return run()


def _settle(store: Store) -> None:
    with torch._C.DisableTorchFunction():
        store.settle()
