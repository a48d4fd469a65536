"""From an original model to one with the saved model's kinds of layers, and no new weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from slimtorch.graph.copying import REPLACED, clone
from slimtorch.graph.resizing import note_original
from slimtorch.graph.tracing import first_line
from slimtorch.nn.freezing import FROZEN, frozen_copy
from slimtorch.nn.replacements import replacement
from slimtorch.serialization.description import Description, MismatchError, compare_layer
from slimtorch.serialization.header import FileError

_FROZEN_NAMES = {kind.__name__ for kind in FROZEN}


@contextlib.contextmanager
def _making(what: str) -> Iterator[None]:
    """The layers' own checks find what is wrong with a combination of options and shapes."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise FileError(f"{what} cannot be made as it says ({first_line(e):.300})") from e


def _converted(saved: Description, model: nn.Module) -> nn.Module:
    given, new = dict(model.named_modules(remove_duplicate=False)), {}
    for path, entry in saved.items():
        if (note := entry.get("replaced")) is None:
            continue
        if path not in given:
            raise MismatchError(f"only the file has {path:.200}")
        if REPLACED not in vars(old := given[path]):
            compare_layer(path, note["was"], old)
            options: dict[str, Any] = note["options"]
            if entry["class"] in _FROZEN_NAMES:  # it may have been pruned since
                options = options | {k: v for k, v in entry["widths"].items() if k in options}
            with _making(path):
                new[id(old)] = replacement(old, note["form"], options)
    return clone(model, replaced=new) if new else model


def _frozen(saved: Description, model: nn.Module) -> nn.Module:
    """Layers that are fused must have their saved widths first."""
    outline = clone(model, lambda _, tensor: tensor.to("meta"))
    for path, module in outline.named_modules():
        entry = saved.get(path, {})
        for name, first in entry.get("original", {}).items():
            buffers, parameters = module._buffers, module._parameters
            tensor = (buffers | parameters).get(name)
            if tensor is not None and list(tensor.shape) == first:
                note_original(module, name, first)
                resized = torch.empty(entry["shapes"][name], dtype=tensor.dtype, device="meta")
                setattr(module, name, nn.Parameter(resized) if name in parameters else resized)
    return frozen_copy(outline.float())


def outline_of(saved: Description, model: nn.Module) -> nn.Module:
    is_frozen = any(entry["class"] in _FROZEN_NAMES for entry in saved.values())
    converted = _converted(saved, model)
    if is_frozen and not any(isinstance(module, FROZEN) for module in model.modules()):
        with _making("the frozen model"):
            return _frozen(saved, converted)
    return converted
