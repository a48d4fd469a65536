"""`tolerates`: lets a custom autograd Function say what its backward needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.modules._functions import SyncBatchNorm

from slimtorch.activations import policy
from slimtorch.activations.context import innermost
from slimtorch.activations.needs import NORM, SHAPE, SMOOTH, Approximate, Between, Exact, Need
from slimtorch.activations.values import has_plain_memory
from slimtorch.ops.prelu import PRelu

Function = TypeVar("Function", bound=type[torch.autograd.Function])

_EXACT = Exact("read by a custom autograd Function")
_ROLES: dict[str, Callable[[Tensor], Need]] = {
    "exact": lambda _: _EXACT,
    "features": lambda _: policy.FEATURES,
    "channels": lambda x: policy.MAP if x.ndim > 1 else _EXACT,
    "norm": lambda x: policy.by_rows(x, -1, -1, NORM),
    "activation": lambda _: Approximate(SMOOTH),
    "positive": lambda _: Between(0),
    "shape": lambda _: SHAPE,
}


def tolerates(*roles: str) -> Callable[[Function], Function]:
    """A class decorator that gives the role of each argument of `ctx.save_for_backward`.

        @slimtorch.tolerates("features", "exact")
        class MyLinear(torch.autograd.Function): ...

    Arguments past the last role stay exact. docs/training.md describes the roles.
    """
    for role in roles:
        if not isinstance(role, str) or role not in _ROLES:
            raise ValueError(f"a role must be one of {tuple(_ROLES)}, got {role!r}")

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        FunctionCtx.save_for_backward(ctx, *tensors)
        if (watcher := innermost.watcher) is not None and watcher.takes_saves():
            with torch._C.DisableTorchFunction():
                given = zip(tensors, (*roles, *["exact"] * len(tensors)), strict=False)
                plain = [(x, role) for x, role in given if has_plain_memory(x) and x.ndim]
                watcher.declare(ctx, [(x, _ROLES[role](x)) for x, role in plain])

    def decorate(function: Function) -> Function:
        if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
            raise TypeError(
                f"tolerates decorates a torch.autograd.Function class, got {function!r}"
            )
        function._backward_cls.save_for_backward = save_for_backward  # type: ignore[attr-defined]
        return function

    return decorate


tolerates("channels")(SyncBatchNorm)
tolerates("positive", "channels")(PRelu)
