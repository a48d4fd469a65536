"""Prunes a CIFAR-10 ResNet to half its multiply-accumulates, beside Torch-Pruning.

Methods start from the same dense network, trained for --epochs, and train for as many again. Those
named scratch- train for the same total in one cycle, and prune over its first half.
--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import itertools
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
    "ramp": {},  # over half the epochs
    "plain-score": {"score": slimtorch.filter_scores},
    "l2-only": {"score": lambda weight, gamma: weight.flatten(1).norm(dim=1)},
    "gamma-only": {"score": lambda weight, gamma: gamma.abs()},
}
METHODS = ("dense", *PEERS, *OURS, "scratch-dense", "scratch-slimtorch")


def untrained(args: argparse.Namespace, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return models.cifar_resnet(nn.ReLU(inplace=True), args.depth, project=True).to(args.device)


def pretrained(args: argparse.Namespace, data: cifar.Split, seed: int) -> nn.Module:
    model, file = untrained(args, seed), args.cache / f"resnet{args.depth}-{args.epochs}-{seed}.pt"
    cifar.train_once(model, data, args.epochs, file)
    return model


def run(args: argparse.Namespace, data: cifar.Split, seed: int, name: str) -> tuple[nn.Module, int]:
    """The trained model, and how many filters came back."""
    x, method = images.normalise(data[0][:1]), name.removeprefix("scratch-")
    if method == name:
        model, epochs = pretrained(args, data, seed), args.epochs
    else:
        model, epochs = untrained(args, seed), 2 * args.epochs
    ramp = max(epochs // 2, 1) if name in ("ramp", "scratch-slimtorch") else 1
    torch.manual_seed(1000 + seed)
    if method in OURS:
        pruner = slimtorch.FilterPruner(model, (x,), macs=SHARE, ramp=ramp, **OURS[method])
        came_back = sum(pruner.step().came_back for _ in cifar.train_in_bf16(model, data, epochs))
        return pruner.finalize(), came_back
    if method in PEERS:
        torch_pruning_peer.prune_to(model, x, SHARE, **PEERS[method])
    list(cifar.train_in_bf16(model, data, epochs))
    return model, 0


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--depth", type=int, default=20, choices=[20, 56])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the dense networks")
    args = parser.parse_args()
    data, test = cifar.splits(parser, args)
    rows, x = harness.Rows("prune-accuracy", args), images.normalise(test[0][:1])
    whole = torch_pruning_peer.macs(untrained(args, 0), x)
    for seed, method in itertools.product(args.seeds, args.methods):
        model, came_back = run(args, data, seed, method)
        rows.add(
            model=f"resnet{args.depth}", method=method, seed=seed, epochs=2 * args.epochs,
            accuracy=cifar.accuracy(model, test), came_back=came_back,
            macs=torch_pruning_peer.macs(model, x) / whole,
            parameters=sum(p.numel() for p in model.parameters()),
        )  # fmt: skip


if __name__ == "__main__":
    main()
