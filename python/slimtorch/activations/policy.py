"""Which ops tolerate what. A tensor that no rule here names is kept exact.

A rule goes by the autograd node and the tensor's place in it, which holds through autocast,
reshapes and composite functions. docs/training.md lists the rules.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.activations.needs import (
    DEPTHWISE,
    GATED,
    LAYER,
    NORM,
    PRODUCT,
    PROJECTION,
    RECTIFIED,
    SHAPE,
    SMOOTH,
    SOFTMAX,
    STATISTICS,
    TWO_VALUED,
    WEIGHT,
    Approximate,
    Between,
    Need,
    Provisional,
    Tolerance,
    Triple,
    WindowIndices,
)
from slimtorch.activations.relu import RELUS
from slimtorch.activations.slot import Slot
from slimtorch.ops.grouping import MAX_GROUP

Node = Any
Rule = Callable[[Node], dict[str, Need]]

_MIN_TERMS = 16
_LEAF = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def saved(node: Node, place: str) -> Tensor:
    """A tensor that the node has just saved."""
    slot = _packed(node, place)
    assert isinstance(slot, Slot)
    return slot.tensor


@functools.cache
def _attribute(place: str) -> str:
    return sys.intern(f"_raw_saved_{place}")


def _packed(node: Node, place: str) -> object:
    return getattr(node, _attribute(place)).data


def _always(**needs: Need) -> Rule:
    return lambda _: needs


MAP, FEATURES = Approximate(LAYER, 1), Approximate(PROJECTION, -1)


def _trains(node: Node, argument: int) -> bool:
    return node.next_functions[argument][0] is not None


_BESIDE_MAPS = {
    "weight": WEIGHT,
    **dict.fromkeys(("running_mean", "running_var", "result1", "result2"), STATISTICS),
}


def _batch_norm(node: Node) -> dict[str, Need]:
    reads = getattr(node, "_saved_training", True) or _trains(node, 1)
    return {"input": MAP if reads else SHAPE, **_BESIDE_MAPS}


def layer_tolerance(weight: Tensor) -> Tolerance:
    return PROJECTION if weight.ndim <= 2 else DEPTHWISE if weight.size(1) == 1 else LAYER


def _convolution(node: Node) -> dict[str, Need]:
    if not _trains(node, 1):
        return {"input": SHAPE, "weight": WEIGHT}
    return {"input": Approximate(layer_tolerance(saved(node, "weight")), 1), "weight": WEIGHT}


def has_rows(x: Tensor, first_dim: int) -> bool:
    return x.is_contiguous() and math.prod(x.shape[first_dim:]) >= MAX_GROUP


def by_rows(x: Tensor, first_dim: int, channel_dim: int, tolerance: Tolerance) -> Approximate:
    """For values that each sample or token scales by its own spread, over `first_dim` and on."""
    if has_rows(x, first_dim):
        return Approximate(tolerance, first_dim, "rows")
    return Approximate(tolerance, channel_dim)


def _rms_norm(node: Node) -> dict[str, Need]:
    need = by_rows(saved(node, "input"), -len(node._saved_normalized_shape), -1, NORM)
    return {"input": need, "weight": WEIGHT, "result1": STATISTICS}


def _layer_norm(node: Node) -> dict[str, Need]:
    return {**_rms_norm(node), "result2": STATISTICS}


def _group_norm(node: Node) -> dict[str, Need]:
    need = by_rows(saved(node, "input"), 2, 1, NORM)
    return {"input": need, "weight": WEIGHT, "result1": STATISTICS, "result2": STATISTICS}


def _product(*places: str, first: int = 0) -> Rule:
    """Operands with no gradient history, such as masks and rotary tables, stay exact."""
    need = Provisional(Approximate(PRODUCT))
    return lambda node: {p: need for index, p in enumerate(places, first) if _trains(node, index)}


def _scaling(node: Node) -> dict[str, Need]:
    """For a gate or a scale, whose gradient sums over many values of what it multiplies."""
    needs = _product("self", "other")(node)
    for place, (factor, output) in zip(("other", "self"), node.next_functions, strict=True):
        if factor is None:
            continue
        x, shape = saved(node, place), tuple(factor._input_metadata[output].shape)
        varying = [dim for dim in range(-len(shape), 0) if shape[dim] > 1]
        broadcast = len(shape) <= x.ndim and all(shape[dim] == x.size(dim) for dim in varying)
        if varying and broadcast and math.prod(shape) * _MIN_TERMS <= x.numel():
            if shape == (*x.shape[:-1], 1):
                return {place: Provisional(by_rows(x, -1, -1, NORM))}
            return {place: Approximate(GATED, varying[-1])}
    return needs


def _power(node: Node) -> dict[str, Need]:
    return {"self": Provisional(Approximate(NORM))} if node._saved_exponent in (2, 3) else {}


def _length(node: Node) -> dict[str, Need]:
    return {"self": Provisional(Approximate(NORM))} if node._saved_ord == 2 else {}


def _softmax(node: Node) -> dict[str, Need]:
    x = saved(node, "result")
    last = node._saved_dim in (x.ndim - 1, 2**64 - 1) and x.is_contiguous()
    return {"result": Provisional(Approximate(SOFTMAX, -1, "rows"), as_roots=True)} if last else {}


def _triple(values: Sequence[int], dims: int, fill: int) -> Triple:
    d, h, w = (*[fill] * (3 - dims), *(list(values) * dims)[:dims])
    return d, h, w


def _max_pool(dims: int, adaptive: bool = False) -> Rule:
    def rule(node: Node) -> dict[str, Need]:
        size = _triple(saved(node, "self").shape[-dims:], dims, 1)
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
    "FusedRmsNormBackward0": _rms_norm,
    **dict.fromkeys(
        ("GeluBackward0", "MishBackward0", "SiluBackward0", "HardswishBackward0"),
        _always(self=Approximate(SMOOTH)),
    ),
    **dict.fromkeys(
        ("TanhBackward0", "SigmoidBackward0"),
        _always(result=Provisional(Approximate(SMOOTH), derived_only=True)),
    ),
    "PowBackward0": _power,
    "LinalgVectorNormBackward0": _length,
    "AddcmulBackward0": _product("tensor1", "tensor2", first=1),
    "SoftmaxBackward0": _softmax,
    "BmmBackward0": _product("self", "mat2"),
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
    "AddmmBackward0": _always(mat1=FEATURES, mat2=WEIGHT),
    **dict.fromkeys(("MmBackward0", "BmmBackward0"), _always(self=FEATURES, mat2=WEIGHT)),
}
MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
RMS_NORMS = (F.rms_norm, torch.rms_norm)
_SCALINGS = {*MULTIPLICATIONS, Tensor.mul_, *RMS_NORMS}
_SCALING_RULES = {**_RULES, "MulBackward0": _scaling}
_LAYER_RULES = {**_PROJECTIONS, "ConvolutionBackward0": _convolution}

# Calls that save a single tensor. These need no node, which torch hides when they work in place
# on a view.
SOLE_NEED: dict[object, Need] = {
    **dict.fromkeys(RELUS, RECTIFIED),
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), TWO_VALUED),
    **dict.fromkeys((torch.dropout, torch.dropout_), TWO_VALUED),
}

_LAYERS = {
    F.linear,
    *(getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
}
# These are layers when a weight is on the right. The number is the place of the left operand.
_MATRIX_PRODUCTS: dict[object, int] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), 0),
    **dict.fromkeys((torch.addmm, Tensor.addmm), 1),
}


def layer_operands(
    func: object, args: Sequence[Any], kwargs: dict[str, Any], is_weight: Callable[[Any], bool]
) -> tuple[Any, Any] | None:
    """The input and the weight, if the call is a convolution or a projection."""
    if func in _LAYERS:
        if len(args) > 1:
            return args[0], args[1]
        given = kwargs | dict(zip(("input", "weight"), args, strict=False))
        return given.get("input"), given.get("weight")
    place = _MATRIX_PRODUCTS.get(func)
    if place is None or len(args) < place + 2:
        return None
    x, weight = args[place : place + 2]
    return (x, weight) if is_weight(weight) and weight.ndim == 2 and not is_weight(x) else None


def needs_in_call(
    func: object, is_layer: bool, outputs: Sequence[Tensor], first_node: int
) -> dict[int, tuple[Need, Node]]:
    """The need and the reader of each tensor that a rule covers, by the id of its slot.

    The call's nodes are those behind its outputs with sequence numbers from `first_node` on.
    """
    rules = _LAYER_RULES if is_layer else _SCALING_RULES if func in _SCALINGS else _RULES
    nodes: list[Node] = [output.grad_fn for output in outputs]
    seen, found = set(), {}
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        for before, _ in node.next_functions:
            if before is not None and type(before) is not _LEAF:
                nodes.append(before)
        if rule := rules.get(type(node).__name__):
            for place, need in rule(node).items():
                if isinstance(slot := _packed(node, place), Slot):
                    found[id(slot)] = need, node
    return found
