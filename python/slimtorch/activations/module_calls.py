"""Routes the calls of all modules through the observers of the calling thread.

torch's global hooks cannot serve. All threads share them, and Dynamo orders a graph's inputs
differently when it meets one, so a checkpoint's recomputation would hand backward its tensors in
another order. A module's call first looks for its compiled form, so a descriptor on that attribute
can answer for each thread, and tell Dynamo nothing.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

from slimtorch.activations import compiled


class Observer(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def leave(self) -> None: ...


class _Thread(threading.local):
    observers: tuple[Observer, ...] = ()


_thread = _Thread()
_COMPILED = "_compiled_call_impl"


class _Router:
    """Not a `property`, which TorchScript would compile as a part of each module."""

    @compiled.inlined_or_eager
    def __get__(self, module: nn.Module | None, _: object = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        call = module.__dict__.get(_COMPILED)
        # Dynamo must not see the observers, and a thread that has none should get on fast.
        if not is_dynamo_compiling() and _thread.observers and not compiled.is_tracing():
            for observer in _thread.observers:
                call = functools.partial(_observed, observer, module, call or module._call_impl)
        return call

    def __set__(self, module: nn.Module, call: Callable[..., Any] | None) -> None:
        module.__dict__[_COMPILED] = call

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[_COMPILED]


@compiled.passed_over
def _observed(
    observer: Observer, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    observer.enter(module, args)
    try:
        return call(*args, **kwargs)
    finally:
        observer.leave()


@functools.cache
def _install() -> None:
    """It stays, since each change of a class empties Python's caches for all its subclasses."""
    setattr(nn.Module, _COMPILED, _Router())


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _install()
    outer = _thread.observers
    _thread.observers = (*outer, observer)
    try:
        yield
    finally:
        _thread.observers = outer
