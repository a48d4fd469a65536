"""Prunes a pretrained network while it is fine-tuned on a folder of images.

Writes the slim model, and a plot of the channels kept in each layer.
"""

import argparse
from pathlib import Path

import slimtorch
import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split
from tqdm import tqdm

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


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader[Batch]) -> float:
    model.eval()
    right = [model(images.normalise(x.to(DEVICE))).argmax(1).cpu() == y for x, y in batches]
    return float(torch.cat(right).float().mean())


def plot(report: slimtorch.PruningReport, file: Path) -> None:
    figure = Figure((8, 1.2 + 0.18 * len(report.rows)), layout="constrained")
    axes, names = figure.subplots(), [row.layer for row in report.rows]
    axes.barh(names, [row.filters for row in report.rows], color="lightgrey", label="removed")
    axes.barh(names, [row.kept for row in report.rows], label="kept")
    axes.set(xlabel="channels", ylim=(len(names) - 0.5, -0.5))
    axes.tick_params("y", labelsize=7)
    axes.legend()
    figure.savefig(file)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a subfolder of images for each class")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm name")
    parser.add_argument("--macs", type=float, default=0.5, help="the share to keep")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--size", type=int, default=128, help="of the images, in pixels")
    parser.add_argument("--out", type=Path, default=Path("pruned"), help="a folder")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {args.epochs}")
    return args


def main() -> None:
    args = arguments()
    torch.manual_seed(0)
    photos = Photos(args.data, args.size)
    if len(photos) < 3:
        raise SystemExit(f"--data must hold 3 images or more, got {len(photos)}")
    args.out.mkdir(parents=True, exist_ok=True)
    aside = max(len(photos) // 10, 1)
    training, held_out = random_split(photos, [len(photos) - aside, aside])
    batches = DataLoader(training, min(BATCH, len(training)), shuffle=True, drop_last=True)
    model = timm.create_model(args.model, pretrained=True, num_classes=photos.classes)
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(batches))

    example = torch.randn(1, 3, args.size, args.size, device=DEVICE)
    pruner = slimtorch.FilterPruner(model, (example,), macs=args.macs, ramp=-(-args.epochs // 3))
    for epoch in range(1, args.epochs + 1):
        model.train()
        for x, y in tqdm(batches, f"epoch {epoch}", leave=False):
            loss = F.cross_entropy(model(images.normalise(x.to(DEVICE))), y.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch}: {pruner.step()}")
        if epoch >= args.epochs * 2 // 3:
            pruner.hold()
    slim = pruner.finalize()

    print(report := pruner.report())
    print(f"held-out accuracy: {accuracy(slim, DataLoader(held_out, BATCH)):.1%}")
    slimtorch.save(slim, args.out / "model.safetensors")
    plot(report, args.out / "channels.png")
    print(f"wrote model.safetensors and channels.png to {args.out}")


if __name__ == "__main__":
    main()
