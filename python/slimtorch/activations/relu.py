"""A ReLU whose backward reads the stored mask itself, and so never writes it out as floats."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from slimtorch.activations.slot import Slot
from slimtorch.activations.stash import Stash

RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
RECTIFIERS = {*RELUS, F.relu6, F.hardtanh, F.leaky_relu}


class Clamp(NamedTuple):
    """x between 0 and `high`, which may be NaN for no bound, and slope * x below."""

    high: float
    slope: float


def clamp_of(func: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Clamp | None:
    """None unless the result, in any dtype, shows which values passed."""
    if func in RELUS:
        return Clamp(math.nan, 0.0)
    if func is F.leaky_relu:
        slope = kwargs["negative_slope"]
        return Clamp(math.nan, float(slope)) if slope > 0 else None
    low, high = (0, 6) if func is F.relu6 else (kwargs["min_val"], kwargs["max_val"])
    return Clamp(float(high), 0.0) if low == 0 and high in range(1, 257) else None


class MaskedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, relu: Callable[[], Tensor], high: float) -> Tensor:
        result, ctx.high = relu(), high
        if result is x:
            ctx.mark_dirty(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        slot = ctx._raw_saved_tensors[0].data
        stash = slot.source if isinstance(slot, Slot) else None
        plain = type(gradient) is Tensor and torch._C._has_storage(gradient)
        plain = plain and not torch.is_grad_enabled()
        if plain and isinstance(stash, Stash) and stash.has_mask(slot.need):
            return stash.gate(slot, gradient), None, None
        [result] = ctx.saved_tensors
        if math.isnan(ctx.high):
            return torch.ops.aten.threshold_backward(gradient, result, 0), None, None
        return torch.ops.aten.hardtanh_backward(gradient, result, 0, ctx.high), None, None


def suits(x: Tensor) -> bool:
    """False wherever torch's own ReLU does something that a custom Function would not."""
    return x.grad_fn is not None and x._base is None and is_plain_autograd()


def is_plain_autograd() -> bool:
    return (
        torch.is_grad_enabled()
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )
