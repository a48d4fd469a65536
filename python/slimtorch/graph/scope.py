"""The part of a user's model that is analysed, and the inputs that this part gets."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from slimtorch.checks import check_module
from slimtorch.graph.tracing import Example, TraceError, first_line, scratch
from slimtorch.layer_selectors import Selector, as_selectors, selects


def unwrapped(name: str, model: nn.Module) -> nn.Module:
    """The user's own module inside DDP, DataParallel and torch.compile."""
    check_module(name, model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(name, model.module)
    return unwrapped(name, model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def selected(name: str, model: nn.Module, value: Selector | Iterable[Selector]) -> list[nn.Module]:
    found = []
    for item in as_selectors(name, value):
        every = model.named_modules(remove_duplicate=False)
        matches = [module for path, module in every if selects(item, module, path)]
        if not matches and not isinstance(item, type):
            got = repr(item) if isinstance(item, str) else f"a {type(item).__name__} from elsewhere"
            raise ValueError(f"{name} must be part of the model, got {got}")
        found += matches
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Scope:
    path: str  # of the part in the model; empty for the whole
    example: Example  # the part's own inputs
    shared: frozenset[str]  # its tensors that the rest of the model uses too

    def of(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.path)

    def full_name(self, name: str) -> str:
        return ".".join(filter(None, (self.path, name)))


def _path_of(model: nn.Module, submodule: str | nn.Module | None) -> str:
    if submodule is None:
        return ""
    parts = selected("submodule", model, submodule)
    if len(parts) != 1:
        raise ValueError(f"submodule must name one module, got {submodule!r}")
    return next(path for path, module in model.named_modules() if module is parts[0])


def find_scope(model: nn.Module, example: Example, submodule: str | nn.Module | None) -> Scope:
    """Runs a copy of the whole model once."""
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in model.parameters()):
        raise ValueError("model must hold its weights, got lazy or meta parameters")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model must be a plain nn.Module, got a TorchScript one")
    path = _path_of(model, submodule)
    copy = scratch(model).eval()
    part = copy.get_submodule(path)
    calls: list[Example] = []
    running = False
    outside = {
        id(tensor)
        for name, tensor in copy.named_parameters(remove_duplicate=False)
        if path and not name.startswith(f"{path}.")
    }

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal running
        if module is part:
            running = True
            calls.append(Example(args, kwargs).map(torch.clone))
        elif not running:
            outside.update(map(id, module.parameters()))

    def leave(*_: object) -> None:
        nonlocal running
        running = False

    try:
        for module in part.modules():
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        part.register_forward_hook(leave)
        example.run(copy)
    except Exception as error:
        raise TraceError(f"model fails on the example inputs: {first_line(error)}") from error
    if not calls:
        raise ValueError(f"submodule must be called by the model, got {path!r}, which is not")
    shared = frozenset(name for name, tensor in part.named_parameters() if id(tensor) in outside)
    return Scope(path, calls[0], shared)
