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


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        _observers.setdefault(thread, []).append(observer)
        for hooks, hook in _HOOKS:
            hooks[_KEY] = hook
    try:
        yield
    finally:
        with _lock:
            _observers[thread].remove(observer)
            if not _observers[thread]:
                del _observers[thread]
            if not _observers:
                for hooks, _ in _HOOKS:
                    del hooks[_KEY]
