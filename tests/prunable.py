"""Small models for the pruning tests, and the check that a removal is exact."""

import slimtorch
import torch
import torch.nn.functional as F
from torch import nn


def conv(before, after, size=1, **options):
    return nn.Conv2d(before, after, size, padding=size // 2, **options)


def block(before, after, size=3, activation=nn.ReLU, **options):
    layer = conv(before, after, size, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(after), activation())


def net(forward, **members):
    """A module of its own class, with this forward and these attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def chain(*widths, activation=nn.ReLU, classes=4):
    blocks = [
        block(*pair, activation=activation) for pair in zip((3, *widths), widths, strict=False)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return nn.Sequential(*blocks, *head)


@torch.no_grad()
def perturbed(model):
    """No bias, mean or scale is left at a value that would hide a fault."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
            if "var" not in name:
                tensor[::3] *= -0.3
    return model


def kept(pruner):
    return {row.layer: row.kept for row in pruner.report().rows}


def reasons(pruner):
    return {row.layer: row.reason for row in pruner.report().rows}


def assert_same(model, slim, *args, **kwargs):
    with torch.no_grad():
        wanted, actual = model.eval()(*args, **kwargs), slim.eval()(*args, **kwargs)
    exact = next(model.parameters()).dtype == torch.float64
    torch.testing.assert_close(actual, wanted, **({"rtol": 1e-9, "atol": 1e-10} if exact else {}))


def assert_widths_are_current(model):
    for layer in model.modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            widths = layer.out_channels, layer.in_channels
            rows, columns = widths[::-1] if layer.transposed else widths
            assert layer.weight.shape[:2] == (rows, columns // layer.groups)
        elif isinstance(layer, nn.Linear):
            assert layer.weight.shape == (layer.out_features, layer.in_features)
        elif isinstance(layer, nn.modules.batchnorm._NormBase) and layer.affine:
            assert layer.weight.shape == (layer.num_features,)
        elif isinstance(layer, nn.GroupNorm):
            assert layer.weight.shape == (layer.num_channels,)


def prune_exactly(model, shape=(3, 8, 8), **options):
    """Prunes in float64, and compares on another batch than the example."""
    model = perturbed(model.double())
    options = options if {"macs", "params"} & set(options) else {"rate": 0.25} | options
    pruner = slimtorch.FilterPruner(model, (torch.randn(1, *shape).double(),), **options)
    pruner.step()
    slim = pruner.finalize()
    assert_same(model, slim, torch.randn(3, *shape).double())
    assert_widths_are_current(slim)
    assert type(slim) is type(model)
    if "submodule" not in options:
        assert pruner.report().params_after == sum(p.numel() for p in slim.parameters())
    return pruner, slim


def task(count, seed=0):
    """Images of stripes in noise. Their direction and period make four classes."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (count,), generator=generator)
    place = torch.arange(8.0)
    along = torch.where(y[:, None, None] % 2 == 0, place[:, None], place)
    phase = 6.3 * torch.rand(count, 1, 1, generator=generator)
    stripes = torch.sin(along * (1.2 + 0.8 * (y[:, None, None] // 2)) + phase)
    return stripes[:, None] + 1.5 * torch.randn(count, 3, 8, 8, generator=generator), y


def train(model, optimizer, steps=1, seed=0):
    model.train()
    like = next(model.parameters())
    for x, y in zip(*(t.split(32) for t in task(32 * steps, seed)), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(like)), y.to(like.device)).backward()
        optimizer.step()


def zeroed(layer):
    return (layer.weight.flatten(1) == 0).all(1)
