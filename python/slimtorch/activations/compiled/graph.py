"""What can be told of the nodes of AOTAutograd's joint forward and backward graph."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


def ops(names: str) -> frozenset[object]:
    return frozenset(getattr(aten, name) for name in names.split())


_VIEWS = ops(
    "alias detach view _unsafe_view reshape permute t transpose squeeze unsqueeze expand slice "
    "select split split_with_sizes unbind"
)
_LAYERS = ops("mm addmm convolution")
_SOFTMAXES = ops("_softmax _safe_softmax _log_softmax logsumexp")
_GENTLE = ops("add sub rsub neg mul addcmul tanh sigmoid relu clone where") | {CAST.overloadpacket}
_GENTLE_ORIGINS = ops(
    "gelu silu mish hardswish hardtanh leaky_relu native_dropout native_layer_norm "
    "native_group_norm _fused_rms_norm _native_batch_norm_legit_functional"
)


def value(node: Node) -> Any:
    """The fake result of a node."""
    return node.meta.get("val")


def evaluate(node: Node) -> None:
    """Sets a node's fake result from those of its arguments."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def position(node: Node, name: str) -> int:
    return [entry.name for entry in node.target._schema.arguments].index(name)  # type: ignore[union-attr]


def argument(node: Node, place: int | str) -> Any:
    """By position, or by its name in the op's schema. None if the default holds."""
    if isinstance(place, str):
        return node.kwargs.get(place, argument(node, position(node, place)))
    return node.args[place] if place < len(node.args) else None


def op(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def origin(node: Node) -> Any:
    """The op that the node is a part of, from before decomposition."""
    return getattr(node.meta.get("original_aten"), "overloadpacket", None)


def hint(size: int | torch.SymInt) -> int:
    """A size in the call being compiled, without a guard on it. 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def count(node: Node) -> int:
    return hint(value(node).numel())


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_mask(node: Node) -> bool:
    return is_tensor(node) and value(node).dtype == torch.bool


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(argument(node, 0))
    return op(node) in _VIEWS and node.target is not aten.view.dtype


def is_alias(node: Node) -> bool:
    """Whether it holds values of its first argument unchanged: a view, or a widening cast."""
    if node.target is CAST:
        before, after = value(argument(node, 0)).dtype, value(node).dtype
        return after.is_floating_point and after.itemsize > before.itemsize
    return is_view(node)


def root(node: Node) -> Node:
    while is_alias(node):
        node = argument(node, 0)
    return node


def is_input(node: Node) -> bool:
    """Whether it is an input or a constant of the graph, or a view or cast of one."""
    while is_view(node) or node.target is CAST:
        node = argument(node, 0)
    return node.op != "call_function"


def _is_steep(node: Node) -> bool:
    """Whether it may send back a gradient that is large just where its input is small."""
    if not is_pointwise(node) or is_mask(node) or origin(node) in _GENTLE_ORIGINS:
        return False
    if op(node) is aten.pow:
        return node.args[1] not in (2, 3)
    if op(node) is aten.div:
        return is_tensor(divisor := argument(node, 1)) and count(divisor) == count(node)
    return op(node) not in _GENTLE


def results(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


class Joint:
    """Sets of nodes.

    known: what the forward pass can compute, including the views and masks that backward takes.
    from_data, from_weights: what depends on the batch, and what depends smoothly on weights.
    overwritten: what depends on an input that the graph changes in place.
    before_layers: what reaches a convolution or a matrix product.
    touchy: what reaches a softmax or a steep function through elementwise ops.
    """

    def __init__(
        self, graph: Graph, outputs: int, inputs: Sequence[object], weights: Collection[int]
    ) -> None:
        """`outputs` counts the forward results. `weights` are places among the forward `inputs`."""
        self.graph = graph
        self.known = {node for node in results(graph)[:outputs] if isinstance(node, Node)}
        self.before_layers: set[Node] = set()
        self.touchy: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in self.known:
                self.known.update(node.all_input_nodes)
                if node in self.before_layers or op(node) in _LAYERS:
                    self.before_layers.update(node.all_input_nodes)
                passes_on = node in self.touchy and (is_pointwise(node) or is_view(node))
                if passes_on or origin(node) in _SOFTMAXES or _is_steep(node):
                    self.touchy.update(node.all_input_nodes)

        self.from_data: set[Node] = set()
        self.from_weights: set[Node] = set()
        self.overwritten: set[Node] = set()
        placeholders = graph.find_nodes(op="placeholder")
        for place, (node, x) in enumerate(zip(placeholders, inputs, strict=False)):
            self.known.add(node)
            if isinstance(x, Tensor) and place not in weights:
                self.from_data.add(node)
            if place in weights or getattr(x, "requires_grad", False):
                self.from_weights.add(node)
            if any(op(user) is aten.copy_ and argument(user, 0) is node for user in node.users):
                self.overwritten.add(node)

        self._parts: defaultdict[tuple[object, object], list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.op == "call_function":
                self._classify(node)

    def _classify(self, node: Node) -> None:
        sources = node.all_input_nodes
        forward = node.meta.get("partitioner_tag") == "is_forward"
        follows = node.target is operator.getitem or is_alias(node)
        if (forward or follows or (is_mask(node) and is_pointwise(node))) and all(
            source in self.known for source in sources
        ):
            self.known.add(node)
        if node not in self.known or isinstance(value(node), torch.SymInt):
            return
        if forward:
            self._parts[node.meta.get("seq_nr"), origin(node)].append(node)
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if random or not self.from_data.isdisjoint(sources):
            self.from_data.add(node)
        discrete = is_tensor(node) and not value(node).is_floating_point()
        if not discrete and not self.from_weights.isdisjoint(sources):
            self.from_weights.add(node)
        if not self.overwritten.isdisjoint(sources):
            self.overwritten.add(node)

    def is_activation(self, node: Node) -> bool:
        return node in self.from_data and node in self.from_weights and not is_input(node)

    def forward_of(self, reader: Node, candidates: Collection[object]) -> list[Node]:
        """The nodes of the op whose backward `reader` is a part of, if it is among `candidates`.

        The backward of a custom Function has no tag, and its sequence number means nothing.
        """
        number = reader.meta.get("seq_nr")
        if number is None or reader.meta.get("partitioner_tag") != "is_backward":
            return []
        own, after_clone = (  # an activation function that works in place first clones its input
            [node for candidate in candidates for node in self._parts[n, candidate]]
            for n in (number, number + 1)
        )
        return own or (after_clone if any(c in _GENTLE_ORIGINS for c in candidates) else [])
