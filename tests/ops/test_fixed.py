"""The fixed-rate codec, gates and derivations."""

import math
import random

import pytest
import samples
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.ops import derivation, fixed, fixed_reference, gates
from slimtorch.ops.derivation import NOTHING, Derivation
from slimtorch.ops.grouping import memory, runs

SHAPES = [
    (2, 32, 64), (3, 48, 49), (130, 64, 1), (70, 40, 1), (1, 33, 65), (1, 70, 96), (9, 3, 4),
    (1, 1, 2049), (5, 1, 1), (64, 5, 1), (2, 17, 200),
]  # fmt: skip


def moved(values, device):
    return [v.to(device) if isinstance(v, torch.Tensor) else v for v in values]


def round_trip(x, rate, seed=0, counter=None, sides=None, pivot=None, rectified=False):
    data, gate = fixed.encode_fixed(x, rate, seed, counter, sides, pivot, rectified)
    assert data.nbytes == fixed.nbytes(gates.whole_runs(x).tiles, rate)
    out = torch.empty_like(x)
    sides = gate if rectified else sides
    fixed.decode_fixed(out, rate, seed, counter, sides, pivot, data, *NOTHING)
    return out


def case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = samples.values(rng.choice(SHAPES), rng.choice(samples.DTYPES), rng)
    kind = rng.choice(["dense", "rectified", "gated", "mirrored"])
    counter = torch.tensor(rng.getrandbits(40)) if rng.random() < 0.3 else None
    sides = gates.pack_reference(x, 0.1, 3) if kind in ("gated", "mirrored") else None
    pivot = torch.randn(x.size(1)) if kind == "mirrored" else None
    codec = [rng.choice([1, 2, 3, 4, 6, 9, rng.randint(10, 32)]), rng.getrandbits(62), counter]
    return x, [*codec, sides, pivot], kind == "rectified", rng


def random_derivation(x, rng):
    channels, rowwise = x.size(1), rng.random() < 0.5
    terms = {}
    if rng.random() < 0.8:
        terms["rstd"] = torch.rand(channels)
        terms["mean"] = torch.randn(channels) if rng.random() < 0.7 else None
    if rng.random() < 0.7:
        length = x.numel() // channels if rowwise else channels
        terms |= {"affine": torch.randn(2, length), "rowwise": rowwise}
    if rng.random() < 0.5:
        terms["gate"] = gates.pack_reference(torch.randn(x.shape), 0, math.nan)
        terms["activation"] = rng.choice([(0, math.nan, 0), (0, math.nan, 0.1), (-1, 6, 0)])
    else:
        terms["activation"] = rng.choice([(), derivation.SILU, derivation.GELU])
    return Derivation(**terms)


def assert_derived(actual, expected):
    rtol = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3}[actual.dtype]
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=rtol, atol=2e-4)


@pytest.mark.parametrize("batch", range(3))
def test_same_bits(backend, batch):
    for seed in range(batch * 50, batch * 50 + 50):
        x, codec, rectified, _ = case(seed)
        data, gate = fixed_reference.encode(x, *codec, rectified)
        actual = fixed.encode_fixed(*moved([x, *codec], backend), rectified)
        assert torch.equal(actual[0].cpu(), data), f"seed {seed}"
        assert torch.equal(actual[1].cpu(), gate), f"seed {seed}"
        if rectified:
            codec[3] = gate
        expected, out = torch.empty_like(x), torch.empty_like(x, device=backend)
        fixed_reference.decode(expected, *codec, data, *NOTHING)
        fixed.decode_fixed(out, *moved([*codec, data], backend), *NOTHING)
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_gates_match_their_reference(backend):
    for seed in range(40):
        x, _, _, rng = case(seed)
        bounds = rng.choice([(0, math.nan), (-0.5, 6)])
        gate = gates.pack_gate(x.to(backend), *bounds)
        assert torch.equal(gate.cpu(), gates.pack_reference(x, *bounds))
        gradient = torch.randn_like(x) if seed % 2 else None
        expected, out = torch.empty_like(x), torch.empty_like(x, device=backend)
        gates.apply_reference(expected, gate.cpu(), -math.inf, 3, gradient)
        gates.apply_gate(out, gate, -math.inf, 3, *moved([gradient], backend))
        samples.assert_same_bits(out, expected)


def test_both_codecs_derive_as_the_reference_does(backend):
    for seed in range(60):
        x, codec, _, rng = case(seed)
        x = torch.randn_like(x) * 3
        terms = random_derivation(x, rng)
        on_device = Derivation(*moved(terms, backend))
        data, _ = fixed_reference.encode(x, *codec, False)
        expected, out = torch.empty_like(x), torch.empty_like(x, device=backend)
        fixed_reference.decode(expected, *codec, data, *terms)
        fixed.decode_fixed(out, *moved([*codec, data], backend), *on_device)
        assert_derived(out, expected)

        packed = slimtorch.pack(x.to(backend), 0.1)
        restored = memory(slimtorch.unpack(packed), runs(x, 1).shape).cpu()
        if restored.shape == x.shape:
            assert_derived(packed.decode(out, derivation=on_device), terms.apply(restored))


@pytest.mark.parametrize(
    ("activation", "function", "error"),
    [
        (derivation.SILU, F.silu, 1e-6),
        (derivation.GELU, F.gelu, 4e-4),
        (derivation.GELU_TANH, lambda x: F.gelu(x, approximate="tanh"), 1e-6),
    ],
)
def test_smooth_activations(activation, function, error):
    x = torch.linspace(-100, 100, 20001).view(1, 1, -1)
    actual = Derivation(activation=activation).apply(x)
    torch.testing.assert_close(actual, function(x), atol=error, rtol=1e-6)


@pytest.mark.parametrize("rate", [1, 2, 4, 7, 9, 10, 16, 24, 32])
@pytest.mark.parametrize("tails", [1, 2])
def test_the_error_is_as_stated_at_any_scale(device, rate, tails):
    x = torch.randn(1024, 32, 1, device=device)
    x = x * x.abs() ** (tails - 1)
    scale = torch.logspace(-30, 30, 32, device=device).view(-1, 1)
    error = (round_trip((x + 2) * scale, rate) / scale - 2 - x).square().mean() / x.var()
    assert 0.6 < error / fixed.noise(rate) < 1.2


@pytest.mark.parametrize("rate", [2, 4, 8])
@pytest.mark.parametrize("rectified", [False, True])
def test_errors_average_out(rate, rectified):
    x = torch.randn(64, 32, 1) + 0.3
    x = x.relu() if rectified else x
    draws = torch.stack([round_trip(x, rate, seed, rectified=rectified) for seed in range(400)])
    assert (draws.mean(0) - x).std() < (draws - x).std() / 10  # chance alone leaves a twentieth
    assert not draws[:, x == 0].any()


def test_a_gate_and_its_pivot_are_worth_most_of_a_bit(device):
    x, pivot = torch.randn(1024, 32, 1, device=device) + 5, torch.full((32,), 5.0, device=device)
    sides = gates.pack_gate(x, 5, math.nan)
    mirrored = (round_trip(x, 4, sides=sides, pivot=pivot) - x).square().mean()
    assert mirrored < (round_trip(x, 4) - x).square().mean() * 0.45


def test_the_counter_changes_the_noise(device):
    x = torch.randn(64, 32, 1, device=device)
    a, b, c = (round_trip(x, 4, counter=torch.tensor(n, device=device)) for n in (1, 1, 2))
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_an_overflow_stays_visible_and_none_is_made(backend, special, dtype):
    x = (torch.randn(64, 3, 1, device=backend).sign() * 65000).to(dtype)
    x[5, 0], x[:, 2] = special, 0
    out = round_trip(x, 4)
    assert out[:, 0].isnan().all()
    assert out[:, 1].isfinite().all()
    assert not out[:, 2].any()
