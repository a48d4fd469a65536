"""Prunes a CIFAR-10 ResNet to half its multiply-accumulates, beside Torch-Pruning.

Every method starts from the same dense network, trained for --epochs, and trains for as many again.
--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import slimtorch
import torch
from torch import nn

from benchmarks import cifar, harness, images, models, torch_pruning_peer

SHARE = 0.5
PEERS: dict[str, dict[str, Any]] = {
    "peer": {},
    "peer-global": {"global_pruning": True, "max_pruning_ratio": 0.9},
}
OURS: dict[str, dict[str, Any]] = {
    "slimtorch": {},
    "ramp": {"ramp": 4},
    "l2-only": {"score": lambda weight, gamma: weight.flatten(1).norm(dim=1)},
    "gamma-only": {"score": lambda weight, gamma: gamma.abs()},
}
METHODS = ("dense", *PEERS, *OURS)


def pretrained(args: argparse.Namespace, data: cifar.Split, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = models.cifar_resnet(nn.ReLU(inplace=True), args.depth, project=True).to(args.device)
    file = args.cache and args.cache / f"resnet{args.depth}-{args.epochs}-{seed}.pt"
    if file and file.exists():
        model.load_state_dict(torch.load(file, weights_only=True))
        return model
    list(epochs(args, model, data))
    if file:
        args.cache.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    return model


def epochs(args: argparse.Namespace, model: nn.Module, data: cifar.Split) -> Iterator[int]:
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    autocast = torch.autocast(args.device.type, torch.bfloat16)
    return cifar.train(model, cifar.sgd(model), data, args.epochs, autocast)


def run(
    args: argparse.Namespace, model: nn.Module, data: cifar.Split, method: str
) -> tuple[nn.Module, int]:
    """The trained model, and how many filters came back."""
    x = images.normalise(data[0][:1])
    if method in OURS:
        pruner = slimtorch.FilterPruner(model, (x,), macs=SHARE, **OURS[method])
        came_back = sum(pruner.step().came_back for _ in epochs(args, model, data))
        return pruner.finalize(), came_back
    if method in PEERS:
        torch_pruning_peer.prune_to(model, x, SHARE, **PEERS[method])
    list(epochs(args, model, data))
    return model, 0


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--depth", type=int, default=20, choices=[20, 56])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--cache", type=Path, help="a folder for the dense networks")
    args = parser.parse_args()
    data, test = cifar.splits(parser, args)
    rows, x = harness.Rows("prune-accuracy", args), images.normalise(test[0][:1])
    for seed in args.seeds:
        dense = pretrained(args, data, seed)
        for method in args.methods:
            torch.manual_seed(1000 + seed)
            model, came_back = run(args, copy.deepcopy(dense), data, method)
            rows.add(
                model=f"resnet{args.depth}", method=method, seed=seed, epochs=2 * args.epochs,
                accuracy=cifar.accuracy(model, test), came_back=came_back,
                macs=torch_pruning_peer.macs(model, x) / torch_pruning_peer.macs(dense, x),
                parameters=sum(p.numel() for p in model.parameters()),
            )  # fmt: skip


if __name__ == "__main__":
    main()
