"""Damaged input gives a clear error or a result of the right shape.

Under the sanitizers these tests also show that no access strays.
"""

import io
import math
import random

import pytest
import samples
import slimtorch
import torch
from conftest import SANITIZED
from slimtorch import PackedTensor
from slimtorch.ops import codec, codec_reference, fields, fixed, gates
from slimtorch.ops.derivation import NOTHING
from slimtorch.ops.method import Method
from toolkit import memory_cap

NUMBERS = [-1, 0, 1, 2, 3, 65, 2**16, 2**31, 2**32, 2**40, 2**59, 2**62, 2**63 - 1, 2**63, -(2**63)]
JUNK = [None, "1", 1.5, math.nan, True, (), [], {}, torch.float64, torch.float16, torch.ones(2)]
MOST_GROWTH = 512  # a table's row of 16 bytes stands for up to 32 groups of 64 float32


def noise_like(x):
    noise = torch.randint(256, (x.nbytes,), dtype=torch.uint8, device=x.device)
    return noise.view(x.dtype).view(x.shape) if x.numel() else x


def damaged_tensor(x, rng):
    changes = [
        noise_like,
        noise_like,
        lambda x: x[: len(x) // 2],
        lambda x: x[..., :0],
        lambda x: torch.cat([x, x]),
        lambda x: x[:1].expand(2**36 if len(x) else 0, *x.shape[1:]),
        lambda x: x[None],
        lambda x: x.double(),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
    ]
    return rng.choice(changes)(x)


def damaged(value, rng):
    if rng.random() < 0.1:
        return rng.choice(JUNK)
    if isinstance(value, torch.Tensor):
        return damaged_tensor(value, rng)
    if isinstance(value, int):
        return rng.choice([*NUMBERS, value + 1, value - 1, 2 * value])
    if not isinstance(value, tuple) or not value:
        return rng.choice(JUNK)
    items, place, kind = list(value), rng.randrange(len(value)), rng.random()
    if kind < 0.7:
        items[place] = damaged(items[place], rng)
    elif kind < 0.9:
        rng.shuffle(items)
    else:
        items[place : place + 1] = rng.choice([[], [1, items[place]]])
    return tuple(items)


def with_another_shape(state, rng):
    """Its shape, strides and array agree with each other, though perhaps not with its table."""
    array = tuple(rng.choice([0, 1, 1, 2, n, n, n, 2**12, 2**29, 2**59]) for n in state["array"])
    return state | {"array": array, "shape": (math.prod(array),), "strides": (1,)}


def damaged_state(state, rng):
    kind, key = rng.random(), rng.choice(sorted(state))
    if kind < 0.02:
        return rng.choice(JUNK)
    if kind < 0.05:
        return {k: v for k, v in state.items() if k != key}
    return (
        with_another_shape(state, rng) if kind < 0.25 else state | {key: damaged(state[key], rng)}
    )


def assert_unpacks(packed):
    restored = slimtorch.unpack(packed)
    assert (restored.shape, restored.dtype) == (packed.shape, packed.dtype)
    assert restored.nbytes <= MOST_GROWTH * packed.nbytes
    assert sum(packed.shares.values()) == pytest.approx(1 if restored.numel() else 0)


def fuzz_states(seeds, device):
    """A state is refused when it is loaded, or else it unpacks."""
    errors, unpacked = [], 0
    for seed in seeds:
        x, threshold, options = samples.case(seed, device)
        state, rng = slimtorch.pack(x, threshold, **options).__getstate__(), random.Random(seed)
        for _ in range(30):
            packed = PackedTensor.__new__(PackedTensor)
            try:
                packed.__setstate__(damaged_state(state, rng))
            except ValueError as error:
                errors.append(str(error))
            else:
                assert_unpacks(packed)
                unpacked += 1
    assert all(error.startswith("this PackedTensor ") for error in errors)
    assert len(errors) > unpacked > len(seeds)


def test_damaged_states(backend):
    fuzz_states(range(20), backend)


@pytest.mark.skipif(bool(SANITIZED), reason="ASan reserves terabytes of addresses")
def test_damaged_states_under_a_memory_cap():
    with memory_cap(256 << 20):
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(1 << 32, dtype=torch.uint8)
        fuzz_states(range(20, 60), "cpu")


def test_a_small_file_cannot_claim_a_huge_tensor():
    packed = slimtorch.pack(torch.randn(4096), 0.1)
    packed.shape, packed._view = torch.Size([2**40]), (1, 1, 2**40)
    for table, message in (packed._table, "of shape"), (packed._table[:1].expand(2**29, 2), "cont"):
        packed._table = table
        torch.save(packed, file := io.BytesIO())
        file.seek(0)
        with pytest.raises(ValueError, match=f"damaged: table must be {message}"):
            torch.load(file, weights_only=True)


def guarded(like):
    """A flat tensor of its size, and a check that nothing was written on either side."""
    whole = like.new_full((like.numel() + 128,), 7)
    return whole[64:-64], lambda: bool((whole[:64] == 7).all() and (whole[-64:] == 7).all())


def test_damaged_buffers_never_lead_outside_them(backend):
    for seed in range(60):
        x, threshold, options = samples.case(seed, backend)
        packed = slimtorch.pack(x, threshold, **options)
        table, data, _ = packed.buffers()
        data.random_(-(2**31), 2**31)
        table[:, 1].random_(-(2**63), None)
        if seed % 2:
            table[:, 0].random_(-(2**40) if seed % 3 else 0, 2 * data.numel())
        out, is_intact = guarded(x)
        packed.decode(out, packed.empty().zero_() if seed % 4 == 0 else None)
        assert is_intact()


def any_grouping(rng):
    """Also those that `pack` never makes, such as a window that is larger than its array."""
    window = [rng.choice([1, 1, 2, 3, 4, 16, 64]) for _ in range(rng.choice([1, 3, 3]))]
    shape = [rng.choice([1, 1, 1, 2, 3, 8, 17, 64]) for _ in range(len(window) + 2)]
    fits = math.prod(window) <= 64 and math.prod(shape) <= 4096
    return (shape, window) if fits else any_grouping(rng)


def test_any_grouping_that_a_state_may_name(backend):
    for seed in range(60):
        rng = random.Random(seed)
        shape, window = any_grouping(rng)
        x = torch.randn(shape, device=backend).to(rng.choice(samples.DTYPES))
        thresholds = torch.rand(2, rng.choice([1, 2, 40]), device=backend)
        settings = window, thresholds, rng.choice([0, 1, 3, 2**40]), Method(), seed
        buffers = codec.encode(x, *settings)[:2]
        (out, is_intact), wanted = guarded(x), torch.empty_like(x)
        codec.decode(out.view(shape), *settings, *buffers, None, *NOTHING)
        assert is_intact()
        buffers = codec_reference.encode(x, *settings)[:2]
        codec_reference.decode(wanted, *settings, *buffers, None)
        samples.assert_same_bits(out.view(shape), wanted)


def fixed_rate(x, rng):
    rate = rng.randint(1, 32)
    data, gate = fixed.encode_fixed(x, rate, 1, None, None, None, True)
    pivot = rng.choice([None, torch.randn(x.size(1), device=x.device)])

    def decode(out, *given):
        fixed.decode_fixed(out, rate, 1, None, *given[:1], pivot, *given[1:], *NOTHING)

    return x, [gate, data], decode


def gate(x, rng):
    return x, [gates.pack_gate(x, 0, 1)], lambda out, bits: gates.apply_gate(out, bits, 0, 1, None)


def mask(x, rng):
    buffers = [fields.pack_mask(x, 0, 1), x.new_ones(2)]
    return x, buffers, lambda out, *given: fields.unpack_mask(out, *given, None)


def indices(x, rng):
    like = torch.zeros(1, 1, *x.shape, dtype=torch.int64, device=x.device)
    pooling = (1, 99, 99), (1, rng.randint(1, 9), 3), (1, 2, 2), (0, 1, 1)
    buffers = [fields.pack_indices(like, *pooling)]
    return like, buffers, lambda out, given: fields.unpack_indices(out, *pooling, given)


@pytest.mark.parametrize("form", [fixed_rate, gate, mask, indices])
def test_the_forms_of_fixed_size(backend, form):
    """Any content decodes, and any other size or dtype is refused."""
    for seed in range(10):
        rng = random.Random(seed)
        shape = [rng.randint(1, limit) for limit in (3, 40, 70)]
        x = samples.values(shape, rng.choice(samples.DTYPES), rng).to(backend)
        like, buffers, decode = form(x, rng)
        flat, is_intact = guarded(like)
        decode(out := flat.view(like.shape), *map(noise_like, buffers))
        assert is_intact()
        for place, buffer in enumerate(buffers):
            for wrong in buffer[:-1], torch.cat([buffer, buffer]), buffer.double():
                with pytest.raises(RuntimeError, match="must have"):
                    decode(out, *buffers[:place], wrong, *buffers[place + 1 :])
