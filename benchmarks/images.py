"""Real images for the benchmarks and the demo."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_BUNDLED = (
    "astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png",
    "motorcycle_left.png", "retina.jpg", "rocket.jpg",
)  # fmt: skip


def find_images(folder: Path | None) -> tuple[list[Path], list[int]]:
    """The images under `folder`, or scikit-image's photos, and their classes.

    A class is a subfolder. In a flat folder it is a file's name if that is a number, or else its
    place in order.
    """
    if folder is None:
        import skimage.data

        return [Path(skimage.data.data_dir, name) for name in _BUNDLED], list(range(len(_BUNDLED)))
    paths = sorted(
        p for p in folder.rglob("*") if p.suffix.lower() in _SUFFIXES and not p.name.startswith(".")
    )
    if not paths:
        raise SystemExit(
            f"--data must be a folder of {', '.join(sorted(_SUFFIXES))} files, got {folder}"
        )
    classes = {parent: i for i, parent in enumerate(sorted({p.parent for p in paths}))}
    if len(classes) > 1:
        return paths, [classes[p.parent] for p in paths]
    if all(p.stem.isdecimal() and int(p.stem) < 1000 for p in paths):
        return paths, [int(p.stem) for p in paths]
    return paths, list(range(len(paths)))


def read_image(path: Path, size: int) -> Tensor:
    """(3, size, size) bytes: the middle square of the image."""
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
    except OSError as error:
        raise SystemExit(f"cannot read the image {path}: {error}") from None
    if upright.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        upright = Image.fromarray((np.array(upright) >> 8).astype(np.uint8))
    square = ImageOps.fit(upright.convert("RGB"), (size, size))
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def normalise(images: Tensor) -> Tensor:
    """Bytes to channels_last floats, with ImageNet's mean and deviation."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).to(images.device)
    scaled = (images / 255 - mean[:, None, None]) / deviation[:, None, None]
    return scaled.contiguous(memory_format=torch.channels_last)


def photo_batch(folder: Path | None, count: int, size: int = 224) -> tuple[Tensor, Tensor]:
    """The first `count` photos and their classes; they repeat if there are fewer."""
    paths, classes = find_images(folder)
    images = torch.stack([read_image(path, size) for path in paths[:count]])
    chosen = torch.arange(count) % len(images)
    return normalise(images[chosen]), torch.tensor(classes)[chosen] % 1000
