"""A U-Net's skip connections in inference, and their error maps in backward, compressed.

The U-Net first learns to remove noise from some photos, and is then tried on others. Memory is read
from torch's allocator.
"""

import contextlib
import itertools
from collections.abc import Sequence

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.activations import measure
from slimtorch.nn import CompressGradient, CompressOutput
from torch import Tensor, nn
from tqdm import trange

from benchmarks import harness, images

NOISE = 0.4  # its deviation, on normalised photos
THRESHOLDS = (None, 0.1, 0.3, 1.0)
BATCH, CROP = 4, 48


def _block(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (before, after):
        layers += [nn.Conv2d(width, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)]
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """It keeps its skips in a list and concatenates them, and knows nothing of compression."""

    def __init__(self, widths: Sequence[int] = (16, 32, 64, 128)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))[::-1]
        self.down = nn.ModuleList(_block(*pair) for pair in itertools.pairwise((3, *widths[:-1])))
        self.middle = _block(*pairs[0])
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs)
        self.up = nn.ModuleList(_block(2 * a, a) for a, _ in pairs)
        self.head = nn.Conv2d(widths[0], 3, 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        return [*skips, x]

    def decode(self, maps: Sequence[Tensor]) -> Tensor:
        *skips, x = maps
        x = self.middle(x)
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips), strict=True):
            x = block(torch.cat([skip, enlarge(x)], 1))
        return self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))


def noisy(photos: Tensor) -> Tensor:
    return photos + NOISE * torch.randn_like(photos)


def train(model: UNet, photos: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in trange(steps, desc="training"):
        top, left = torch.randint(photos.size(2) - CROP, (2,)).tolist()
        crops = photos[torch.randint(len(photos), (8,)), :, top : top + CROP, left : left + CROP]
        optimizer.zero_grad()
        F.mse_loss(model(noisy(crops)), crops).backward()
        optimizer.step()
        schedule.step()


@torch.inference_mode()
def inference(model: UNet, x: Tensor, clean: Tensor) -> dict[str, float]:
    """Held memory is read between the encoder and the decoder."""
    error = float(F.mse_loss(model(x), clean)) ** 0.5
    held, peak = measure.step_memory(lambda: model.encode(x), model.decode, x.device)  # type: ignore[arg-type, return-value]
    return {"held_mb": held / 1e6, "peak_mb": peak / 1e6, "rms_error": error}


def gradients(model: UNet, x: Tensor, clean: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    F.mse_loss(model(x), clean).backward()
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def backward_memory(model: UNet, x: Tensor, clean: Tensor) -> dict[str, float]:
    """Held memory is what the decoder's backward pass leaves for the encoder's."""
    maps = [t.detach().requires_grad_() for t in model.encode(x)]

    def error_maps() -> Sequence[Tensor]:
        return torch.autograd.grad(F.mse_loss(model.decode(maps), clean), maps)

    def forward() -> Tensor:
        with slimtorch.compress_activations():
            return F.mse_loss(model(x), clean)

    held = measure.step_memory(error_maps, len, x.device).held  # type: ignore[arg-type]
    peak = measure.step_memory(forward, Tensor.backward, x.device).peak
    return {"held_mb": held / 1e6, "peak_mb": peak / 1e6}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    args = parser.parse_args()
    torch.manual_seed(0)
    count = len(images.find_images(args.data)[0])
    if count <= BATCH:
        raise SystemExit(f"--data must hold more than {BATCH} images, got {count}")
    photos = images.photo_batch(args.data, min(count, 256))[0].to(args.device)
    model = UNet().to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    train(model, photos[BATCH:], args.steps)
    clean, rows = photos[:BATCH], harness.Rows("unet", args)
    x, nothing = noisy(clean), contextlib.nullcontext()

    model.eval()
    for threshold in THRESHOLDS:
        with nothing if threshold is None else CompressOutput(threshold).attach(model.down):
            figures = inference(model, x, clean)
        rows.add(compressed="outputs", threshold=threshold, **figures, steps=args.steps)

    exact = gradients(model.train(), x, clean)
    for threshold in THRESHOLDS:
        with nothing if threshold is None else CompressGradient(threshold).attach(model.up):
            figures = backward_memory(model, x, clean)
            figures["gradient_error"] = measure.gradient_error(
                gradients(model, x, clean), exact
            ).median
        rows.add(compressed="error maps", threshold=threshold, **figures, steps=args.steps)


if __name__ == "__main__":
    main()
