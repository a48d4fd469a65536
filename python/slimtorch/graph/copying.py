"""Copies of a model that share, or replace, its tensors."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

REPLACED = "_slimtorch_replaced"  # on a module: what stood in its place, and how it was made


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A shared one has its first name."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _kept_modules(module: nn.Module, replaced: Container[int]) -> Iterator[nn.Module]:
    if id(module) not in replaced:
        yield module
        for child in module.children():
            yield from _kept_modules(child, replaced)


def clone(
    model: nn.Module,
    values: Callable[[str, Tensor], Tensor] | None = lambda name, tensor: tensor,
    replaced: Mapping[int, nn.Module] | None = None,
) -> nn.Module:
    """New modules, whose parameters and buffers hold `values(name, detached tensor)`.

    With no `values` they copy themselves, and so keep their classes.
    `replaced` gives other modules for some, by their ids. Those take over the note `REPLACED`.
    """
    memo: dict[int, object] = dict(replaced or {})
    kept = dict.fromkeys(_kept_modules(model, memo))
    for module in model.modules():
        if id(module) in memo and REPLACED in vars(module):
            vars(memo[id(module)]).setdefault(REPLACED, vars(module)[REPLACED])
    for attribute in (value for module in kept for value in vars(module).values()):
        # deepcopy refuses results of autograd, such as the weight that weight_norm leaves.
        if isinstance(attribute, Tensor) and not attribute.is_leaf:
            memo[id(attribute)] = attribute.detach().clone()
        # It also takes most of its time over each module's empty tables of hooks.
        elif type(attribute) in (OrderedDict, dict, set) and not attribute:
            memo[id(attribute)] = type(attribute)()
    needed = {id(t) for m in kept for t in (*m._parameters.values(), *m._buffers.values())}
    for name, tensor in stored_tensors(model).items():
        if values is None or id(tensor) not in needed:
            continue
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
