"""Which reads of a joint graph tolerate what. A tensor that no rule here names is kept exact."""

import operator
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from slimtorch.activations.compiled.graph import (
    Joint,
    argument,
    aten,
    count,
    hint,
    is_alias,
    is_input,
    is_mask,
    is_pointwise,
    is_tensor,
    op,
    ops,
    origin,
    root,
    value,
)
from slimtorch.activations.needs import (
    ATTENTION,
    LAYER,
    NORM,
    PRODUCT,
    SHAPE,
    SMALL,
    SMOOTH,
    WEIGHT,
    Exact,
    Shape,
)
from slimtorch.activations.store import IMAGE_CHANNELS
from slimtorch.activations.values import MIN_VALUES
from slimtorch.ops.library import FLOAT_DTYPES


class Noisy(NamedTuple):
    """A reader's tolerance: the lowest safe rate, and the tensor's dimension of features."""

    floor: int
    dim: int
    scaled_by: str = ""  # "channel" or "row": a norm magnifies each quiet one


class Recomputed(NamedTuple):
    """A result of attention, which has to agree with the noisy queries and keys."""

    attention: Node


class Read(NamedTuple):
    reader: Node
    operand: Node
    need: Noisy | Recomputed | Shape | Exact


_BATCH_NORMS = ops(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _batch_norm_with_update_functional "
    "_batch_norm_no_update cudnn_batch_norm miopen_batch_norm"
)
_BATCH_NORM_BACKWARDS = ops(
    "native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward "
    "miopen_batch_norm_backward"
)
_SMOOTH = "gelu silu mish hardswish"
_PRODUCTS = ops("mul pow")

# By backward op: the forward ops that it may belong to, and what it needs of their input.
_RULES: dict[object, tuple[frozenset[object], Noisy]] = {
    **dict.fromkeys(_BATCH_NORM_BACKWARDS, (_BATCH_NORMS, Noisy(LAYER.floor, 1, "channel"))),
    aten.native_group_norm_backward: (ops("native_group_norm"), Noisy(NORM.floor, 1, "channel")),
    aten.native_layer_norm_backward: (ops("native_layer_norm"), Noisy(NORM.floor, -1, "row")),
    aten._fused_rms_norm_backward: (ops("_fused_rms_norm"), Noisy(NORM.floor, -1, "row")),
    **{getattr(aten, f"{f}_backward"): (ops(f), Noisy(SMOOTH.floor, -1)) for f in _SMOOTH.split()},
    **dict.fromkeys(_PRODUCTS, (_PRODUCTS, Noisy(PRODUCT.floor, -1))),
    aten.mm: (ops("mm addmm"), Noisy(LAYER.floor, -1)),
}
_SHAPE_ONLY = ops(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward "
    "avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward"
)
_ATTENTION_BACKWARDS = ops(
    "_scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward"
)
# Ops that are cheap to repeat, by the rate that their input needs for that.
_DERIVABLE = {
    **dict.fromkeys(_BATCH_NORMS | ops("relu native_dropout clone _to_copy"), LAYER.floor),
    **dict.fromkeys(ops("native_layer_norm native_group_norm _fused_rms_norm"), NORM.floor),
    **dict.fromkeys(ops(f"{_SMOOTH} hardtanh"), SMOOTH.floor),
    aten.mul: PRODUCT.floor,
}
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_CHECKPOINTED = Exact("read by a checkpoint")


def _convolution(reader: Node, operand: Node) -> Noisy | Shape | None:
    if operand is not argument(reader, "input") or operand is argument(reader, "weight"):
        return None
    if not argument(reader, "output_mask")[1]:
        return SHAPE
    is_image = hint(value(operand).size(1)) <= IMAGE_CHANNELS
    return None if is_image else Noisy(LAYER.floor, 1)


def _attention(reader: Node, operand: Node) -> Noisy | Recomputed | None:
    """Noisy queries and keys are safe only if the forward pass is repeated on them."""
    outputs = [root(argument(reader, name)) for name in ("out", "logsumexp")]
    if argument(reader, "dropout_p") or any(x.target is not operator.getitem for x in outputs):
        return None
    forward = argument(outputs[0], 0)
    if f"{op(forward)}_backward" != str(op(reader)):
        return None
    if any(root(argument(forward, i)) is not root(argument(reader, i + 1)) for i in range(3)):
        return None
    if root(operand) in outputs:
        return Recomputed(forward)
    return Noisy(ATTENTION.floor, -1) if operand in reader.args[1:4] else None


def _by_origin(joint: Joint, reader: Node, operand: Node) -> tuple[Node, Noisy] | None:
    """The forward op's view of the operand, if that is its input, and what is needed of it."""
    if origin(reader) not in _RULES:
        return None
    candidates, need = _RULES[origin(reader)]
    parts = joint.forward_of(reader, candidates)
    inputs = [x for part in parts for x in part.all_input_nodes if is_tensor(x) and x not in parts]
    if not inputs:
        return None
    if origin(reader) is aten.mm:
        matrices = [part.args[-2:] for part in parts if op(part) in candidates]
        if len(matrices) != 1 or joint.is_activation(matrices[0][1]):  # type: ignore[arg-type]
            return None
        inputs = [matrices[0][0]]  # type: ignore[list-item]
    elif origin(reader) in _PRODUCTS:
        # Not a loss's own, nor masked scores, nor under a steep function: see flow.py.
        if joint.before_layers.isdisjoint(parts) or not joint.touchy.isdisjoint(parts):
            return None
        if any(op(part) is aten.pow and part.args[1] != 2 for part in parts):
            return None
    largest = max(count(x) for x in (*inputs, *(parts if candidates is _PRODUCTS else ())))
    for x in inputs:
        if root(x) is root(operand) and count(x) == largest and value(x).ndim > 1:
            is_map = not need.scaled_by and value(x).ndim > 3
            return x, need._replace(dim=1) if is_map else need
    return None


def _in_root(view: Node, need: Noisy) -> Noisy:
    """`need` with its dimension counted in the tensor that `view` is a view of."""
    base, stride = value(root(view)), hint(value(view).stride(need.dim))
    dims = sorted(range(base.ndim), key=lambda dim: hint(base.stride(dim)))
    dims = [dim for dim in dims if hint(base.size(dim)) > 1]
    matching = [dim for dim in dims if hint(base.stride(dim)) == stride]
    return need._replace(dim=(matching or dims or [0])[0])


def _need(joint: Joint, reader: Node, operand: Node) -> Noisy | Recomputed | Shape | Exact:
    view = operand
    need: Noisy | Recomputed | Shape | None = None
    if op(reader) in _SHAPE_ONLY and operand is argument(reader, 1):
        return SHAPE
    if op(reader) is aten.convolution_backward:
        need = _convolution(reader, operand)
    elif op(reader) in _ATTENTION_BACKWARDS:
        need = _attention(reader, operand)
    elif found := _by_origin(joint, reader, operand):
        view, need = found
    if isinstance(need, Recomputed | Shape):
        return need
    if need is not None and count(view) <= count(root(view)):
        return _in_root(view, need)
    name = getattr(origin(reader) or op(reader), "__name__", "a result")
    return Exact(f"read by {name.removesuffix('_backward').removesuffix('_data')}")


def rectifier(mask: Node) -> Node | None:
    """The ReLU whose backward takes this mask."""
    if mask.target is aten.le.Scalar and argument(mask, 1) == 0:
        source = root(argument(mask, 0))
        return source if op(source) is aten.relu else None
    return None


def is_checkpointed(node: Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTE


class Plan:
    """What becomes of each tensor that backward reads. A tensor stands for all its aliases.

    stored: coded at a rate from its floor up.
    derived: computed again from stored tensors.
    masks: kept exactly, at a bit a value.
    exact: left to the partitioner.
    """

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self.reads = [
            Read(reader, operand, _need(joint, reader, operand))
            for reader in joint.graph.nodes
            if reader not in joint.known and reader.op != "output"
            if not isinstance(value(reader), torch.SymInt) and op(reader) is not aten.copy_
            for operand in reader.all_input_nodes
            if operand in joint.known and is_tensor(operand)
        ]
        self.stored: dict[Node, Noisy] = {}
        self.derived: set[Node] = set()
        self.masks: list[Node] = []
        self.exact: dict[Node, Exact] = {}
        by_tensor = defaultdict(list)
        for read in self.reads:
            by_tensor[root(read.operand)].append(read.need)
        for tensor in joint.graph.nodes:
            if tensor in by_tensor:
                self._decide(tensor, by_tensor[tensor])

    def reasons(self) -> dict[str, str]:
        """By name, for exact tensors and for those that the partitioner may save in their place."""
        found: dict[str, str] = {}
        for node in reversed(self._joint.graph.nodes):
            later = (found[user.name] for user in node.users if user.name in found)
            own = self.exact.get(node)
            if own is not SMALL and (reason := own.reason if own else next(later, None)):
                found[node.name] = reason
        return found

    def _obstacle(self, tensor: Node) -> Exact | None:
        """Why it stays exact whatever reads it."""
        if count(tensor) < MIN_VALUES:
            return SMALL
        aliases = [tensor]
        for alias in aliases:
            if any(map(is_checkpointed, (alias, *alias.users))):
                return _CHECKPOINTED
            aliases += filter(is_alias, alias.users)
        if is_mask(tensor) and not is_input(tensor):
            return None
        if tensor not in self._joint.from_data:
            return WEIGHT
        if value(tensor).dtype not in FLOAT_DTYPES or value(tensor).layout != torch.strided:
            return Exact("indices, or of a type that is not packed")
        return None if self._joint.is_activation(tensor) else Exact("an input")

    def _decide(self, tensor: Node, asked: list[Noisy | Recomputed | Shape | Exact]) -> None:
        noisy = [need for need in asked if isinstance(need, Noisy)]
        exact = [need for need in asked if isinstance(need, Exact)]
        if obstacle := self._obstacle(tensor):
            self.exact[tensor] = obstacle
        elif is_mask(tensor):
            if not self._is_free(tensor):
                self.masks.append(tensor)
        elif exact:
            self.exact[tensor] = exact[0]
        elif noisy:
            grouping = max(noisy, key=lambda need: ("", "row", "channel").index(need.scaled_by))
            self._keep(tensor, grouping._replace(floor=max(need.floor for need in noisy)))

    def _is_free(self, mask: Node) -> bool:
        """Whether a mask compares values that backward has exactly anyway."""
        sources = [root(x) for x in mask.all_input_nodes]
        return all(
            x in self.exact
            or is_input(x)
            or is_checkpointed(x)
            or (is_mask(x) and self._is_free(x))
            for x in sources
        )

    def _keep(self, tensor: Node, need: Noisy) -> None:
        steps: dict[Node, int] = {}
        derivable = not need.scaled_by and self._derive(tensor, count(tensor), need.floor, steps)
        if not derivable or self.stored.keys().isdisjoint(steps):
            self.stored[tensor] = need
            return
        for node, floor in steps.items():
            if own := self.stored.get(node):
                self.stored[node] = own._replace(floor=max(own.floor, floor))
            else:
                self.derived.add(node)

    def _derive(self, node: Node, size: int, floor: int, steps: dict[Node, int]) -> bool:
        """Whether `node` follows cheaply from what backward has anyway.

        `steps` gets the tensors on the way, back to stored ones, and the rate that each needs.
        """
        if node in self.masks or steps.get(node, 0) >= floor:
            return True
        if node in self.stored:
            steps[node] = floor
            return True
        if is_input(node) or node not in self._joint.from_data or count(node) < size:
            return node not in self._joint.overwritten
        cheap = origin(node) in _DERIVABLE and (is_pointwise(node) or op(node) is aten.clone)
        if not cheap or node in self.exact or is_checkpointed(node):
            return False
        steps[node] = floor = max(floor, _DERIVABLE[origin(node)])
        sources = filter(is_tensor, node.all_input_nodes)
        return all(self._derive(root(x), size, floor, steps) for x in sources)
