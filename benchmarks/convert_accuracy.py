"""Converts a CIFAR-10 network, fine-tunes it, and tests it frozen.

All methods start from the same original, trained for --first-epochs, and train for --epochs more.
The method `float` goes on with the original and its recipe. Any other is `default`, or options of
`convert` and `fine_tune` such as `split=3,shortcut=False`.
--data holds train/CLASS/*.jpg and test/CLASS/*.jpg.
"""

import argparse
import ast
import tempfile
from pathlib import Path
from typing import Any

import slimtorch
import torch
from slimtorch.graph.copying import stored_tensors
from torch import nn

from benchmarks import cifar, harness, images, models

MODELS = {"vgg11": models.cifar_vgg11, "resnet18": models.cifar_resnet18}


def options_of(method: str) -> dict[str, Any]:
    pairs = (part.split("=") for part in method.split(",") if part != "default")
    return {name: ast.literal_eval(value) for name, value in pairs}


def sizes(model: nn.Module) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        slimtorch.save(model, file := Path(folder, "model"))
        resident = sum(tensor.nbytes for tensor in stored_tensors(model).values())
        return {"file_bytes": file.stat().st_size, "weight_bytes": resident}


def run(args: argparse.Namespace, data: cifar.Split, method: str) -> nn.Module:
    torch.manual_seed(0)
    model = MODELS[args.model](args.width).to(args.device)
    file = args.cache / f"{args.model}-{args.width}-{args.first_epochs}.pt"
    cifar.train_once(model, data, args.first_epochs, file)
    torch.manual_seed(1000)
    if method == "float":
        list(cifar.train_in_bf16(model, data, args.epochs))
        return model
    options = options_of(method)
    recipe = {name: options.pop(name) for name in ("lr", "distillation") if name in options}
    light = slimtorch.convert(model, (images.normalise(data[0][:1]),), **options)
    batches = cifar.Batches(data)
    slimtorch.fine_tune(light, model, batches, args.epochs, autocast=torch.bfloat16, **recipe)
    return slimtorch.freeze(light)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="vgg11")
    parser.add_argument("--width", type=int, default=32, help="64 is full width")
    parser.add_argument("--first-epochs", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--methods", nargs="+", default=["float", "default"])
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the originals")
    args = parser.parse_args()
    data, test = cifar.splits(parser, args)
    rows = harness.Rows("convert-accuracy", args)
    for method in args.methods:
        model = run(args, data, method)
        rows.add(
            model=args.model, width=args.width, method=method, first_epochs=args.first_epochs,
            epochs=args.epochs, accuracy=cifar.accuracy(model, test), **sizes(model),
        )  # fmt: skip


if __name__ == "__main__":
    main()
