"""Follows which module is running, to name layers and to apply `exclude`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from slimtorch.activations import compiled
from slimtorch.layer_selectors import Selector, selects

Surround = Callable[[nn.Module, tuple[Any, ...]], Callable[[], None] | None]


class Layer(NamedTuple):
    name: str
    excluded: bool


_OUTSIDE = Layer("(outside any module)", False)


class Layers:
    """A layer's name is its path in the outermost module that holds it."""

    def __init__(self, exclude: tuple[Selector, ...], surround: Surround) -> None:
        """`surround` runs before each module, and what it returns runs after it."""
        self.unmatched = {item for item in exclude if isinstance(item, str)}
        self.data_parallel = False  # whether a module ran in threads of its own
        self._exclude, self._surround = exclude, surround
        self._known: weakref.WeakKeyDictionary[nn.Module, Layer] = weakref.WeakKeyDictionary()
        self._running: list[tuple[Layer, Callable[[], None] | None]] = [(_OUTSIDE, None)]
        for item in exclude:  # a container such as ModuleList is never called itself
            if isinstance(item, nn.Module):
                self._exclude += tuple(item.modules())

    @property
    def current(self) -> Layer:
        return self._running[-1][0]

    def _learn(self, module: nn.Module, path: str, excluded: bool) -> None:
        for item in self._exclude:
            if selects(item, module, path):
                excluded = True
                if isinstance(item, str):
                    self.unmatched.discard(item)
        known = self._known.setdefault(module, Layer(path or type(module).__name__, excluded))
        if excluded and not known.excluded:
            self._known[module] = Layer(known.name, True)
        for name, child in module.named_children() if module._modules else ():
            self._learn(child, f"{path}.{name}" if path else name, excluded)

    @compiled.inlined_or_eager
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (layer := self._known.get(module)) is None:
            self._learn(module, "", False)
            layer = self._known[module]
        if isinstance(module, nn.DataParallel):
            self.data_parallel |= len(module.device_ids) > 1
        if self.current.excluded:
            layer = Layer(layer.name, True)
        self._running.append((layer, self._surround(module, args)))

    @compiled.inlined_or_eager
    def leave(self) -> None:
        if undo := self._running.pop()[1]:
            undo()
