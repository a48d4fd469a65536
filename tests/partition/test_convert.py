"""Zones, first weights, and the layers that are kept."""

import copy
import functools
import random

import pytest
import slimtorch
import timm.layers
import torch
import torch.nn.functional as F
from convertible import (
    MODELS,
    X,
    assert_round_trip,
    forms,
    residual,
    take_a_step,
    trained,
)
from prunable import block, chain, conv, net, perturbed
from slimtorch.nn import BinaryBlock, BinaryLinear, BinarySeparableConv2d, SeparableBlock
from slimtorch.partition.weights import factors
from torch import nn


def zones(model, x=X, **options):
    return [(row.layer, row.zone) for row in slimtorch.plan(model, (x,), **options).rows]


@pytest.mark.parametrize("split", [2, -3, "2.0", "2"])
def test_the_four_zones(split):
    light = slimtorch.convert(MODELS["plain"](), (X,), split=split)
    kinds = [nn.Conv2d, SeparableBlock, *[BinarySeparableConv2d] * 3]
    assert [type(part[0]) for part in light[:5]] == kinds
    assert [type(part[1]) for part in light[:5]] == [nn.BatchNorm2d, *[nn.Identity] * 4]
    assert type(light[-1]) is nn.Linear


def test_zones_follow_execution_and_not_registration():
    assert zones(residual(8, 16, 16), split="1.project.0") == [
        ("0.0", "input"), ("1.conv1", "separable"), ("1.conv2", "separable"),
        ("1.project.0", "binary"), ("2.conv1", "binary"), ("2.conv2", "binary"), ("5", "output"),
    ]  # fmt: skip


def test_the_default_split_leaves_most_weights_binary():
    assert slimtorch.plan(residual(8, 8, 8, 16, 16, 32, 32), (X,)).split == 10


def test_several_inputs_and_heads():
    def forward(self, x, *, depth):
        x = self.trunk(self.colour(x) + self.depth(depth))
        coarse = self.coarse(x)
        extra = [self.aux(self.aux_body(x))] if self.training else []
        return {"mask": self.mask(self.fine(coarse)), "coarse": coarse.sigmoid(), "aux": extra}

    layers = {n: conv(8, 8, 3) for n in ("mask", "aux", "aux_body", "fine", "coarse", "trunk")}
    model = net(forward, colour=conv(3, 8, 3), depth=conv(1, 8, 3), unused=conv(8, 8, 3), **layers)
    plan = slimtorch.plan(model, (X,), {"depth": X[:, :1]}, split="trunk")
    assert [(row.layer, row.index, row.zone) for row in plan.rows] == [
        ("colour", 0, "input"), ("depth", 1, "input"), ("trunk", 2, "binary"),
        ("coarse", 3, "output"), ("aux_body", None, "binary"), ("aux", None, "output"),
        ("fine", 4, "binary"), ("mask", 5, "output"),
    ]  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_full_rank_is_exact_in_both_modes(name):
    model = trained(name).double()
    count = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    light = slimtorch.convert(model, X.double(), split=count, rank=9, ignore=nn.Linear)
    assert name == "mobile" or any(isinstance(m, SeparableBlock) for m in light.modules())
    for mode in (False, True):
        outputs = []
        for each in (model, light):
            torch.manual_seed(0)
            outputs.append(each.train(mode)(X.double()))
        torch.testing.assert_close(*outputs, rtol=1e-9, atol=1e-9)


def test_any_window_is_exact_at_full_rank():
    rng = random.Random(0)
    for _ in range(6):
        groups, kernel = rng.choice([1, 2]), (rng.choice([2, 3, 5]), rng.choice([1, 3]))
        window = rng.choice([{"padding": "same"}, {"stride": (3, 2), "padding": (2, 1)}])
        layer = nn.Conv2d(
            6, 12, kernel, groups=groups, dilation=rng.choice([1, 2]), bias=rng.random() < 0.5,
            padding_mode=rng.choice(["zeros", "reflect", "circular"]), **window,
        )  # fmt: skip
        model = nn.Sequential(conv(3, 6), layer, nn.BatchNorm2d(12, eps=0.1), conv(12, 2))
        light = slimtorch.convert(perturbed(model).eval(), X, split=2, rank=99)
        assert isinstance(light[1], SeparableBlock)
        torch.testing.assert_close(light(X), model(X))
        binary = slimtorch.convert(model, X, split=1, depth_multiplier=7)
        torch.testing.assert_close(slimtorch.freeze(binary)(X), binary(X))
        assert binary(X).shape == model(X).shape


def test_rank_1_is_the_best_of_its_kind():
    weight = torch.randn(6, 4, 3, 3).double()
    depthwise, pointwise = factors(weight, 1, 1)
    rest = torch.linalg.svdvals(weight.flatten(2).transpose(0, 1))[:, 1:]
    torch.testing.assert_close((pointwise * depthwise[:, 0] - weight).norm(), rest.norm())


def test_binary_layers_start_from_the_trained_signs():
    model = trained("mobile")
    light = slimtorch.convert(model, X, split=1)
    for new, old in zip(light[1:5], model[1:5], strict=True):
        assert isinstance(new[0], BinaryBlock)
        assert torch.equal(new[0].conv.weight < 0, old[0].weight < 0)
        assert new[0].conv.weight.abs().max() <= 1
        assert torch.equal(new[0].norm.bias, old[1].bias)


@pytest.mark.parametrize("shortcut", [True, False])
def test_signs_behind_a_relu_carry_information(shortcut):
    light, shares = slimtorch.convert(MODELS["plain"](), X, split=1, shortcut=shortcut), []

    def note(module, args, window):
        shares.append((args[0] < window[0].view(-1, 1, 1)).float().mean((0, 2, 3)))

    for part in light[1:5]:
        part[0].depthwise_threshold.register_forward_hook(note)
    light(torch.randn(16, 3, 8, 8))
    assert ((torch.cat(shares) - 0.6).abs() < 0.25).all()


@pytest.mark.parametrize("options", [{}, {"depth_to_width": 0.5}])
def test_the_original_is_left_as_it_was(options, device):
    model, x = perturbed(chain(8, 8, 8, 8, 8)).to(device), X.to(device)
    before, text, state = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    light = slimtorch.convert(model, x, split=1, **options)
    assert torch.equal(torch.get_rng_state(), state)
    again = slimtorch.convert(model, x, split=1, **options)
    torch.testing.assert_close(again.state_dict(), light.state_dict(), rtol=0, atol=0)
    take_a_step(light, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert repr(model) == text
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_large_hidden_linears_become_binary():
    model = MODELS["large head"]()
    light = slimtorch.convert(model, X, split=3)
    assert [type(light[i]) for i in (5, 8, 11, 13)] == [
        SeparableBlock,
        BinaryLinear,
        *[nn.Linear] * 2,
    ]
    assert slimtorch.plan(model, X, split=3).rows[-2].reason == "has under 4096 weights"


def hooked():
    layer = conv(8, 8, 3)
    layer.register_forward_hook(lambda *_: None)
    return layer


def tied():
    pair = nn.Sequential(conv(8, 8, 3), conv(8, 8, 3))
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.ConvTranspose2d(8, 8, 3), "is a ConvTranspose2d"),
        (lambda: timm.layers.StdConv2d(8, 8, 3), "StdConv2d has its own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(conv(8, 8, 3)), "its weight is computed"),
        (lambda: nn.utils.spectral_norm(conv(8, 8, 3)), "has forward hooks"),
        (hooked, "has forward hooks"),
        (tied, "shares its weights"),
        (lambda: net(lambda s, x: F.conv2d(x, s.a.weight), a=conv(8, 8, 3)), "functional call"),
        (lambda: net(lambda s, x: s.a(x.to(s.a.weight)), a=conv(8, 8, 3)), "reads its weight"),
        (lambda: net(lambda s, x: s.a(x) * s.a.stride[0], a=conv(8, 8, 3)), "reads its stride"),
        (lambda: SeparableBlock(8, 8, 3), "is converted already"),
    ],
)
def test_what_cannot_be_converted_is_kept_with_its_reason(make, reason):
    model = nn.Sequential(conv(3, 8), make(), conv(8, 2)).eval()
    row = slimtorch.plan(model, X, split=1).rows[1]
    assert (row.zone, row.form) == ("binary", "kept")
    assert reason in row.reason
    assert torch.equal(slimtorch.convert(model, X, split=1)(X), model(X))


def test_layers_that_are_separable_already():
    rows = slimtorch.plan(MODELS["mobile"](), X, split=3).rows
    assert [row.reason for row in rows[1:3]] == ["is depthwise already", "is pointwise already"]
    assert [row.form for row in rows[1:5]] == ["kept", "kept", "binary", "binary"]


def test_a_layer_that_runs_twice_under_two_names_stays_shared():
    shared = block(8, 8)
    model = perturbed(nn.Sequential(conv(3, 8), shared, nn.Sequential(*shared), conv(8, 2))).eval()
    light = slimtorch.convert(model, X, split=1, rank=9)
    assert isinstance(light[1][0], SeparableBlock)
    assert light[1][0] is light[2][0]
    torch.testing.assert_close(light(X), model(X))
    assert slimtorch.plan(model, X, split=1).rows[1].reason == "runs more than once"


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.norm(y := s.a(x)) + y,
        lambda s, x: s.norm(s.a(x)) + s.norm(x),
        lambda s, x: s.norm(s.a(x)) + s.a(x),
        lambda s, x: s.norm(s.a(x).relu_()),
        lambda s, x: s.norm(s.a(x)) * s.norm.weight.sum(),
    ],
)
def test_a_norm_moves_only_if_it_is_the_layers_alone(forward):
    middle = net(forward, a=conv(8, 8, 3), norm=nn.BatchNorm2d(8))
    model = perturbed(nn.Sequential(conv(3, 8), middle, conv(8, 2))).eval()
    light = slimtorch.convert(model, X, split=2, rank=9)
    assert light[1].a.norm is None
    torch.testing.assert_close(light(X), model(X))


def test_a_norm_with_an_activation_in_it_leaves_that_behind():
    norm = timm.layers.BatchNormAct2d(8, act_layer=nn.SiLU)
    model = perturbed(nn.Sequential(conv(3, 8), conv(8, 8, 3), norm, conv(8, 2))).eval()
    light = slimtorch.convert(model, X, split=2, rank=9)
    assert list(map(type, light[2])) == [nn.Identity, nn.SiLU]
    torch.testing.assert_close(light(X), model(X))


def test_sync_batchnorm_dtype_and_layout_carry_over():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(MODELS["plain"]())
    model.to(torch.bfloat16, memory_format=torch.channels_last).eval()
    light = slimtorch.convert(model, X.bfloat16(), split=2)
    assert not any(isinstance(m, nn.BatchNorm2d) or m.training for m in light.modules())
    assert {parameter.dtype for parameter in light.parameters()} == {torch.bfloat16}
    assert light[1][0].pointwise.weight.stride() == (8, 1, 8, 8)


def test_ignore_and_submodule():
    def forward(self, x):
        return self.body(x) if x.abs().sum() > 0 else x

    model = net(forward, body=MODELS["plain"]())
    with pytest.raises(slimtorch.TraceError, match="submodule="):
        slimtorch.convert(model, X)
    found = forms(model, split="body.2", submodule="body", ignore="body.3")
    assert list(found.values())[:5] == [
        "kept",
        "separable",
        "binary separable",
        "kept",
        "binary separable",
    ]


def widths(model):
    return [m.out_channels for m in model.modules() if isinstance(m, BinarySeparableConv2d)]


def test_depth_to_width_in_a_chain():
    light = slimtorch.convert(chain(8, 8, *[16] * 6), X, split=2, depth_to_width=0.5)
    assert widths(light) == [24, 24, 24, 16]
    assert (light[2][0].in_channels, light[-1].in_features) == (8, 16)
    assert len(light[2][0].pointwise.weight.flatten(1).unique(dim=0)) == 24
    take_a_step(light, X)


@pytest.mark.parametrize("kind", ["chain", "chain with no norms", "residual"])
def test_what_is_removed_may_be_followed_by_an_op_in_place(kind, tmp_path):
    relu = functools.partial(nn.ReLU, inplace=True)
    parts = {
        "chain": lambda: [conv(8, 8, 3), nn.BatchNorm2d(8), relu()],
        "chain with no norms": lambda: [conv(8, 8, 3), relu()],
        "residual": lambda: [net(lambda s, x: s.a(x) + x, a=conv(8, 8, 3)), relu()],
    }[kind]
    layers = [layer for _ in range(5) for layer in parts()]
    model = nn.Sequential(conv(3, 8), *layers, *chain(8)[1:])
    assert "removed" in forms(model, split=1, depth_to_width=0.5).values()
    light = slimtorch.convert(model, X, split=1, depth_to_width=0.5)
    take_a_step(light, X)
    frozen = slimtorch.freeze(light)
    torch.testing.assert_close(frozen(X), light.eval()(X))
    assert_round_trip(frozen, model, tmp_path / "model", X)


def test_depth_to_width_cuts_whole_residual_blocks():
    model = residual(8, 16, 16, 16, 32, 32, 32)
    found = forms(model, split=1, depth_to_width=0.4)
    removed = [name for name, form in found.items() if form == "removed"]
    assert removed == ["2.conv1", "2.conv2", "5.conv1", "5.conv2"]
    light = slimtorch.convert(model, X, split=1, depth_to_width=0.4)
    assert widths(light) == [22, 22, 22, 22, 22, 32, 45, 32, 45, 32]
    take_a_step(light, X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": 0}, ValueError, "split must be a convolution from 1 to 4.*got 0"),
        ({"split": 6}, ValueError, "split must be .*got 6"),
        ({"split": -5}, ValueError, "split must be .*got -5"),
        ({"split": 0.5}, TypeError, "split must be an integer, got 0.5"),
        ({"split": "conv9"}, ValueError, "split must name a convolution.*got 'conv9'"),
        ({"split": "7"}, ValueError, "split must name a convolution.*got '7'"),
        ({"rank": 0}, ValueError, "rank must be 1 or more, got 0"),
        ({"shortcut": "no"}, TypeError, "shortcut must be True or False, got 'no'"),
        ({"depth_to_width": 1}, ValueError, "depth_to_width must be from 0 to below 1, got 1"),
        ({"spilt": 2}, TypeError, "options must be among .*got spilt"),
        ({"ignore": "head"}, ValueError, "ignore must be part of the model, got 'head'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        slimtorch.convert(MODELS["plain"](), X, **options)


def test_bad_models():
    model = MODELS["plain"]()
    with pytest.raises(ValueError, match=r"model must be an original, got one whose 1.0 is"):
        slimtorch.convert(slimtorch.convert(model, X), X)
    with pytest.raises(ValueError, match="model must run a convolution, got Linear"):
        slimtorch.convert(nn.Linear(8, 8), X)
    with pytest.raises(slimtorch.TraceError, match="fails on the example"):
        slimtorch.convert(model, X[:, :2])
    with pytest.raises(TypeError, match=r"got torch.float64 in 1.0"):
        slimtorch.convert(model.double(), X.double(), split=1)
    picky = net(lambda s, x: s.a(x) if isinstance(s.a, nn.Conv2d) else None, a=conv(8, 8, 3))
    with pytest.raises(slimtorch.TraceError, match="ignore="):
        slimtorch.convert(nn.Sequential(conv(3, 8), picky, conv(8, 2)), X, split=1)
    assert forms(nn.Sequential(conv(3, 8), picky, conv(8, 2)), ignore="1.a")["1.a"] == "kept"
