"""Trains ResNet-20 on CIFAR-10 with and without compression, from the same seeds.

--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import itertools
import statistics

import torch

from benchmarks import cifar, harness, models

METHODS = ("exact", "compressed")
ACTIVATIONS = {"relu": torch.nn.ReLU(inplace=True), "silu": torch.nn.SiLU()}


def train(
    args: argparse.Namespace, data: cifar.Split, test: cifar.Split, seed: int, method: str
) -> tuple[float, float]:
    """Returns the test accuracy in percent, and the mean saving."""
    torch.manual_seed(seed)
    model = models.cifar_resnet(ACTIVATIONS[args.activation]).to(
        args.device, memory_format=torch.channels_last
    )  # type: ignore[call-overload]
    saved = harness.compression(args, enabled=method != "exact")
    epochs = cifar.train(model, cifar.sgd(model), data, args.epochs, saved)
    saving = statistics.mean(saved.report().ratio for _ in epochs)
    return cifar.accuracy(model, test), saving


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    harness.add_compression(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="relu")
    args = parser.parse_args()
    data, test = cifar.splits(parser, args)
    rows = harness.Rows("accuracy", args)
    for seed, method in itertools.product(args.seeds, args.methods):
        accuracy, saving = train(args, data, test, seed, method)
        rows.add(
            method=method, seed=seed, epochs=args.epochs, accuracy=accuracy, saving=saving,
            activation=args.activation, **({} if method == "exact" else harness.setting(args)),
        )  # fmt: skip


if __name__ == "__main__":
    main()
