"""Converted models in files and in ONNX, and with the other two methods."""

import onnx
import onnxruntime
import pytest
import slimtorch
import torch
from convertible import (
    MODELS,
    X,
    assert_round_trip,
    residual,
    sample_original,
    take_a_step,
    trained,
)
from prunable import chain, perturbed, task
from toolkit import ROOT
from torch import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def pruned(model):
    pruner = slimtorch.FilterPruner(model, (X,), rate=0.25)
    pruner.step()
    return pruner.finalize()


def test_prune_convert_and_train_compressed(path):
    slim = pruned(perturbed(residual(16, 32, 32)))
    light, compression = slimtorch.convert(slim, X, split=2), slimtorch.compress_activations()
    assert light[2].conv2.out_channels == 24
    losses = slimtorch.fine_tune(light, None, [task(64)], 12, context=compression, progress=False)
    assert losses[-1] < losses[0] / 2
    assert compression.report().ratio > 4
    for model in (light, slimtorch.freeze(light)):
        assert_round_trip(model, residual(16, 32, 32).to("meta"), path)


def test_pruning_after_conversion(path):
    slim = pruned(slimtorch.convert(trained("plain"), X, split=4))
    assert slim[1][0].pointwise.out_channels == 12
    for model in (slim, slimtorch.freeze(slim)):
        assert_round_trip(model, MODELS["plain"](), path)


def test_a_loaded_model_saves_again_and_loads_into_its_own_kind(path):
    model = trained("plain")
    light = slimtorch.convert(model, X, split=2, shortcut=False)
    loaded = assert_round_trip(light, light, path)
    frozen = slimtorch.freeze(assert_round_trip(loaded, model, path))
    for original in (model, light, frozen):
        assert_round_trip(assert_round_trip(frozen, original, path), original, path)


def test_freezing_folds_the_norms_of_kept_layers(path):
    model = trained("residual").eval()
    light = slimtorch.convert(model, X, split=8, rank=9)
    frozen = slimtorch.freeze(assert_round_trip(light, model, path))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in frozen.modules())
    torch.testing.assert_close(frozen(X), model(X))
    torch.testing.assert_close(slimtorch.freeze(frozen)(X), model(X))
    light[0][1].register_forward_hook(lambda module, args, out: out)
    partly = assert_round_trip(slimtorch.freeze(light), model, path)
    assert isinstance(partly[0][1], nn.BatchNorm2d)
    assert slimtorch.freeze(light[0][:1])[0].bias is None


def test_devices_and_a_cast_after_freezing(path, device):
    model = trained("plain").to(device)
    frozen = slimtorch.freeze(slimtorch.convert(model, X.to(device), split=2)).half()
    assert_round_trip(frozen, model, path, X.to(device).half())


@pytest.mark.parametrize("name", ["converted-2", "frozen-2"])
def test_files_of_version_2_load(name):
    loaded = slimtorch.load(sample_original(), ROOT / f"tests/data/{name}.safetensors").eval()
    x = torch.arange(192.0).view(1, 3, 8, 8).sin()
    assert loaded(x).flatten().tolist() == pytest.approx([0.875214, 1.879823], abs=1e-4)


@pytest.mark.parametrize(
    ("original", "message"),
    [
        (lambda: chain(8, 16, 32, 16, 16), r"shape of 2.0.weight is \[16, 16, 3, 3\] in the file"),
        (lambda: chain(8, 16), "only the file has 2.0"),
        (lambda: nn.Sequential(*MODELS["plain"](), nn.ReLU()), "only the model has 8"),
    ],
)
def test_another_original_gets_the_difference(path, original, message):
    slimtorch.save(slimtorch.freeze(slimtorch.convert(MODELS["plain"](), X, split=2)), path)
    with pytest.raises(ValueError, match=f"another model: .*{message}"):
        slimtorch.load(original(), path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["residual", "large head"])
def test_a_converted_model_agrees_in_onnx_runtime(name, tmp_path):
    light = slimtorch.convert(trained(name), X, split=2)
    take_a_step(light, X)
    batch = {0: torch.export.Dim("batch")}
    torch.onnx.export(light.eval(), (X,), file := tmp_path / "light.onnx", dynamic_shapes=[batch])
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    session, x = onnxruntime.InferenceSession(file), torch.randn(5, 3, 8, 8)
    [out] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), light(x), rtol=1e-4, atol=1e-4)
