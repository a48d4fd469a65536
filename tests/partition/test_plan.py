"""The plan against what is then built, saved and loaded."""

import random
import sys

import pytest
import slimtorch
import torch
from convertible import MODELS, X, assert_round_trip, nbytes, residual, take_a_step, trained
from PIL import Image
from prunable import chain, conv
from slimtorch.__main__ import main
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

OPTIONS = [
    {},
    {"shortcut": False},
    {"binary_input": False, "rank": 2},
    {"depth_multiplier": 2, "depth_to_width": 0.5},
]


def on_meta(name):
    with torch.device("meta"):
        return MODELS[name]()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_plan_is_what_is_trained_frozen_saved_and_loaded(name, options, tmp_path):
    model, path = trained(name), tmp_path / "model.safetensors"
    options = options | {"split": random.Random(f"{name}{options}").randint(1, 2)}
    plan, light = slimtorch.plan(model, (X,), **options), slimtorch.convert(model, (X,), **options)
    take_a_step(light, X)
    take_a_step(assert_round_trip(light, on_meta(name), path), X)
    frozen = slimtorch.freeze(light)
    torch.testing.assert_close(frozen(X), light(X), rtol=1e-4, atol=1e-4)
    loaded = assert_round_trip(frozen, on_meta(name), path)
    assert plan.weight_bytes == nbytes(loaded)
    assert plan.file_bytes == pytest.approx(path.stat().st_size, abs=16)
    slimtorch.save(model, path)
    assert plan.original_file_bytes == pytest.approx(path.stat().st_size, abs=16)


def test_operations_and_activations():
    model = nn.Sequential(conv(3, 8, 3), conv(8, 16, 3), conv(16, 32, 3, stride=2), conv(32, 2))
    plan = slimtorch.plan(model, (X,), split=2)
    assert [(row.float_ops // 128, row.binary_ops // 32) for row in plan.rows] == [
        (3 * 9 * 8, 0), (8 * 9 + 8 * 16, 0), (0, 16 * 9 + 16 * 32), (16, 0),
    ]  # fmt: skip
    assert [row.activation_bytes / 512 for row in plan.rows] == [3 + 8, 8 + 8 + 16, 16 + 4 + 8, 8.5]
    with FlopCounterMode(display=False) as counter:
        model(X)
    assert plan.original_ops == counter.get_total_flops() // 2


def test_a_shortcut_stays_alive():
    rows = slimtorch.plan(residual(8, 8), (X,), split=3).rows
    assert [row.activation_bytes // (512 * 8) for row in rows[1:3]] == [3, 4]


@pytest.mark.parametrize(
    ("name", "options"), [("large head", {}), ("plain", OPTIONS[1]), ("plain", OPTIONS[3])]
)
def test_the_splits_that_fit(name, options):
    model = MODELS[name]()
    count = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    sizes = {
        s: slimtorch.plan(model, X, split=s, **options).file_bytes for s in range(1, count + 1)
    }
    for budget in (sizes[2],) if options else (sizes[2], sizes[3] - 1, 1, 10**9):
        plan = slimtorch.plan(model, X, max_bytes=budget, **options)
        assert plan.fits == tuple(split for split, size in sizes.items() if size <= budget)
        assert plan.split == max(plan.fits, default=1)


def test_the_plot_takes_names_as_text(tmp_path):
    model = chain(8, 8, 8)
    model._modules = {rf"$\frac{key}$": value for key, value in model._modules.items()}
    figure = slimtorch.plan(model, X).plot(tmp_path / "plan.png")
    assert figure.axes[2].get_xticklabels()[0].get_text() == r"$\frac0$.0"
    assert Image.open(tmp_path / "plan.png").width == 700


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18"])
def test_the_command(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "plan", name, "--split", "9", "--size", "32"])
    main()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[11][:3] == ["9", "layer2.1.conv2", "binary"]
    assert ["weights,", "MB", "46.797"] in [line[:3] for line in lines]


def test_the_command_names_an_unknown_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "plan", "hf-hub:resnet"])
    with pytest.raises(SystemExit):
        main()
    assert "model must be a name in torchvision or timm" in capsys.readouterr().err
