"""The report, the warning, `enabled`, `exclude` and `check`."""

import copy
import math
import re
import warnings

import pytest
import slimtorch
import torch
import torchvision
from slimtorch import compress_activations
from steps import compare, forms, images, leaf, project, small_cnn
from torch import nn


def test_the_report_names_layers_forms_and_reasons():
    model, x = small_cnn(), images()
    report = compare(lambda: project(model(x)), model.parameters())[1]
    layers = report.by_layer()
    assert {name: forms(own) for name, own in layers.items()} == {
        "1": {"packed", "exact"},
        "2": {"mask"},
        "3": {"indices"},
        "4": {"packed"},
        "5": {"packed", "exact"},
        "6": {"derived"},
        "7": {"mask"},
        "8": {"derived"},
    }
    assert (layers["2"].bytes_before, layers["2"].bytes_after) == (8 * 16 * 32 * 32 * 4, 16384)
    assert re.search(
        r"^1 +0.524 +0.0\d+ +[\d.]+x +packed, exact \(statistics\)$", str(report), re.M
    )


def test_one_warning_names_the_cause():
    x = leaf(256, 256)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with compress_activations():
                x.tanh()
    assert [(w.category, w.filename) for w in caught] == [(slimtorch.LowSavingWarning, __file__)]
    assert "read by tanh" in str(caught[0].message)


def test_disabled_is_exact_also_inside_another_context():
    model, x = small_cnn(), images()
    errors, report = compare(lambda: project(model(x)), model.parameters(), enabled=False)
    assert (max(errors), report.rows) == (0, ())

    def loss():
        with compress_activations(enabled=False):
            h = model[:8](x)
        return project(model[8](h))

    errors, report = compare(loss, model.parameters())
    assert max(errors[:-2]) == 0 < errors[-2]


@pytest.mark.parametrize(
    "choose",
    [
        lambda model: "layer1",
        lambda model: ["layer1.*"],
        lambda model: model.layer1,
        lambda model: [nn.ModuleList(model.layer1)],
        lambda model: (name for name in ("layer1.0", "layer1.1")),
    ],
)
def test_exclude(choose):
    model, x = torchvision.models.resnet18(), images(count=4, size=64)
    with compress_activations(exclude=choose(model)) as saved:
        model(x)
    layers = saved.report().by_layer()
    excluded = {name for name, own in layers.items() if "excluded" in own.exact_bytes()}
    assert excluded == {name for name in layers if name.startswith("layer1.")} != set()


def test_exclude_a_class():
    model, x = small_cnn(), images()
    errors, _ = compare(lambda: project(model(x)), model.parameters(), exclude=nn.BatchNorm2d)
    assert errors[0] == 0 < errors[3]


def test_a_name_that_matches_nothing_is_pointed_out():
    message = r"exclude names no layer that ran: \['haed'\]"
    with pytest.warns(match=message), compress_activations(exclude=["haed", "4"]):
        small_cnn()(images())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": -0.1}, "threshold must be 0 or more, got -0.1"),
        ({"threshold": math.inf}, "threshold must be finite, got inf"),
        ({"threshold": nn.ReLU()}, "threshold must be a number, got ReLU()"),
        ({"enabled": "no"}, "enabled must be True or False, got 'no'"),
        ({"exclude": [3]}, "exclude takes modules, module classes and layer names, got 3"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        compress_activations(**settings)


def test_entering_again_starts_a_new_report():
    model, x, saved = small_cnn(), images(), compress_activations()
    sizes = []
    for _ in range(2):
        with saved:
            model(x)
            with pytest.raises(RuntimeError, match="already open"), saved:
                pass
        sizes.append(saved.report().bytes_before)
    assert sizes[0] == sizes[1] > 0


def test_check_measures_and_leaves_the_model_as_it_was(device):
    model, x = small_cnn(device), images(device, 32)
    model[0].weight.grad = grad = torch.ones_like(model[0].weight)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = slimtorch.check(model, lambda m: m(x).sum())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad]
    assert (grad == 1).all()

    assert result.saving > (10 if device == "cpu" else 4)
    assert result.compressed.held_bytes < result.compressed.peak_bytes
    assert result.exact.seconds > 0 < result.compressed.seconds
    assert 0 < result.gradient_error.median < 0.3
    assert list(result.layer_errors) == ["0", "1", "4", "5", "8"]
    assert "peak of the step" in str(result)
    assert slimtorch.check(model, lambda m: m(x).sum(), threshold=0).gradient_error == (0, 0)


def test_check_restores_the_model_when_the_loss_is_wrong():
    model = small_cnn()
    with pytest.raises(ValueError, match=r"loss_fn must return one number .* shape \(8, 64\)"):
        slimtorch.check(model, lambda m: m(images()))
    assert model[1].num_batches_tracked == 0
    assert not model[1].running_mean.any()
