"""`FrozenSeparable`, and `freeze` on separable blocks."""

import pytest
import slimtorch
import torch
from binary_samples import scramble, seeds
from separable_samples import assert_agrees, case
from slimtorch.nn import FrozenSeparable, SeparableBlock, SeparableConv2d
from slimtorch.ops.layouts import is_planar
from torch import nn

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def block_of(*args, **options):
    return scramble(SeparableBlock(*args, **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_blocks_agree_with_eval(device, dtype):
    for seed in seeds(16, device):
        block, x = case(seed, dtype)
        found = slimtorch.freeze(block.to(device))(x.to(device))
        assert_agrees(found, block, x, note=f"seed {seed}")
        assert found.permute((0, 1, 2, 3) if is_planar(x) else (0, 2, 3, 1)).is_contiguous()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "dilation": (1, 2)},
        {"padding": "valid"},
        {"padding": "same", "padding_mode": "reflect"},
        {"padding": (1, 2), "padding_mode": "circular", "stride": 2},
        {"padding": 1, "padding_mode": "replicate"},
        {"groups": 2, "depth_multiplier": 3},
        {"groups": 6, "bias": False, "norm": False},
    ],
    ids=str,
)
def test_the_arguments_of_conv2d(device, options):
    block = block_of(6, 12, (4, 3), **options, device=device)
    frozen, x = FrozenSeparable(block), torch.randn(2, 6, 7, 8, device=device)
    last = x.contiguous(memory_format=torch.channels_last)
    for input in (x, last):
        assert_agrees(frozen(input), block, input)
    assert_agrees(frozen(x[0])[None], block, x[:1])
    assert frozen(x).is_contiguous()
    assert frozen(last).is_contiguous(memory_format=torch.channels_last)
    assert frozen(x[:0]).shape == block(x[:0]).shape


@pytest.mark.parametrize("norm", [nn.SyncBatchNorm(5, eps=0.5), nn.BatchNorm2d(5, affine=False)])
def test_other_norms(norm):
    block, x = SeparableBlock(3, 5, 3), torch.randn(2, 3, 6, 6)
    block.norm = norm
    assert_agrees(FrozenSeparable(scramble(block).train())(x), block, x)


def test_the_stored_form():
    block = SeparableBlock(2, 65, (1, 2), depth_multiplier=2, norm=False)
    frozen = FrozenSeparable(block)
    taps, mixing = block.depthwise.weight.flatten(1), block.pointwise.weight.flatten(1)
    order = [0, 2, 1, 3]
    assert list(frozen.state_dict()) == ["depthwise", "pointwise", "bias"]
    assert torch.equal(frozen.depthwise, taps[order].t())
    panels = [mixing[:64, order].t().flatten(), mixing[64, order]]
    assert torch.equal(frozen.pointwise, torch.cat(panels))
    assert torch.equal(frozen.bias, block.pointwise.bias)
    assert (frozen.in_channels, frozen.out_channels) == (2, 65)


@pytest.mark.parametrize("options", [{}, {"norm": False}, {"norm": False, "bias": False}], ids=str)
def test_it_owns_no_more_than_its_weights_and_builds_on_meta(options):
    block = SeparableBlock(5, 70, 1, dtype=torch.half, **options)
    frozen = FrozenSeparable(block)
    storages = [t.untyped_storage() for t in frozen.buffers()]
    assert sum(s.nbytes() for s in storages) == 2 * (5 + 350 + 70 * options.get("bias", True))
    assert not {s.data_ptr() for s in storages} & {t.data_ptr() for t in block.parameters()}
    empty = slimtorch.freeze(block.to("meta"))
    forms = [{n: (t.shape, t.dtype) for n, t in m.named_buffers()} for m in (frozen, empty)]
    assert forms[0] == forms[1]
    assert empty(torch.empty(2, 5, 4, 3, dtype=torch.half, device="meta")).shape == (2, 70, 4, 3)


def test_wide_contiguous_bfloat16():
    block, x = block_of(128, 65, 3, dtype=torch.bfloat16), torch.randn(2, 128, 16, 16).bfloat16()
    found = FrozenSeparable(block)(x)
    assert found.is_contiguous()
    assert_agrees(found, block, x)


def test_it_follows_casts_and_autocast(device):
    block, x = block_of(9, 70, 3, device=device), torch.randn(2, 9, 6, 6, device=device)
    frozen = FrozenSeparable(block).to(memory_format=torch.channels_last)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            assert_agrees(frozen(x), block, x, dtype)
            assert_agrees(frozen(x.to(dtype)), block, x, dtype)
    assert_agrees(frozen.half()(x.half()), block, x, torch.half)


@pytest.mark.parametrize("groups", [1, 2])
def test_it_passes_no_gradient_and_its_output_may_be_changed(groups):
    x = torch.randn(1, 5, 5, 4, requires_grad=True).permute(0, 3, 1, 2)
    out = FrozenSeparable(SeparableBlock(4, 4, 3, groups=groups))(x)
    assert not out.add_(x[..., :3, :3].detach()).requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_compiles_and_exports(device, dtype):
    frozen = FrozenSeparable(block_of(4, 70, 3, 2, 1)).to(device, dtype)
    x = torch.randn(3, 7, 6, 4).to(device, dtype).permute(0, 3, 1, 2)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), frozen(x))
    program = torch.export.export(frozen, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert torch.equal(program.module()(x[:2]), frozen(x[:2]))


def test_freeze_takes_blocks_alone_and_files_hold_them(tmp_path):
    def model():
        return nn.Sequential(SeparableConv2d(3, 8, 3), block_of(8, 70, 3), nn.ReLU(True))

    frozen, x = slimtorch.freeze(model()), torch.randn(2, 3, 8, 8)
    assert [type(layer) for layer in frozen] == [SeparableConv2d, FrozenSeparable, nn.ReLU]
    slimtorch.save(frozen, tmp_path / "model")
    loaded = slimtorch.load(slimtorch.freeze(model().to("meta")), tmp_path / "model")
    assert torch.equal(loaded(x), frozen(x))


@pytest.mark.parametrize(
    ("input", "error", "message"),
    [
        ([1.0], TypeError, "input must be a tensor, got list"),
        (torch.ones(4, 5), ValueError, r"input must have 3 or 4 dimensions, got shape \(4, 5\)"),
        (torch.ones(4, 5, 5).long(), TypeError, "input must be .*, got torch.int64"),
        (torch.ones(4, 5, 5).half(), TypeError, "input must be torch.float32.*got torch.float16"),
        (torch.ones(3, 5, 5), RuntimeError, "input must have 4 channels, got 3"),
        (torch.ones(4, 5, 2), RuntimeError, "input has a side of 2"),
        (torch.ones(4, 5, 5, device="meta"), RuntimeError, "must be on meta, as input is, got cpu"),
    ],
)
def test_bad_inputs(input, error, message):
    with pytest.raises(error, match=message):
        FrozenSeparable(SeparableBlock(4, 4, 3))(input)


@pytest.mark.parametrize(
    ("name", "part", "error", "message"),
    [
        ("norm", nn.GroupNorm(1, 4), TypeError, "norm must be a BatchNorm or None, got GroupNorm"),
        ("norm", nn.BatchNorm2d(4, track_running_stats=False), ValueError, "running statistics"),
        ("pointwise", nn.Identity(), TypeError, "pointwise must be an nn.Conv2d, got Identity"),
        ("depthwise", nn.Conv2d(4, 4, 3, groups=4), ValueError, "depthwise must have no bias"),
    ],
)
def test_blocks_that_cannot_be_folded(name, part, error, message):
    block = SeparableBlock(4, 4, 3)
    setattr(block, name, part)
    with pytest.raises(error, match=message):
        slimtorch.freeze(block)


def test_it_takes_only_a_block():
    with pytest.raises(TypeError, match="block must be a SeparableBlock, got SeparableConv2d"):
        FrozenSeparable(SeparableConv2d(4, 4, 3))
