"""`save` and `load`: one safetensors file, with the structure in its metadata."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from slimtorch.graph.copying import clone, in_order, stored_tensors
from slimtorch.graph.scope import unwrapped
from slimtorch.serialization import atomic, description
from slimtorch.serialization.outline import outline_of

VERSION = 2
_KEY = "slimtorch"


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _metadata(model: nn.Module) -> dict[str, str]:
    tensors = stored_tensors(model)
    header = {
        "version": VERSION,
        "modules": description.describe(model),
        "orders": {name: t.dim_order() for name, t in tensors.items() if not t.is_contiguous()},
    }
    return {_KEY: _compact(header)}


def file_bytes(model: nn.Module) -> int:
    """The size of the file that `save` would write, to a few bytes. The model may be on meta."""
    index: dict[str, Any] = {"__metadata__": _metadata(model)}
    end = 0
    for name, tensor in sorted(stored_tensors(model).items(), key=lambda t: (-t[1].itemsize, t[0])):
        offsets = end, (end := end + tensor.nbytes)
        kind = "BF16" if tensor.dtype == torch.bfloat16 else "F32"
        index[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": offsets}
    return 8 + -(-len(_compact(index)) // 8) * 8 + end


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's tensors and structure. The file appears whole or not at all."""
    model, file = unwrapped("model", model), atomic.writable_path("path", path)
    tensors = stored_tensors(model)
    if empty := next((n for n, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta), None):
        raise ValueError(f"model must hold its weights, got none in {empty}")
    # Copies, as safetensors refuses views of one storage.
    plain = {name: in_order(t.detach().cpu(), range(t.ndim)) for name, t in tensors.items()}
    atomic.write(file, safetensors.torch.save(plain, _metadata(model)))


def _why_unreadable(file: Path, error: Exception) -> str:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer: run git lfs pull"
    if start.startswith((b"PK", b"\x80")) and start[8:9] != b"{":
        return "it is a torch.save archive or a pickle, not a file from slimtorch.save"
    if len(start) <= 8 or start[8:9] == b"{":
        return f"it is truncated or damaged ({error})"
    return "it is not a safetensors file"


def _read(file: Path) -> tuple[str, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            if (text := (opened.metadata() or {}).get(_KEY)) is None:
                raise ValueError(f"cannot load {file}: slimtorch.save did not write it")
            return text, {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {file}: {_why_unreadable(file, error)}") from None


def _device(original: nn.Module, name: str) -> torch.device:
    """That of the tensor in the original, or of the nearest one to where it would be."""
    module, found = original, _first_tensor(original)
    for part in name.split("."):
        if isinstance(module := getattr(module, part, None), Tensor | nn.Module):  # type: ignore[assignment]
            nearer = module if isinstance(module, Tensor) else _first_tensor(module)
            found = found if nearer is None else nearer
    return torch.device("cpu") if found is None or found.is_meta else found.device


def _first_tensor(module: nn.Module) -> Tensor | None:
    return next(itertools.chain(module.parameters(), module.buffers()), None)


def _build(original: nn.Module, header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    model, unsaved = outline_of(header["modules"], original), stored_tensors(original)
    description.check(header["modules"], model)
    own = stored_tensors(model)
    if odd := sorted(model.state_dict().keys() & (own.keys() ^ tensors.keys())):
        raise description.MismatchError(f"{odd[0]} is shared between layers in only one of them")

    def value(name: str, old: Tensor) -> Tensor:
        if (new := tensors.get(name)) is None:
            return unsaved[name].detach().clone()
        path, _, key = name.rpartition(".")
        order = header["orders"].get(name, range(new.ndim))
        shape = header["modules"][path]["shapes"][key]
        if list(new.shape) != shape or sorted(order) != list(range(new.ndim)):
            raise KeyError(f"the shape of {name}")
        if new.is_floating_point() != old.is_floating_point():
            raise description.MismatchError(
                f"{name} is {new.dtype} in the file and {old.dtype} in the model"
            )
        return in_order(new.to(_device(original, name)), order)

    loaded = clone(model, value)
    description.restore(header["modules"], loaded)
    return loaded


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The saved model, built from a copy of the original `model`, whose weights do not matter.

    It is pruned, converted and frozen as that was. It has the file's dtypes and layouts, and the
    original's mode and devices: the CPU for meta.
    """
    model, file = unwrapped("model", model), atomic.file_path("path", path)
    text, tensors = _read(file)
    try:
        header = json.loads(text)
        if (version := header["version"]) <= VERSION:
            return _build(model, header, tensors)
    except description.MismatchError as error:
        raise ValueError(f"{file} was saved from another model: {error}") from None
    except (
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise ValueError(f"cannot load {file}: its metadata is damaged ({error!r})") from error
    raise ValueError(
        f"cannot load {file}: it has format version {version}, and this slimtorch reads up to "
        f"{VERSION}. Upgrade slimtorch"
    )
