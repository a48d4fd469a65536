"""Stock models that are hard to prune. benchmarks/prune_zoo.py runs many more."""

import pytest
import slimtorch
import timm
import torch
import torchvision
from prunable import assert_same, prune_exactly

pytestmark = pytest.mark.slow
SHAPE = (3, 32, 32)


def share_left(pruner):
    return pruner.report().params_after / pruner.report().params_before


@pytest.mark.parametrize(
    "name",
    [
        "convnext_atto", "cs3darknet_s", "ecaresnet26t", "fasternet_t0", "mixnet_s",
        "regnety_002", "res2net50_48w_2s", "resnest14d", "rexnet_100", "skresnet18",
    ],
)  # fmt: skip
def test_timm(name):
    pruner, _ = prune_exactly(timm.create_model(name), SHAPE, rate=0.3)
    assert 0.4 < share_left(pruner) < 0.78
    assert not [row for row in pruner.report().rows if "without them" in row.reason]


def test_shufflenet():
    pruner, _ = prune_exactly(torchvision.models.shufflenet_v2_x1_0(), SHAPE, rate=0.3)
    assert 0.4 < share_left(pruner) < 0.75


def test_no_layer_of_ghostnet_loses_too_much():
    pruner, _ = prune_exactly(timm.create_model("ghostnet_100"), SHAPE, rate=0.3)
    assert all(row.kept > 0.6 * row.filters for row in pruner.report().rows)
    assert share_left(pruner) < 0.6


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_timm_gets_a_new_classifier(name, tmp_path):
    _, slim = prune_exactly(timm.create_model(name), SHAPE, rate=0.3)
    x = torch.randn(2, *SHAPE).double()
    assert slim.forward_features(x).size(1) == slim.num_features
    slim.reset_classifier(7)
    assert slim.double()(x).shape == (2, 7)
    slimtorch.save(slim, tmp_path / "slim")
    assert_same(slim, slimtorch.load(timm.create_model(name, num_classes=7), tmp_path / "slim"), x)


def test_the_backbone_of_faster_rcnn():
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None
    )
    model = torchvision.models.detection.FasterRCNN(
        backbone, 3, min_size=64, max_size=64, rpn_post_nms_top_n_test=10
    ).double()
    images = [torch.rand(3, 64, 64).double()]
    pruner = slimtorch.FilterPruner(model, (images,), rate=0.3, submodule="backbone")
    pruner.step()
    slim = pruner.finalize()
    assert_same(model, slim, images)
    assert share_left(pruner) < 0.65
    assert slim.backbone.out_channels == 256
    assert not slim.backbone.body.conv1.weight.requires_grad
    targets = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]).double(), "labels": torch.tensor([1])}]
    assert sum(slim.train()(images, targets).values()).isfinite()
