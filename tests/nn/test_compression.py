"""Outputs in inference and error maps in backward: their bound, and a real saving."""

import copy
import math
import pickle
import weakref

import pytest
import slimtorch
import torch
from slimtorch.activations import measure
from slimtorch.nn import (
    CompressedTensor,
    CompressGradient,
    CompressOutput,
    compress_gradient,
    compress_output,
)
from steps import images, leaf, project
from torch import nn

from benchmarks import unet


def through_backward(x, threshold, **options):
    source = torch.zeros_like(x, requires_grad=True)
    return torch.autograd.grad(compress_gradient(source, threshold, **options), source, x)[0]


BOTH = pytest.mark.parametrize("compress", [compress_output, through_backward])


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group": (2, 2), "difference": "max-mean", "representative": "max"},
        {"group": 4, "graded": False, "partial_threshold": 2.0, "keep": "min"},
    ],
)
def test_the_options_are_those_of_pack(device, compress, options):
    x = torch.randn(4, 8, 16, 16, device=device)
    packed = slimtorch.pack(x, 1.0, seed=3, **options)
    y = compress(x, 1.0, relative=False, seed=3, **options)
    assert torch.equal(y, slimtorch.unpack(packed))
    assert y.held_bytes == packed.nbytes


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_threshold_follows_each_channel(device, compress, dtype):
    x = (torch.randn(4, 256, 8) * torch.logspace(-9, 5, 8)).to(device, dtype)
    y = compress(x, 0.25, group=(16, 1), channel_dim=-1)
    worst = (y - x).abs().amax((0, 1)) / x.std((0, 1))
    assert ((worst > 0.1) & (worst < 0.255)).all()


@BOTH
@pytest.mark.parametrize("shape", [(), (1,), (0, 3, 2), (1, 3, 1)])
def test_tensors_with_no_deviation_are_kept(compress, shape):
    x = torch.randn(shape)
    assert torch.equal(compress(x, 0.5), x)


@BOTH
def test_an_overflow_is_kept(compress):
    x = torch.randn(4, 2, 64)
    x[0, 0, :2] = torch.tensor([math.inf, math.nan])
    torch.testing.assert_close(compress(x, 0.5)[:, 0], x[:, 0], rtol=0, atol=0, equal_nan=True)


def test_outputs_repeat_and_error_maps_average_out():
    x, module = torch.randn(64, 64), CompressOutput(0.5)
    assert module(x) is x
    assert torch.equal(module.eval()(x), module(x))
    assert (sum(through_backward(x, 0.5) for _ in range(64)) / 64 - x).std() < 0.06


def test_the_gradient_passes_through_a_compressed_output():
    x = leaf(64, 64)
    y = compress_output(compress_output(x, 0.1), 0.5)
    (y * y).sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_second_order_gradients_and_accumulation():
    x = leaf(64, 64)
    [first] = torch.autograd.grad(compress_gradient(x, 0).pow(3).sum(), x, create_graph=True)
    first.sum().backward()
    project(compress_gradient(x, 0)).backward()
    torch.testing.assert_close(x.grad, 6 * x + torch.autograd.grad(project(x), x)[0])
    torch.optim.Adam([x]).step()


def test_a_layer_that_works_in_place_gets_the_right_gradient():
    x, relu = leaf(64, 64), nn.ReLU(inplace=True)
    with CompressGradient(0).attach(relu):
        relu(y := x * 1)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (x > 0).float())


def test_attach_reaches_nested_tensors_and_can_be_undone():
    lstm, x, h = nn.LSTM(8, 8), leaf(32, 4, 8), leaf(1, 4, 8)

    def kinds(layer):
        y, (_, cell) = layer(x, hx=(h, torch.zeros_like(h)))
        tensors = y, cell, *torch.autograd.grad(y.sum(), (x, h))
        return [isinstance(t, CompressedTensor) for t in tensors]

    with CompressOutput(0.1).attach(nn.ModuleDict({"a": lstm})), CompressGradient(0.1).attach(lstm):
        assert kinds(lstm) == [False, False, True, True]
        lstm.eval()
        for layer in (lstm, copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm))):
            assert kinds(layer) == [True] * 4
    assert kinds(lstm) == [False] * 4


def test_the_skips_of_a_unet_stay_packed(device):
    model, x = unet.UNet().to(device).eval(), images(device, 2, 64)
    plain, exact = unet.inference(model, x, x), model(x)
    with CompressOutput(0.3).attach(model.down):
        slim = unet.inference(model, x, x)
        assert 0 < measure.relative_error([(model(x).detach(), exact.detach())]) < 0.02
    assert plain["held_mb"] > 5 * slim["held_mb"]
    assert plain["peak_mb"] > slim["peak_mb"]


def test_the_error_maps_of_a_unet_wait_packed(device):
    model, x = unet.UNet().to(device), images(device, 2, 64)
    plain, exact = unet.backward_memory(model, x, x), unet.gradients(model, x, x)
    with CompressGradient(0.1).attach(model.up):
        slim, approximate = unet.backward_memory(model, x, x), unet.gradients(model, x, x)
    assert plain["held_mb"] > 4 * slim["held_mb"]
    assert 0 < measure.gradient_error(approximate, exact).median < 0.1


@pytest.mark.parametrize("compressed", [False, True])
def test_autograd_lets_go_of_the_plain_error_map(compressed):
    skip, storages, alive = leaf(64, 64) * 1, [], []
    deep = skip.sin()
    deep.register_hook(lambda _: alive.append(storages[0]() is not None))
    joined = torch.cat([skip, deep.cos()])
    joined = compress_gradient(joined, 0.1) * 1 if compressed else joined * 1
    joined.grad_fn.register_hook(lambda g, _: storages.append(weakref.ref(g[0].untyped_storage())))
    project(joined).backward()
    assert alive == [not compressed]


def test_under_torch_compile():
    model, x = unet.UNet((8, 16)).eval(), images(count=2)
    with CompressOutput(0.3).attach(model.down), CompressGradient(0.3, seed=1).attach(model.up):
        eager, compiled = (
            list(unet.gradients(m, x, x).values())
            for m in (model, torch.compile(model, backend="aot_eager"))
        )
    torch.testing.assert_close(compiled, eager)


@pytest.mark.parametrize("kind", [CompressOutput, CompressGradient])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda kind, _: kind(-1), ValueError, "threshold.*-1"),
        (lambda kind, _: kind(1, relative=1), TypeError, "relative.*1"),
        (lambda kind, _: kind(1, keep="all"), ValueError, "keep.*all"),
        (lambda kind, _: kind(1, group=(9, 9)), ValueError, r"group.*\(9, 9\)"),
        (lambda kind, _: kind(1, groups=4), TypeError, "groups"),
        (lambda kind, _: kind(1).eval()(torch.arange(3)), TypeError, "x must.*int64"),
        (lambda kind, layer: kind(1).attach([layer, "fc"]), TypeError, "layers.*'fc'"),
        (lambda kind, _: kind(1).attach([]), ValueError, r"layers.*\[\]"),
    ],
)
def test_bad_input(kind, call, error, message):
    layer = nn.ReLU()
    with pytest.raises(error, match=message):
        call(kind, layer)
    assert not layer._forward_hooks | layer._forward_pre_hooks
