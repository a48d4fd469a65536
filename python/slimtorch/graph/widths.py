"""Finds the modules' attributes that hold a width, such as `out_channels` or `num_features`.

A trace has only their values. An attribute is taken for a width if the module's forward reads it
and cuts or reshapes channels by its value, or if it is named like a width and a tensor in the
module is that wide.
"""

import functools
import inspect
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from slimtorch.graph.ties import Ids, Ties

_WIDTH = re.compile(
    r"(^|_)(features|channels?|chs|chans|dim|hidden_size)$|planes$|^num_parameters$"
)
Seen = tuple[Sequence[int], Ids | None]  # a tensor's sizes that may be widths, and its channels


@dataclass(frozen=True)
class Width:
    """The attribute shrinks in proportion to its channels."""

    module: str
    name: str
    index: int | None  # in a list of widths
    ids: Ids


def is_width_name(name: str) -> bool:
    return _WIDTH.search(name) is not None


def as_width(value: object) -> int | list[int] | None:
    """None unless it is an integer, or a list or tuple of them."""
    if isinstance(value, list | tuple):
        return list(value) if all(type(item) is int for item in value) else None
    return value if type(value) is int else None


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _names_read(module: nn.Module) -> frozenset[str]:
    """The names in `forward`, which may be set to another method, and in the methods it names."""
    return _names_from(type(module), getattr(module.forward, "__name__", "forward"))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _names_from(kind: type, entry: str) -> frozenset[str]:
    names, waiting = set(), {"forward", entry}
    while waiting:
        names.add(name := waiting.pop())
        for base in kind.__mro__:
            method = vars(base).get(name) if base is not nn.Module else None
            if inspect.isfunction(method := getattr(method, "fget", method)):
                waiting.update(_names_in(inspect.unwrap(method).__code__))
        waiting -= names
    return frozenset(names)


class Widths:
    def __init__(self, model: nn.Module, ties: Ties) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._first = {module: path for path, module in model.named_modules()}
        self._ties = ties
        self._found: dict[tuple[nn.Module, str, int | None], Ids] = {}
        self._seen: dict[nn.Module, list[Seen]] = {}

    def _read(self, path: str, value: int | list[int]) -> list[str]:
        """The attributes with this value that the module's forward reads."""
        if (module := self._modules.get(path)) is None:
            return []
        return [
            name
            for name in sorted(_names_read(module))
            if as_width(vars(module).get(name)) == value
        ]

    def _add(self, module: nn.Module, name: str, index: int | None, ids: Ids) -> None:
        known = self._found.setdefault((module, name, index), ids)
        self._ties.balance([known, ids], f"{self._first[module]}.{name}".lstrip("."))

    def explain(self, path: str, value: int, ids: Ids) -> bool:
        """Whether the module holds `value`, which an op was given as the size of these channels."""
        names = self._read(path, value) if value > 1 else []
        for name in names:
            self._add(self._modules[path], name, None, ids)
        return bool(names)

    def explain_list(self, path: str, parts: list[Ids]) -> bool:
        names = self._read(path, [len(part) for part in parts])
        for name in names:
            for index, part in enumerate(parts):
                self._add(self._modules[path], name, index, part)
        return bool(names)

    def see(self, paths: list[str], tensors: list[Seen]) -> None:
        """An op's operands and result, inside these modules."""
        for path in paths:
            if path in self._modules:
                self._seen.setdefault(self._modules[path], []).extend(tensors)

    def _add_by_name(self, module: nn.Module, name: str, value: int) -> None:
        """`in_` names the first tensor of that width, `out_` the last, others the last inside."""
        seen, words = self._seen[module], name.split("_")
        if "in" not in words and "input" not in words:
            seen = seen[::-1] if "out" in words or "output" in words else [*seen[-2::-1], seen[-1]]
        ids = next((ids for sizes, ids in seen if value in sizes), None)
        if ids is not None:
            self._add(module, name, None, ids)

    def finish(self) -> list[Width]:
        for module, seen in self._seen.items():
            for name, value in vars(module).items():
                known = (module, name, None) in self._found
                if seen and type(value) is int and is_width_name(name) and not known:
                    self._add_by_name(module, name, value)
        return [
            Width(self._first[module], name, index, ids)
            for (module, name, index), ids in self._found.items()
        ]
