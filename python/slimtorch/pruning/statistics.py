"""Measures BatchNorm's running statistics again."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from slimtorch.graph.tracing import scratch


def _norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


@torch.no_grad()
def recalibrate(model: nn.Module, batches: Iterable[object], inputs: int) -> None:
    """A batch's first `inputs` items are the model's. A copy runs, so a failure changes nothing."""
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of batches, got {type(batches).__name__}")
    copy, device, count = scratch(model).eval(), next(model.parameters()).device, 0
    for norm in _norms(copy):
        norm.train().reset_running_stats()
        norm.momentum = None
    for count, batch in enumerate(batches, 1):  # noqa: B007
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
        if isinstance(batch, Mapping):
            copy(**batch)
        else:
            copy(*(batch[:inputs] if isinstance(batch, tuple | list) else [batch]))
    if not count:
        raise ValueError("batches must hold a batch, got none")
    for norm, measured in zip(_norms(model), _norms(copy), strict=True):
        if measured.num_batches_tracked:  # one that only training runs keeps its own
            for name in "running_mean", "running_var":
                getattr(norm, name).copy_(getattr(measured, name))
