"""A traced graph as steps on activations: what feeds what, and what is alive meanwhile."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from slimtorch.graph import layer_rules
from slimtorch.graph.rules import rule_of
from slimtorch.graph.tracing import Trace
from slimtorch.graph.walk import REGIONS, op_of, paths_of

_LAYERS = (layer_rules.convolution, layer_rules.linear)


@dataclass(eq=False)
class Step:
    """An input of the model, or an op on activations. Weights are not among its `inputs`."""

    op: str
    paths: list[str]
    inputs: list["Step"]
    shape: tuple[int, ...]  # empty unless it gives one tensor of a fixed size
    nbytes: int
    is_view: bool = False  # of its first input
    macs: int | None = None  # of a convolution or a linear layer
    is_output: bool = False
    users: list["Step"] = field(default_factory=list)


def _step(node: fx.Node, inputs: list[Step]) -> Step:
    op, value = op_of(node), node.meta.get("val")
    tensors = [
        tensor
        for tensor in tree_leaves(value)
        if isinstance(tensor, Tensor) and all(type(size) is int for size in tensor.shape)
    ]
    shape = tuple(value.shape) if tensors and isinstance(value, Tensor) else ()
    step = Step(op, paths_of(node), inputs, shape, sum(tensor.nbytes for tensor in tensors))
    returns = getattr(getattr(node.target, "_schema", None), "returns", None)
    aliases = op == "getitem" or "dropout" in op or bool(returns and returns[0].alias_info)
    step.is_view = aliases and bool(inputs)
    if rule_of(op, node) in _LAYERS:
        step.macs = layer_rules.macs_of(node, "transpose" in op) if shape else 0
    return step


def steps_of(trace: Trace) -> list[Step]:
    """In the order of execution."""
    steps: list[Step] = []
    made: dict[Any, Any] = {}  # for each node: a step, or those that a region gives

    def add(node: fx.Node) -> None:
        inputs = [made[other] for other in node.all_input_nodes if made.get(other)]
        step = _step(node, inputs)
        if inputs or step.macs is not None or node.op == "placeholder":
            steps.append(made.setdefault(node, step))
            for operand in inputs:
                operand.users.append(step)

    def run(module: Any) -> list[Step | None]:
        for node in module.graph.nodes:
            op = op_of(node)
            if node.op != "call_function" or op.startswith(("_assert", "sym_")):
                continue
            if op in REGIONS:
                graph, *operands = node.args[REGIONS[op] :]
                inner = module.get_submodule(graph.target)
                places = inner.graph.find_nodes(op="placeholder")
                made.update(zip(places, map(made.get, operands), strict=True))
                made[node] = run(inner)
            elif node.target is operator.getitem and isinstance(made.get(node.args[0]), list):
                made[node] = made[node.args[0]][node.args[1]]
            else:
                add(node)
        return [made.get(node) for node in tree_leaves(module.graph.output_node().args)]

    for node in trace.module.graph.find_nodes(op="placeholder"):
        if node.name not in trace.stored:
            add(node)
    for output in filter(None, run(trace.module)):
        output.is_output = True
    return steps


def beyond_a_layer(steps: Iterable[Step], neighbours: Callable[[Step], list[Step]]) -> set[Step]:
    """The steps from which `neighbours` lead to a layer. Each must come after its neighbours."""
    found: set[Step] = set()
    for step in steps:
        if any(other in found or other.macs is not None for other in neighbours(step)):
            found.add(step)
    return found


def alive_bytes(steps: list[Step], in_place: Container[Step] = ()) -> dict[Step, int]:
    """What is held while each step runs: its operands, its result, and all that is needed later.

    Steps that are `in_place` are taken to need no memory for their results.
    """
    owner: dict[Step, Step] = {}
    end: dict[Step, int] = {}
    for place, step in enumerate(steps):
        owner[step] = owner[step.inputs[0]] if step.is_view or step in in_place else step
        for used in (*step.inputs, step):
            last = len(steps) if used.is_output else place
            end[owner[used]] = max(end.get(owner[used], 0), last)
    changes = [0] * (len(steps) + 2)
    for place, step in enumerate(steps):
        if owner[step] is step:
            changes[place] += step.nbytes
            changes[end[step] + 1] -= step.nbytes
    return dict(zip(steps, itertools.accumulate(changes), strict=False))
