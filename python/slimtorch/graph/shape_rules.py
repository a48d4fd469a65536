"""What ops that move, cut and join tensors do to channels.

Each gets its first operand's flow and shape. Returning None leaves that operand whole.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from slimtorch.graph.ties import Ids
from slimtorch.graph.walk import Flow, Result, Walk, shape_of

Shape = tuple[int, ...]


def _picked(flow: Flow, places: Ids | slice, dim: int) -> Flow:
    return Flow(dim, flow.ids[places], flow.zero[places], sources=flow.sources)


def _merged(walk: Walk, flow: Flow, places: Ids, axis: int, dim: int) -> Flow:
    """The channels at `places` now span several dimensions. Only `axis` of them can shrink."""
    rows = np.moveaxis(places, axis, 0).reshape(places.shape[axis], -1)
    walk.ties.tie(flow.ids[rows], flow.ids[rows[:, :1]])
    return replace(_picked(flow, rows[:, 0], dim), zero=np.asarray(flow.zero[rows].all(1)))


def reshape(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    after, count = shape_of(walk.node), len(flow.ids)
    if 0 in before or math.prod(before) != math.prod(after) or count == 1:
        return None
    inner = math.prod(before[flow.dim + 1 :])
    strides = [math.prod(after[dim + 1 :]) for dim in range(len(after))]
    dims = [
        dim
        for dim, (size, stride) in enumerate(zip(after, strides, strict=True))
        if size > 1 and stride < inner * count and stride * size > inner
    ]
    low, high = strides[dims[-1]], strides[dims[0]] * after[dims[0]]
    if inner % low or high % (inner * count):
        return None
    places = (np.arange(0, high, low) // inner % count).reshape([after[dim] for dim in dims])
    axis = max(range(len(dims)), key=lambda axis: (places.shape[axis], axis))
    result = _merged(walk, flow, places, axis, dims[axis])
    asked = walk.arg("size") or walk.arg("shape") or walk.arg("sizes") or ()
    if len(result.ids) in asked:
        walk.found.widths.explain(walk.paths[-1], len(result.ids), result.ids)
    if (other := walk.arg("other")) is not None:
        walk.join(other, result.dim, result.ids)
    return flow.moved(result.dim) if places.shape == (count,) else result


def pixel_shuffle(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    if flow.dim != len(before) - 3:
        return None
    places = np.arange(len(flow.ids))
    if factor := walk.arg("upscale_factor"):
        return _merged(walk, flow, places.reshape(-1, factor**2), 0, flow.dim)
    return _picked(flow, places.repeat(walk.arg("downscale_factor") ** 2), flow.dim)


def permute(walk: Walk, flow: Flow, before: Shape) -> Flow:
    """The op is run on an empty tensor that marks the channels' dimension by its size."""
    marked = torch.empty([2 if dim == flow.dim else 1 for dim in range(len(before))])
    return flow.moved(walk.node.target(marked, *walk.node.args[1:]).shape.index(2))  # type: ignore[operator]


def expand(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    after = shape_of(walk.node)
    dim = flow.dim + len(after) - len(before)
    if len(flow.ids) == 1:
        return None
    result = _picked(flow, np.arange(after[dim]) % len(flow.ids), dim)
    walk.found.widths.explain(walk.paths[-1], after[dim], result.ids)
    return result


def _without_dim(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    dim = walk.arg("dim") % len(before)
    return None if dim == flow.dim else flow.moved(flow.dim - (dim < flow.dim))


def select(walk: Walk, flow: Flow, before: Shape) -> Result:
    result = _without_dim(walk, flow, before)
    return [result] * len(walk.node.meta["val"]) if result and walk.op == "unbind" else result


def split(walk: Walk, flow: Flow, before: Shape) -> Result:
    """Pieces shrink freely if the module holds their sizes, and else all by the same share."""
    pieces = walk.node.meta["val"]
    if walk.arg("dim") % len(before) != flow.dim:
        return [flow] * len(pieces)
    sizes = [piece.size(flow.dim) for piece in pieces]
    places = np.split(np.arange(len(flow.ids)), np.cumsum(sizes)[:-1])
    parts, widths, path = [flow.ids[p] for p in places], walk.found.widths, walk.paths[-1]
    widths.explain(path, len(flow.ids), flow.ids)
    if not widths.explain_list(path, parts):
        unknown = sum(not widths.explain(path, len(part), part) for part in parts)
        if unknown > 1 or walk.op != "split_with_sizes":
            walk.ties.balance(parts, f"the pieces of {walk.where}")
    return [_picked(flow, p, flow.dim) for p in places]


def cut(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    """A slice of the channels follows the module's attributes, or else keeps its proportions."""
    if walk.arg("dim") % len(before) != flow.dim:
        return flow
    count, start, size = len(flow.ids), walk.arg("start") or 0, shape_of(walk.node)[flow.dim]
    if walk.arg("step", 1) != 1 or size == 0:
        return None
    first = slice(start, None).indices(count)[0]
    end = walk.arg("end")
    if walk.op == "narrow":
        bounds = [(first, flow.ids[:first]), (size, flow.ids[first : first + size])]
    else:
        given = [bound for bound in (start, end) if bound and abs(bound) <= count]
        bounds = [(abs(b), flow.ids[:b] if b > 0 else flow.ids[b:]) for b in given]
    explain = walk.found.widths.explain
    if [
        size for size, ids in bounds if not explain(walk.paths[-1], size, ids) and 0 < size < count
    ]:
        parts = np.split(flow.ids, [first, first + size])
        walk.ties.balance([part for part in parts if len(part)], f"the pieces of {walk.where}")
    return _picked(flow, slice(first, first + size), flow.dim)


def pad(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    place = 2 * (len(before) - 1 - flow.dim)
    left, right = walk.arg("pad")[place : place + 2] or (0, 0)
    result = flow.nonzero() if walk.arg("value") else Flow(flow.dim, flow.ids, flow.zero)
    if left == right == 0:
        return result
    if min(left, right) < 0 or walk.arg("mode", "constant") != "constant":
        return None
    added = walk.fixed(left + right, f"they meet the padding of {walk.where}")
    ids = np.concatenate([added[:left], flow.ids, added[left:]])
    return Flow(flow.dim, ids, np.pad(result.zero, (left, right)))


def concatenate(walk: Walk) -> Flow | None:
    tensors = [node for node in walk.arg("tensors") if 0 not in shape_of(node)]
    flows = [walk.flow(node) for node in tensors]
    dim = walk.arg("dim") % len(shape_of(walk.node))
    if (lead := next(filter(None, flows), None)) is None:
        return None
    if walk.op == "stack" or lead.dim != dim:
        zero = np.all([walk.join(node, lead.dim, lead.ids) for node in tensors], 0)
        return Flow(lead.dim + (walk.op == "stack" and dim <= lead.dim), lead.ids, zero)
    parts, raw, offset = [], [], 0
    for node, flow in zip(tensors, flows, strict=True):
        if flow is not None and flow.dim == dim:
            walk.take(node)
        else:
            count = shape_of(node)[dim]
            flow = Flow(dim, walk.fixed(count, walk.cause(node)), np.zeros(count, bool))
        parts.append(flow)
        raw += [(weight, offset + start) for weight, start in flow.raw]
        offset += len(flow.ids)
    ids, zero = np.concatenate([p.ids for p in parts]), np.concatenate([p.zero for p in parts])
    return Flow(dim, ids, zero, tuple(raw))
