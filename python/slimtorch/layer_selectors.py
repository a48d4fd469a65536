"""How users pick layers: by module, by class, or by a name with wildcards."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from torch import nn

Selector = str | nn.Module | type[nn.Module]


def as_selectors(name: str, value: Selector | Iterable[Selector]) -> tuple[Selector, ...]:
    single = isinstance(value, str | nn.Module | type) or not isinstance(value, Iterable)
    selectors: tuple[Any, ...] = (value,) if single else tuple(value)  # type: ignore[arg-type]
    for item in selectors:
        is_class = isinstance(item, type) and issubclass(item, nn.Module)
        if not (is_class or isinstance(item, str | nn.Module)):
            raise TypeError(f"{name} takes modules, module classes and layer names, got {item!r}")
    return selectors


def selects(item: Selector, module: nn.Module, path: str) -> bool:
    if isinstance(item, str):
        return bool(path) and fnmatch.fnmatchcase(path, item)
    return item is module or (isinstance(item, type) and isinstance(module, item))
