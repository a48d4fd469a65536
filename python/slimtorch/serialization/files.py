"""`save` and `load`: one safetensors file, with the structure in its metadata."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from slimtorch.graph.copying import clone, in_order, stored_tensors
from slimtorch.graph.scope import unwrapped
from slimtorch.serialization import description

VERSION = 1
_KEY = "slimtorch"


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    if (file := Path(path)).is_dir():
        raise IsADirectoryError(f"path must be a file, got the folder {file}")
    return file


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's tensors and structure. The file appears whole or not at all."""
    model, file = unwrapped("model", model), _path(path).resolve()
    if not file.parent.is_dir():
        raise FileNotFoundError(f"path must be in a folder that exists, got {path}")
    tensors = stored_tensors(model)
    if empty := next((n for n, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta), None):
        raise ValueError(f"model must hold its weights, got none in {empty}")
    header = {
        "version": VERSION,
        "modules": description.describe(model),
        "orders": {name: t.dim_order() for name, t in tensors.items() if not t.is_contiguous()},
    }
    # Copies, as safetensors refuses views of one storage.
    plain = {name: in_order(t.detach().cpu(), range(t.ndim)) for name, t in tensors.items()}
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".slimtorch-") as folder:
        with open(draft := Path(folder, "draft"), "wb") as stream:
            stream.write(
                safetensors.torch.save(plain, {_KEY: json.dumps(header, separators=(",", ":"))})
            )
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)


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


def _build(model: nn.Module, header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    description.check(header["modules"], model)
    own = stored_tensors(model)
    if odd := sorted(model.state_dict().keys() & (own.keys() ^ tensors.keys())):
        raise description.MismatchError(f"{odd[0]} is shared between layers in only one of them")

    def value(name: str, old: Tensor) -> Tensor:
        if (new := tensors.get(name)) is None:
            return old.clone()
        path, _, key = name.rpartition(".")
        order = header["orders"].get(name, range(new.ndim))
        shape = header["modules"][path]["shapes"][key]
        if list(new.shape) != shape or sorted(order) != list(range(new.ndim)):
            raise KeyError(f"the shape of {name}")
        if new.is_floating_point() != old.is_floating_point():
            raise description.MismatchError(
                f"{name} is {new.dtype} in the file and {old.dtype} in the model"
            )
        return in_order(new.to("cpu" if old.is_meta else old.device), order)

    loaded = clone(model, value)
    description.restore(header["modules"], loaded)
    return loaded


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The saved model, built from a copy of the original `model`, whose weights do not matter.

    It has the file's dtypes and layouts, and the original's mode and devices: the CPU for meta.
    """
    model, file = unwrapped("model", model), _path(path)
    text, tensors = _read(file)
    try:
        header = json.loads(text)
        if (version := header["version"]) <= VERSION:
            return _build(model, header, tensors)
    except description.MismatchError as error:
        raise ValueError(f"{file} was saved from another model: {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {file}: its metadata is damaged ({error!r})") from error
    raise ValueError(
        f"cannot load {file}: it has format version {version}, and this slimtorch reads up to "
        f"{VERSION}. Upgrade slimtorch"
    )
