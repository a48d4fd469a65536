"""`python -m slimtorch info`."""

import argparse
import platform

import torch

import slimtorch
from slimtorch import _C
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m slimtorch", description=slimtorch.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions and the kernels in use")
    parser.parse_args()
    for name, value in info().items():
        print(f"{name:<14}{value}")


if __name__ == "__main__":
    main()
