"""`save` and `load`: one safetensors file, with the structure in its metadata."""

import itertools
import os
import re
import reprlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from slimtorch.graph.copying import clone, in_order, stored_tensors
from slimtorch.graph.scope import unwrapped
from slimtorch.graph.tracing import first_line
from slimtorch.serialization import atomic, description
from slimtorch.serialization.description import RIGID, MismatchError
from slimtorch.serialization.header import DamageError, FileError, as_text, compact, parse
from slimtorch.serialization.outline import outline_of

_KEY = "slimtorch"


def _metadata(model: nn.Module) -> dict[str, str]:
    tensors = stored_tensors(model)
    orders = {name: t.dim_order() for name, t in tensors.items() if not t.is_contiguous()}
    return {_KEY: as_text(description.describe(model), orders)}


def _place(item: tuple[str, Tensor]) -> tuple[int, bool, str]:
    """The order of safetensors, which decides how many digits its offsets take."""
    name, tensor = item
    return -tensor.itemsize, tensor.dtype in (torch.float64, torch.int32, torch.float16), name


def file_bytes(model: nn.Module) -> int:
    """The size of the file that `save` would write, to a few bytes. The model may be on meta."""
    index: dict[str, Any] = {"__metadata__": _metadata(model)}
    end = 0
    for name, tensor in sorted(stored_tensors(model).items(), key=_place):
        offsets = end, (end := end + tensor.nbytes)
        kind = "BF16" if tensor.dtype == torch.bfloat16 else "F32"
        index[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": offsets}
    return 8 + -(-len(compact(index)) // 8) * 8 + end


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's tensors and structure. The file appears whole or not at all."""
    model, file = unwrapped("model", model), atomic.writable_path("path", path)
    tensors = stored_tensors(model)
    if empty := next((n for n, t in tensors.items() if is_lazy(t) or t.is_meta), None):
        raise ValueError(f"model must hold its weights, got none in {empty}")
    plain, owners = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()  # safetensors refuses views of one storage
        is_alone = storage not in owners and storage.nbytes() == tensor.nbytes
        plain[name] = tensor if is_alone else tensor.clone()
        owners.add(storage)
    with atomic.replacing(file) as draft:
        try:
            safetensors.torch.save_file(plain, draft, _metadata(model))
        except safetensors.SafetensorError as error:
            if not (code := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(file)) from error


def _why_unreadable(file: Path, error: Exception) -> str:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer: run git lfs pull"
    if start.startswith((b"PK", b"\x80")) and start[8:9] != b"{":
        return "it is a torch.save archive or a pickle, not a file from slimtorch.save"
    if len(start) <= 8 or start[8:9] == b"{":
        return f"it is truncated or damaged ({first_line(error):.300})"
    return "it is not a safetensors file"


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            text = (opened.metadata() or {}).get(_KEY)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    # All but the first come from torch, for a shape or a dtype that only it refuses.
    except (safetensors.SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise FileError(_why_unreadable(file, error)) from None
    if text is None:
        raise FileError("slimtorch.save did not write it")
    return parse(text), tensors


def _device(original: nn.Module, name: str) -> torch.device:
    """That of the tensor in the original, or of the nearest one to where it would be."""
    way: list[Any] = [original]
    for part in name.split("."):
        way.append(getattr(way[-1], part, None))
    for place in reversed(way):
        if isinstance(place, nn.Module):
            place = next(itertools.chain(place.parameters(), place.buffers()), None)
        if isinstance(place, Tensor):
            return torch.device("cpu") if place.is_meta else place.device
    return torch.device("cpu")


def _build(original: nn.Module, header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    saved = header["modules"]
    model = outline_of(saved, original)
    description.compare(saved, model)
    own, modules = stored_tensors(model), dict(model.named_modules())
    if odd := sorted(model.state_dict().keys() & (own.keys() ^ tensors.keys())):
        raise MismatchError(f"only one of them has a {odd[0]} that no other layer shares")

    def value(name: str, old: Tensor) -> Tensor:
        path, _, key = name.rpartition(".")
        if (new := tensors.get(name)) is None:  # a cache
            return original.get_buffer(name).detach().clone()
        if list(new.shape) != saved[path]["shapes"].get(key):
            raise DamageError(f"{name} has another shape, {reprlib.repr(list(new.shape))}")
        if sorted(order := header["orders"].get(name, range(new.ndim))) != list(range(new.ndim)):
            raise DamageError(f"{name} has the order {reprlib.repr(order)}")
        if not _can_stand_for(new.dtype, old.dtype, isinstance(modules[path], RIGID)):
            raise MismatchError(f"{name} is {new.dtype} in the file and {old.dtype} in the model")
        return in_order(new.to(_device(original, name)), order)

    loaded = clone(model, value)
    longest = max((max(t.shape, default=1) for t in tensors.values() if t.numel()), default=0)
    description.restore(saved, loaded, longest)
    return loaded


def _can_stand_for(new: torch.dtype, old: torch.dtype, is_rigid: bool) -> bool:
    if is_rigid and not old.is_floating_point:
        return new == old
    return (new.is_floating_point, new.is_complex) == (old.is_floating_point, old.is_complex)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The saved model, built from a copy of the original `model`, whose weights do not matter.

    It is pruned, converted and frozen as that was. It has the file's dtypes and layouts, and the
    original's mode and devices: the CPU for meta.
    """
    model, file = unwrapped("model", model), atomic.file_path("path", path)
    if lazy := next((n for n, t in stored_tensors(model).items() if is_lazy(t)), None):
        raise ValueError(f"model must know its shapes, so run it once first; got a lazy {lazy}")
    try:
        return _build(model, *_read(file))
    except MismatchError as error:
        raise ValueError(f"{file} was saved from another model: {error}") from None
    except FileError as error:
        raise ValueError(f"cannot load {file}: {error}") from error.__cause__
