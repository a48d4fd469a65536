"""A model's structure as plain data, and how it is checked against an original and put on it."""

import reprlib
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from slimtorch.graph.copying import REPLACED
from slimtorch.graph.describing import describe_module
from slimtorch.graph.resizing import ORIGINAL, note_original, set_width
from slimtorch.graph.widths import as_width, is_width_name
from slimtorch.nn.folding import PAIR
from slimtorch.nn.freezing import FROZEN
from slimtorch.nn.frozen import FrozenSequential
from slimtorch.serialization.header import DamageError, is_resized

Description = dict[str, dict[str, Any]]  # by module

RIGID = (*FROZEN, FrozenSequential)  # their kernels take one shape of each tensor
_NOTES = {"replaced": REPLACED, "pair": PAIR}


class MismatchError(ValueError):
    """How the saved model and the given one differ."""


def describe(model: nn.Module) -> Description:
    return {
        path: describe_module(module)
        | {key: vars(module)[name] for key, name in _NOTES.items() if name in vars(module)}
        for path, module in model.named_modules()
    }


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn") and not module._modules


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _differ(what: str, in_file: object, in_model: object) -> MismatchError:
    first, second = (v if isinstance(v, str) else reprlib.repr(v) for v in (in_file, in_model))
    return MismatchError(f"{what:.200} is {first:.200} in the file and {second} in the model")


def compare_layer(path: str, saved: dict[str, Any], module: nn.Module) -> None:
    """Users may rename their own classes, so only torch's and frozen layers are known by name."""
    prefix, given = _prefix(path), describe_module(module)
    if (_is_torchs(module) or isinstance(module, FROZEN)) and saved["class"] != given["class"]:
        raise _differ(path or "the model", f"a {saved['class']}", f"a {given['class']}")
    for name in saved["settings"].keys() & given["settings"].keys():
        if saved["settings"][name] != given["settings"][name]:
            raise _differ(prefix + name, saved["settings"][name], given["settings"][name])
    for name in saved["shapes"] | given["shapes"]:
        if name in module._non_persistent_buffers_set:  # it may be a cache
            continue
        shape, now = saved["shapes"].get(name), given["shapes"].get(name)
        if shape is None or now is None:
            raise _differ(
                prefix + name, *("absent" if s is None else "present" for s in (shape, now))
            )
        if isinstance(module, RIGID) and shape != now:
            raise _differ(f"the shape of {prefix}{name}", shape, now)
        first, given_first = saved["original"].get(name), given["original"].get(name, now)
        if first is None and len(shape) == len(now) > 1 and 0 < shape[1] < given_first[1]:
            first = [shape[0], given_first[1], *shape[2:]]  # a new head on a pruned trunk
        if (first or shape) != given_first:
            raise _differ(f"the unpruned shape of {prefix}{name}", first or shape, given_first)


def compare(saved: Description, model: nn.Module) -> None:
    given = dict(model.named_modules())
    for path in saved | given:
        if path not in saved or path not in given:
            raise MismatchError(f"only the {'file' if path in saved else 'model'} has {path:.200}")
        compare_layer(path, saved[path], given[path])


def _implied_shapes(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    """Those that the widths of one of torch's layers call for."""
    if isinstance(layer, _ConvNd):
        sides = layer.out_channels, layer.in_channels
        rows, columns = sides[::-1] if layer.transposed else sides
        if rows % layer.groups or columns % layer.groups:
            return {"weight": ()}
        return {"weight": (rows, columns // layer.groups, *layer.kernel_size), "bias": sides[:1]}
    if isinstance(layer, nn.Linear):
        return {"weight": (layer.out_features, layer.in_features), "bias": (layer.out_features,)}
    if isinstance(layer, nn.GroupNorm):
        fits = layer.num_channels % layer.num_groups == 0
        return dict.fromkeys(("weight", "bias"), (layer.num_channels,) * fits)
    if isinstance(layer, _NormBase):
        names = "weight", "bias", "running_mean", "running_var"
        return dict.fromkeys(names, (layer.num_features,))
    return {}


def _restore_widths(path: str, saved: dict[str, Any], module: nn.Module, longest: int) -> bool:
    """Only attributes that hold integers are changed, and only to integers. Returns if any is."""
    firsts, changed = dict(vars(module).get(ORIGINAL, {})), False
    for name, value in (firsts | saved["widths"]).items():
        old = as_width(vars(module).get(name))
        if old is None or as_width(value) in (None, old):
            continue
        first, is_noted = firsts.get(name, old), name in saved["original"] or name in firsts
        # A width with no note is that of a new head, or one that the user has set.
        has_tensors = module._parameters or module._buffers
        is_users = not type(module).__module__.startswith(("torch.nn.", "slimtorch."))
        is_free = is_width_name(name) and (has_tensors or is_users)
        sizes, bounds = ([value], [first]) if isinstance(value, int) else (value, first)
        fits = type(value) is type(old) and is_resized(sizes, bounds, longest)
        if isinstance(module, FROZEN) or not (fits and (is_noted or is_free)):
            raise _differ(_prefix(path) + name, value, first)
        set_width(module, name, value)
        changed = True
    return changed


def restore(saved: Description, model: nn.Module, longest: int) -> None:
    """Sets the widths and notes of a model that has its tensors. `longest`: their longest side."""
    for path, module in model.named_modules():
        entry = saved[path]
        if _restore_widths(path, entry, module, longest) and _is_torchs(module):
            for name, shape in _implied_shapes(module).items():
                if tuple(entry["shapes"].get(name, shape)) != shape:
                    raise DamageError(f"{_prefix(path)}{name} does not fit the widths of {module}")
        for name, value in entry["original"].items():
            note_original(module, name, value)
        if "pair" in entry:
            vars(module)[PAIR] = entry["pair"]
