"""Trains ResNet-20 on CIFAR-10 with and without compression, from the same seeds.

--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import statistics
from pathlib import Path

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD
from torch import Tensor
from tqdm import trange

from benchmarks import harness, images, models

BATCH = 128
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
    args: argparse.Namespace, data: Split, test: Split, seed: int, compress: bool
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
    saved, savings = slimtorch.compress_activations(args.threshold, enabled=compress), []
    for _ in trange(args.epochs, desc=f"seed {seed}, {'compressed' if compress else 'exact'}"):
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
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="relu")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is required")
    data, test = (load(args.data / split, args.device) for split in ("train", "test"))
    rows, changes = harness.Rows("accuracy", args), []
    for seed in args.seeds:
        exact, _ = train(args, data, test, seed, compress=False)
        accuracy, saving = train(args, data, test, seed, compress=True)
        changes.append(accuracy - exact)
        rows.add(
            seed=seed, epochs=args.epochs, threshold=args.threshold, exact=exact,
            compressed=accuracy, change=changes[-1], saving=saving, activation=args.activation,
        )  # fmt: skip
    low, mean, high = min(changes), statistics.mean(changes), max(changes)
    print(f"mean change {mean:+.2f}, from {low:+.2f} to {high:+.2f}")


if __name__ == "__main__":
    main()
