"""A PReLU whose saved input can be compressed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class PRelu(torch.autograd.Function):
    """Saves its input twice: for its signs, and for the values that the slope's gradient reads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, x, slope)
        return F.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        signs, x, slope = ctx.saved_tensors
        positive = torch.ops.aten.threshold_backward(grad, signs, 0)
        negative = grad - positive
        return positive.addcmul_(negative, slope.view(-1, 1, 1)), negative.mul_(x).sum((0, 2, 3))
