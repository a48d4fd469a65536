"""Whole models: RegNetX, which nothing was tuned to, and at the small size four convolutions."""

import copy
import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import slimtorch
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import torchvision
from slimtorch.activations.planner import FIRST_PROBES
from torch import Tensor, nn

from benchmarks import torch_pruning_peer
from benchmarks.harness import Run
from benchmarks.suite.contest import Contest, Setting, case

_IMAGES = {"small": (4, 3, 16, 16), "usual": (8, 3, 160, 160), "large": (80, 3, 160, 160)}
_FOLDER = tempfile.TemporaryDirectory()
_TORCH_CHECKPOINT = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def _model(setting: Setting, grows: bool = False) -> Any:
    """A Sequential of blocks. If it `grows`, the large one has ten times the weights."""
    blocks: list[nn.Module]
    if setting.size == "small":
        pairs = itertools.pairwise((3, 24, 24, 40, 40))
        blocks = [torchvision.ops.Conv2dNormActivation(*pair) for pair in pairs]
        head = nn.Linear(40, 10)
    else:
        is_large = grows and setting.size == "large"
        net = torchvision.models.get_model("regnet_x_16gf" if is_large else "regnet_x_400mf")
        blocks, head = [net.stem, *itertools.chain(*net.trunk_output)], net.fc
    return setting.placed(
        nn.Sequential(*blocks, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head))
    )


def _loss(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return F.cross_entropy(model(x), x.new_zeros(len(x), dtype=torch.long))


def _step(
    setting: Setting, model: Any, x: Tensor, checkpoint: Any = None, context: Any = None
) -> Run:
    def in_blocks(x: Tensor) -> Tensor:
        return functools.reduce(lambda x, block: checkpoint(block, x), model, x)

    forward = setting.compiled(model if checkpoint is None else in_blocks)

    def step() -> None:
        with context or torch.enable_grad():
            loss = _loss(forward, x)
        loss.backward()

    return step


def _training(name: str, make: Callable[[Setting, Any, Tensor], Run], *axes: str) -> None:
    """The peer is torch's checkpoint of each block, and the limit is the plain step."""

    @case(name, *axes)
    def _(setting: Setting) -> Contest:
        model, x = _model(setting), setting.input(_IMAGES)
        ours, peer = make(setting, model, x), _step(setting, model, x, _TORCH_CHECKPOINT)
        for _ in range(FIRST_PROBES):
            ours()
        return Contest(ours, {"checkpoint": peer}, x.numel(), _step(setting, model, x))


def _compressed(**options: Any) -> Callable[[Setting, Any, Tensor], Run]:
    return lambda s, model, x: _step(s, model, x, None, slimtorch.compress_activations(**options))


_EAGER = ("size", "dtype", "layout")
_training("compress_activations", _compressed(), *_EAGER)
_training("compress_activations, ratio", _compressed(ratio=6))
_training("wrap", lambda s, model, x: _step(s, slimtorch.wrap(copy.deepcopy(model)), x), "size")
_training("checkpoint", functools.partial(_step, checkpoint=slimtorch.checkpoint), *_EAGER)


@case("frozen model")
def _(setting: Setting) -> Contest:
    model, x = _model(setting).eval(), setting.input(_IMAGES)
    frozen = slimtorch.freeze(slimtorch.convert(model, (x[:1],)))
    ours, peer = (
        torch.no_grad()(functools.partial(setting.compiled(own), x)) for own in (frozen, model)
    )
    return Contest(ours, {"original": peer}, x.numel())


@case("fine_tune", "size")
def _(setting: Setting) -> Contest:
    """The limit is a forward pass of the teacher, and a step of torch's AdamW."""
    model, x = _model(setting).eval(), setting.input(_IMAGES)
    light, batch = slimtorch.convert(model, (x[:1],)), (x, x.new_zeros(len(x), dtype=torch.long))
    optimizer = torch.optim.AdamW(slimtorch.parameter_groups(light))

    def own_loop() -> None:
        for _ in range(2):
            torch.no_grad()(model)(x)
            optimizer.zero_grad()
            _loss(light.train(), x).backward()
            optimizer.step()
            slimtorch.clip_weights(light)

    ours = functools.partial(slimtorch.fine_tune, light, model, [batch] * 2, 1, progress=False)
    return Contest(ours, {}, x.numel(), own_loop)


@case("check", "size")
def _(setting: Setting) -> Contest:
    """The limit is the ten steps that it runs, all plain."""
    model, x = _model(setting), setting.input(_IMAGES)
    step = _step(setting, model, x)
    ours = functools.partial(slimtorch.check, model, lambda model: _loss(model, x))
    return Contest(ours, {}, x.numel(), lambda: [step() for _ in range(10)])


@case("tune_threshold", "size")
def _(setting: Setting) -> Contest:
    x = setting.input()

    def error(threshold: float) -> Tensor:
        return F.mse_loss(slimtorch.unpack(slimtorch.pack(x, threshold, seed=0)), x)

    options: Any = {"target": 0.01, "initial": 1.0, "higher_is_better": False, "progress": False}
    ours = functools.partial(slimtorch.tune_threshold, error, **options)
    tried = [trial.threshold for trial in ours().trials]
    return Contest(ours, {}, x.numel(), lambda: [error(threshold) for threshold in tried])


Once = tuple[Run, dict[str, Run], Run | None]


def _once(name: str) -> Callable[[Callable[[Any, Tensor], Once]], None]:
    """For work on a model's weights, which returns ours, the peers and the floor."""

    def register(make: Callable[[Any, Tensor], Once]) -> None:
        @case(name, "size")
        def _(setting: Setting) -> Contest:
            model = _model(setting, grows=True).eval()
            ours, peers, floor = make(model, setting.input(_IMAGES)[:1])
            weights = list(model.parameters())
            count, nbytes = sum(w.numel() for w in weights), sum(w.nbytes for w in weights)
            return Contest(ours, peers, count, floor, moved=2 * nbytes)

    return register


def _export(model: nn.Module, x: Tensor) -> Run:
    return lambda: torch.export.export(model, (x,))


@_once("FilterPruner, from start to finalize")
def _(model: Any, x: Tensor) -> Once:
    def ours() -> nn.Module:
        pruner = slimtorch.FilterPruner(copy.deepcopy(model), (x,), rate=0.3)
        pruner.step()
        return pruner.finalize()

    def peer() -> None:
        torch_pruning_peer.pruner(copy.deepcopy(model), x, pruning_ratio=0.3).step()

    return ours, {"Torch-Pruning": peer}, _export(model, x)


@_once("FilterPruner.step")
def _(model: Any, x: Tensor) -> Once:
    pruner = slimtorch.FilterPruner(copy.deepcopy(model), (x,), rate=0.3, patience=None)
    return pruner.step, {"Torch-Pruning's scores": torch_pruning_peer.scorer(model, x)}, None


@_once("convert")
def _(model: Any, x: Tensor) -> Once:
    return lambda: slimtorch.convert(model, (x,)), {}, _export(model, x)


@_once("plan")
def _(model: Any, x: Tensor) -> Once:
    return lambda: slimtorch.plan(model, (x,)), {}, _export(model, x)


@_once("select_split, of two")
def _(model: Any, x: Tensor) -> Once:
    options: Any = {"score": lambda light: 0.0, "splits": 2, "progress": False}
    return lambda: slimtorch.select_split(model, (x,), **options), {}, _export(model, x)


@_once("freeze")
def _(model: Any, x: Tensor) -> Once:
    light = slimtorch.convert(model, (x,))
    return lambda: slimtorch.freeze(light), {}, lambda: copy.deepcopy(light)


@_once("save")
def _(model: Any, x: Tensor) -> Once:
    """Each waits for the disk."""
    file = Path(_FOLDER.name, "model")

    def synced(save: Callable[[Any, Path], None]) -> None:
        save({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, file)
        with file.open() as written:
            os.fsync(written)

    savers: dict[str, Any] = {"torch": torch.save, "safetensors": safetensors.torch.save_file}
    peers: dict[str, Run] = {name: functools.partial(synced, save) for name, save in savers.items()}
    return lambda: slimtorch.save(model, file), peers, None


@_once("load")
def _(model: Any, x: Tensor) -> Once:
    """Each gives a new model."""
    ours, torchs = Path(_FOLDER.name, "model"), Path(_FOLDER.name, "model.pt")
    slimtorch.save(model, ours)
    torch.save(model.state_dict(), torchs)
    peers: dict[str, Run] = {
        "torch": lambda: copy.deepcopy(model).load_state_dict(torch.load(torchs)),
        "safetensors": lambda: copy.deepcopy(model).load_state_dict(
            safetensors.torch.load_file(ours)
        ),
    }
    return lambda: slimtorch.load(model, ours), peers, None
