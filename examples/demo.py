"""Trains a stock ResNet-18 on crops of real photos, with and without compression."""

import argparse
import copy
from pathlib import Path

import slimtorch
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from tqdm import tqdm

from benchmarks import images

MAX_PHOTOS, PHOTO_SIZE, CROP_SIZE, BATCH = 512, 160, 96, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def crop_batches(folder: Path | None, steps: int) -> tuple[list[tuple[Tensor, Tensor]], int]:
    """Batches of random crops, as bytes, with their classes; and the number of classes."""
    paths, classes = images.find_images(folder)
    chosen = torch.randperm(len(paths))[:MAX_PHOTOS].tolist()
    photos = [images.read_image(paths[i], PHOTO_SIZE) for i in chosen]
    names, labels = torch.tensor(classes)[chosen].unique(return_inverse=True)
    crop = torchvision.transforms.RandomCrop(CROP_SIZE)
    picks = torch.randint(len(photos), (steps, BATCH))
    return [(torch.stack([crop(photos[i]) for i in pick]), labels[pick]) for pick in picks], len(
        names
    )


def prepared(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return images.normalise(batch[0].to(DEVICE)), batch[1].to(DEVICE)


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]], compress: bool) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for batch in (bar := tqdm(batches, desc="compressed" if compress else "     exact")):
        x, y = prepared(batch)
        with slimtorch.compress_activations(enabled=compress):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix_str(f"loss {losses[0]:.2f} -> {torch.tensor(losses[-5:]).mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images; by default scikit-image's")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be 1 or more, got {args.steps}")
    torch.manual_seed(0)
    batches, classes = crop_batches(args.data, args.steps)
    model = torchvision.models.resnet18(num_classes=classes)
    model.to(DEVICE, memory_format=torch.channels_last)
    for compress in (False, True):
        train(copy.deepcopy(model), batches, compress)
    print(f"\nOne step of ResNet-18 on {BATCH} crops of {CROP_SIZE} x {CROP_SIZE}, on {DEVICE}:\n")
    x, y = prepared(batches[0])
    print(slimtorch.check(model, lambda model: F.cross_entropy(model(x), y)).summary())


if __name__ == "__main__":
    main()
