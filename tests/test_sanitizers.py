"""Reruns tests/ops under ASan and UBSan: on the CPU kernels, and on the CUDA source, emulated."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from toolkit import BUILD, CSRC, ROOT, TOOLKIT, needs_toolkit
from torch.utils import cpp_extension

EMULATOR = ROOT / "tests/emulator"
FLAGS = [
    *BUILD["CXX"],
    "-O1",
    "-g1",
    "-fPIC",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]

pytestmark = pytest.mark.slow


def compiler_file(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def build(sources, includes, folder):
    def compile_one(source):
        output = folder / f"{source.stem}.o"
        paths = [f"-I{path}" for path in (*includes, *cpp_extension.include_paths())]
        subprocess.run(["g++", *FLAGS, *paths, "-xc++", "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    library, torch_libraries = folder / "kernels.so", cpp_extension.library_paths()[0]
    command = ["g++", *FLAGS, "-shared", *objects, f"-L{torch_libraries}", "-ltorch_cpu"]
    subprocess.run([*command, "-o", library], check=True)
    return library


def rerun_op_tests(library, *others):
    paths = "tests/ops", *others
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-m", "not gpu and not slow", *paths],
        cwd=ROOT,
        env=os.environ | {
            "SLIMTORCH_KERNELS": str(library),
            "LD_PRELOAD": f"{compiler_file('libasan.so')} {compiler_file('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
            "CUDA_VISIBLE_DEVICES": "",
        },
        capture_output=True,
        text=True,
    )  # fmt: skip
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]


@needs_toolkit
def test_cuda_source(tmp_path):
    sources = [CSRC / "cuda/launch.cu", EMULATOR / "register.cpp"]
    rerun_op_tests(build(sources, [EMULATOR, CSRC, TOOLKIT / "include"], tmp_path))


def test_cpu_kernels(tmp_path):
    sources = [path for path in (CSRC / "cpu").glob("*.cpp") if path.stem != "module"]
    rerun_op_tests(build(sources, [CSRC], tmp_path), "tests/test_damaged_files.py")
