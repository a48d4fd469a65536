"""The pruning kernels against their references: on a GPU, or else in Triton's interpreter."""

import copy
import re

import numpy as np
import pytest
import slimtorch
import torch
from prunable import block, conv, perturbed, train
from slimtorch.ops import erase, grouping, scores
from torch import nn
from triton_code import compile_for_sm90

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def kernels(monkeypatch):
    """Switches between the kernels and the references."""

    def use(on):
        for module in erase, scores:
            monkeypatch.setattr(
                module, "has_kernels", lambda tensors: on and all(map(grouping.is_dense, tensors))
            )

    use(True)
    return use


def weights(dtype):
    def make(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    return [
        make(2, 513),
        make(2, 33, 3, 3),
        make(2, 5, 3, 3).contiguous(memory_format=torch.channels_last),
        make(2, 1, 17),
        make(3, 2, 2, 3).transpose(0, 1),
        make(2, 3, 2, 3, 4).transpose(2, 4),
    ]


@pytest.mark.parametrize(("power", "dtype"), [*zip([2, 1, 0, 2], DTYPES, strict=True)])
def test_filter_scores(power, dtype):
    sliced = torch.randn(4, 6, 5, 5, device=DEVICE).to(dtype)[::2, 1:, :3, 1:4]
    for place, weight in enumerate([*weights(dtype), sliced]):
        gamma = torch.randn(4, device=DEVICE)[::2] if place % 2 else None
        wanted = scores.reference(weight, gamma, power)
        torch.testing.assert_close(scores.on_triton(weight, gamma, power), wanted)


@pytest.mark.parametrize("power", [0, 1, 2])
def test_nan_and_inf_reach_the_score(power):
    weight = torch.ones(3, 2, 2, device=DEVICE)
    weight[0, 0, 0], weight[1, 1, 1] = float("nan"), -float("inf")
    wanted = scores.reference(weight, None, power)
    torch.testing.assert_close(scores.on_triton(weight, None, power), wanted, equal_nan=True)


def test_model_scores_with_mixed_dtypes(kernels):
    every = weights(torch.float32) + weights(torch.bfloat16)[:3] + weights(torch.float64)[:1]
    layers = [
        scores.Scored(weight, *(torch.rand(i % 3, len(weight), device=DEVICE) - 1.5))
        for i, weight in enumerate(every)
    ]
    on_kernels = scores.ModelScores(layers, 2)
    assert len(on_kernels._launches) == 4
    kernels(False)
    wanted = scores.ModelScores(layers, 2)()
    torch.testing.assert_close(on_kernels(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_erase_and_restore(dtype, kernels):
    rng, ages = np.random.default_rng(0), torch.tensor([0, 1, 2, 3, 0], device=DEVICE).int()
    tensors = [*weights(dtype), torch.randn(30, 71, device=DEVICE), torch.randn(9, device=DEVICE)]
    tensors[0][0, :9] = float("nan")
    axes = [(i, dim) for dim in (0, 1) for i, t in enumerate(tensors) if dim < t.ndim]
    units = [rng.integers(5, size=tensors[i].size(dim)) for i, dim in axes]
    states = []
    for on in True, False:
        kernels(on)
        own = [tensor.clone() for tensor in tensors]
        eraser = erase.Eraser(
            [
                erase.Sliced(own[i], d, u, own[i].ndim == 1)
                for (i, d), u in zip(axes, units, strict=True)
            ]
        )
        assert bool(eraser.launches) == on
        rested = eraser.erase(ages, 2)
        erased, saved = copy.deepcopy(own), erase.compact(rested)
        own[1][:, :, 0] = 7
        eraser.restore(rested, 0.5)
        restored = copy.deepcopy(own)
        eraser.erase(ages, 1, floor=1)
        states.append((erased, saved, restored, own))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")  # a retired filter scores 0 / 0
def test_a_training_loop_is_the_same_on_both(kernels):
    middle = nn.Sequential(nn.Sigmoid(), nn.ConvTranspose2d(4, 4, 1, groups=2))
    model = nn.Sequential(block(3, 4), middle, conv(4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model, results = perturbed(model).to(DEVICE, torch.float64), []
    for on in True, False:
        kernels(on)
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), 0.1, 0.9)
        pruner = slimtorch.FilterPruner(own, torch.ones(1, 3, 2, 2).to(DEVICE).double(), rate=0.5)
        for _ in range(3):
            train(own, optimizer)
            pruner.step()
        results.append(pruner.finalize().state_dict())
    torch.testing.assert_close(*results)


def variants():
    for kind, out in ("*bf16:16", "*fp32:16"), ("*fp64:16", "*fp64:16"):
        sizes = ["channels", "positions", "filter_stride", "channel_stride", "position_stride"]
        types = {"out": out, "weight": kind, "gamma": kind, "gamma_stride": "i32"}
        types |= dict.fromkeys(sizes, "i32")
        yield "scores", "filter_scores_kernel", (types, {"POWER": 2}, {"num_warps": 1})
        ones = {"POWER": 1, "gamma": None, "positions": 1, "channel_stride": 1}  # Triton folds a 1
        types = {name: kind for name, kind in types.items() if name not in ones}
        yield "scores", "filter_scores_kernel", (types, ones, {"num_warps": 1})
        tables = {"table": "*i64:16", "work": "*i64:16"}
        types = tables | {"out": "*fp64:16", "like_weight": kind, "like_gamma": "*fp32:16"}
        for power in 0, 2:
            yield "scores", "model_scores_kernel", (types, {"POWER": power}, {"num_warps": 1})
        types = tables | {"units": "*i32:16", "ages": "*i32:16", "like": kind}
        types |= {"floor": "i32", "patience": "i32"}
        yield "erase", "erase_kernel", (types, {"saved": None, "share": None}, {})
        yield "erase", "erase_kernel", (types | {"saved": kind}, {"share": None}, {})
        yield "erase", "erase_kernel", (types | {"saved": kind, "share": "fp32"}, {}, {})


@pytest.mark.slow
@pytest.mark.parametrize("kernel", sorted({variant[:2] for variant in variants()}), ids=str)
def test_compiles_for_sm90_without_spills(kernel):
    own = [variant[2] for variant in variants() if variant[:2] == kernel]
    for code in compile_for_sm90(f"slimtorch.kernels.{kernel[0]}", kernel[1], own):
        assert "LDG" in code["sass"]
        assert not re.search(r"\b(LDL|STL)\b", code["sass"])
