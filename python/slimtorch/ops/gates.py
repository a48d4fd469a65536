"""Gates: masks in the order of a tensor's runs, which the codecs' kernels read beside the values.

Tensors are (outer, channels, inner). A gate is int32 (tiles, 2, 32): two words for each group.
"""

import torch
from torch import Tensor

from slimtorch.ops.fields import passes
from slimtorch.ops.grouping import MAX_GROUP, TILE_GROUPS, Grouping, tiled_members
from slimtorch.ops.library import define, writes_in_place


def whole_runs(x: Tensor) -> Grouping:
    return Grouping(tuple(x.shape), (MAX_GROUP,))


def to_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each run of `x`, padded to whole tiles, and which of its places hold values."""
    offsets = tiled_members(whole_runs(x), x.device)
    return x.flatten()[offsets], offsets >= 0


def from_groups(rows: Tensor, like: Tensor) -> Tensor:
    offsets = tiled_members(whole_runs(like), like.device)
    flat = rows.new_empty(like.numel())
    flat[offsets[offsets >= 0]] = rows[offsets >= 0]
    return flat.view(like.shape)


def to_words(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """(groups, bits) to (tiles, words, 32)."""
    size = 8 * dtype.itemsize
    words = (bits.unflatten(1, (-1, size)).long() << torch.arange(size, device=bits.device)).sum(2)
    return words.to(dtype).unflatten(0, (-1, TILE_GROUPS)).mT.contiguous()


def from_words(words: Tensor) -> Tensor:
    places = torch.arange(8 * words.element_size(), device=words.device)
    return (words.mT.flatten(0, 1)[..., None] >> places & 1).flatten(1).bool()


def is_open(gate: Tensor, like: Tensor) -> Tensor:
    return from_groups(from_words(gate), like)


def pack_reference(x: Tensor, low: float, high: float) -> Tensor:
    rows, valid = to_groups(x)
    return to_words(passes(rows, low, high) & valid, torch.int32)


def apply_reference(
    out: Tensor, gate: Tensor, shut: float, open: float, gradient: Tensor | None
) -> None:
    """`out` is `shut` where the gate is shut. Elsewhere it is the gradient, or else `open`."""
    passed = torch.full_like(out, open) if gradient is None else gradient
    out.copy_(passed.masked_fill(~is_open(gate, out), shut))


def empty(x: Tensor, tiles: int) -> Tensor:
    return x.new_empty(tiles, 2, TILE_GROUPS, dtype=torch.int32)


pack_gate = define(
    "pack_gate(Tensor x, float low, float high) -> Tensor",
    pack_reference,
    lambda x, low, high: empty(x, whole_runs(x).tiles),
)
apply_gate = define(
    "apply_gate(Tensor(a!) out, Tensor gate, float shut, float open, Tensor? gradient) -> ()",
    apply_reference,
    writes_in_place,
)
