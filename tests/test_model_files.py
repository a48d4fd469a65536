"""`save` and `load`."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import slimtorch
import torch
from prunable import assert_same, assert_widths_are_current, block, chain, conv, net, perturbed
from torch import nn

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TESTS = Path(__file__).parent


def original():
    """It has a list of widths, a shared layer, and a buffer that its state_dict leaves out."""

    def forward(m, x):
        x = m.again(m.once(m.stem(x))) * m.scale[:, None, None]
        return m.head(x.split(m.sizes, 1)[1])

    shared = block(8, 8, groups=8)
    model = net(forward, stem=block(3, 8), once=shared, again=shared, head=conv(6, 2), sizes=(2, 6))
    model.register_buffer("scale", torch.rand(8), persistent=False)
    return model


def pruned(model):
    pruner = slimtorch.FilterPruner(perturbed(model), (X.to(next(model.parameters())),), rate=0.5)
    pruner.step()
    return pruner.finalize()


@pytest.fixture
def path(tmp_path):
    slimtorch.save(pruned(chain(8, 8)), tmp_path / "slim.safetensors")
    return tmp_path / "slim.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_round_trip(dtype, device, tmp_path):
    slim = pruned(original().to(device, dtype, memory_format=torch.channels_last))
    slimtorch.save(slim, str(tmp_path / "a"))
    given = original().to(device)
    loaded = slimtorch.load(given, str(tmp_path / "a"))
    assert_same(slim, loaded, X.to(device, dtype))
    assert_widths_are_current(loaded)
    assert (loaded.sizes, given.sizes, given.stem[0].out_channels) == ((1, 3), (2, 6), 8)
    assert loaded.once is loaded.again
    assert loaded.stem[0].weight.stride() == slim.stem[0].weight.stride()
    assert os.listdir(tmp_path) == ["a"]


def test_an_original_on_the_meta_device_and_a_second_round(path):
    with torch.device("meta"):
        empty = chain(8, 8)
    smaller = pruned(slimtorch.load(empty, path))
    slimtorch.save(smaller, path)
    assert smaller[0][0].out_channels == 2
    assert_same(smaller, slimtorch.load(empty, path), X)


def test_a_whole_model_loads_into_a_pruned_one(path):
    slimtorch.save(whole := original(), path)
    loaded = slimtorch.load(pruned(original()), path)
    assert (loaded.sizes, loaded.once[0].groups) == ((2, 6), 8)
    assert_same(whole, loaded, X)


def test_caches_need_not_match(path):
    saved, given = chain(8), chain(8)
    for model, first, second in (saved, torch.ones(2), None), (given, None, torch.ones(3)):
        model.register_buffer("first", first, persistent=False)
        model.register_buffer("second", second, persistent=False)
    slimtorch.save(saved, path)
    assert_same(saved, slimtorch.load(given, path), X)


def test_a_model_trained_with_sync_batchnorm(path):
    slim = pruned(nn.SyncBatchNorm.convert_sync_batchnorm(chain(8, 8)))
    slimtorch.save(torch.compile(slim), path)
    assert_same(slim, slimtorch.load(chain(8, 8), path), X)


NEW_PROCESS = """
import pickle, sys, slimtorch, torch
from prunable import chain
pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
torch.save(slimtorch.load(chain(8, 8), sys.argv[1]).eval()(torch.ones(1, 3, 8, 8)), sys.argv[1])
"""


def test_a_channels_last_model_in_a_new_process(path):
    slim = pruned(chain(8, 8).to(memory_format=torch.channels_last))
    slimtorch.save(slim, path)
    subprocess.run([sys.executable, "-c", NEW_PROCESS, path], check=True, cwd=TESTS)
    with path.open("rb") as stream:
        torch.testing.assert_close(torch.load(stream), slim.eval()(torch.ones(1, 3, 8, 8)))


def test_a_file_of_version_1_loads():
    loaded = slimtorch.load(original(), TESTS / "data/model-1.safetensors")
    assert loaded.sizes == (1, 3)
    assert loaded.eval()(torch.ones(1, 3, 1, 1)).flatten().tolist() == pytest.approx(
        [-0.175721, 1.490032], 1e-4
    )


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["slimtorch"])
    tensors = safetensors.torch.load(path.read_bytes())
    del header["checksum"]
    change(header)
    safetensors.torch.save_file(tensors, path, {"slimtorch": json.dumps(header)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:100]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_text("<html>404 Not Found</html>"), "not a safetensors file"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda p: torch.save(chain(8).state_dict(), p), "torch.save archive"),
        (lambda p: safetensors.torch.save_model(chain(8), str(p)), "save did not write it"),
        (lambda p: rewrite(p, lambda h: h.update(version=3)), "version 3.*Upgrade"),
        (lambda p: rewrite(p, lambda h: h.pop("modules")), "metadata is damaged"),
        (lambda p: rewrite(p, lambda h: h["orders"].update({"0.0.weight": [9]})), "damaged"),
    ],
)
def test_a_bad_file_gets_its_cause(path, damage, message):
    damage(path)
    with pytest.raises(ValueError, match=f"cannot load .*slim.safetensors: .*{message}"):
        slimtorch.load(chain(8, 8), path)


def changed(path, value):
    model = chain(8, 8)
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (chain(8, 16), r"shape of 1.0.weight is \[8, 8, 3, 3\] in the file and \[16, 8, 3, 3\]"),
        (chain(8, 8, classes=9), r"shape of 4.weight is \[4, 8\] in the file and \[9, 8\]"),
        (chain(8, 8, activation=nn.SiLU), "0.2 is a ReLU in the file and a SiLU in the model"),
        (chain(8, 8).append(nn.ReLU()), "only the model has 5"),
        (chain(8, 8)[:-1], "only the file has 4"),
        (changed("0.0.stride", (2, 2)), r"0.0.stride is \[1, 1\] in the file and \[2, 2\]"),
        (changed("4.bias", None), "4.bias is present in the file and absent in the model"),
    ],
)
def test_another_model_gets_the_difference(path, model, message):
    with pytest.raises(ValueError, match=f"saved from another model: .*{message}"):
        slimtorch.load(model, path)


def test_a_file_sets_only_integers(path):
    widths = {"forward": 1, "training": 0, "__class__": 1, "in_channels": "text"}
    rewrite(path, lambda header: header["modules"]["0.0"]["widths"].update(widths))
    layer = slimtorch.load(chain(8, 8), path)[0][0]
    assert (callable(layer.forward), layer.training, layer.in_channels) == (True, True, 3)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        slimtorch.save(chain(4), path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_a_write_that_is_cut_short_raises_the_error_of_the_system(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            slimtorch.save(chain(32), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_tensors_in_one_storage(path):
    model, whole = nn.BatchNorm1d(4), torch.randn(6)
    model.weight.data, model.bias.data = whole[:4], whole[2:]
    model.running_var = model.running_mean.fill_(2).view(4)
    slimtorch.save(model, path)
    assert_same(model, slimtorch.load(nn.BatchNorm1d(4), path), X[0, 0, :, :4])


def test_the_file_reaches_the_disk_and_then_its_name(path, monkeypatch):
    old, synced = path.stat().st_ino, []
    monkeypatch.setattr(os, "fsync", lambda f: synced.append((os.fstat(f), path.stat().st_ino)))
    slimtorch.save(chain(4), path)
    (file, name_then), (folder, name_after) = synced
    assert (file.st_ino, file.st_size, name_then) == (path.stat().st_ino, path.stat().st_size, old)
    assert (folder.st_ino, name_after) == (path.parent.stat().st_ino, file.st_ino)


def test_saving_keeps_links_and_permissions(path):
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode
    (link := path.with_name("latest")).symlink_to(path)
    path.chmod(0o640)
    slimtorch.save(chain(4), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert slimtorch.load(chain(4), path)[0][0].out_channels == 4


def test_bad_arguments(path):
    for call, error, message in [
        (lambda: slimtorch.save(path, chain(4)), TypeError, "model must be an nn.Module"),
        (lambda: slimtorch.save(chain(4), 3), TypeError, "path must be a str or a Path, got int"),
        (lambda: slimtorch.save(chain(4), path.parent), IsADirectoryError, "got the folder"),
        (lambda: slimtorch.save(chain(4), path / "a/b"), FileNotFoundError, "folder that exists"),
        (lambda: slimtorch.save(chain(4).to("meta"), path), ValueError, "none in 0.0.weight"),
        (lambda: slimtorch.load(nn.LazyLinear(2), path), ValueError, "got a lazy weight"),
        (lambda: slimtorch.load(chain(4), path.with_name("no")), FileNotFoundError, "no"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
def test_the_slim_model_exports_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    slim = pruned(original()).eval()
    torch.onnx.export(slim, (X,), tmp_path / "slim.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "slim.onnx")
    [out] = session.run(None, {session.get_inputs()[0].name: X.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), slim(X))


def with_binary_layers():
    blocks = [slimtorch.nn.BinarySeparableConv2d(32, 32, 3, shortcut=False) for _ in range(2)]
    return nn.Sequential(block(3, 16), block(16, 32), *blocks, conv(32, 8), conv(8, 2))


def test_a_frozen_model_loads_into_its_original_frozen_or_not(path):
    frozen = slimtorch.freeze(pruned(with_binary_layers()))
    assert [frozen[0][0].out_channels, frozen[1][0].out_channels] == [8, 32]
    slimtorch.save(frozen, path)
    with torch.device("meta"):
        empty = slimtorch.freeze(with_binary_layers())
    assert_same(frozen, slimtorch.load(empty, path), X)
    assert_same(frozen, slimtorch.load(with_binary_layers(), path), X)


def frozen_original():
    return nn.Sequential(
        slimtorch.nn.SeparableConv2d(3, 8, 3),
        slimtorch.nn.BinarySeparableConv2d(8, 8, 3, padding=1),
        slimtorch.nn.BinarySeparableConv2d(8, 8, 3, shortcut=False),
        nn.MaxPool2d(2),
        slimtorch.nn.BinaryConv2d(8, 2, 2),
    )


def test_a_frozen_file_of_version_1_loads():
    model = frozen_original()
    for given in (model, slimtorch.freeze(model)):
        loaded = slimtorch.load(given, TESTS / "data/frozen-1.safetensors")
        out = loaded(torch.arange(192.0).view(1, 3, 8, 8).sin())
        assert out.flatten().tolist() == pytest.approx([2.118675, 0.125676], abs=1e-5)
