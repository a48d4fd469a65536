"""Carries out a plan on the joint graph: packs in the forward pass, unpacks before each read."""

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from slimtorch.activations.compiled import calls
from slimtorch.activations.compiled.graph import (
    CAST,
    Joint,
    argument,
    aten,
    count,
    evaluate,
    hint,
    is_alias,
    is_input,
    op,
    root,
    value,
)
from slimtorch.activations.compiled.policy import Noisy, Plan, Read, Recomputed, rectifier
from slimtorch.activations.needs import Shape
from slimtorch.ops.grouping import MAX_GROUP


def merge_casts(module: GraphModule) -> None:
    """Autocast casts a tensor for each layer that reads it. One copy is enough to store."""
    first: dict[object, Node] = {}
    for node in module.graph.find_nodes(op="call_function", target=CAST):
        if node.meta.get("partitioner_tag") == "is_forward" and not is_alias(node):
            same = first.setdefault((node.args, node.meta.get("ac_graph_id")), node)
            if same is not node:
                node.replace_all_uses_with(same)
                module.graph.erase_node(node)


class Rewrite:
    """`saved` lists the new forward nodes that backward needs. Each tensor has its floor rate."""

    def __init__(self, module: GraphModule, joint: Joint, plan: Plan) -> None:
        from torch._inductor.graph import GraphLowering  # slow, and loaded by now

        self.saved: list[Node] = []
        self._graph, self._joint, self._plan = module.graph, joint, plan
        self._channels_last = GraphLowering.decide_layout_opt(module, is_inference=False)
        self._place = {node: place for place, node in enumerate(self._graph.nodes)}
        self._restore = functools.cache(self._restored)
        self._gate = functools.cache(self._packed_gate)
        self._ones = functools.cache(self._unpacked_gate)
        self._counter = functools.cache(self._begun)
        self._attend = functools.cache(self._attended)
        self._counter(value(next(iter(plan.stored or plan.masks))).device)
        for read in plan.reads:
            with self._graph.inserting_before(read.reader):
                read.reader.replace_input_with(read.operand, self._operand(read))

    def _operand(self, read: Read) -> Node:
        tensor = root(read.operand)
        if isinstance(read.need, Recomputed):
            again = self._attend(read.need.attention)
            return self._alias(read.operand, self._add(operator.getitem, again, tensor.args[1]))
        if isinstance(read.need, Shape):
            # Inductor cannot lower `empty_permuted`, and has applied its decompositions by now.
            x, size, order = (
                value(read.operand),
                self._size(read.operand),
                self._order(read.operand),
            )
            dense = [size[dim] for dim in order]
            empty = self._add(aten.empty.memory_format, dense, dtype=x.dtype, device=x.device)
            return self._add(aten.permute.default, empty, [order.index(d) for d in range(x.ndim)])
        is_weight = tensor not in self._joint.from_data and tensor not in self._joint.overwritten
        if is_weight and tensor.target is CAST and is_input(tensor):
            tensor.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
        if isinstance(read.need, Noisy) or tensor in self._plan.masks:
            return self._rebuild(read.operand)
        return read.operand

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        evaluate(node)
        return node

    def _save(self, after: Node, target: Any, *args: Any) -> Node:
        with self._graph.inserting_after(after):
            node = self._add(target, *args)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        self.saved.append(node)
        return node

    def _size(self, tensor: Node) -> list[int | Node]:
        with self._graph.inserting_after(tensor):
            return [
                size if isinstance(size, int) else self._add(aten.sym_size.int, tensor, dim)
                for dim, size in enumerate(value(tensor).shape)
            ]

    def _order(self, tensor: Node) -> list[int]:
        """How Inductor will lay the tensor out. A wrong guess costs a copy."""
        x, need = value(tensor), self._plan.stored.get(tensor)
        if self._channels_last and x.ndim == 4 and (need is None or need.dim == 1):
            return [0, 2, 3, 1]
        return sorted(range(x.ndim), key=lambda dim: -hint(x.stride(dim)))

    def _runs(self, tensor: Node) -> tuple[list[int], list[int]]:
        """The order, and the channels: a feature each, a token each, or none if runs are short."""
        order, need = self._order(tensor), self._plan.stored.get(tensor)
        if need is None:
            return order, [0, 0]
        place, features = order.index(need.dim), hint(value(tensor).size(need.dim))
        if need.scaled_by == "row" and place == len(order) - 1 and features >= MAX_GROUP:
            return order, [0, place]
        if need.scaled_by != "channel" and count(tensor) < features * MAX_GROUP:
            return order, [0, 0]
        return order, [place, place + 1]

    def _begun(self, device: torch.device) -> Node:
        """Backward's CUDA graph wants what is saved at one address, so Inductor makes a copy."""
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            begin = self._add(calls.begin, device, "[]", [0])
        return self._save(begin, aten.add.Tensor, begin, 1)

    def _packed_gate(self, relu: Node) -> Node:
        return self._save(relu, calls.pack_gate, relu, *self._runs(relu))

    def _unpacked_gate(self, relu: Node) -> Node:
        layout = self._size(relu), *self._runs(relu)
        return self._add(calls.unpack_gate, self._gate(relu), *layout)

    def _attended(self, attention: Node) -> Node:
        inputs = [self._rebuild(argument(attention, place)) for place in range(3)]
        return self._add(attention.target, *inputs, *attention.args[3:], **attention.kwargs)

    def _rebuild(self, node: Node) -> Node:
        """`node` as backward has it."""
        tensor, plan = root(node), self._plan
        if tensor in plan.stored or tensor in plan.derived or tensor in plan.masks:
            return self._alias(node, self._restore(tensor))
        return node

    def _alias(self, node: Node, base: Node) -> Node:
        """Takes of `base` what `node` takes of its root. The strides of the two may differ."""
        if not is_alias(node):
            return base
        target = aten.reshape.default if op(node) in (aten.view, aten._unsafe_view) else node.target
        source = self._alias(argument(node, 0), base)
        return self._add(target, source, *node.args[1:], **node.kwargs)

    def _restored(self, tensor: Node) -> Node:
        if tensor in self._plan.stored:
            return self._decoded(tensor)
        if tensor in self._plan.masks:
            return self._unpacked_mask(tensor)
        args, kwargs = map_arg((tensor.args, tensor.kwargs), self._rebuild)
        if op(tensor) is aten.relu:
            is_open = self._add(aten.gt.Scalar, self._ones(tensor), 0)
            return self._add(aten.mul.Tensor, *args, is_open)
        return self._add(tensor.target, *args, **kwargs)

    def _decoded(self, tensor: Node) -> Node:
        x, gate = value(tensor), self._gate(tensor) if op(tensor) is aten.relu else None
        rate, seed = self._plan.stored[tensor].floor, self._place[tensor]
        codec = *self._runs(tensor), rate, seed, self._counter(x.device), gate
        data = self._save(gate or tensor, calls.encode, tensor, *codec)
        return self._add(calls.decode, data, self._size(tensor), x.dtype, *codec)

    def _unpacked_mask(self, mask: Node) -> Node:
        if relu := rectifier(mask):
            return self._add(mask.target, self._alias(argument(mask, 0), self._ones(relu)), 0)
        packed = self._save(mask, calls.pack_mask, mask, self._order(mask))
        return self._add(calls.unpack_mask, packed, self._size(mask), self._order(mask))
