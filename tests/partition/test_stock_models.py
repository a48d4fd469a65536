"""A few stock models, from conversion to loading. benchmarks/convert_zoo.py runs many more."""

import pytest
import slimtorch
import timm
import torch
import torchvision
from convertible import assert_round_trip, nbytes, take_a_step

pytestmark = pytest.mark.slow
MODELS = {
    "resnet18": torchvision.models.resnet18,
    "mobilenetv3": lambda: timm.create_model("mobilenetv3_small_050"),
    "convnext": lambda: timm.create_model("convnext_atto", ls_init_value=1.0),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_way(name, tmp_path):
    model, x, path = MODELS[name](), torch.randn(4, 3, 64, 64), tmp_path / "model"
    plan, light = slimtorch.plan(model, (x[:1],)), slimtorch.convert(model, (x[:1],))
    take_a_step(light, x)
    loaded = assert_round_trip(slimtorch.freeze(light), model.to("meta"), path, x)
    assert nbytes(loaded) == plan.weight_bytes < plan.original_bytes * 0.8
    assert path.stat().st_size == pytest.approx(plan.file_bytes, abs=16)
