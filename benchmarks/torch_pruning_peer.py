"""Torch-Pruning, the peer of the pruning benchmarks, with its group-L2 score."""

from collections.abc import Callable
from typing import Any

import torch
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
    """Prunes in small steps down to a share of the multiply-accumulates."""
    target = share * macs(model, x)
    gradual = pruner(model, x, pruning_ratio=1.0, iterative_steps=200, **options)
    while macs(model, x) > target:
        gradual.step()


def prune_and_zero(model: nn.Module, zeroed: nn.Module, x: Tensor, rate: float) -> None:
    """Prunes `model`, and zeroes in its copy the input columns that were removed."""
    twins: dict[nn.Module, Any] = dict(zip(model.modules(), zeroed.modules(), strict=True))
    left: dict[nn.Module, Tensor] = {}  # the first places of the inputs that are still there
    peer = pruner(model, x, pruning_ratio=rate)
    for group in peer.step(interactive=True):
        for dependency, places in group:
            layer = dependency.target.module
            reads = not peer.DG.is_out_channel_pruning_fn(dependency.handler)
            if reads and isinstance(layer, nn.Linear | nn.Conv2d):
                weight = twins[layer].weight.data.unflatten(0, (getattr(layer, "groups", 1), -1))
                groups, _, columns = weight.shape[:3]
                first = left.setdefault(layer, torch.arange(groups * columns))
                gone = first[list(places)]
                left[layer] = first[~torch.isin(first, gone)]
                weight[gone // columns, :, gone % columns] = 0
        group.prune()


def scorer(model: nn.Module, x: Tensor) -> Callable[[], object]:
    """Scores every group. The groups are found beforehand."""
    peer = pruner(model, x)
    groups = list(peer.DG.get_all_groups(peer.ignored_layers, peer.root_module_types))
    return lambda: [peer.importance(group) for group in groups]
