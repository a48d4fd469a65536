"""What the examples that fine-tune share: their arguments, their data and their model."""

import argparse
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split

from benchmarks import images

BATCH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batch = tuple[Tensor, Tensor]


class Photos(Dataset[Batch]):
    def __init__(self, folder: Path | None, size: int) -> None:
        self.paths, classes = images.find_images(folder)
        names, self.labels = torch.tensor(classes).unique(return_inverse=True)
        self.classes, self.size = len(names), size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Batch:
        return images.read_image(self.paths[index], self.size), self.labels[index]


def _collate(items: list[Batch]) -> Batch:
    x, y = (torch.stack(part).to(DEVICE) for part in zip(*items, strict=True))
    return images.normalise(x), y


def arguments(description: str | None, macs: float, out: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a subfolder of images for each class")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm name")
    parser.add_argument("--macs", type=float, default=macs, help="the share that pruning keeps")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--size", type=int, default=128, help="of the images, in pixels")
    parser.add_argument("--out", type=Path, default=Path(out), help="a folder")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {args.epochs}")
    return args


def prepare(args: argparse.Namespace) -> tuple[nn.Module, DataLoader[Batch], DataLoader[Batch]]:
    """The pretrained model with a new head, the training batches, and a tenth that is held out."""
    torch.manual_seed(0)
    photos = Photos(args.data, args.size)
    if len(photos) < 3:
        raise SystemExit(f"--data must hold 3 images or more, got {len(photos)}")
    args.out.mkdir(parents=True, exist_ok=True)
    aside = max(len(photos) // 10, 1)
    training, held_out = random_split(photos, [len(photos) - aside, aside])
    model = timm.create_model(args.model, pretrained=True, num_classes=photos.classes)
    return (
        model.to(DEVICE, memory_format=torch.channels_last),
        DataLoader(training, min(BATCH, len(training)), True, collate_fn=_collate, drop_last=True),
        DataLoader(held_out, BATCH, collate_fn=_collate),
    )


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader[Batch]) -> float:
    model.eval()
    return float(torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean())
