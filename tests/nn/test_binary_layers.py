"""`binary_conv2d` and the trainable layers, as users call them."""

import copy
import random

import binary_samples as samples
import onnxruntime
import pytest
import slimtorch
import torch
import torch.nn.functional as F
from binary_samples import assert_equal, exact
from slimtorch.nn import BinaryConv2d, BinarySeparableConv2d, SeparableConv2d
from slimtorch.ops import stages
from torch import nn

OPTIONS = [{}, {"shortcut": False}, {"binary_input": False}, {"depth_multiplier": 2}]
SHAPES = [
    ((12, 1, 3, 3), {"groups": 6, "padding": 1, "stride": 2}),
    ((5, 6, 1, 1), {}),
    ((5, 6, 1, 1), {"padding": 2}),
    ((4, 6, 3, 3), {"padding": (1, 2), "dilation": 2}),
    ((4, 3, 5, 5), {"groups": 2, "stride": 3}),
    ((6, 1, 2, 4), {"groups": 6, "padding": "same"}),
    ((4, 6, 2, 3), {"padding": "same"}),
]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def straight_through(x):
    clipped = x * (x.abs() <= 1)
    return torch.where(x < 0, -1, 1) + (clipped - clipped.detach())


def saved_bytes(run):
    sizes = []

    def note(x):
        sizes.append(0 if isinstance(x, nn.Parameter) else x.nbytes)
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        run()
    return sum(sizes)


@pytest.mark.parametrize(("shape", "options"), SHAPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_any_shape_and_its_gradients(device, shape, options, layout):
    x = torch.randn(2, 6, 9, 8, device=device).contiguous(memory_format=layout)
    operands = [
        t.to(device).requires_grad_() for t in (x, torch.randn(shape), torch.randn(shape[0]))
    ]
    found = slimtorch.binary_conv2d(*operands, **options)
    assert_equal(found, exact(*operands, **options))
    assert found.is_contiguous(memory_format=layout)
    plain = F.conv2d(*map(straight_through, operands[:2]), operands[2], **options)
    grad, results = torch.randn_like(found), (found.mul_(2), plain.mul_(2))
    torch.testing.assert_close(*(torch.autograd.grad(y, operands, grad) for y in results))


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    operands = [torch.randn(2, 32, 4, 4), torch.randn(8, 32, 1, 1), torch.randn(8)]
    leaf = operands[wanted].requires_grad_()
    plain = F.conv2d(*map(straight_through, operands[:2]), operands[2])
    results = slimtorch.binary_conv2d(*operands), plain
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaf) for y in results))


def test_ones_on_ones(device):
    weight = torch.ones(1, 1, 3, 3, device=device)
    found = slimtorch.binary_conv2d(torch.ones(1, 3, 3, device=device), weight, padding=1)
    assert found.tolist() == [[[4, 6, 4], [6, 9, 6], [4, 6, 4]]]
    assert slimtorch.binary_conv2d(weight[..., :1, :1], weight, padding=1).tolist() == [[[[1]]]]


def test_a_sum_is_rounded_once():
    x, weight = torch.ones(1, 257, 1, 1, dtype=torch.bfloat16), torch.ones(1, 257, 1, 1)
    assert slimtorch.binary_conv2d(x, weight).item() == 256
    assert slimtorch.binary_conv2d(x, weight, torch.tensor([-256.0])).item() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_takes_the_signs_before_it_casts(device, dtype):
    x = torch.full((1, 8, 2, 2), -1e-42, device=device, requires_grad=True)
    layer = BinaryConv2d(8, 4, 1, device=device)
    with torch.autocast(device, dtype):
        found, frozen = layer(x), slimtorch.freeze(layer)(x.detach())
    assert_equal(found, exact(x, layer.weight, layer.bias).to(dtype))
    assert_equal(frozen, found)
    found.sum().backward()
    assert_equal(x.grad[0, :, 0, 0], samples.sign(layer.weight).sum(0).flatten().float())


@pytest.mark.parametrize(("dtype", "saving"), [(torch.float32, 16), (torch.bfloat16, 8)])
def test_backward_keeps_two_bits_an_input(dtype, saving):
    x = torch.randn(4, 64, 8, 8, dtype=dtype, requires_grad=True)
    layer = BinaryConv2d(64, 64, 3, groups=64, dtype=dtype)
    assert saved_bytes(lambda: layer(x)) * saving == x.nbytes


def test_a_second_derivative_is_refused():
    x = torch.randn(1, 4, 3, 3, requires_grad=True)
    [grad] = torch.autograd.grad(BinaryConv2d(4, 4, 1)(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("kind", [BinaryConv2d, BinarySeparableConv2d])
def test_an_empty_batch(device, kind):
    layer, x = kind(4, 6, 3, 2, 1, device=device), torch.empty(0, 4, 5, 5, device=device)
    assert layer(x).shape == slimtorch.freeze(layer)(x).shape == (0, 6, 3, 3)
    assert all(value.isfinite().all() for value in layer.state_dict().values())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor, got list"),
        ({"input": torch.ones(4, 5)}, ValueError, r"3 or 4 dimensions, got shape \(4, 5\)"),
        (
            {"input": torch.ones(1, 4, 5, 5).double()},
            TypeError,
            "input must be .* got torch.float64",
        ),
        ({"input": torch.ones(1, 3, 5, 5)}, RuntimeError, "input must have 4 channels, got 3"),
        ({"input": torch.ones(1, 4, 2, 5)}, RuntimeError, "side of 2, .* spans 3"),
        ({"weight": torch.ones(4, 4, 3)}, ValueError, r"weight must have 4 .* \(4, 4, 3\)"),
        ({"weight": torch.ones(4, 4, 3, 3, device="meta")}, RuntimeError, "weight .* got meta"),
        ({"weight": torch.ones(1).expand(1, 4, 2**12, 2**12)}, ValueError, r"at most 2\*\*22"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \(4,\), got \(3,\)"),
        ({"stride": 0}, ValueError, "stride must be 1 or more, got 0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be an integer or a pair"),
        ({"padding": -1}, ValueError, "padding must be 0 or more, got -1"),
        ({"padding": "full"}, ValueError, "padding must be one of .* got 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "stride must be 1 with padding='same'"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer, got 1.5"),
        ({"groups": 3}, ValueError, "groups must divide weight's 4 filters, got 3"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(4, 4, 3, 3)} | changes
    with pytest.raises(error, match=message):
        slimtorch.binary_conv2d(**arguments)


def test_bad_input_leaves_a_block_as_it_was():
    block = BinarySeparableConv2d(4, 4, 3)
    before = copy.deepcopy(block.state_dict())
    for shape, message in [
        ((2, 5, 6, 6), "4 channels, got 5"),
        ((2, 4, 2, 6), "too small"),
        ((1, 4, 3, 3), "more than 1 value per channel"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            block(torch.randn(shape))
    assert_equal(block.state_dict(), before)


@pytest.mark.parametrize("kind", [SeparableConv2d, BinarySeparableConv2d])
def test_bad_options(kind):
    with pytest.raises(ValueError, match="depth_multiplier must be 1 or more, got 0"):
        kind(4, 4, 3, depth_multiplier=0)
    with pytest.raises(ValueError, match="groups must divide in_channels=3, got 2"):
        kind(3, 4, 3, groups=2, depth_multiplier=2)


@pytest.mark.parametrize("kind", [BinaryConv2d, SeparableConv2d, BinarySeparableConv2d])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "window", [(5, 3, 2, 1, 2), ((2, 3), 1, "same", 2, 4), ((3, 1), (1, 2), (2, 0), 1, 1)]
)
def test_layers_take_the_arguments_of_conv2d(kind, mode, window):
    arguments, x = (4, 8, *window, True, mode), torch.randn(2, 4, 9, 8)
    layer, conv = samples.scramble(kind(*arguments)), nn.Conv2d(*arguments)
    assert layer(x).shape == conv(x).shape
    torch.testing.assert_close(layer(x[0]), layer(x)[0])
    torch.testing.assert_close(slimtorch.freeze(layer)(x), layer(x))
    if kind is BinaryConv2d:
        conv.load_state_dict({"weight": samples.sign(layer.weight), "bias": layer.bias})
        torch.testing.assert_close(layer(x), conv(samples.sign(x).float()))


def test_a_separable_layer_of_full_rank_is_the_dense_one():
    dense, x = nn.Conv2d(4, 6, 3, 2, 1, groups=2), torch.randn(2, 4, 7, 7)
    layer = SeparableConv2d(4, 6, 3, 2, 1, groups=2, depth_multiplier=9)
    layer.depthwise.weight.data = torch.eye(9).repeat(4, 1).view(36, 1, 3, 3)
    layer.pointwise.load_state_dict({"weight": dense.weight.view(6, 18, 1, 1), "bias": dense.bias})
    torch.testing.assert_close(layer(x), dense(x))


def test_binary_weights_alone():
    layer, x = BinaryConv2d(4, 6, 3, binary_input=False), torch.randn(2, 4, 5, 5)
    layer.weight.data.normal_()
    results = layer(x), F.conv2d(x, straight_through(layer.weight), layer.bias)
    assert_equal(*results)
    assert_equal(*(torch.autograd.grad(y.square().sum(), layer.weight) for y in results))


@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_block_is_its_formula(device, multiplier):
    block = BinarySeparableConv2d(6, 12, 3, 2, 1, depth_multiplier=multiplier, device=device)
    x = torch.randn(4, 6, 8, 8, device=device, requires_grad=True)
    samples.scramble(block).train()

    def half(x, threshold, conv, norm):
        mean = x.detach().mean((0, 2, 3), keepdim=True)
        spread = (x.detach() - mean).abs().mean((0, 2, 3), keepdim=True)
        centred = (x - mean - threshold.offset.view(-1, 1, 1) * spread) / (spread + 1e-3)
        weight = straight_through(conv.weight)
        weight = weight.detach() + (weight - weight.detach()) * conv.weight[0].numel() ** 0.5
        return norm(conv._conv_forward(straight_through(centred), weight, None))

    first, second = block.halves()
    inner = half(x, *first) + F.avg_pool2d(x, 2).repeat(1, multiplier, 1, 1)
    expected = block.activation(half(inner, *second) + inner.repeat(1, 2 // multiplier, 1, 1))
    found, grad = block(x), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y, [x, *block.parameters()], grad) for y in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_shortcuts_that_change_the_shape():
    x = torch.arange(5.0).view(1, 5, 1, 1)
    assert stages.shortcut(x, stages.Spec(5, 7)).flatten().tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert stages.shortcut(x, stages.Spec(5, 3)).flatten().tolist() == [1.5, 2.5, 1]
    row = x.view(1, 1, 1, 5)
    assert stages.shortcut(row, stages.Spec(1, 1, 1, (1, 3))).flatten().tolist() == [1, 2, 3]
    halved = stages.Spec(1, 1, 1, (1, 3), (1, 2), (0, 1), (0, 1))
    assert stages.shortcut(row, halved).flatten().tolist() == [0.5, 2.5, 2]


@pytest.mark.parametrize(("scale", "steps"), [(1, 0), (1, 60), (0.01, 60), (1000, 60)])
def test_signs_behind_a_relu_carry_information(scale, steps):
    block = BinarySeparableConv2d(8, 8, 3, shortcut=False)
    x = scale * torch.randn(8, 8, 8, 8).relu()
    for _ in range(steps):
        block(x)
    for mode in (False, True):
        threshold, _ = block.train(mode).depthwise_threshold(x)
        assert 0.4 < (x < threshold.view(-1, 1, 1)).float().mean() < 0.8
        assert block(x).std((0, 2, 3)).min() > 0.5


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_blocks_learn(device, options, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    blocks = (BinarySeparableConv2d(c, 32, 3, 1, 1, **options) for c in (16, 32))
    model = nn.Sequential(nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(
        device, dtype
    )
    y = torch.arange(32, device=device) % 4
    x = (torch.randn(32, 16, 4, 4) + torch.randn(4, 16, 1, 1)[y.cpu()]).to(device, dtype)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        for _ in range(40):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        assert all(p.grad.abs().sum() > 0 for p in model.parameters())
        assert (slimtorch.freeze(model)(x).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("setting", [{"threshold": 0}, {}, {"ratio": 6}])
@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
def test_blocks_train_with_compressed_activations(device, options, setting):
    blocks = (BinarySeparableConv2d(32, 32, 3, s, 1, **options) for s in (1, 2))
    model, x = nn.Sequential(*blocks).to(device), torch.randn(8, 32, 16, 16, device=device)
    expected = model(x)
    with slimtorch.compress_activations(**setting) as saved:
        found = model(x)
    assert_equal(found, expected)
    grad = torch.randn_like(found)
    approximate, plain = (
        torch.cat([g.flatten() for g in torch.autograd.grad(y, list(model.parameters()), grad)])
        for y in (found, expected)
    )
    is_lossless = setting == {"threshold": 0}
    assert (approximate - plain).norm() <= (0 if is_lossless else 0.3) * plain.norm()
    assert is_lossless or saved.report().ratio > 2


@pytest.mark.parametrize("options", OPTIONS[:3])
def test_a_block_compiles_whole(device, options):
    torch.compiler.reset()
    block = BinarySeparableConv2d(8, 16, 3, 2, 1, device=device, **options)
    twin, x = copy.deepcopy(block), torch.randn(2, 8, 7, 7, device=device)
    for layer in (block, torch.compile(twin, fullgraph=True, backend="aot_eager")):
        layer(x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), block.state_dict())
    gradients = ([p.grad for p in layer.parameters()] for layer in (twin, block))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_the_function_compiles_for_any_size(device):
    compiled = torch.compile(slimtorch.binary_conv2d, fullgraph=True, dynamic=True)
    weight = torch.randn(8, 1, 3, 3, device=device, requires_grad=True)
    for side in (6, 9):
        x = torch.randn(2, 8, side, side, device=device, requires_grad=True)
        results = [f(x, weight, padding=1, groups=8) for f in (compiled, slimtorch.binary_conv2d)]
        assert_equal(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in results))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_block_still_trains(strict):
    block, x = samples.scramble(BinarySeparableConv2d(8, 16, 3, 2, 1)), torch.randn(2, 8, 7, 7)
    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(block, (x,), dynamic_shapes=sizes, strict=strict).module()
    x = torch.randn(5, 8, 7, 7, requires_grad=True)
    results = exported(x), block(x)
    assert_equal(*results)
    assert_equal(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.slow
def test_onnx_has_only_standard_ops():
    rng, layers = random.Random(0), [BinaryConv2d(3, 8, 3, padding=1)]
    for options in OPTIONS:
        widths = layers[-1].out_channels, rng.choice((6, 12, 20))
        layers.append(BinarySeparableConv2d(*widths, 3, rng.choice((1, 2)), 1, **options))
    model, x = samples.scramble(nn.Sequential(*layers)), torch.randn(2, 3, 17, 17)
    proto = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    [found] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=1e-4, atol=1e-4)
