"""Torch-Pruning, the peer of the pruning benchmarks, with its group-L2 score."""

from typing import Any

import torch_pruning as tp
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


def pruner(model: nn.Module, x: Tensor, **options: Any) -> Any:
    """Leaves the classifier's outputs whole."""
    classes = model.eval()(x).size(1)
    heads = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes
    ]
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    return tp.pruner.BasePruner(model, x, importance, ignored_layers=heads, **options)


def macs(model: nn.Module, x: Tensor) -> int:
    """Multiply-accumulates of the convolutions and linear layers, counted by torch."""
    with FlopCounterMode(display=False) as counter:
        model.eval()(x)
    return counter.get_total_flops() // 2


def prune_to(model: nn.Module, x: Tensor, share: float, **options: Any) -> None:
    """Prunes in small steps down to a share of the multiply-accumulates, as its own benchmark does."""
    target = share * macs(model, x)
    gradual = pruner(model, x, pruning_ratio=1.0, iterative_steps=200, **options)
    while macs(model, x) > target:
        gradual.step()
