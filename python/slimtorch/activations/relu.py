"""A ReLU whose backward reads the stored mask itself, and so never writes it out as floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from slimtorch.activations.stash import Slot


class MaskedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, relu: Callable[[], Tensor]) -> Tensor:
        result = relu()
        if result is x:
            ctx.mark_dirty(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        slot = ctx._raw_saved_tensors[0].data
        plain = type(gradient) is Tensor and torch._C._has_storage(gradient)
        if isinstance(slot, Slot) and slot.stash and plain and not torch.is_grad_enabled():
            return slot.stash.rectify(slot, gradient), None
        return torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0), None


def suits(x: Tensor) -> bool:
    """False wherever torch's own ReLU does something that a custom Function would not."""
    return (
        x.grad_fn is not None
        and x._base is None
        and torch.is_grad_enabled()
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )
