"""Tells observers when any module starts and ends in their own thread.

torch's `register_module_forward_hook` takes a new key each time, and compiled code guards on those
keys, so it would be compiled again at every step. These hooks always use one key.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as registry

from slimtorch.activations import compiled


class Observer(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def leave(self, module: nn.Module) -> None: ...


_KEY = -0x511B
_observers: dict[int, list[Observer]] = {}  # by thread
_lock = threading.Lock()


def _before(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():
        for observer in _observers.get(threading.get_ident(), ()):
            observer.enter(module, args)


def _after(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for observer in _observers.get(threading.get_ident(), ()):
            observer.leave(module)


_HOOKS: list[tuple[dict[int, Any], object]] = [
    (registry._global_forward_pre_hooks, _before),
    (registry._global_forward_hooks, _after),
    (registry._global_forward_hooks_always_called, True),
]


def _show(_: object = None) -> None:
    with _lock:
        for hooks, hook in _HOOKS if _observers else ():
            hooks[_KEY] = hook


def _hide(_: object) -> None:
    """From Dynamo, which orders a graph's inputs differently if it meets hooks.

    A checkpoint's recomputation meets none, and would hand backward its tensors in another order.
    """
    with _lock:
        if _observers.keys() == {threading.get_ident()} and compiled.ratio() == 0:
            for hooks, _ in _HOOKS:
                hooks.pop(_KEY, None)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    from torch._dynamo.callback import callback_handler

    if _hide not in callback_handler.start_callbacks:  # torch.compiler.reset() clears them
        callback_handler.register_start_callback(_hide)
        callback_handler.register_end_callback(_show)
    thread = threading.get_ident()
    with _lock:
        _observers.setdefault(thread, []).append(observer)
    _show()
    try:
        yield
    finally:
        with _lock:
            _observers[thread].remove(observer)
            if not _observers[thread]:
                del _observers[thread]
            if not _observers:
                for hooks, _ in _HOOKS:
                    hooks.pop(_KEY, None)
