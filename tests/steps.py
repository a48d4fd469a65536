"""Training steps with and without compression, for the tests to compare."""

import contextlib
import resource

import slimtorch
import torch
from slimtorch.activations import measure
from torch import nn


def small_cnn(device="cpu", width=16):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(2 * width, 4, 3, stride=4),
        nn.Flatten(),
    ).to(device)


def images(device="cpu", count=8, size=32):
    coarse = torch.randn(count, 3, size // 4, size // 4)
    return nn.functional.interpolate(coarse, size, mode="bilinear").to(device)


def project(y):
    """A loss with a dense, fixed gradient, for which autograd saves nothing of its own making."""
    weights = torch.arange(y.numel(), device=y.device).view(y.shape).float().sin()
    return Projection.apply(y, weights)


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, weights):
        ctx.weights = weights
        return (y * weights).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weights, None


def gradients(loss_fn, leaves, context=None):
    torch.manual_seed(1)
    with context or contextlib.nullcontext():
        loss = loss_fn()
    return loss.detach(), torch.autograd.grad(loss, list(leaves))


def compare(loss_fn, leaves, **settings):
    """The relative error of each leaf's gradient, and the report. The loss must not change."""
    leaves, saved = list(leaves), slimtorch.compress_activations(**settings)
    loss, exact = gradients(loss_fn, leaves)
    compressed_loss, approximate = gradients(loss_fn, leaves, saved)
    assert torch.equal(loss, compressed_loss)
    pairs = zip(approximate, exact, strict=True)
    return [measure.relative_error([pair]) for pair in pairs], saved.report()


def forms(report):
    return {row.form for row in report.rows}


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def same(a, b):
    return all(torch.equal(p, q) for p, q in zip(a, b, strict=True))
