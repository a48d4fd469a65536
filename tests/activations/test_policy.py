"""What is stored depends on the op that reads it."""

import math

import pytest
import torch
import torch.nn.functional as F
from steps import compare, forms, images, leaf, project, small_cnn
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

LOSSLESS = {
    "relu": (F.relu, "mask", 31),
    "relu in place": (torch.relu_, "mask", 31),
    "relu in place on a view": (lambda x: x.view(-1).relu_(), "mask", 31),
    "relu6": (F.relu6, "mask", 31),
    "relu6 in place": (lambda x: F.relu6(x, inplace=True), "mask", 31),
    "hardtanh": (lambda x: F.hardtanh(x, -0.3, 2), "mask", 31),
    "narrow hardtanh": (lambda x: F.hardtanh(x, 1, 1), "mask", 31),
    "hardtanh with no top": (lambda x: F.hardtanh(x, 1, math.inf), "mask", 31),
    "hardtanh with no bottom": (lambda x: F.hardtanh(x, -math.inf, -1), "mask", 31),
    "leaky relu": (F.leaky_relu, "mask", 31),
    "leaky relu in place": (F.leaky_relu_, "mask", 31),
    "dropout": (lambda x: F.dropout(x, 0.3), "mask", 7.9),
    "dropout in place": (lambda x: F.dropout(x, 0.3, inplace=True), "mask", 7.9),
    "where": (lambda x: torch.where(x > 1, x, 0), "mask", 7.9),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), "indices", 16),
    "dilated max pool": (lambda x: F.max_pool2d(x, (2, 3), 1, 1, 2, ceil_mode=True), "indices", 12),
    "1-d max pool": (lambda x: F.max_pool1d(x.flatten(2), 2), "indices", 16),
    "3-d max pool": (lambda x: F.max_pool3d(x.unflatten(1, (2, 8)), 2), "indices", 16),
    "unbatched max pool": (lambda x: F.max_pool2d(x.flatten(0, 1), 2), "indices", 16),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, 9), "indices", 6),
    "average pool": (lambda x: F.avg_pool2d(x, 2), "shape", 1000),
    "reflection": (lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"), "shape", 1000),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LOSSLESS)
def test_masks_and_indices_are_exact(device, name, layout, dtype):
    op, form, saving = LOSSLESS[name]
    if layout == torch.channels_last and "view" in name:
        layout = torch.contiguous_format
    x = (torch.randn(8, 16, 24, 24, device=device) * 4).round(decimals=1).to(dtype)
    x = x.contiguous(memory_format=layout).requires_grad_()
    [error], report = compare(lambda: project(op(x + 0)), [x])
    assert error <= (0 if device == "cpu" else 1e-2)  # some GPU backwards add atomically
    assert form in forms(report)
    assert report.bytes_before >= report.bytes_after * saving * dtype.itemsize / 4


@pytest.mark.parametrize(
    "op",
    [torch.tanh, torch.exp, lambda x: x * x, lambda x: x.log_softmax(1), lambda x: x @ x.T],
)
@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_other_ops_get_exact_values(device, op):
    x = leaf(128, 64, device=device)
    [error], report = compare(lambda: project(op(x + 1)), [x])
    assert error == 0
    assert report.bytes_after == report.bytes_before > 0
    assert all(reason.startswith("read by ") for reason in report.exact_bytes())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def test_a_custom_function_gets_exact_values():
    x = leaf(128, 64)
    [error], report = compare(lambda: project(Cube.apply(x + 1)), [x])
    assert error == 0
    assert "custom autograd Function" in str(report)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 3), (4, 8, 300)),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), (4, 8, 20, 20)),
        (lambda: nn.Conv2d(8, 8, 3), (8, 40, 40)),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), (4, 8, 20, 20)),
        (lambda: nn.Conv3d(8, 8, 3), (2, 8, 8, 8, 8)),
        (lambda: nn.ConvTranspose2d(8, 8, 4, 2), (4, 8, 20, 20)),
        (lambda: nn.BatchNorm1d(64), (256, 64)),
        (lambda: nn.BatchNorm2d(8).eval(), (4, 8, 20, 20)),
        (lambda: nn.InstanceNorm2d(8, affine=True), (4, 8, 32, 32)),
        (lambda: nn.Linear(64, 8), (256, 64)),
        (lambda: nn.Linear(64, 8, bias=False), (4, 64, 64)),
    ],
)
def test_tolerant_layers_get_approximate_values(device, layer, shape):
    layer, x = layer().to(device), leaf(*shape, device=device)
    errors, report = compare(lambda: project(layer(x + 1)), [x, layer.weight])
    assert errors[0] < 0.02
    assert 0 < errors[1] < 0.6
    assert report.ratio > 8


@pytest.mark.parametrize("spread", [0.01, 1, 30])
@pytest.mark.parametrize("op", [F.gelu, F.silu, F.mish, F.hardswish, nn.SiLU(inplace=True)])
def test_an_activation_function_is_close_at_any_spread(device, op, spread):
    x = leaf(4, 8, 20, 20, device=device)
    [error], report = compare(lambda: project(op(x * spread)), [x])
    assert 0 < error < 0.06
    assert report.ratio > (2.5 if spread > 1 else 5)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (lambda: nn.LayerNorm(256), (16, 8, 256)),
        (lambda: nn.LayerNorm((16, 16)), (16, 8, 16, 16)),
        (lambda: nn.GroupNorm(2, 8), (16, 8, 16, 16)),
    ],
)
def test_a_quiet_sample_keeps_its_precision(device, norm, shape):
    x, norm = leaf(*shape, device=device), norm().to(device)
    scale = torch.logspace(-1, 3, 16, device=device).view(-1, *[1] * (len(shape) - 1))
    errors, report = compare(lambda: project(norm(x * scale)), [x, norm.weight])
    assert errors[0] < 0.03
    assert 0 < errors[1] < 0.3
    assert report.ratio > 6


@pytest.mark.parametrize("shape", [(4, 8, 1, 1), (8, 1, 1), (20,)])
@pytest.mark.parametrize("multiply", [torch.mul, lambda a, b: b * a, Tensor.mul_])
def test_what_a_gate_multiplies_is_approximate(device, shape, multiply):
    x, gate = leaf(4, 8, 20, 20, device=device), leaf(*shape, device=device)
    errors, report = compare(lambda: project(multiply(x + 1, gate + 1)), [x, gate])
    assert errors[0] == 0 < errors[1] < 0.3
    assert report.ratio > 7


def test_masked_scores_do_not_swamp_the_gradient_of_their_scale():
    scores, scale = leaf(4, 4, 32, 32), nn.Parameter(torch.ones(4, 1, 1))
    future = torch.ones(32, 32).triu(1).bool()

    def loss():
        weights = ((scores * 2).masked_fill(future, -1e9) * scale).softmax(-1)
        return weights.square().sum()

    assert compare(loss, [scale])[0][0] < 0.1


@pytest.mark.parametrize("order", [1, -1])
def test_the_stricter_reader_sets_the_threshold(order):
    x, layer = leaf(256, 64), nn.Linear(64, 8)

    def loss():
        h = x * 5
        return sum(project(reader(h)) for reader in [layer, F.gelu][::order])

    errors, report = compare(loss, [x, layer.weight])
    assert max(errors) < 0.06
    assert report.bytes_before == x.nbytes


def test_a_quiet_channel_keeps_its_precision():
    x, norm = leaf(16, 8, 16, 16), nn.BatchNorm2d(8, eps=1e-20)
    scale = torch.logspace(-6, 3, 8).view(8, 1, 1)
    errors, _ = compare(lambda: (norm(x * scale) * x.detach()).sum(), [norm.weight])
    assert 0 < errors[0] < 0.01


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(128, 128), (2, 64, 128)])
@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_a_linear_weight_is_never_lossy(device, shape, autocast, frozen):
    """The input has the weight's shape, and only its gradient depends on the weight."""
    layer, x = (
        nn.Linear(128, 128).to(device).requires_grad_(not frozen),
        leaf(*shape, device=device),
    )

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return project(layer((x + 1).transpose(0, -2)))

    [error], report = compare(loss, [x])
    assert error == 0
    assert ("packed" in forms(report)) != frozen


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True))


@pytest.mark.parametrize("make", [Standardised, lambda *a: weight_norm(nn.Conv2d(*a))])
@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_a_computed_weight_is_never_lossy(device, make):
    layer, x = make(32, 32, 5).to(device), leaf(32, 32, 5, 5, device=device)
    [error], report = compare(lambda: project(layer(x + 1)), [x])
    assert error == 0
    assert report.exact_bytes()["a weight"] == layer.weight.nbytes
    assert "packed" in forms(report)


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_a_weight_that_batch_norm_standardises_is_never_lossy(device):
    layer, x = nn.Conv2d(32, 32, 5).to(device), torch.randn(4, 32, 8, 8, device=device)
    layer.to(memory_format=torch.channels_last)  # so that the reshape copies

    def loss():
        weight = F.batch_norm(layer.weight.reshape(1, 32, -1) * 2, None, None, training=True)
        return project(F.conv2d(x, weight.view_as(layer.weight)))

    assert compare(loss, [layer.weight])[0] == [0]


def test_a_network_fed_by_a_parameter_is_compressed():
    model, x = small_cnn(), nn.Parameter(images())
    assert compare(lambda: project(model(x)), [x])[1].ratio > 10


def test_a_frozen_convolution_keeps_only_its_input_shape(device):
    layer, x = (
        nn.Conv2d(8, 8, 3).to(device).requires_grad_(False),
        leaf(4, 8, 20, 20, device=device),
    )
    [error], report = compare(lambda: project(layer(x + 1)), [x])
    assert (error, report.bytes_after, report.bytes_before) == (0, 0, x.nbytes)


def test_what_the_caller_made_is_left_alone():
    layer = nn.Conv2d(8, 8, 3)
    before = leaf(4, 8, 20, 20) + 1
    for given in (lambda: before, lambda: before[1:], before.detach, lambda: before.add_(0)):
        [error], report = compare(lambda given=given: project(layer(given())), [layer.weight])
        assert (error, report.bytes_before) == (0, 0)


def test_an_image_is_left_alone_but_frozen_features_are_not():
    x, first, second = images(), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)
    with pytest.warns(match="the network's input"):
        assert compare(lambda: project(first(x * 2)), [first.weight])[0] == [0]
    first.requires_grad_(False)
    assert compare(lambda: project(second(first(x))), [second.weight])[1].ratio > 8


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_small_and_double_tensors_stay_exact():
    for x, reason in ((leaf(8, 64), "small"), (leaf(128, 64).double(), "dtype torch.float64")):
        layer = nn.Linear(64, 8).to(x.dtype)
        [error], report = compare(lambda x=x, layer=layer: project(layer(x + 1)), [layer.weight])
        assert (error, list(report.exact_bytes())) == (0, [reason])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("autocast", [False, True])
def test_threshold_zero_gives_the_same_bits(device, layout, autocast):
    model, x = small_cnn(device).to(memory_format=layout), images(device)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return project(model(x))

    errors, report = compare(loss, model.parameters(), threshold=0)
    assert max(errors) == 0
    assert report.ratio > 1.2
