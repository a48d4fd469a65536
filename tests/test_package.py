"""The package as users get it, and the commands and code in its docs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import slimtorch
import timm
import torch
from PIL import Image
from toolkit import ROOT

from benchmarks import images

MAIN_JOB = """
import slimtorch, torch
layer = torch.nn.Conv2d(8, 8, 3)
with slimtorch.compress_activations() as saved:
    loss = layer(torch.randn(8, 8, 32, 32, requires_grad=True).relu()).sum()
loss.backward()
print(slimtorch.__file__, saved.report().ratio)
"""


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


@pytest.mark.slow
def test_a_wheel_from_the_source_archive_runs_outside_the_checkout(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=junk)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    python(
        "-m",
        "build",
        "--no-isolation",
        cwd=source,
        env=os.environ | {"PATH": path, "TORCH_CUDA_ARCH_LIST": "8.0"},
    )
    [wheel] = (source / "dist").glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    file, ratio = python("-c", MAIN_JOB, cwd=tmp_path / "site").split()
    assert file.startswith(str(tmp_path / "site"))
    assert float(ratio) > 10


def test_info():
    output = python("-m", "slimtorch", "info")
    assert slimtorch.__version__ in output
    assert torch.__version__ in output
    assert re.search(r"CPU kernels +(avx512|avx2|portable)", output)


def test_the_demo():
    output = python("-m", "examples.demo", "--steps", "2", cwd=ROOT)
    assert float(re.search(r"held after forward.* ([\d.]+)x", output)[1]) > 8
    assert 0 < float(re.search(r"gradient error: ([\d.]+)", output)[1]) < 0.5


@pytest.mark.slow
def test_the_pruning_example(tmp_path):
    options = "--epochs", "2", "--size", "32", "--out", tmp_path
    output = python("-m", "examples.prune", *options, cwd=ROOT)
    assert 45 < float(re.search(r"multiply-accumulates.* ([\d.]+)% left", output)[1]) <= 50
    assert Image.open(tmp_path / "channels.png").width == 800
    original = timm.create_model("resnet18", num_classes=8)
    assert (
        slimtorch.load(original, tmp_path / "model.safetensors").layer1[0].conv1.out_channels < 64
    )


@pytest.mark.slow
def test_the_example_of_all_three_methods(tmp_path):
    options = "--epochs", "1", "--size", "32", "--out", tmp_path
    output = python("-m", "examples.convert", *options, cwd=ROOT)
    assert float(re.search(r"activations: ([\d.]+)x less", output)[1]) > 2
    file, original = tmp_path / "model.safetensors", timm.create_model("resnet18", num_classes=8)
    assert file.stat().st_size < 44.8e6 / 20
    assert slimtorch.load(original, file)(torch.zeros(1, 3, 32, 32)).shape == (1, 8)


def test_images_as_users_save_them(tmp_path):
    (tmp_path / "._a.jpg").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("not an image")
    for name, mode, colour in [
        ("a.JPG", "L", 128),
        ("b.png", "RGBA", (128, 128, 128, 255)),
        ("c.png", "I;16", 128 << 8),
    ]:
        Image.new(mode, (20, 10), colour).save(tmp_path / name)
    paths, classes = images.find_images(tmp_path)
    assert classes == [0, 1, 2]
    assert all((images.read_image(path, 8) == 128).all() for path in paths)
    with pytest.raises(SystemExit, match=r"cannot read the image .*notes.txt"):
        images.read_image(tmp_path / "notes.txt", 8)


PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in p.read_text()]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert capsys.readouterr().out


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    assert listed == {*slimtorch.__all__, *slimtorch.nn.__all__, "slimtorch"} - {"nn"}
