"""The rule for each op, and those of the ops that compute. An op with none keeps its channels."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from slimtorch.graph import layer_rules, shape_rules
from slimtorch.graph.shape_rules import Shape
from slimtorch.graph.walk import Flow, Mask, Result, Rule, Walk, is_tensor, shape_of

_SCALE = re.compile(r"(weight|gamma|scale)$")
_SHIFT = re.compile(r"(bias|beta|shift)$")
_RECTIFIER = re.compile("relu|relu6|hardtanh|leaky_relu|silu|gelu|hardswish|mish")
_ZERO_REDUCTIONS = ("sum", "linalg_vector_norm", "norm", "linalg_norm")  # a zero adds nothing


def _unary(rule: Callable[[Walk, Flow, Shape], Result]) -> Rule:
    def apply(walk: Walk) -> Result:
        x: Any = walk.node.args[0]
        flow = walk.flow(x)
        result = flow and rule(walk, flow, shape_of(x))
        if result is not None:
            walk.take(x)
        return result

    return apply


def _gives_zero(node: fx.Node, zeros: set[fx.Node]) -> bool:
    """Tries the op with these operands at zero, and the others at either sign."""

    def operand(other: fx.Node) -> Any:
        values = [0.0, 0.0] if other in zeros else [0.7, -0.7]
        dtype = other.meta["val"].dtype
        return torch.tensor(values) if dtype.is_floating_point else torch.tensor([1, 0]).to(dtype)

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    return not node.target(*args, **kwargs).any()  # type: ignore[operator]


def _norms(walk: Walk, lead: Flow, flows: list[Flow], sources: tuple[str, ...]) -> tuple[str, ...]:
    """Finds norms that are written as x * scale + bias, and follows all norms to a rectifier."""
    if walk.op == "mul" and lead.raw and (scale := next(filter(_SCALE.search, sources), None)):
        walk.found.scale(lead, scale)
        return (scale,)
    if walk.op == "add":
        for scale, bias in zip(lead.norms, filter(_SHIFT.search, sources), strict=False):
            walk.found.shifts.setdefault(scale, bias)
        return tuple(dict.fromkeys(scale for flow in flows for scale in flow.norms))
    if _RECTIFIER.fullmatch(walk.op) and walk.arg("min_val", 0) == 0:
        walk.found.rectified.update(lead.norms)
    return ()


def _pointwise(walk: Walk) -> Flow | None:
    if not is_tensor(walk.node):
        return None
    rank, operands = len(shape_of(walk.node)), list(filter(is_tensor, walk.node.all_input_nodes))
    flows = {node: flow for node in operands if (flow := walk.flow(node)) and len(flow.ids) > 1}
    if not flows:
        return None
    leader = min(flows, key=lambda node: bool(flows[node].sources))  # an activation, if any
    lead, from_end = flows[leader], flows[leader].dim - len(shape_of(leader))
    zeros: dict[fx.Node, Mask] = {}
    for node in operands:
        dim = len(shape_of(node)) + from_end
        if dim >= 0 and shape_of(node)[dim] != 1:
            zeros[node] = walk.join(node, dim, lead.ids)
    cases = sum(zero.astype(np.int64) << bit for bit, zero in enumerate(zeros.values()))
    zero = np.zeros(len(lead.ids), bool)
    for case in np.unique(cases):
        if at_zero := {node for bit, node in enumerate(zeros) if case >> bit & 1}:
            zero[cases == case] = _gives_zero(walk.node, at_zero)
    sources = tuple(name for flow in flows.values() for name in flow.sources)
    norms = _norms(walk, lead, list(flows.values()), sources)
    return Flow(rank + from_end, lead.ids, zero, (), sources if lead.sources else (), norms)


def _same(walk: Walk, flow: Flow, before: Shape) -> Flow:
    if (other := walk.arg("other")) is not None:  # it lends only its dtype
        walk.take(other)
    return flow


def _filled(walk: Walk, flow: Flow, before: Shape) -> Flow:
    return flow.nonzero() if walk.op != "zeros_like" else Flow(flow.dim, flow.ids, flow.zero | True)


def _fresh(walk: Walk) -> None:
    """`x.new_empty(size)` takes only a dtype and a device from x."""
    walk.take(walk.arg("self"))


def _spatial(walk: Walk, flow: Flow, before: Shape) -> Result:
    """Pooling and resampling, over the last dimensions."""
    digit = re.search(r"(\d)d", walk.op)
    if flow.dim >= (len(before) - int(digit[1]) if digit else 2):
        return None
    result = Flow(flow.dim, flow.ids, flow.zero)
    if (indices := walk.arg("indices")) is not None:
        walk.join(indices, flow.dim, flow.ids)
    return result if is_tensor(walk.node) else [result, flow.nonzero()]


def _dims(walk: Walk, rank: int) -> list[int]:
    given = walk.arg("dim", walk.arg("dims"))
    dims = [given] if isinstance(given, int) else given or range(rank)
    return [dim % rank for dim in dims]


def _reduction(walk: Walk) -> Result:
    x: Any = walk.node.args[0]
    if (flow := walk.flow(x)) is None:
        return None
    dims = _dims(walk, len(shape_of(x)))
    if flow.dim in dims:
        order = walk.arg("ord", walk.arg("p"))
        if walk.op in _ZERO_REDUCTIONS and flow.zero.all() and not str(order).startswith("-"):
            walk.take(x)
        return None
    walk.take(x)
    dim = flow.dim if walk.arg("keepdim") else flow.dim - sum(dim < flow.dim for dim in dims)
    result = Flow(dim, flow.ids, flow.zero & (walk.op != "logsumexp"))
    return result if is_tensor(walk.node) else [result, result.nonzero()]


def _along(walk: Walk, flow: Flow, before: Shape) -> Flow | None:
    """Ops that keep the shape and work along some dimensions."""
    if flow.dim in _dims(walk, len(before)):
        return None
    return flow.nonzero() if "softmax" in walk.op else Flow(flow.dim, flow.ids, flow.zero)


_RULES: list[tuple[str, Rule]] = [
    (r"conv\dd|conv_transpose\dd|_?convolution", layer_rules.convolution),
    ("linear", layer_rules.linear),
    ("batch_norm|instance_norm|group_norm", layer_rules.norm),
    ("layer_norm|rms_norm", layer_rules.trailing_norm),
    ("prelu", layer_rules.prelu),
    ("cat|concat|concatenate|stack", shape_rules.concatenate),
    (
        "view|reshape|view_as|reshape_as|_unsafe_view|flatten|unflatten|squeeze|unsqueeze",
        _unary(shape_rules.reshape),
    ),
    ("pixel_shuffle|pixel_unshuffle", _unary(shape_rules.pixel_shuffle)),
    ("permute|transpose|t|mT|numpy_T|movedim|moveaxis|swapaxes", _unary(shape_rules.permute)),
    ("expand|repeat|tile", _unary(shape_rules.expand)),
    ("select|unbind", _unary(shape_rules.select)),
    ("split|split_with_sizes|chunk|tensor_split", _unary(shape_rules.split)),
    ("slice|narrow", _unary(shape_rules.cut)),
    ("pad|constant_pad_nd", _unary(shape_rules.pad)),
    ("to|_to_copy|type_as|contiguous|clone|detach|alias|dropout|feature_dropout", _unary(_same)),
    (r"(zeros|ones|full|empty|rand|randn)_like", _unary(_filled)),
    (r"new_(empty|zeros|ones|full)", _fresh),
    (r"_?(adaptive_)?(avg|max)_(un)?pool\dd\w*|_?upsample_\w+|grid_sampler", _unary(_spatial)),
    ("|".join(["mean|amax|amin|max|min|var|std|logsumexp", *_ZERO_REDUCTIONS]), _reduction),
    ("softmax|log_softmax|cumsum|flip|roll", _unary(_along)),
]
# Composite ops that torch does not tag as pointwise.
_POINTWISE = re.compile(
    "relu6|hardswish|hardsigmoid|hardtanh|leaky_relu|elu|selu|celu|gelu|silu|mish|softplus|"
    "log_sigmoid|threshold|softshrink|hardshrink|clip|where|masked_fill|copy|multiply|divide|square|"
    "expand_as"
)


def rule_of(op: str, node: fx.Node) -> Rule | None:
    if getattr(node.target, "namespace", None) != "aten":
        return None
    if op in ("max", "min") and len(node.all_input_nodes) == 2:
        return _pointwise
    named = next((rule for names, rule in _RULES if re.fullmatch(names, op)), None)
    plain = getattr(getattr(torch.ops.aten, op, None), node.target._overloadname, node.target)  # type: ignore[union-attr]
    tagged = any(torch.Tag.pointwise in target.tags for target in (node.target, plain))  # type: ignore[union-attr]
    return named or (_pointwise if tagged or _POINTWISE.fullmatch(op) else None)
