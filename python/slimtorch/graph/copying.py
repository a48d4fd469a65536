"""Copies of a model that share, or replace, its tensors."""

import copy
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A shared one has its first name."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def clone(
    model: nn.Module, values: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor
) -> nn.Module:
    """New modules, whose parameters and buffers hold `values(name, detached tensor)`."""
    memo: dict[int, object] = {}
    for module in model.modules():
        for attribute in vars(module).values():
            # deepcopy refuses results of autograd, such as the weight that weight_norm leaves.
            if isinstance(attribute, Tensor) and not attribute.is_leaf:
                memo[id(attribute)] = attribute.detach().clone()
    for name, tensor in stored_tensors(model).items():
        new = values(name, tensor.detach())
        if isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, tensor.requires_grad)
            vars(new).update(vars(tensor))
        memo[id(tensor)] = new
    return copy.deepcopy(model, memo)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A copy whose dimensions lie in memory in this order, as `Tensor.dim_order` gives it."""
    empty = torch.empty_permuted(
        tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device
    )
    return empty.copy_(tensor)
