"""Prunes a pretrained network while it is fine-tuned on a folder of images.

Writes the slim model, and a plot of the channels kept in each layer.
"""

from pathlib import Path

import slimtorch
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tqdm import tqdm

from examples.photos import DEVICE, accuracy, arguments, prepare


def plot(report: slimtorch.PruningReport, file: Path) -> None:
    figure = Figure((8, 1.2 + 0.18 * len(report.rows)), layout="constrained")
    axes, names = figure.subplots(), [row.layer for row in report.rows]
    axes.barh(names, [row.filters for row in report.rows], color="lightgrey", label="removed")
    axes.barh(names, [row.kept for row in report.rows], label="kept")
    axes.set(xlabel="channels", ylim=(len(names) - 0.5, -0.5))
    axes.tick_params("y", labelsize=7)
    axes.legend()
    figure.savefig(file)


def main() -> None:
    args = arguments(__doc__, macs=0.5, out="pruned")
    model, batches, held_out = prepare(args)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(batches))

    example = torch.randn(1, 3, args.size, args.size, device=DEVICE)
    pruner = slimtorch.FilterPruner(model, (example,), macs=args.macs, ramp=-(-args.epochs // 3))
    for epoch in range(1, args.epochs + 1):
        model.train()
        for x, y in tqdm(batches, f"epoch {epoch}", leave=False):
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch}: {pruner.step()}")
        if epoch >= args.epochs * 2 // 3:
            pruner.hold()
    slim = pruner.finalize()

    print(report := pruner.report())
    print(f"held-out accuracy: {accuracy(slim, held_out):.1%}")
    slimtorch.save(slim, args.out / "model.safetensors")
    plot(report, args.out / "channels.png")
    print(f"wrote model.safetensors and channels.png to {args.out}")


if __name__ == "__main__":
    main()
