"""What ops that hold weights for each channel do to channels."""

import math

import numpy as np
from torch import fx

from slimtorch.graph.ties import Ids
from slimtorch.graph.walk import Flow, Layer, Walk, shape_of


def _stored(walk: Walk, *names: str) -> dict[str, fx.Node] | None:
    """The arguments that are given, if all of them are parameters or buffers."""
    given = {name: node for name in names if (node := walk.arg(name)) is not None}
    return given if all(map(walk.stored, given.values())) else None


def _zero_vector(walk: Walk, node: fx.Node, ids: Ids) -> None:
    walk.join(node, 0, ids)
    walk.found.zero(str(walk.stored(node)), 0)


def macs_of(layer: fx.Node, transposed: bool) -> int:
    x, weight = layer.all_input_nodes[:2]
    return math.prod(shape_of(x if transposed else layer)) * math.prod(shape_of(weight)[1:])


def _weighted(walk: Walk, spatial: int, groups: int, transposed: bool) -> Flow:
    x, weight, found = walk.arg("input"), walk.arg("weight"), walk.found
    before, after, shape = shape_of(x), shape_of(walk.node), shape_of(weight)
    dim = len(after) - spatial - 1
    macs = macs_of(walk.node, transposed)
    if (given := _stored(walk, "weight", "bias")) is None or len(shape) != spatial + 2:
        walk.keep(x, reason := f"the weight of {walk.where} is computed")
        ids = walk.fixed(after[dim], reason)
        walk.layers.append(Layer(walk.paths[-1], None, macs, ids[:0], ids))
        return Flow(dim, ids, np.zeros(len(ids), bool))
    walk.take(weight)
    name, rows = str(walk.stored(weight)), found.axis(str(walk.stored(weight)), 0)
    filter_dim, inputs = int(transposed), rows[:0]
    if 1 < groups == before[dim]:  # a channel goes with the filters that read it
        filter_dim, outputs = 0, rows.repeat(after[dim] // len(rows))
        channels = outputs.reshape(groups, -1)
        walk.ties.tie(channels, channels[:, :1])
        zero = walk.join(x, dim, channels[:, 0]).repeat(channels.shape[1])
        found.widths.explain(walk.paths[-1], groups, channels[:, 0])
        if name not in found.parameters and "bias" not in given:  # a fixed filter, such as a blur
            walk.layers.append(Layer(walk.paths[-1], None, macs, inputs, outputs))
            return Flow(dim, outputs, zero)
    else:
        columns = found.axis(name, 1, groups)
        inputs, outputs = (rows, columns) if transposed else (columns, rows)
        found.zero(name, 1 - filter_dim, ~walk.join(x, dim, inputs))
        for ids in (inputs, outputs) if groups > 1 else ():
            walk.ties.balance(np.split(ids, groups), f"the groups of {walk.where}")
    found.zero(name, filter_dim)
    if len(outputs) == 1:
        walk.ties.keep(outputs, "there is only one")
    if "bias" in given:
        _zero_vector(walk, given["bias"], outputs)
    walk.layers.append(Layer(name.removesuffix(".weight"), name, macs, inputs, outputs, filter_dim))
    one_each = found.axes[name, filter_dim].size == len(outputs)
    return Flow(dim, outputs, np.ones(len(outputs), bool), raw=((name, 0),) if one_each else ())


def convolution(walk: Walk) -> Flow:
    transposed = walk.arg("transposed", "transpose" in walk.op)
    return _weighted(walk, len(shape_of(walk.arg("weight"))) - 2, walk.arg("groups"), transposed)


def linear(walk: Walk) -> Flow | None:
    return _weighted(walk, 0, 1, False) if len(shape_of(walk.arg("weight"))) == 2 else None


def norm(walk: Walk) -> Flow | None:
    """Norms with statistics for each channel, or for each group of them, which then goes whole."""
    x = walk.arg("input")
    flow, given = walk.flow(x), _stored(walk, "weight", "bias", "running_mean", "running_var")
    if flow is None or flow.dim != 1 or given is None:
        return None
    if (groups := walk.arg("num_groups")) == 1:
        return None
    walk.take(x)
    if groups:
        members = flow.ids.reshape(groups, -1)
        walk.ties.tie(members, members[:, :1])
        walk.found.widths.explain(walk.paths[-1], groups, members[:, 0])
    for role, node in given.items():
        if role in ("bias", "running_mean"):
            _zero_vector(walk, node, flow.ids)
        else:
            walk.join(node, 0, flow.ids)
    scales = (str(walk.stored(given["weight"])),) if "weight" in given else ()
    for scale in scales:
        walk.found.scales.add(scale)
        walk.found.scale(flow, scale)
        if "bias" in given:
            walk.found.shifts[scale] = str(walk.stored(given["bias"]))
    zero = flow.zero.reshape(groups or len(flow.ids), -1)
    return Flow(1, flow.ids, zero.all(1).repeat(zero.shape[1]), norms=scales)


def trailing_norm(walk: Walk) -> Flow | None:
    """LayerNorm and RMSNorm mix every channel that they cover."""
    x = walk.arg("input")
    flow = walk.flow(x)
    if flow is None or flow.dim >= len(shape_of(x)) - len(walk.arg("normalized_shape")):
        return None
    walk.take(x)
    return flow.nonzero()


def prelu(walk: Walk) -> Flow | None:
    x, slopes = walk.arg("self"), walk.arg("weight")
    flow, shared = walk.flow(x), math.prod(shape_of(slopes)) == 1
    if flow is None or not (shared or flow.dim == 1):
        return None
    walk.take(x)
    if not shared:
        walk.join(slopes, 0, flow.ids)
    return Flow(flow.dim, flow.ids, flow.zero)
