"""The plain pruning loop at a constant learning rate, where late changes of the choice hurt most.

A three-convolution network trains on a fifth of CIFAR-10 at rate 0.3. It is tested right after the
last step, with no recalibration. --data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import slimtorch
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import cifar, harness, images

METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "held": {"patience": 0},
    "letter": {"patience": None, "restart": 0, "score": slimtorch.filter_scores},
}
OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 3e-3),
}


def network() -> nn.Module:
    layers = [
        (nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in itertools.pairwise([3, 16, 32, 64])
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*itertools.chain(*layers), *head)


def run(
    args: argparse.Namespace, data: cifar.Split, kind: str, method: str
) -> Iterator[tuple[nn.Module, int]]:
    """After each epoch, the model and how many filters have come back."""
    x, y = images.normalise(data[0][::5]), data[1][::5]
    model = network().to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer, came_back = OPTIMIZERS[kind](model), 0
    pruner = slimtorch.FilterPruner(model, (x[:1],), rate=0.3, **METHODS[method])
    while True:
        model.train()
        for batch in torch.randperm(len(x))[: len(x) // 64 * 64].split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        came_back += pruner.step().came_back
        yield model, came_back


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--epochs", type=int, nargs="+", default=[2, 3, 6])
    parser.add_argument("--seeds", type=int, default=2, help="how many")
    args = parser.parse_args()
    data, test = cifar.splits(parser, args)
    rows = harness.Rows("prune-loop", args)
    for kind, method in itertools.product(OPTIMIZERS, METHODS):
        results: dict[int, list[list[float]]] = {epoch: [] for epoch in args.epochs}
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            epochs = itertools.islice(run(args, data, kind, method), max(args.epochs))
            for epoch, (model, came_back) in enumerate(epochs, 1):
                if epoch in results:
                    results[epoch].append([cifar.accuracy(model, test), came_back])
        for epoch, values in results.items():
            accuracy, came_back = torch.tensor(values).mean(0).tolist()
            rows.add(
                optimizer=kind, method=method, epochs=epoch, seeds=args.seeds, accuracy=accuracy,
                came_back=came_back,
            )  # fmt: skip


if __name__ == "__main__":
    main()
