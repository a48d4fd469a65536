"""A model's structure as plain data, and how it is checked against an original and put on it."""

import re
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from slimtorch.graph.copying import REPLACED
from slimtorch.graph.resizing import ORIGINAL, note_original, set_width
from slimtorch.graph.widths import as_width, is_width_name

Description = dict[str, dict[str, Any]]  # by module

# These change what a layer computes and leave no mark on its tensors' shapes.
_SETTINGS = (
    "kernel_size", "stride", "padding", "output_padding", "dilation", "padding_mode", "groups",
    "num_groups", "ceil_mode", "output_size", "eps", "negative_slope",
)  # fmt: skip


class MismatchError(ValueError):
    """How the saved model and the given one differ."""


def _plain(value: object) -> Any:
    """As JSON would give it back, or None."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if type(value) in (int, float, str, bool) else None


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {k: t for k, t in (module._parameters | module._buffers).items() if t is not None}


def _kind(module: nn.Module) -> str:
    """A model trained with SyncBatchNorm loads into one without."""
    name = type(module).__name__
    return re.sub(r"^Sync|\dd$", "", name) if isinstance(module, _BatchNorm) else name


def describe_module(module: nn.Module) -> dict[str, Any]:
    own, original = vars(module), vars(module).get(ORIGINAL, {})
    widths = {
        name: _plain(value)
        for name, value in own.items()
        if name in original or (type(value) is int and is_width_name(name))
    }
    return {
        "class": _kind(module),
        "settings": {k: _plain(own[k]) for k in _SETTINGS if k in own and k not in widths},
        "widths": widths,
        "shapes": {name: list(tensor.shape) for name, tensor in _own_tensors(module).items()},
        "original": original,
    }


def describe(model: nn.Module) -> Description:
    return {
        path: describe_module(module)
        | ({"replaced": note} if (note := vars(module).get(REPLACED)) else {})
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
