"""A frozen model agrees with `eval()`, in a fraction of the bytes."""

import copy
import io
import random

import binary_samples as samples
import pytest
import safetensors.torch
import slimtorch
import torch
from binary_samples import assert_equal
from conftest import GPU
from slimtorch.nn import BinaryConv2d, BinarySeparableConv2d, FrozenLayer
from slimtorch.ops.library import FLOAT_DTYPES
from torch import nn


def nbytes(model):
    return sum(value.nbytes for value in model.state_dict().values())


def mixed(device=None):
    with torch.device(device or "cpu"):
        return nn.Sequential(
            nn.Conv2d(3, 16, 3),
            nn.ReLU(),
            BinarySeparableConv2d(16, 32, 3, 2, 1),
            BinarySeparableConv2d(32, 32, 3, 1, 1, shortcut=False),
            nn.Sequential(BinaryConv2d(32, 40, 1), nn.BatchNorm2d(40), nn.Hardtanh()),
            nn.MaxPool2d(2),
            BinaryConv2d(40, 160, 3, padding=1, groups=40),
            BinaryConv2d(160, 8, 3, padding=1),
            BinaryConv2d(8, 8, 3, padding=1),
            BinarySeparableConv2d(8, 8, 3, padding=1, binary_input=False),
        )


def test_random_blocks_agree_bit_for_bit(device):
    for seed in samples.seeds(80, device):
        rng = random.Random(seed)
        channels, dtype = rng.choice(samples.CHANNELS[:-1]), rng.choice(FLOAT_DTYPES)
        block, size = samples.block(rng, channels)
        after = BinarySeparableConv2d(block.out_channels, 24, 1, shortcut=rng.random() < 0.5)
        model = nn.Sequential(block, samples.scramble(after)).to(device, dtype)
        x = samples.image(rng, channels, size, dtype).to(device)
        frozen = slimtorch.freeze(model)
        for found, expected in [(frozen(x), model(x)), (frozen[0](x), block(x))]:
            assert_equal(found, expected, f"seed {seed}")
            assert found.is_contiguous() == expected.is_contiguous(), f"seed {seed}"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_blocks_agree_under_autocast(device, dtype):
    model = nn.Sequential(*(BinarySeparableConv2d(48, 48, 3, s, 1) for s in (1, 2)))
    frozen = slimtorch.freeze(samples.scramble(model).to(device))
    x = torch.randn(2, 48, 9, 9, device=device)
    with torch.autocast(device, dtype):
        assert frozen(x).dtype == dtype
        assert_equal(frozen(x), model(x))


def test_a_block_rounds_no_sum_before_its_threshold():
    """bfloat16 would round a sum of 257 to 256, below the threshold."""
    block = BinarySeparableConv2d(1, 1, (1, 257), shortcut=False).eval()
    for conv in (block.depthwise, block.pointwise):
        nn.init.ones_(conv.weight)
    block.depthwise_norm.running_mean.fill_(256)
    block.depthwise_norm.bias.data.fill_(-0.5)
    x = torch.ones(1, 1, 1, 257, dtype=torch.bfloat16)
    assert block.bfloat16()(x).item() == slimtorch.freeze(block)(x).item() == 1


@pytest.mark.parametrize("options", [{}, {"shortcut": False}, {"depth_multiplier": 2, "groups": 2}])
def test_binary_weights_alone(device, options):
    block = samples.scramble(BinarySeparableConv2d(8, 12, 3, 2, 1, binary_input=False, **options))
    x = torch.randn(2, 8, 7, 7, device=device)
    torch.testing.assert_close(slimtorch.freeze(block.to(device))(x), block(x))


def test_ones_on_ones_with_a_norm_and_in_a_chain(backend):
    first, second = (BinaryConv2d(33, 33, 3, padding=1, groups=33, bias=False) for _ in range(2))
    norm = nn.BatchNorm2d(33, eps=1e-30)
    for conv in (first, second):
        nn.init.ones_(conv.weight)
    x, sums = torch.ones(1, 33, 3, 3, device=backend), [[4, 6, 4], [6, 9, 6], [4, 6, 4]]

    def run(*layers, x=x):
        frozen = slimtorch.freeze(nn.Sequential(*layers)).to(backend)
        assert len(frozen.plan.steps) == 1
        return frozen(x)[0].tolist()

    assert run(first, norm) == run(first, norm, second) == [sums] * 33
    assert run(first, norm, second, x=x[..., :1, :1]) == [[[1]]] * 33
    norm.running_mean.fill_(6)  # only the corners fall below it
    assert run(first, norm, second) == [[[2, 2, 2], [2, 1, 2], [2, 2, 2]]] * 33


@pytest.mark.parametrize("gamma", [-1, 0, 1e-12, 0.3])
@pytest.mark.parametrize("groups", [1, 19])
def test_sums_on_the_threshold(backend, gamma, groups):
    conv = BinaryConv2d(
        19, 19, 3 if groups > 1 else 1, padding=groups // 19, groups=groups, bias=False
    )
    block = BinarySeparableConv2d(19, 19, 3, padding=1, shortcut=groups > 1)
    norm = nn.BatchNorm2d(19)
    for each in (norm, block.depthwise_norm):
        each.running_mean.copy_(torch.arange(-9, 10))
        each.running_var.uniform_(0.5, 9)
        each.weight.data.fill_(gamma)
    x = torch.randn(4, 19, 7, 7, device=backend)
    for model in (nn.Sequential(conv, norm, BinaryConv2d(19, 8, 1)), block):
        assert_equal(slimtorch.freeze(model.to(backend))(x), model.eval()(x))


def random_sequence(rng):
    channels, layers = 12, []
    for _ in range(4):
        out = rng.choice((channels, 2 * channels, 12))
        layers.append(
            rng.choice([
                BinaryConv2d(channels, out, 1, bias=rng.random() < 0.5),
                BinaryConv2d(channels, out, 3, padding=1, groups=min(channels, out)),
                BinarySeparableConv2d(channels, out, 3, padding=1, shortcut=rng.random() < 0.5),
            ])
        )  # fmt: skip
        if isinstance(layers[-1], BinarySeparableConv2d) and rng.random() < 0.4:
            layers[-1].activation = None if layers[-1].activation else nn.PReLU(out)
        channels = out
        between = [
            nn.BatchNorm2d(out), nn.BatchNorm2d(out, affine=False), nn.PReLU(out), nn.PReLU(),
            nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(-0.5), nn.Hardtanh(), nn.Dropout(), nn.SiLU(),
            nn.MaxPool2d(2, 1), nn.MaxPool2d((1, 2), 1, dilation=2), nn.MaxPool2d(3, 1, 1),
        ]  # fmt: skip
        layers.append(nn.Sequential(*rng.sample(between, rng.randint(0, 3))))
    return samples.scramble(nn.Sequential(*layers))


def test_random_sequences_agree(device):
    saved, seeds = 0, samples.seeds(120, device)
    for seed in seeds:
        model = random_sequence(random.Random(seed)).to(device)
        frozen, x = slimtorch.freeze(model), torch.randn(2, 12, 8, 14, device=device)
        torch.testing.assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-4, msg=f"seed {seed}")
        saved += len(frozen.plan.leaves) - len(frozen.plan.steps) if hasattr(frozen, "plan") else 0
    assert saved > 3 * len(seeds), "few calls were fused"


def test_only_bits_pass_where_no_float_is_needed():
    frozen = slimtorch.freeze(samples.scramble(mixed()))
    fused = frozen.plan.steps[2]
    assert len(frozen.plan.steps) == 6
    specs = slimtorch.ops.stages.read_specs(fused.specs)
    assert [spec.has_cuts for spec in specs] == [False, False, True, True, True, True, False]


def test_a_fused_sequence_keeps_its_members():
    model, x = samples.scramble(mixed()), torch.randn(2, 3, 12, 12)
    frozen, seen = slimtorch.freeze(model), []
    torch.testing.assert_close(frozen[:5](x), model[:5](x))
    with frozen[4][1].register_forward_hook(lambda *call: seen.append(call[2])):
        torch.testing.assert_close(frozen(x), model(x))
    torch.testing.assert_close(seen, [model[4][:2](model[:4](x))])
    frozen[4][2] = model[4][2] = nn.Softplus()
    torch.testing.assert_close(frozen(x), model(x))


def test_weights_take_one_bit():
    assert nbytes(slimtorch.freeze(BinaryConv2d(256, 64, 1, bias=False))) == 256 * 64 // 8
    assert nbytes(slimtorch.freeze(BinaryConv2d(64, 64, 3, groups=64, bias=False))) == 64 * 9 // 8
    assert nbytes(slimtorch.freeze(BinaryConv2d(32, 7, 3, bias=False))) == 32 * 7 * 9 // 8
    bits = 256 * 9 + 256 * 512
    assert nbytes(slimtorch.freeze(BinarySeparableConv2d(256, 512, 3))) == bits // 8 + 4 * (
        4 * 256 + 3 * 512
    )


def test_the_model_is_left_as_it_was():
    model = mixed()
    before = copy.deepcopy(model.state_dict())
    frozen = slimtorch.freeze(model)
    assert not any(p.requires_grad for p in frozen.parameters())
    assert not any(module.training for module in frozen.modules())
    for value in frozen.state_dict().values():
        value.zero_()
    assert_equal(model.state_dict(), before)
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad for p in model.parameters())


def test_any_container_and_shared_layers():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = BinarySeparableConv2d(8, 8, 3, padding=1, shortcut=False)
            self.again = nn.ModuleDict({"pair": nn.Sequential(self.block, self.block)})

        def forward(self, x):
            return self.again["pair"](self.block(x) + x).view(len(x), -1)

    model, x = samples.scramble(Twice()), torch.randn(2, 8, 5, 5)
    frozen = slimtorch.freeze(model)
    assert isinstance(frozen.block, FrozenLayer)
    assert frozen.block is frozen.again["pair"][1]
    assert_equal(frozen(x), model(x))
    assert_equal(slimtorch.freeze(frozen)(x), model(x))


def test_saving_and_loading_into_a_model_without_weights():
    frozen, x = slimtorch.freeze(samples.scramble(mixed())), torch.randn(2, 3, 12, 12)
    empty = slimtorch.freeze(mixed("meta"))
    assert nbytes(empty) == nbytes(frozen)
    assert empty(x.to("meta")).shape == frozen(x).shape
    stored = safetensors.torch.save(frozen.state_dict())
    empty.load_state_dict(safetensors.torch.load(stored), assign=True)
    torch.save(frozen, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected, copied = frozen(x), copy.deepcopy(frozen)
    frozen.to("meta")
    for restored in (empty, pickled, copied):
        assert_equal(restored(x), expected)


def test_moving_and_casting(device):
    model = samples.scramble(nn.Sequential(*(BinarySeparableConv2d(8, 8, 3) for _ in range(2))))
    frozen, x = slimtorch.freeze(model), torch.randn(2, 8, 7, 7).half()
    frozen.to(device, torch.half, memory_format=torch.channels_last)
    assert_equal(frozen(x.to(device)), model(x))
    assert_equal(frozen.float().cpu()(x), model(x))


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
def test_a_frozen_model_is_traced_whole(device, how):
    frozen = slimtorch.freeze(samples.scramble(mixed())).to(device)
    x = torch.randn(2, 3, 12, 12, device=device)
    if how == "compile":
        traced = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    else:
        program = torch.export.export(frozen, (x,), strict=how != "export")
        assert (
            str(program.graph).count("slimtorch.binary_chain") == 3
        )  # a padded dense layer takes two
        assert not program.constants
        traced = program.module()
    assert_equal(traced(x), frozen(x))


@pytest.mark.parametrize("device", [GPU])
def test_cuda_graphs(device):
    model = samples.scramble(mixed()).to(device)
    frozen, x = slimtorch.freeze(model), torch.randn(2, 3, 12, 12, device=device)

    def run():
        return frozen(x), torch.autograd.grad(model(x).sum(), model[2].pointwise.weight)

    with torch.cuda.stream(torch.cuda.Stream()):
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(found, run())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_max_pools_keep_their_values_and_layout(dtype):
    model = nn.ModuleList([nn.MaxPool2d(3, 2, 1), BinaryConv2d(24, 8, 1)])
    pool, x = slimtorch.freeze(model)[0], torch.randn(2, 24, 45, 39).to(dtype)
    x[0, 1, 2, 3] = torch.nan
    assert type(model[0]) is nn.MaxPool2d
    for given in x, x.contiguous(memory_format=torch.channels_last), x[0], x[..., ::2]:
        torch.testing.assert_close(
            pool(given), model[0](given), rtol=0, atol=0, equal_nan=True, check_stride=True
        )


def test_what_cannot_be_frozen():
    class Doubled(BinaryConv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got str"):
        slimtorch.freeze("model")
    with pytest.raises(TypeError, match=r"model\.0: it replaces BinaryConv2d's forward"):
        slimtorch.freeze(nn.Sequential(Doubled(4, 4, 1)))
    model = mixed()
    model[2].register_forward_hook(lambda *call: 2 * call[2])
    with pytest.raises(ValueError, match=r"model\.2: it has forward hooks"):
        slimtorch.freeze(model)


@pytest.mark.parametrize("options", [{}, {"binary_input": False}, {"groups": 2}])
def test_bad_input(device, options):
    frozen = slimtorch.freeze(BinarySeparableConv2d(4, 4, 3, device=device, **options))
    with pytest.raises(RuntimeError, match="input must have 4 channels, got 5"):
        frozen(torch.ones(1, 5, 4, 4, device=device))
    with pytest.raises(RuntimeError, match=r"side of 2, .* spans 3"):
        frozen(torch.ones(1, 4, 2, 4, device=device))
    with pytest.raises(TypeError, match=r"input must be .* got torch.int32"):
        frozen(torch.ones(1, 4, 4, 1, dtype=torch.int32, device=device))
    with pytest.raises(RuntimeError, match=r"must be on .*, got meta"):
        frozen.to("meta")(torch.ones(1, 4, 4, 4, device=device))
