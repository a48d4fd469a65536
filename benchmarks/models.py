"""The benchmarks' models. `python -m benchmarks.models FILE` writes ResNet-50's weights as int8."""

import argparse
import itertools
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import vgg

RESNET50 = "resnet50.a1_in1k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=RESNET50, help="a timm name, or one of the four in workloads.py"
    )
    parser.add_argument(
        "--weights", default="pretrained", help="pretrained, random, or a file of int8 weights"
    )


def from_arguments(args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = timm.create_model(args.model, pretrained=args.weights == "pretrained")
    if args.weights not in ("pretrained", "random"):
        stored = torch.load(args.weights, weights_only=True)
        model.load_state_dict({name: codes * scale for name, (codes, scale) in stored.items()})
    return model.to(args.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]


def labels(args: argparse.Namespace) -> dict[str, str]:
    weights = args.weights if args.weights in ("pretrained", "random") else "pretrained, int8"
    return {"model": args.model, "weights": weights}


def _as_int8(weight: Tensor) -> tuple[Tensor, Tensor | int]:
    if weight.ndim < 2:
        return weight, 1
    scale = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-30) / 127
    return (weight / scale).round().to(torch.int8), scale


class _Block(nn.Module):
    def __init__(self, before: int, after: int, activation: nn.Module, project: bool) -> None:
        super().__init__()
        self.activation = activation
        self.stride, self.added = after // before, after - before
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, self.stride, 1, bias=False),
            nn.BatchNorm2d(after),
            activation,
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.projection = None
        if project and self.added:
            self.projection = nn.Sequential(
                nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)
            )

    def shortcut(self, x: Tensor) -> Tensor:
        if self.projection is not None:
            return self.projection(x)
        return F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        return self.activation(self.body(x) + shortcut)


def _residual(widths: list[int], activation: nn.Module, project: bool) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, widths[0], 3, padding=1, bias=False),
        nn.BatchNorm2d(widths[0]),
        activation,
        *(_Block(*pair, activation, project) for pair in itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 10),
    )


def cifar_resnet(activation: nn.Module, depth: int = 20, project: bool = False) -> nn.Module:
    """The CIFAR-10 network of He et al. Shortcuts that widen are zero-padded, or else projected."""
    widths = [16] + [width for width in (16, 32, 64) for _ in range(depth // 6)]
    return _residual(widths, activation, project)


def cifar_resnet18(width: int) -> nn.Module:
    """ResNet-18 with a 3 x 3 stem and no pooling behind it. Full width is 64."""
    return _residual([width * scale for scale in (1, 1, 1, 2, 2, 4, 4, 8, 8)], nn.ReLU(), True)


def cifar_vgg11(width: int) -> nn.Module:
    """VGG-11 with BatchNorm and a single `Linear`. Full width is 64."""
    layers = [size if size == "M" else int(size) * width // 64 for size in vgg.cfgs["A"]]
    return nn.Sequential(*vgg.make_layers(layers, True), nn.Flatten(), nn.Linear(8 * width, 10))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    state = timm.create_model(RESNET50, pretrained=True).state_dict()
    torch.save({name: _as_int8(weight) for name, weight in state.items()}, file)
