"""Trains a small network of each kind of block on CIFAR-10, and tests it frozen.

--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import functools
import itertools
from collections.abc import Callable

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.nn import BinarySeparableConv2d, SeparableConv2d
from torch import nn
from tqdm import trange

from benchmarks import harness, images
from benchmarks.cifar import BATCH, Split, splits

WIDTHS = (64, 128, 128, 256, 256)


def float_block(before: int, after: int, *window: int) -> nn.Module:
    conv = SeparableConv2d(before, after, *window, bias=False)  # type: ignore[arg-type,misc]
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU())


BLOCKS: dict[str, Callable[..., nn.Module]] = {
    "float": float_block,
    "default": BinarySeparableConv2d,
    "multiplier": functools.partial(BinarySeparableConv2d, depth_multiplier=2),
    "weights-only": functools.partial(BinarySeparableConv2d, binary_input=False),
    "bits-only": functools.partial(BinarySeparableConv2d, shortcut=False),
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": functools.partial(torch.optim.Adam, lr=0.01),
    "sgd": functools.partial(torch.optim.SGD, lr=0.2, momentum=0.9),
}


def network(block: Callable[..., nn.Module]) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, WIDTHS[0], 3, 2, 1, bias=False),
        nn.BatchNorm2d(WIDTHS[0]),
        nn.ReLU(),
        *(block(a, b, 3, b // a, 1) for a, b in itertools.pairwise(WIDTHS)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTHS[-1], 10),
    )


def train(model: nn.Module, data: Split, optimizer: torch.optim.Optimizer, epochs: int) -> None:
    steps = len(data[0]) // BATCH
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * steps)
    for _ in trange(epochs):
        for batch in torch.randperm(len(data[0]))[: steps * BATCH].view(steps, BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images.normalise(data[0][batch])), data[1][batch]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def guesses(model: nn.Module, test: Split) -> torch.Tensor:
    return torch.cat([model(images.normalise(x)).argmax(1) for x in test[0].split(BATCH)])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["adam"])
    args: argparse.Namespace = parser.parse_args()
    data, test = splits(parser, args)
    rows = harness.Rows("binary-accuracy", args)
    for block, optimizer in itertools.product(args.blocks, args.optimizers):
        torch.manual_seed(0)
        model = network(BLOCKS[block]).to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        train(model, data, OPTIMIZERS[optimizer](model.parameters()), args.epochs)
        found = guesses(slimtorch.freeze(model), test)
        rows.add(
            block=block, optimizer=optimizer, epochs=args.epochs,
            accuracy=100 * float((found == test[1]).float().mean()),
            differs_from_eval=int((found != guesses(model.eval(), test)).sum()),
        )  # fmt: skip


if __name__ == "__main__":
    main()
