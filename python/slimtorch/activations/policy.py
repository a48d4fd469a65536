"""Which ops tolerate what. A tensor that no rule here names is kept exact.

A rule goes by the autograd node and the tensor's place in it, which holds through autocast,
reshapes and composite functions. docs/training.md lists the rules.
"""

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

Node = Any
Rule = Callable[[Node], dict[str, Need]]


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


def _triple(values: Sequence[int], dims: int, fill: int) -> Triple:
    d, h, w = (*[fill] * (3 - dims), *(list(values) * dims)[:dims])
    return d, h, w


def _max_pool(dims: int, adaptive: bool = False) -> Rule:
    def rule(node: Node) -> dict[str, Need]:
        size = _triple(node._raw_saved_self.data.tensor.shape[-dims:], dims, 1)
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
                yield getattr(node, sys.intern(f"_raw_saved_{place}")).data, need


def copied_input(func: object, argument: Tensor, saved: Tensor) -> bool:
    """Whether the saved input of a call is a cast or reshaped copy of its first argument."""
    return (
        func in LAYERS
        and saved.untyped_storage() is not argument.untyped_storage()
        and saved.numel() == argument.numel()
    )
