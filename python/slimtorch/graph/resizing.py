"""Makes the smaller model: the same classes, with smaller tensors and current widths."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimtorch.graph.copying import clone, in_order, stored_tensors
from slimtorch.graph.structure import Structure
from slimtorch.graph.walk import Mask
from slimtorch.graph.widths import as_width

ORIGINAL = "_slimtorch_original"  # on a module: its resized tensors' first shapes, and widths


def cut(structure: Structure, removed: Mask, name: str | None, tensor: Tensor) -> Tensor:
    """What is left of the tensor `name`, or of one that broadcasts to it, in the same layout."""
    if name is None:  # it lies outside the part that was analysed
        return tensor
    result, shape = tensor, structure.found.shapes[name]
    for dim in reversed(range(tensor.ndim)):
        if (ids := structure.found.axes.get((name, dim))) is None or tensor.size(dim) != shape[dim]:
            continue
        if not (kept := structure.kept(ids, removed)).all():
            rows = torch.from_numpy(np.nonzero(kept)[1]).view(len(kept), -1).to(tensor.device)
            chunks = zip(result.chunk(len(rows)), rows, strict=False)
            pieces = [chunk.index_select(dim, row) for chunk, row in chunks]
            result = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    order = tensor.dim_order()
    return result if result.dim_order() == order else in_order(result, order)


def note_original(module: nn.Module, name: str, value: Any) -> None:
    """`load` compares these with the model that it is given."""
    vars(module).setdefault(ORIGINAL, {}).setdefault(name, value)


def set_width(module: nn.Module, name: str, value: int | list[int]) -> None:
    old = getattr(module, name)
    if value != as_width(old):
        note_original(module, name, as_width(old))
        setattr(module, name, type(old)(value))


def resized(model: nn.Module, path: str, structure: Structure, removed: Mask) -> nn.Module:
    """A copy without the removed units of its part at `path`. It shares the tensors that stay."""
    part = model.get_submodule(path)
    names = {id(tensor): name for name, tensor in stored_tensors(part).items()}
    own = {full: names.get(id(tensor)) for full, tensor in stored_tensors(model).items()}
    slim = clone(model, lambda full, tensor: cut(structure, removed, own[full], tensor))
    for old, new in zip(model.modules(), slim.modules(), strict=True):
        for name, tensor in (old._parameters | old._buffers).items():
            if tensor is not None and tensor.shape != getattr(new, name).shape:
                note_original(new, name, list(tensor.shape))
    for width in structure.widths:
        module = slim.get_submodule(path).get_submodule(width.module)
        value = int(structure.kept(width.ids, removed).sum())
        if width.index is None:
            set_width(module, width.name, value)
        else:
            values = list(getattr(module, width.name))
            values[width.index] = value
            set_width(module, width.name, values)
    return slim
