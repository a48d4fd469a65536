"""Follows channels through a traced graph. `rules.py` says what each op does to them."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from slimtorch.graph.copying import stored_tensors
from slimtorch.graph.ties import Ids, Ties
from slimtorch.graph.tracing import Trace
from slimtorch.graph.widths import Seen, Widths

Mask = NDArray[np.bool_]
Axis = tuple[str, int]  # a parameter or buffer, and one of its dimensions


@dataclass(frozen=True)
class Flow:
    """The one dimension of a tensor that may shrink."""

    dim: int
    ids: Ids
    zero: Mask  # whether each channel is all zeros once its filters are zeroed
    raw: tuple[tuple[str, int], ...] = ()  # weights whose plain output starts at these channels
    sources: tuple[str, ...] = ()  # if it follows from parameters and buffers alone, which
    norms: tuple[str, ...] = ()  # the scales of the norms whose outputs it is the sum of

    def moved(self, dim: int) -> "Flow":
        return replace(self, dim=dim)

    def nonzero(self) -> "Flow":
        return Flow(self.dim, self.ids, np.zeros_like(self.zero))


@dataclass(frozen=True)
class Layer:
    """One call of a convolution or a linear layer."""

    name: str
    weight: str | None  # None if it is computed
    macs: int
    inputs: Ids  # empty for a depthwise convolution, whose cost follows its outputs
    outputs: Ids
    filter_dim: int = 0  # of the weight


@dataclass
class Findings:
    """What the walks over a model's graphs add up to."""

    shapes: Mapping[str, torch.Size]
    parameters: Mapping[str, None]
    ties: Ties
    widths: Widths
    axes: dict[Axis, Ids] = field(
        default_factory=dict
    )  # (groups, size): a row for each share of dim 0
    zeroed: dict[Axis, Mask] = field(default_factory=dict)  # what must be zero for exact removal
    scales: set[str] = field(default_factory=set)  # norms' weights
    gammas: dict[str, tuple[str, int]] = field(default_factory=dict)  # weight: scale, offset
    shifts: dict[str, str] = field(default_factory=dict)  # scale: the bias of its norm
    rectified: set[str] = field(default_factory=set)  # scales whose norms feed a ReLU or its kin
    pinned: dict[str, str] = field(default_factory=dict)  # tensors that keep their shape, and why

    @classmethod
    def empty(cls, model: nn.Module) -> "Findings":
        shapes, ties = {name: t.shape for name, t in stored_tensors(model).items()}, Ties()
        return cls(shapes, dict.fromkeys(dict(model.named_parameters())), ties, Widths(model, ties))

    def scale(self, flow: Flow, name: str) -> None:
        """The vector `name` scales this flow."""
        for weight, offset in flow.raw:
            self.gammas.setdefault(weight, (name, offset))

    def axis(self, name: str, dim: int, groups: int = 1) -> Ids:
        if (name, dim) not in self.axes:
            size = self.shapes[name][dim]
            self.axes[name, dim] = self.ties.new(groups * size).reshape(groups, size)
        ids = self.axes[name, dim]
        if len(ids) != groups:
            self.pinned.setdefault(name, f"{name} is used with different groups")
            ids = np.resize(ids, (groups, ids.shape[1]))
        return ids.ravel()

    def zero(self, name: str, dim: int, where: Mask | bool = True) -> None:
        mask = self.zeroed.setdefault((name, dim), np.zeros(self.axes[name, dim].shape, bool))
        mask |= np.resize(where, mask.shape)


def op_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")


def paths_of(node: fx.Node) -> list[str]:
    """The modules that are running, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), Tensor)


def _is_static(node: fx.Node) -> bool:
    """Whether it is tensors whose sizes do not depend on data."""
    values = tree_leaves(node.meta.get("val"))
    return all(isinstance(v, Tensor) and all(type(n) is int for n in v.shape) for v in values)


Result = Flow | list[Flow | None] | None
Rule = Callable[["Walk"], Result]
REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # the graph's place in args


class Walk:
    """A rule reads the current node from here. The operands that it does not take stay whole."""

    node: fx.Node

    def __init__(self, found: Findings, rule_of: Callable[[str, fx.Node], Rule | None]) -> None:
        self.found, self.ties, self._rule_of = found, found.ties, rule_of
        self.layers: list[Layer] = []
        self._results: dict[fx.Node, Result] = {}
        self._stored: dict[fx.Node, str] = {}
        self._aliases: dict[fx.Node, list[fx.Node]] = {}
        self._taken: set[fx.Node] = set()
        self._causes: dict[fx.Node, str] = {}  # why a tensor has no flow

    @property
    def op(self) -> str:
        return op_of(self.node)

    @property
    def paths(self) -> list[str]:
        return paths_of(self.node)

    @property
    def where(self) -> str:
        return f"{self.op} in {self.paths[-1] or 'forward'}"

    def arg(self, name: str, default: Any = None) -> Any:
        for place, argument in enumerate(self.node.target._schema.arguments):  # type: ignore[union-attr]
            if argument.name == name:
                given = self.node.args[place : place + 1] or [argument.default_value]
                return self.node.kwargs.get(name, given[0])
        return default

    def stored(self, node: fx.Node) -> str | None:
        return self._stored.get(node)

    def flow(self, node: fx.Node) -> Flow | None:
        if (name := self.stored(node)) is None:
            result = self._results.get(node)
            return result if isinstance(result, Flow) else None
        wide = [dim for dim, size in enumerate(shape_of(node)) if size > 1]
        return self._stored_flow(name, wide[0]) if len(wide) == 1 else None

    def _stored_flow(self, name: str, dim: int) -> Flow:
        ids = self.found.axis(name, dim)
        return Flow(dim, ids, np.zeros(len(ids), bool), sources=(name,))

    def take(self, node: fx.Node) -> None:
        self._taken.add(node)

    def join(self, node: fx.Node, dim: int, ids: Ids) -> Mask:
        """Ties this dimension of an operand to `ids`. Returns where it is zero."""
        name = self.stored(node)
        flow = self.flow(node) if name is None else self._stored_flow(name, dim)
        if flow is None or flow.dim != dim:
            self.ties.keep(ids, self.cause(node))
            return np.zeros(len(ids), bool)
        self.take(node)
        self.ties.tie(flow.ids, ids)
        return flow.zero

    def cause(self, node: fx.Node) -> str:
        """Why the channels that meet this operand stay."""
        return self._causes.get(node, f"{self.where} meets a tensor of fixed width")

    def fixed(self, count: int, reason: str) -> Ids:
        self.ties.keep(ids := self.ties.new(count), reason)
        return ids

    def keep(self, node: fx.Node, reason: str) -> None:
        if name := self.stored(node):
            self.found.pinned.setdefault(name, reason)
        result = self._results.get(node)
        for flow in result if isinstance(result, list) else [result]:
            if flow is not None:
                self.ties.keep(flow.ids, reason)

    def run(self, trace: Trace) -> list[Layer]:
        for node in trace.module.graph.find_nodes(op="placeholder"):
            if node.name in trace.stored:
                self._stored[node] = trace.stored[node.name]
        for node in self._walk(trace.module):
            if isinstance(node, fx.Node):
                self.keep(node, "they are outputs")
        return self.layers

    def _walk(self, module: fx.GraphModule) -> list[Any]:
        for node in module.graph.nodes:
            if node.op == "call_function":
                self.node = node
                self._results[node] = self._region(module) if self.op in REGIONS else self._call()
        return tree_leaves(module.graph.output_node().args)

    def _region(self, module: fx.GraphModule) -> Result:
        """Code under no_grad or autocast is a graph of its own."""
        graph, *operands = self.node.args[REGIONS[self.op] :]
        inner: Any = module.get_submodule(graph.target)  # type: ignore[union-attr,arg-type]
        for node, operand in zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True):
            for table in self._results, self._stored:
                if operand in table:
                    table[node] = table[operand]  # type: ignore[index,assignment]
        outputs = self._walk(inner)
        for node in filter(self.stored, outputs):
            self.keep(node, f"{self.stored(node)} is passed on as it is")
        return [self.flow(node) if is_tensor(node) else None for node in outputs]

    def _call(self) -> Result:
        node, self._taken = self.node, set()
        if node.target is operator.getitem:
            parts = self._results.get(node.args[0])  # type: ignore[arg-type]
            self._share_memory()
            return parts[node.args[1]] if isinstance(parts, list) else None  # type: ignore[index]
        if self.op.startswith(("_assert", "sym_")):
            return None
        static = all(map(_is_static, [node, *node.all_input_nodes]))
        rule = self._rule_of(self.op, node) if static else None
        self._results[node] = result = rule(self) if rule else None
        for operand in node.all_input_nodes:
            if operand not in self._taken:
                self.keep(operand, reason := f"{self.where} needs them all")
                if self._results.get(operand) or operand in self._causes:
                    self._causes.setdefault(node, self._causes.get(operand, reason))
        if static:
            self._see()
        returns = getattr(getattr(node.target, "_schema", None), "returns", None)
        if returns and returns[0].alias_info:
            self._share_memory()
            if returns[0].alias_info.is_write:
                self._overwrite(result)
        return result

    def _share_memory(self) -> None:
        source = self.node.all_input_nodes[0]
        self._aliases[self.node] = self._aliases.setdefault(source, [source])
        self._aliases[self.node].append(self.node)

    def _overwrite(self, result: Result) -> None:
        """An op in place that spoils zeros does so in every view of its tensor."""
        if isinstance(result, Flow) and result.zero.all():
            return
        for alias in self._aliases[self.node][:-1]:
            if isinstance(flow := self._results.get(alias), Flow):
                self._results[alias] = flow.nonzero()

    def _see(self) -> None:
        seen: list[Seen] = []
        for node in filter(is_tensor, [*self.node.all_input_nodes, self.node]):
            if self.stored(node) is None:
                flow, shape = self.flow(node), shape_of(node)
                seen.append(
                    ([len(flow.ids)], flow.ids) if flow else (shape[1:2] + shape[-1:], None)
                )
        self.found.widths.see(self.paths, seen)
