"""A run of the model that notes what passes through each layer, and what else is asked of it."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from slimtorch.graph.copying import clone
from slimtorch.graph.tracing import Example, TraceError, first_line, in_mode, scratch


@dataclass
class Seen:
    """The sizes are root mean squares, in the layer's first call."""

    read: set[str] = field(default_factory=set)  # attributes that other modules asked for
    calls: int = 0
    dims: int = 0  # of the input
    input_size: float = 1.0
    output_mean: float = 0.0
    output_size: float = 1.0  # about the mean


def _size(x: Tensor) -> float:
    size = float(x.float().square().mean().sqrt())
    return size if 0 < size < torch.inf else 1.0


class _Watcher(nn.Module):
    def __init__(self, layer: nn.Module, seen: Seen) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _seen=seen)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        self._seen.read.add(name)
        return value

    def train(self, mode: bool = True) -> "_Watcher":
        in_mode(self._layer, mode)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        seen, out = self._seen, self._layer(*args, **kwargs)
        if not seen.calls and isinstance(out, Tensor):
            x = next(iter([*args, *kwargs.values()]))
            seen.dims, seen.input_size = x.ndim, _size(x)
            seen.output_mean = float(out.float().mean().nan_to_num(0, 0, 0))
            seen.output_size = _size(out - seen.output_mean)
        seen.calls += 1
        return out


def run_replaced(model: nn.Module, example: Example) -> None:
    try:
        example.run(model.eval())
    except Exception as error:
        raise TraceError(
            f"model fails once its layers are replaced: {first_line(error)}\n"
            "Keep those that it depends on with ignore=."
        ) from error


def watch(model: nn.Module, example: Example, names: Iterable[str]) -> dict[str, Seen]:
    """Runs a copy in eval mode, then in training mode if the example allows that."""
    copy, seen = scratch(model), {name: Seen() for name in names}
    layers = {name: copy.get_submodule(name) for name in seen}
    watchers: dict[int, nn.Module] = {id(m): _Watcher(m, seen[n]) for n, m in layers.items()}
    watched = clone(copy, replaced=watchers)
    run_replaced(watched, example)
    with contextlib.suppress(Exception):
        example.run(in_mode(watched, True))
    return seen
