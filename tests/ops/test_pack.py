"""The promises of `pack` and `unpack` under their defaults."""

import io
import math
import re
from pathlib import Path

import pytest
import samples
import slimtorch
import torch
from slimtorch import pack, unpack


@pytest.mark.parametrize("batch", range(4))
def test_every_value_is_within_the_threshold(backend, batch):
    for seed in range(1000 + batch * 100, 1100 + batch * 100):
        x, threshold, options = samples.case(seed, backend)
        packed = pack(x, threshold, **options | {"graded": True})
        restored = unpack(packed)
        samples.assert_within(restored, x, samples.per_value(threshold, x))
        assert (restored[x == 0] == 0).all()
        support = packed.decode(packed.empty(), packed.empty().fill_(1))
        assert torch.equal(support != 0, x != 0)


@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_the_bound_holds_at_every_scale(backend, dtype):
    """Channels of every magnitude, with thresholds from far below a last place to far above."""
    scale = 2.0 ** torch.randint(-140, 126, (1, 512, 1)).double()
    if dtype == torch.float16:
        scale = 2.0 ** torch.randint(-26, 16, (1, 512, 1)).double()
    spread = 2.0 ** -torch.randint(0, 24, (1, 512, 1)).double()
    x = (scale * (torch.randn(1, 512, 1) + spread * torch.randn(1, 512, 128))).to(dtype)
    threshold = (scale * spread * 2 ** (torch.rand(1, 512, 1) * 18 - 16)).flatten()
    samples.assert_within(unpack(pack(x.to(backend), threshold)), x, threshold[:, None])


@pytest.mark.parametrize("graded", [True, False])
@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_threshold_zero_is_lossless(backend, dtype, graded):
    noise = torch.randint(0, 256, (3, 5, 512), dtype=torch.uint8).view(dtype)
    zeros = torch.tensor([0.0, -0.0], dtype=dtype)[torch.randint(2, noise.shape)]
    for x in (noise, zeros, noise.where(torch.rand(noise.shape) < 0.2, zeros), zeros * 0 - 0.0):
        samples.assert_same_bits(unpack(pack(x.to(backend), 0, graded=graded)), x)


@pytest.mark.parametrize(
    ("x", "threshold"),
    [
        (torch.arange(1, 100001.0), 0.01),
        (torch.tensor([65504.0, -65504.0] * 64, dtype=torch.float16), 100),
        (torch.linspace(60000, 65504, 256).half(), 200),
        (torch.tensor([1.0, math.inf, 2.0, -math.inf, math.nan] * 40), 10),
        (torch.tensor([math.inf] * 64 + [math.nan] * 64), math.inf),
        (torch.arange(200.0) * 1e-44, 1e-43),
        (torch.tensor([3.4e38, -3.4e38] * 64), 1e38),
    ],
)
def test_extreme_values(backend, x, threshold):
    samples.assert_within(unpack(pack(x.to(backend), threshold)), x, threshold)


def test_a_ramp_far_from_zero_still_shrinks():
    x = torch.arange(1, 10001.0)
    assert pack(x, 0.01).nbytes < x.nbytes / 2


def test_rounding_is_unbiased(backend):
    x = torch.randn(1, 4, 64).relu()
    copies = x.expand(1000, 4, 64).contiguous().to(backend)
    error = unpack(pack(copies, 0.25)).cpu() - x
    assert error.std() > 0.05
    assert error.mean(0).abs().max() < 5 * 0.25 / math.sqrt(3 * 1000)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (0, 4, 2, 2), (1, 1, 1), (2,) * 9])
@pytest.mark.parametrize("group", [None, 2])
def test_any_rank_and_size(backend, shape, group):
    x = torch.randn(shape, device=backend)
    packed = pack(x, 0.1, group=group)
    samples.assert_within(unpack(packed), x, 0.1)
    assert unpack(packed).shape == x.shape
    assert sum(packed.shares.values()) == pytest.approx(1 if x.numel() else 0)


@pytest.mark.parametrize("group", [None, (2, 2), (2, 1, 2, 1, 2)])
def test_slices_and_expanded_tensors(backend, group):
    base = torch.randn(4, 6, 5, 9, 20, device=backend)
    for x in (base[1:, ::2, :, 1:, 3:], base[:1, :, :1].expand(3, 6, 4, 9, 20), base.mT, base):
        samples.assert_within(unpack(pack(x, 0.1, group=group)), x, 0.1)


@pytest.mark.parametrize("group", [None, (2, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_usual_layouts_are_read_in_place_and_kept(layout, group):
    x = torch.randn(2, 16, 12, 12).contiguous(memory_format=layout)
    with torch.profiler.profile(record_shapes=True) as profile:
        restored = unpack(pack(x, 0.5, group=group))
    copied = [e.input_shapes[0] for e in profile.events() if e.name == "aten::copy_"]
    assert all(math.prod(shape) < x.numel() for shape in copied)
    assert restored.stride() == x.stride()


def test_runs_do_not_depend_on_the_layout(backend):
    x = torch.randn(3, 20, 7, 7, device=backend)
    last = x.contiguous(memory_format=torch.channels_last)
    assert torch.equal(unpack(pack(x, 0.3, seed=5)), unpack(pack(last, 0.3, seed=5)))


def test_sizes_and_shares():
    flat, noise = torch.full((32, 64), 3.0), torch.rand(32, 64) * 2.5
    packed = pack(torch.cat([flat, noise, noise * math.inf]), 0.5)
    assert packed.shares == {"full": 1 / 3, "partial": 0, "raw": 1 / 3, "graded": 1 / 3}
    bits = 32 * (32 + (16 + 64 * 2) + 64 * 32)
    assert packed.nbytes == bits // 8 + 3 * 16 + 4 + 8  # with the table, padding and thresholds


def test_a_zero_costs_one_bit():
    x = torch.rand(32, 64) * 2.5 + 0.01
    half = x.clone()
    half[:, ::2] = 0
    assert pack(x, 0.1).nbytes - pack(half, 0.1).nbytes == 32 * (32 * 4 - 64) // 8


def test_a_spike_takes_the_partial_form_when_that_is_smallest():
    x = torch.ones(64)
    x[5] = 30
    assert pack(x, 0.1).shares["graded"] == 1
    packed = pack(x, 0.1, partial_threshold=math.inf)
    assert packed.shares["partial"] == 1
    assert torch.equal(unpack(packed), x)


def test_out(backend):
    x = torch.randn(2, 8, 6, 6, device=backend)
    packed = pack(x, 0.1)
    for out in (torch.empty_like(x), torch.empty_like(x, memory_format=torch.channels_last)):
        assert unpack(packed, out=out) is out
        assert torch.equal(out, unpack(packed))
        assert out._version > 0
    with pytest.raises(ValueError, match=r"out must have .* got \(\(2,\)"):
        unpack(packed, out=x.new_empty(2))


def test_to_another_device(device):
    packed = pack(torch.randn(4, 8, 50, device=device), 0.1, non_blocking=True)
    moved = packed.to("cpu")
    assert moved.device.type == "cpu"
    assert moved.nbytes == packed.nbytes
    assert torch.equal(unpack(moved), unpack(packed).cpu())
    assert torch.equal(unpack(moved.to(device)), unpack(packed))


def test_dither_changes_and_follows_the_seed():
    x = torch.randn(256)

    def two_calls():
        torch.manual_seed(3)
        state = torch.get_rng_state()
        results = torch.stack([unpack(pack(x, 0.2)) for _ in range(2)])
        assert torch.equal(torch.get_rng_state(), state)
        return results

    first = two_calls()
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, two_calls())


def test_saving_and_loading():
    packed, file = pack(torch.randn(3, 4, 50), 0.1, group=(2, 4)), io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    assert torch.equal(unpack(torch.load(file, weights_only=True)), unpack(packed))
    with pytest.raises(ValueError, match="format version 2"):
        packed.__setstate__(packed.__getstate__() | {"version": 2})
    with pytest.raises(ValueError, match="damaged"):
        packed.__setstate__(packed.__getstate__() | {"shape": torch.Size([30, 4, 50])})


def test_a_file_of_format_1_still_opens(backend):
    stored = torch.load(Path(__file__).parents[1] / "data/format-1.pt", weights_only=True)
    assert min(stored["packed"].shares.values()) > 0
    samples.assert_same_bits(unpack(stored["packed"].to(backend)), stored["restored"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1.0]}, "x must be a tensor, got list"),
        (
            {"x": torch.ones(3).double()},
            "x must be float32, bfloat16 or float16, got torch.float64",
        ),
        ({"x": torch.ones(3).to_sparse()}, "x must be a strided tensor"),
        ({"threshold": -1}, "threshold must be 0 or more, got -1"),
        ({"threshold": math.nan}, "threshold must be 0 or more, got nan"),
        ({"threshold": "0.1"}, "threshold must be a number, got '0.1'"),
        ({"threshold": torch.tensor([1, math.nan, 1])}, "threshold must be 0 or more, got nan"),
        ({"threshold": torch.ones(5)}, "each of 3 channels, got shape (5,)"),
        ({"threshold": torch.ones(3), "group": (2, 2)}, "group (2, 2) spans channels"),
        ({"partial_threshold": 0.01}, "partial_threshold must be at least threshold (0.1)"),
        ({"group": 0}, "group must be a positive int or a tuple of them, got 0"),
        ({"group": (16, 16)}, "64 values"),
        ({"group": (1, 1, 1, 2)}, "more dimensions than x"),
        ({"channel_dim": 3}, "channel_dim must be a dimension of x"),
        ({"difference": "range"}, "difference must be one of"),
        ({"representative": "median"}, "got 'median'"),
        ({"keep": "none"}, "keep must be one of"),
        ({"seed": -1}, "seed must be an int"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        slimtorch.pack(**{"x": torch.ones(2, 3, 4), "threshold": 0.1} | arguments)
