"""The ops that compiled graphs call: the codec's, made functional and free of layout.

`order` lists a tensor's dimensions from the slowest in memory to the fastest. `channels` is the
range of places in `order` that make up a channel.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimtorch.activations import compiled
from slimtorch.ops import fields, fixed, gates, streams
from slimtorch.ops.derivation import NOTHING
from slimtorch.ops.seeds import fresh_seed

_LAYER_NAME = "(compiled code)"

Ints = list[int]

_library = torch.library.Library("slimtorch_compiled", "DEF")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], tag: torch.Tag) -> Any:
    name = _library.define(schema, tags=(tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"slimtorch_compiled::{name}", fake, lib=_library)
    return getattr(torch.ops.slimtorch_compiled, name).default


def _define_traceable(schema: str, run: Callable[..., Tensor]) -> Any:
    """For an op made of others that have fake kernels. Inductor need not copy its input."""
    return _define(schema, run, run, torch.Tag.flexible_layout)


def _runs(x: Tensor, order: Ints, channels: Ints) -> Tensor:
    """(outer, channels, inner). It is a view if `x` lies in memory in that order."""
    x, (first, last) = x.permute(order).contiguous(), channels
    return x.view(
        [math.prod(dims) for dims in (x.shape[:first], x.shape[first:last], x.shape[last:])]
    )


def _begin(device: torch.device, rows: str, nbytes: Ints) -> Tensor:
    """Reports a call's bytes, and returns the counter that gives it noise of its own.

    `rows` is JSON: the ledger's forms and reasons. `nbytes` has the bytes before and after for
    each row, and last, how many of them are above the floors.
    """
    session = compiled.session()
    if session is None or session.planner is None:
        raise RuntimeError("this graph was compiled for compress_activations(ratio=...)")
    session.counted = torch._C._autograd._get_sequence_nr()
    session.slack += nbytes[-1]
    for (form, reason), *sizes in zip(json.loads(rows), nbytes[:-1:2], nbytes[1::2], strict=True):
        session.ledger.add(_LAYER_NAME, form, reason, *sizes)
    seed = fresh_seed()
    replays = session.planner.replays(device)
    if streams.is_capturing(device):  # the caller's own CUDA graph repeats the host's seed
        return replays.add_(1)[0] + seed
    return torch.full((), seed, dtype=torch.int64, device=device)


def _encode(
    x: Tensor,
    order: Ints,
    channels: Ints,
    rate: int,
    seed: int,
    counter: Tensor,
    gate: Tensor | None,
) -> Tensor:
    return fixed.encode_fixed(_runs(x, order, channels), rate, seed, counter, gate, None, False)[0]


def _decode(
    data: Tensor,
    size: Ints,
    dtype: torch.dtype,
    order: Ints,
    channels: Ints,
    rate: int,
    seed: int,
    counter: Tensor,
    gate: Tensor | None,
) -> Tensor:
    out = torch.empty_permuted(size, order, dtype=dtype, device=data.device)
    fixed.decode_fixed(_runs(out, order, channels), rate, seed, counter, gate, None, data, *NOTHING)
    return out


def _pack_gate(x: Tensor, order: Ints, channels: Ints) -> Tensor:
    return gates.pack_gate(_runs(x, order, channels), 0, math.nan)


def _unpack_gate(gate: Tensor, size: Ints, order: Ints, channels: Ints) -> Tensor:
    """Ones and zeros, in the smallest type that the kernel writes."""
    out = torch.empty_permuted(size, order, dtype=torch.bfloat16, device=gate.device)
    gates.apply_gate(_runs(out, order, channels), gate, 0, 1, None)
    return out


def _pack_mask(x: Tensor, order: Ints) -> Tensor:
    return fields.pack_mask(x.permute(order).contiguous().view(-1), 0, math.nan)


def _unpack_mask(mask: Tensor, size: Ints, order: Ints) -> Tensor:
    out = torch.empty_permuted(size, order, dtype=torch.bool, device=mask.device)
    levels = torch.arange(2, device=mask.device).bool()
    fields.unpack_mask(out.permute(order).view(-1), mask, levels, None)
    return out


_RUNS = "int[] order, int[] channels"
_CODEC = f"{_RUNS}, int rate, int seed, Tensor counter, Tensor? gate"

# The tag keeps it out of Inductor's CUDA graphs, so that it runs at every replay.
begin = _define(
    "begin(Device device, str rows, SymInt[] nbytes) -> Tensor",
    _begin,
    lambda device, rows, nbytes: torch.empty((), dtype=torch.int64, device=device),
    torch.Tag.cudagraph_unsafe,
)
encode = _define_traceable(f"encode(Tensor x, {_CODEC}) -> Tensor", _encode)
decode = _define_traceable(
    f"decode(Tensor data, SymInt[] size, ScalarType dtype, {_CODEC}) -> Tensor", _decode
)
pack_gate = _define_traceable(f"pack_gate(Tensor x, {_RUNS}) -> Tensor", _pack_gate)
unpack_gate = _define_traceable(
    f"unpack_gate(Tensor gate, SymInt[] size, {_RUNS}) -> Tensor", _unpack_gate
)
pack_mask = _define_traceable("pack_mask(Tensor x, int[] order) -> Tensor", _pack_mask)
unpack_mask = _define_traceable(
    "unpack_mask(Tensor mask, SymInt[] size, int[] order) -> Tensor", _unpack_mask
)
PACKERS = (begin, encode, pack_gate, pack_mask)
