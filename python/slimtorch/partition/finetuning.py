"""`fine_tune`: the recipe that trains a converted model."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm.auto import tqdm

from slimtorch.checks import check_choice, check_function, check_integer, check_module, check_number
from slimtorch.graph.copying import clone, stored_tensors
from slimtorch.graph.scope import unwrapped
from slimtorch.nn import BinaryConv2d
from slimtorch.partition.weights import LATENT_SIZE

TEMPERATURE = 4.0
WARM_UP = 0.1  # of the steps
Loss = Callable[[Any, Any], Tensor]


def _size(layer: nn.Module) -> float:
    """Of its weights against the usual ones, as a power of two, so that groups are few."""
    weight = layer._parameters.get("weight")
    if weight is None or isinstance(layer, BinaryConv2d):
        return 1.0
    size = float(weight.detach().float().square().mean().sqrt())
    size /= LATENT_SIZE if weight.ndim > 1 else 1
    return 2.0 ** round(math.log2(size)) if 1 / 32 < size < math.inf else 1 / 32


def parameter_groups(
    model: nn.Module, lr: float = 0.01, weight_decay: float = 0.05
) -> list[dict[str, Any]]:
    """For AdamW. Only float filters decay, all by `lr * weight_decay` a step.

    `lr` is the rate of binary weights, of filters of size 0.1 and of norms of scale 1. Other layers
    have rates in proportion to their weights, which differ widely between trained models.
    """
    check_module("model", model)
    if not 0 < check_number("lr", lr) < math.inf:
        raise ValueError(f"lr must be above 0, got {lr!r}")
    if not 0 <= check_number("weight_decay", weight_decay) < math.inf:
        raise ValueError(f"weight_decay must be 0 or more, got {weight_decay!r}")
    layers = {p: m for m in model.modules() for p in m.parameters(recurse=False) if p.requires_grad}
    if not layers:
        raise ValueError("model must have parameters that train, got none: is it frozen?")
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for parameter, layer in layers.items():
        decays = parameter.ndim > 1 and not isinstance(layer, BinaryConv2d)
        groups.setdefault((_size(layer), decays), []).append(parameter)
    return [
        {"params": members, "lr": lr * size, "weight_decay": decays * weight_decay / size}
        for (size, decays), members in groups.items()
    ]


@torch.no_grad()
def clip_weights(model: nn.Module) -> None:
    """Call it after each optimizer step: outside [-1, 1] a binary weight gets no gradient."""
    check_module("model", model)
    for layer in model.modules():
        if isinstance(layer, BinaryConv2d):
            layer.weight.clamp_(-1, 1)


def heads(output: object) -> list[Tensor]:
    return [
        t.float() for t in tree_leaves(output) if isinstance(t, Tensor) and t.is_floating_point()
    ]


def _cross_entropy(output: object, target: Tensor) -> Tensor:
    return torch.stack([F.cross_entropy(head, target) for head in heads(output)]).mean()


def _soft_cross_entropy(logits: Tensor, taught: Tensor) -> Tensor:
    mine, theirs = ((head / TEMPERATURE).log_softmax(1) for head in (logits, taught))
    divergence = F.kl_div(mine, theirs, reduction="none", log_target=True)
    return divergence.sum(1).mean() * TEMPERATURE**2


def _distillation(output: object, taught: object, distance: Loss) -> Tensor:
    """Heads are paired by key or else in order. Those that run only in training have no pair."""
    if isinstance(output, dict) and isinstance(taught, dict):
        output = [output[key] for key in taught]
    pairs = zip(heads(output), heads(taught), strict=False)
    return torch.stack([distance(*pair) for pair in pairs]).mean()


def batches(loader: Iterable[Any], model: nn.Module) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The model's arguments and the target, on its device. A batch of one part has no target."""
    device = next(model.parameters()).device
    for batch in loader:
        if not isinstance(batch, Tensor | tuple | list):
            raise TypeError(f"loader must give x or (x, y), got {type(batch).__name__}")
        parts = [batch] if isinstance(batch, Tensor) else list(batch)
        *inputs, last = tree_map_only(Tensor, lambda t: t.to(device, non_blocking=True), parts)
        yield (tuple(inputs), last) if inputs else ((last,), None)


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """An error leaves the model as it was. An interrupt leaves it as far as it got."""
    modes = {module: module.training for module in model.modules()}
    before = {name: t.detach().to("cpu", copy=True) for name, t in stored_tensors(model).items()}
    model.train()
    try:
        with torch.enable_grad():
            yield
    except Exception:
        for name, tensor in stored_tensors(model).items():
            tensor.detach().copy_(before[name])
        raise
    finally:
        model.zero_grad()
        for module, mode in modes.items():
            module.training = mode


def fine_tune(
    model: nn.Module,
    original: nn.Module | None,
    loader: Iterable[Any],
    epochs: int,
    *,
    lr: float = 0.01,
    weight_decay: float = 0.05,
    distillation: float = 0.5,
    loss: Loss | None = None,
    autocast: torch.dtype | None = None,
    context: AbstractContextManager[object] | None = None,
    progress: bool = True,
) -> list[float]:
    """Trains `model` in place, with AdamW on one cycle up to `lr`. Returns each epoch's mean loss.

    original: The teacher, which is left as it is. None for no distillation.
    loader: Gives (x, y), or x alone to learn from the teacher only. It must have a length.
    lr, weight_decay: As in `parameter_groups`.
    distillation: The teacher's share of the loss.
    loss: A function of (output, y). The default is each head's cross-entropy, with soft labels from
        the teacher. With another loss, the teacher's outputs are matched by mean square error.
    autocast: The dtype of the forward passes.
    context: Is entered around each forward pass, such as `compress_activations()`.
    """
    groups = parameter_groups(model, lr, weight_decay)
    teacher = None if original is None else clone(unwrapped("original", original)).eval()
    if original is not None and unwrapped("model", model) is unwrapped("original", original):
        raise ValueError("original must be the model before conversion, got model itself")
    if not isinstance(loader, Sized):
        raise TypeError(f"loader must have a length, got {type(loader).__name__}")
    steps = check_integer("epochs", epochs, 1) * check_integer("len(loader)", len(loader), 1)
    if not 0 <= check_number("distillation", distillation) <= 1:
        raise ValueError(f"distillation must be from 0 to 1, got {distillation!r}")
    check_choice("autocast", autocast, (None, torch.bfloat16, torch.float16))
    check_function("loss", loss)
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(groups, lr, fused=True)
    rise = max(WARM_UP * steps, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / rise, (steps - step) / max(steps - rise, 1), 1)
    )
    scaler = torch.GradScaler(device.type, enabled=autocast == torch.float16)

    def loss_of(inputs: tuple[Any, ...], target: Any) -> Tensor:
        share = 1.0 if target is None else distillation * (teacher is not None)
        if share and teacher is None:
            raise ValueError("loader must give targets when original is None, got inputs alone")
        with torch.no_grad():
            taught = teacher(*inputs) if share and teacher is not None else None
        with context or contextlib.nullcontext():
            output = model(*inputs)
        terms = [(1 - share) * (loss or _cross_entropy)(output, target)] if share < 1 else []
        if share:
            distance = _soft_cross_entropy if loss is None else F.mse_loss
            terms.append(share * _distillation(output, taught, distance))
        return torch.stack(terms).sum()

    history = []
    with _training(model), tqdm(total=steps, desc="fine_tune", disable=not progress) as bar:
        for _ in range(epochs):
            losses = []
            for inputs, target in batches(loader, model):
                with torch.autocast(device.type, autocast, autocast is not None, False):
                    value = loss_of(inputs, target)
                optimizer.zero_grad()
                scaler.scale(value).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                clip_weights(model)
                losses.append(value.detach())
                bar.update()
            history.append(float(torch.stack(losses).mean()))
            bar.set_postfix(loss=history[-1])
    return history
