"""Builds the CPU extension and, where there is a CUDA toolkit, a second library for the GPU."""

import os
import shutil
from pathlib import Path
from typing import Any

from setuptools import setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
ARCHITECTURES = "7.5;8.0;9.0+PTX"
COMMON = ["-O3", "-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# With no fused multiply-add, every back end computes the same bits.
CXX = [*COMMON, "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
CXX += ["-fno-tree-slp-vectorize"]  # crashes GCC 12, and the kernels are vector code already
CXX += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # set off by GCC 12's own intrinsics
NVCC = [*COMMON, "-fmad=false", "-Xcompiler=-fvisibility=hidden"]


def find_toolkit() -> Path | None:
    """torch infers the toolkit from the path of nvcc, which is wrong for a wrapper script."""
    nvcc = shutil.which("nvcc")
    candidates = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parents[1], "/usr/local/cuda"]
    homes = (Path(candidate) for candidate in candidates if candidate)
    needed = ("include/cuda_runtime.h", "bin/nvcc")
    return next((home for home in homes if all((home / f).exists() for f in needed)), None)


def extension(name: str, folder: str, **options: Any) -> Any:
    return cpp_extension.CppExtension(
        name,
        sorted(str(p) for p in (CSRC / folder).iterdir() if p.suffix in (".cpp", ".cu")),
        depends=sorted(str(p) for p in CSRC.rglob("*") if p.suffix in (".h", ".cuh")),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": CXX, "nvcc": NVCC},
        **options,
    )


def all_extensions() -> list[Any]:
    extensions = [extension("slimtorch._C", "cpu")]
    if toolkit := find_toolkit():
        cpp_extension.CUDA_HOME = str(toolkit)
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", ARCHITECTURES)
        extensions.append(
            extension(
                "slimtorch._cuda",
                "cuda",
                define_macros=[("USE_CUDA", None)],
                library_dirs=[str(toolkit / "lib64"), str(toolkit / "lib")],
                # A static runtime serves any CUDA build of torch. libtorch brings in libtorch_cuda,
                # which a CPU-only torch lacks at build time.
                libraries=["cudart_static", "rt", "dl"],
                extra_link_args=["-Wl,--no-as-needed", "-ltorch"],
            )
        )
    return extensions


if __name__ == "__main__":
    setup(ext_modules=all_extensions(), cmdclass={"build_ext": cpp_extension.BuildExtension})
