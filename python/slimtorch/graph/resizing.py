"""Makes a narrower or wider model: the same classes, with other tensors and current widths."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimtorch.graph.copying import clone, in_order, stored_tensors
from slimtorch.graph.structure import Copies, Structure
from slimtorch.graph.ties import Ids
from slimtorch.graph.widths import as_width

ORIGINAL = "_slimtorch_original"  # on a module: its resized tensors' first shapes, and widths


def _places(units: Ids, counts: Ids) -> Ids:
    """Each place as often as its count says. A run of one unit's channels is repeated whole."""
    places = np.repeat(np.arange(len(units)), counts)
    copy = np.arange(len(places)) - (counts.cumsum() - counts)[places]
    run = np.cumsum(np.diff(units, prepend=-1) != 0)[places]
    return places[np.lexsort((copy, run))]


def cut(structure: Structure, copies: Copies, name: str | None, tensor: Tensor) -> Tensor:
    """The tensor `name`, or one that broadcasts to it, at its new size and in the same layout."""
    if name is None:  # it lies outside the part that was analysed
        return tensor
    result, shape = tensor, structure.found.shapes[name]
    for dim in reversed(range(tensor.ndim)):
        if (ids := structure.found.axes.get((name, dim))) is None or tensor.size(dim) != shape[dim]:
            continue
        if ((counts := structure.copies_of(ids, copies)) != 1).any():
            places = np.stack(list(map(_places, structure.units.of_id[ids], counts)))
            rows = torch.from_numpy(places).to(tensor.device)
            chunks = zip(result.chunk(len(rows)), rows, strict=False)
            pieces = [chunk.index_select(dim, row) for chunk, row in chunks]
            result = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    if result is tensor or tensor.ndim < 2:
        return result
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


def resized(model: nn.Module, path: str, structure: Structure, copies: Copies) -> nn.Module:
    """A copy whose part at `path` has so many of each unit. It shares the tensors that stay."""
    part = model.get_submodule(path)
    names = {id(tensor): name for name, tensor in stored_tensors(part).items()}
    own = {full: names.get(id(tensor)) for full, tensor in stored_tensors(model).items()}
    slim = clone(model, lambda full, tensor: cut(structure, copies, own[full], tensor))
    for old, new in zip(model.modules(), slim.modules(), strict=True):
        for name, tensor in (old._parameters | old._buffers).items():
            if tensor is not None and tensor.shape != getattr(new, name).shape:
                note_original(new, name, list(tensor.shape))
    for width in structure.widths:
        module = slim.get_submodule(path).get_submodule(width.module)
        value = int(structure.copies_of(width.ids, copies).sum())
        if width.index is None:
            set_width(module, width.name, value)
        else:
            values = list(getattr(module, width.name))
            values[width.index] = value
            set_width(module, width.name, values)
    return slim
