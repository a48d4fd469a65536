"""`tolerates`, and SyncBatchNorm, which uses it."""

import pytest
import slimtorch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from steps import compare, forms, leaf, project
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


def function_of(op):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(None, x, weight)
            return op(x, weight)

        @staticmethod
        def backward(ctx, grad):
            inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors[1:]]
            with torch.enable_grad():
                return torch.autograd.grad(op(*inputs), inputs, grad, materialize_grads=True)

    return Custom


@pytest.mark.parametrize(
    ("role", "op", "error", "saving"),
    [
        ("features", lambda x, w: x @ w, 0.25, 8),
        ("channels", lambda x, w: F.conv1d(x, w[..., None]), 0.35, 9),
        ("norm", lambda x, w: F.layer_norm(x, [64], w[0]), 0.15, 5.5),
        ("activation", lambda x, w: F.gelu(x) + w, 0.06, 6),
        ("positive", lambda x, w: x.relu() + w, 0, 31),
        ("shape", lambda x, w: x + w, 0, 1000),
    ],
)
def test_each_role(device, role, op, error, saving):
    x, weight = leaf(8, 64, 64, device=device), nn.Parameter(torch.randn(64, 64, device=device))
    custom = slimtorch.tolerates("exact", role)(function_of(op))
    errors, report = compare(lambda: project(custom.apply(x + 0, weight)), [x, weight])
    assert max(errors) <= error
    assert report.bytes_before == x.nbytes >= saving * report.bytes_after


def test_a_declaration_is_for_its_own_function_alone():
    x, weight = leaf(128, 64), leaf(64, 64)
    tolerant = slimtorch.tolerates("exact", "shape")(function_of(lambda x, w: x + w.sum()))
    strict = function_of(lambda x, w: x.sin() @ w)

    def loss():
        h = x + 0
        with torch.no_grad():
            tolerant.apply(h, weight)
        inside = torch.utils.checkpoint.checkpoint(
            lambda: tolerant.apply(h, weight), use_reentrant=False
        )
        return project(strict.apply(h, weight * 2)) + project(inside)

    assert compare(loss, [x, weight])[0] == [0, 0]


def test_bad_declarations():
    with pytest.raises(ValueError, match=r"a role must be one of .* got 'roughly'"):
        slimtorch.tolerates("roughly")
    with pytest.raises(TypeError, match=r"decorates a torch\.autograd\.Function class, got <class"):
        slimtorch.tolerates("exact")(nn.Linear)


def _normalised(x, mean, rstd):
    return (x - mean[:, None, None]) * rstd[:, None, None]


def _backward_reduce(grad, x, mean, rstd, *_):
    total, moment = grad.sum((0, 2, 3)), (grad * (x - mean[:, None, None])).sum((0, 2, 3))
    return total, moment, moment * rstd, total.clone()


def _backward_elemt(grad, x, mean, rstd, weight, total, moment, count):
    total, slope = (t[:, None, None] / count.sum() for t in (total, moment * rstd))
    return (grad - total - _normalised(x, mean, rstd) * slope) * (rstd * weight)[:, None, None]


# torch has these for CUDA alone.
ONE_RANK_KERNELS = {
    "batch_norm_stats": lambda x, eps: (x.mean((0, 2, 3)), (x.var((0, 2, 3), False) + eps).rsqrt()),
    "batch_norm_gather_stats_with_counts": lambda x, mean, rstd, *_: (mean[0] + 0, rstd[0] + 0),
    "batch_norm_elemt": lambda x, weight, bias, mean, rstd, eps: (
        _normalised(x, mean, rstd * weight) + bias[:, None, None]
    ),
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elemt,
}


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in ONE_RANK_KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("settings", [{"threshold": 0.05}, {"ratio": 8}])
def test_sync_batch_norm_is_packed_and_its_relu_derived(device, group, settings):
    x, norm = leaf(8, 16, 12, 12, device=device), nn.BatchNorm2d(16).to(device)
    layer = nn.Conv2d(16, 8, 3).to(device)
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var

    def loss():
        return project(layer(SyncBatchNorm.apply(x + 1, *state, 1e-5, 0.1, group, 1).relu_()))

    errors, report = compare(loss, [x, norm.weight, layer.weight], **settings)
    assert 0 < max(errors) < 0.05
    assert {"packed", "derived"} <= forms(report)
    assert report.ratio > 7
