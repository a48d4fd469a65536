"""Which ops tolerate what. A tensor that no rule here names is kept exact.

A rule goes by the autograd node and the tensor's place in it, which holds through autocast,
reshapes and composite functions. docs/training.md lists the rules.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.activations.needs import (
    RECTIFIED,
    SHAPE,
    STATISTICS,
    TWO_VALUED,
    WEIGHT,
    Approximate,
    Between,
    Need,
    Triple,
    WindowIndices,
)
from slimtorch.activations.stash import Slot
from slimtorch.ops.grouping import MAX_GROUP

Node = Any
Rule = Callable[[Node], dict[str, Need]]

_MIN_TERMS = 16


def _saved(node: Node, place: str) -> Tensor:
    """A tensor that the node has just saved."""
    slot = _packed(node, place)
    assert isinstance(slot, Slot)
    return slot.tensor


def _packed(node: Node, place: str) -> object:
    return getattr(node, sys.intern(f"_raw_saved_{place}")).data


def _always(**needs: Need) -> Rule:
    return lambda _: needs


_MAP = Approximate(channel_dim=1)
_batch_norm = _always(
    input=_MAP,
    weight=WEIGHT,
    **dict.fromkeys(("running_mean", "running_var", "result1", "result2"), STATISTICS),
)


def _convolution(node: Node) -> dict[str, Need]:
    trains_weight = node.next_functions[1][0] is not None
    return {"input": _MAP if trains_weight else SHAPE, "weight": WEIGHT}


def _normalised(x: Tensor, first_dim: int, channel_dim: int) -> dict[str, Need]:
    """For a norm that scales each sample or token by its own spread, over `first_dim` and on.

    The error reaches all earlier layers, so it gets half the usual threshold.
    """
    rows = x.is_contiguous() and math.prod(x.shape[first_dim:]) >= MAX_GROUP
    need = Approximate(first_dim if rows else channel_dim, share=0.5, rows=rows)
    return {"input": need, "weight": WEIGHT, "result1": STATISTICS, "result2": STATISTICS}


def _layer_norm(node: Node) -> dict[str, Need]:
    return _normalised(_saved(node, "input"), -len(node._saved_normalized_shape), -1)


def _group_norm(node: Node) -> dict[str, Need]:
    return _normalised(_saved(node, "input"), 2, 1)


def _smooth(node: Node) -> dict[str, Need]:
    """For an activation function, whose slope bends over a fixed range whatever the spread."""
    return {"self": Approximate(1 if _saved(node, "self").ndim > 3 else -1, limit=0.25)}


def _scaling(node: Node) -> dict[str, Need]:
    """For a gate or a scale, whose gradient sums over many values of what it multiplies.

    The limit is for masked scores, whose fill value has no gradient but would swell the spread.
    """
    for place, (factor, output) in zip(("other", "self"), node.next_functions, strict=True):
        if factor is None:
            continue
        x, shape = _saved(node, place), factor._input_metadata[output].shape
        varying = [dim for dim in range(-len(shape), 0) if shape[dim] > 1]
        broadcast = len(shape) <= x.ndim and all(shape[dim] == x.size(dim) for dim in varying)
        if varying and broadcast and math.prod(shape) * _MIN_TERMS <= x.numel():
            return {place: Approximate(varying[-1], share=0.5, limit=1)}
    return {}


def _triple(values: Sequence[int], dims: int, fill: int) -> Triple:
    d, h, w = (*[fill] * (3 - dims), *(list(values) * dims)[:dims])
    return d, h, w


def _max_pool(dims: int, adaptive: bool = False) -> Rule:
    def rule(node: Node) -> dict[str, Need]:
        size = _triple(_saved(node, "self").shape[-dims:], dims, 1)
        window, stride, padding = size, (0, 0, 0), (0, 0, 0)
        if not adaptive:
            kernel = _triple(node._saved_kernel_size, dims, 1)
            dilation = _triple(node._saved_dilation, dims, 1)
            d, h, w = ((k - 1) * step + 1 for k, step in zip(kernel, dilation, strict=True))
            window = d, h, w
            stride = _triple(node._saved_stride or node._saved_kernel_size, dims, 1)
            padding = _triple(node._saved_padding, dims, 0)
        return {"self": SHAPE, "result1": WindowIndices(size, window, stride, padding, dims)}

    return rule


_SHAPE_ONLY = (
    *(f"{pool}{n}DBackward0" for pool in ("AvgPool", "AdaptiveAvgPool") for n in (2, 3)),
    *(f"{pad}Pad{n}DBackward0" for pad in ("Reflection", "Replication") for n in (1, 2, 3)),
)
_RULES: dict[str, Rule] = {
    "ConvolutionBackward0": _convolution,
    "NativeBatchNormBackward0": _batch_norm,
    "CudnnBatchNormBackward0": _batch_norm,
    "MiopenBatchNormBackward0": _batch_norm,
    "BatchNormWithUpdateBackward0": _batch_norm,
    "BatchNormNoUpdateBackward0": _batch_norm,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _group_norm,
    **dict.fromkeys(
        ("GeluBackward0", "MishBackward0", "SiluBackward0", "HardswishBackward0"), _smooth
    ),
    "HardtanhBackward0": lambda node: {"self": Between(node._saved_min_val, node._saved_max_val)},
    "LeakyReluBackward0": _always(self=Between(0)),
    "LeakyReluBackward1": _always(result=Between(0)),
    "MaxPool2DWithIndicesBackward0": _max_pool(2),
    "MaxPool3DWithIndicesBackward0": _max_pool(3),
    "AdaptiveMaxPool2DBackward0": _max_pool(2, adaptive=True),
    "AdaptiveMaxPool3DBackward0": _max_pool(3, adaptive=True),
    **dict.fromkeys(_SHAPE_ONLY, _always(self=SHAPE)),
}

# Only the call tells which side of a matrix product is the weight.
_PROJECTIONS: dict[str, Rule] = {
    "AddmmBackward0": _always(mat1=Approximate(-1), mat2=WEIGHT),
    "MmBackward0": _always(self=Approximate(-1), mat2=WEIGHT),
}
_RULES_BY_CALL: dict[object, dict[str, Rule]] = {
    F.linear: {**_PROJECTIONS, "BmmBackward0": _PROJECTIONS["MmBackward0"]},
    F.multi_head_attention_forward: _PROJECTIONS,
    **{mul: {"MulBackward0": _scaling} for mul in (torch.mul, Tensor.mul, Tensor.mul_)},
}

# Calls that save a single tensor. These need no node, which torch hides when they work in place
# on a view.
SOLE_NEED: dict[object, Need] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), RECTIFIED),
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), TWO_VALUED),
    **dict.fromkeys((torch.dropout, torch.dropout_), TWO_VALUED),
}

# Calls whose first argument is an activation, and whose result is one even if it was a parameter.
LAYERS = {
    F.linear,
    *(getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
}


def needs_in_call(
    func: object, outputs: Sequence[Tensor], first_node: int
) -> Iterator[tuple[object, Need]]:
    """What the pack hook returned for each tensor that a rule covers, and the rule's verdict.

    The call's nodes are those behind its outputs with sequence numbers from `first_node` on.
    """
    rules = _RULES_BY_CALL.get(func, _RULES)
    nodes: list[Node] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        nodes += [before for before, _ in node.next_functions]
        if rule := rules.get(type(node).__name__):
            for place, need in rule(node).items():
                yield _packed(node, place), need


def copied_input(func: object, argument: Tensor, saved: Tensor) -> bool:
    """Whether the saved input of a call is a cast or reshaped copy of its first argument."""
    return (
        func in LAYERS
        and saved.untyped_storage() is not argument.untyped_storage()
        and saved.numel() == argument.numel()
    )
