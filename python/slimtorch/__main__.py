"""`python -m slimtorch info` and `python -m slimtorch plan`."""

import argparse
import importlib.util
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import slimtorch
from slimtorch import _C
from slimtorch.checks import check_integer
from slimtorch.ops.library import CUDA_BUILT


def cuda_kernels() -> str:
    if not CUDA_BUILT:
        return "not built: there was no CUDA toolkit"
    if not torch.version.cuda:
        return "built, not loaded: this torch has no CUDA"
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return f"loaded, for {', '.join(gpus)}" if gpus else "loaded, but no GPU is visible"


def info() -> dict[str, str]:
    return {
        "slimtorch": slimtorch.__version__,
        "torch": str(torch.__version__),
        "python": f"{platform.python_version()} on {platform.machine()}",
        "CPU kernels": f"{_C.instruction_set()}, {torch.get_num_threads()} threads",
        "CUDA kernels": cuda_kernels(),
    }


def stock_model(name: str, size: int | None) -> tuple[nn.Module, Tensor]:
    """A classifier with random weights, and an image of its usual size. Nothing is downloaded."""
    if importlib.util.find_spec("torchvision"):
        from torchvision import models

        if name in models.list_models(models):
            size = size or next(iter(models.get_model_weights(name))).transforms().crop_size[0]
            is_slow = name in ("googlenet", "inception_v3")  # to fill with random weights
            model = models.get_model(name, **({"init_weights": False} if is_slow else {}))
            return model, torch.zeros(1, 3, size, size)
    if importlib.util.find_spec("timm"):
        import timm

        if timm.is_model(own := name.removeprefix("timm/")):
            model = timm.create_model(own)
            channels, *usual = model.pretrained_cfg["input_size"]
            return model, torch.zeros(1, channels, *([size] * 2 if size else usual))
    raise ValueError(f"model must be a name in torchvision or timm, as installed, got {name!r}")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    def split(text: str) -> int | str:
        return int(text) if text.removeprefix("-").isdecimal() else text

    add = parser.add_argument
    add("model", help="a name in torchvision, or else in timm; timm/NAME for timm's")
    add("--split", type=split, help="the first binary convolution, by index or name")
    add("--max-bytes", type=int, help="list the splits whose files fit")
    add("--size", type=int, help="the side of the image; by default the model's usual one")
    add("--rank", type=int, help="depthwise filters for each channel of the separable zone")
    add("--depth-multiplier", type=int, help="the same in the binary zone")
    add("--depth-to-width", type=float, help="the share of the binary zone's depth to trade")
    add("--weights-only", dest="binary_input", action="store_false", help="keep float inputs")
    add("--bits-only", dest="shortcut", action="store_false", help="leave out the shortcuts")
    add("--plot", type=Path, help="an image file to draw the plan in")


def show_plan(
    model: str, size: int | None = None, plot: Path | None = None, **options: Any
) -> None:
    if size is not None:
        check_integer("size", size, 1)
    plan = slimtorch.plan(*stock_model(model, size), **options)
    print(plan)
    if plot is not None:
        plan.plot(plot)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m slimtorch", description=slimtorch.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions and the kernels in use")
    planning = commands.add_parser(
        "plan",
        help="show what a stock CNN becomes once converted",
        argument_default=argparse.SUPPRESS,
    )
    add_plan_arguments(planning)
    options = vars(parser.parse_args())
    if options.pop("command") == "info":
        for name, value in info().items():
            print(f"{name:<14}{value}")
        return
    try:
        show_plan(**options)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        planning.exit(2, f"{planning.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
