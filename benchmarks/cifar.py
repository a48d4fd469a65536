"""CIFAR-10 and the recipe that the accuracy benchmarks train it with."""

import argparse
import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from benchmarks import images

BATCH = 128
Split = tuple[Tensor, Tensor]


def load(folder: Path, device: torch.device) -> Split:
    paths, classes = images.find_images(folder)
    pixels = torch.stack([images.read_image(path, 32) for path in paths])
    return pixels.to(device), torch.tensor(classes, device=device)


def augmented(x: Tensor) -> Tensor:
    """Each image shifted by up to 4 pixels, and mirrored half the time."""
    count, steps = len(x), torch.arange(32)
    rows, columns = torch.randint(9, (2, count, 1)) + steps
    columns = torch.where(torch.rand(count, 1) < 0.5, columns, columns.flip(1))
    padded = F.pad(x, (4, 4, 4, 4), mode="reflect")
    return padded[
        torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None]
    ].movedim(3, 1)


class Batches:
    """An epoch of whole batches, shuffled and augmented."""

    def __init__(self, data: Split) -> None:
        self._x, self._y = data

    def __len__(self) -> int:
        return len(self._x) // BATCH

    def __iter__(self) -> Iterator[Split]:
        for batch in torch.randperm(len(self._x))[: len(self) * BATCH].view(-1, BATCH):
            yield augmented(images.normalise(self._x[batch])), self._y[batch]


def splits(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[Split, Split]:
    """--data holds train/CLASS/*.jpg and test/CLASS/*.jpg."""
    if args.data is None:
        parser.error("--data is required")
    return load(args.data / "train", args.device), load(args.data / "test", args.device)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Split,
    epochs: int,
    context: AbstractContextManager[object] | None = None,
) -> Iterator[int]:
    """One cycle up to the optimizer's rate and down. Yields after each epoch."""
    batches = Batches(data)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        optimizer.defaults["lr"],
        epochs * len(batches),
        pct_start=0.2,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    for epoch in trange(epochs):
        model.train()
        for x, y in batches:
            with context or contextlib.nullcontext():
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        yield epoch


@torch.no_grad()
def accuracy(model: nn.Module, test: Split) -> float:
    """In percent."""
    model.eval()
    guesses = torch.cat([model(images.normalise(x)).argmax(1) for x in test[0].split(BATCH)])
    return 100 * float((guesses == test[1]).float().mean())
