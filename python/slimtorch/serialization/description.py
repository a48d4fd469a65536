"""A model's structure as plain data, and how it is checked against an original and put on it."""

from typing import Any

from torch import nn

from slimtorch.graph.copying import REPLACED
from slimtorch.graph.describing import describe_module
from slimtorch.graph.resizing import note_original, set_width
from slimtorch.graph.widths import as_width
from slimtorch.nn.folding import PAIR

Description = dict[str, dict[str, Any]]  # by module

_NOTES = {"replaced": REPLACED, "pair": PAIR}


class MismatchError(ValueError):
    """How the saved model and the given one differ."""


def describe(model: nn.Module) -> Description:
    return {
        path: describe_module(module)
        | {key: vars(module)[name] for key, name in _NOTES.items() if name in vars(module)}
        for path, module in model.named_modules()
    }


def check_module(path: str, saved: dict[str, Any], module: nn.Module) -> None:
    """Users may rename their own classes, so only torch's layers are known by name."""

    def differ(what: str, in_file: object, in_model: object) -> MismatchError:
        return MismatchError(f"{what} is {in_file} in the file and {in_model} in the model")

    prefix, given = f"{path}." if path else "", describe_module(module)
    is_torchs = type(module).__module__.startswith("torch.nn") and not module._modules
    if is_torchs and saved["class"] != given["class"]:
        raise differ(path or "the model", f"a {saved['class']}", f"a {given['class']}")
    for name in saved["settings"].keys() & given["settings"].keys():
        if saved["settings"][name] != given["settings"][name]:
            raise differ(prefix + name, saved["settings"][name], given["settings"][name])
    for name in saved["shapes"] | given["shapes"]:
        if name in module._non_persistent_buffers_set:  # it may be a cache
            continue
        shape, now = saved["shapes"].get(name), given["shapes"].get(name)
        if shape is None or now is None:
            raise differ(
                prefix + name, *("absent" if s is None else "present" for s in (shape, now))
            )
        first, given_first = saved["original"].get(name), given["original"].get(name, now)
        if first is None and len(shape) == len(now) > 1 and shape[1] < given_first[1]:
            first = [shape[0], given_first[1], *shape[2:]]  # a new head on a pruned trunk
        if (first or shape) != given_first:
            raise differ(f"the unpruned shape of {prefix}{name}", first or shape, given_first)


def check(saved: Description, model: nn.Module) -> None:
    given = dict(model.named_modules())
    for path in saved | given:
        if path not in saved or path not in given:
            raise MismatchError(f"only the {'file' if path in saved else 'model'} has {path}")
        check_module(path, saved[path], given[path])


def restore(saved: Description, model: nn.Module) -> None:
    """Sets the widths. Only attributes that hold integers are changed, and only to integers."""
    for path, module in model.named_modules():
        for name, value in saved[path]["widths"].items():
            if None not in (as_width(value), as_width(vars(module).get(name))):
                set_width(module, name, value)
        for name, value in saved[path]["original"].items():
            note_original(module, name, value)
        if "pair" in saved[path]:
            vars(module)[PAIR] = str(saved[path]["pair"])
