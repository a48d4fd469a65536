"""Sets the rates of a partitioned graph, and has it report its bytes when it runs."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from slimtorch.activations.allocation import Claim, allocate, prior
from slimtorch.activations.compiled import calls
from slimtorch.activations.compiled.graph import (
    argument,
    count,
    evaluate,
    hint,
    is_tensor,
    is_view,
    position,
    results,
    value,
)
from slimtorch.activations.needs import SMALL
from slimtorch.activations.values import MIN_VALUES

Bytes = int | torch.SymInt

_UNEXPLAINED = "read by an op with no rule"


def held(forward: GraphModule, outputs: int) -> dict[Node, Bytes]:
    """The tensors that the graph makes and saves for backward."""
    sizes = {}
    for node in filter(is_tensor, results(forward.graph)[outputs:]):
        while is_view(node):
            node = argument(node, 0)
        if node.op == "call_function" and not has_free_unbacked_symbols(x := value(node)):
            sizes[node] = x.numel() * x.element_size()
    return sizes


def total(forward: GraphModule, outputs: int) -> Bytes:
    return sum(held(forward, outputs).values())


def spend(forward: GraphModule, backward: GraphModule, outputs: int, nbytes: float) -> None:
    """Raises the rates from their floors until the graph holds `nbytes`."""
    sizes = held(forward, outputs)
    encoders = [node for node in sizes if node.target is calls.encode]
    claims = []
    for node in encoders:
        floor = argument(node, "rate")
        claims.append(Claim(hint(value(node).size(0)), floor, prior(floor)))
    nbytes -= sum(hint(size) for node, size in sizes.items() if node not in encoders)
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for encoder, rate in zip(encoders, allocate(claims, nbytes), strict=True):
        data = inputs[encoder.name]
        for node in (encoder, *data.users):
            node.update_arg(position(node, "rate"), rate)
        evaluate(encoder)
        data.meta["val"] = value(encoder)


def report(
    forward: GraphModule, outputs: int, before: Bytes, least: Bytes, reasons: Mapping[str, str]
) -> None:
    """The graph would hold `before` uncompressed, and `least` at the floors."""
    begin = forward.graph.find_nodes(op="call_function", target=calls.begin)[0]
    exact: defaultdict[str, Bytes] = defaultdict(int)
    for node, size in held(forward, outputs).items():
        if node.target not in calls.PACKERS and node not in begin.users:
            small = count(node) < MIN_VALUES
            exact[SMALL.reason if small else reasons.get(node.name, _UNEXPLAINED)] += size
    after, kept = total(forward, outputs), sum(exact.values())
    rows = [("packed", ""), *(("exact", reason) for reason in exact)]
    sizes = [before - kept, after - kept, *(n for n in exact.values() for _ in range(2))]
    with forward.graph.inserting_before(begin):
        nbytes = [_at_run_time(forward, size) for size in (*sizes, after - least)]
    begin.args = begin.args[0], json.dumps(rows), nbytes


def _at_run_time(module: GraphModule, size: Bytes) -> Any:
    """Nodes that compute a size from the graph's dynamic dimensions."""
    if isinstance(size, int):
        return size
    tracer = fx.proxy.GraphAppendingTracer(module.graph)
    symbols = {
        value(node).node.expr: fx.Proxy(node, tracer)
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value(node), torch.SymInt)
    }
    expr = size.node.expr
    if not expr.free_symbols or not expr.free_symbols <= symbols.keys():
        return hint(size)
    return sympy_interp(PythonReferenceAnalysis, symbols, expr).node
