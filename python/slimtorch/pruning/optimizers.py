"""The pruner's two dealings with optimizers: acting around their steps, and moving their state."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

Moved = dict[Tensor, tuple[Tensor, Callable[[Tensor], Tensor]]]  # the new parameter, and the cut


class Observer(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


_observers: weakref.WeakSet[Observer] = weakref.WeakSet()


@functools.cache
def _install() -> None:
    """The hooks stay, since removing one while torch runs them, as a finalizer could, fails."""

    def notify(event: str, optimizer: Optimizer, *_: object) -> None:
        for observer in list(_observers):
            getattr(observer, event)(optimizer)

    eager = torch.compiler.disable(notify)
    register_optimizer_step_pre_hook(functools.partial(eager, "before_step"))
    register_optimizer_step_post_hook(functools.partial(eager, "after_step"))


def observe_steps(observer: Observer) -> None:
    """It hears of every optimizer's steps for as long as it lives."""
    _install()
    _observers.add(observer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_movable(optimizers: Sequence[object], parameters: set[Tensor]) -> None:
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizers must be torch optimizers, got {type(optimizer).__name__}")
        if not (own := parameters.intersection(parameters_of(optimizer))):
            raise ValueError(
                "optimizers must train this model, got one with none of its parameters"
            )
        for parameter in own:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and value.numel() > 1 and not _fits(value, parameter):
                    raise ValueError(
                        f"optimizers must keep state in the shapes of their parameters, got "
                        f"{key!r} of shape {tuple(value.shape)} in {type(optimizer).__name__}. "
                        "Make a new optimizer for the slim model"
                    )


def _fits(value: Tensor, parameter: Tensor) -> bool:
    pairs = zip(value.shape, parameter.shape, strict=False)
    return value.ndim == parameter.ndim and all(size in (1, full) for size, full in pairs)


def move(optimizer: Optimizer, moved: Moved) -> None:
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if old in moved:
                new, cut = moved[old]
                group["params"][place] = new
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {
                        key: cut(value)
                        if isinstance(value, Tensor) and _fits(value, old)
                        else value
                        for key, value in state.items()
                    }
