"""Trains ResNet-20 on CIFAR-10 with and without compression, from the same seeds.

--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

from benchmarks import harness, images, models

BATCH = 128
METHODS = ("exact", "compressed")
ACTIVATIONS = {"relu": torch.nn.ReLU(inplace=True), "silu": torch.nn.SiLU()}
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


def train(
    args: argparse.Namespace, data: Split, test: Split, seed: int, method: str
) -> tuple[float, float]:
    """Returns the test accuracy in percent, and the mean saving."""
    torch.manual_seed(seed)
    model = models.resnet20(ACTIVATIONS[args.activation]).to(
        args.device, memory_format=torch.channels_last
    )  # type: ignore[call-overload]
    steps = len(data[0]) // BATCH
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        0.2,
        args.epochs * steps,
        pct_start=0.2,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    saved, savings = harness.compression(args, enabled=method != "exact"), []
    for _ in trange(args.epochs, desc=f"seed {seed}, {method}"):
        for batch in torch.randperm(len(data[0]))[: steps * BATCH].view(steps, BATCH):
            x, y = augmented(images.normalise(data[0][batch])), data[1][batch]
            with saved:
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        savings.append(saved.report().ratio)
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(images.normalise(x)).argmax(1) for x in test[0].split(BATCH)])
    return 100 * float((guesses == test[1]).float().mean()), statistics.mean(savings)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    harness.add_compression(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="relu")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is required")
    data, test = (load(args.data / split, args.device) for split in ("train", "test"))
    rows = harness.Rows("accuracy", args)
    for seed, method in itertools.product(args.seeds, args.methods):
        accuracy, saving = train(args, data, test, seed, method)
        rows.add(
            method=method, seed=seed, epochs=args.epochs, accuracy=accuracy, saving=saving,
            activation=args.activation, **({} if method == "exact" else harness.setting(args)),
        )  # fmt: skip


if __name__ == "__main__":
    main()
