"""`check`: tries a setting on the user's own model and batch."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slimtorch.activations import measure
from slimtorch.activations.context import compress_activations
from slimtorch.activations.planner import FIRST_PROBES
from slimtorch.activations.report import Report
from slimtorch.activations.wrapper import suspended
from slimtorch.checks import check_module
from slimtorch.layer_selectors import Selector
from slimtorch.tables import megabytes, table, times

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Step:
    held_bytes: int  # after the forward pass
    peak_bytes: int  # over both passes, scratch buffers and gradients included
    seconds: float


@dataclass(frozen=True, repr=False)
class CheckResult:
    exact: Step
    compressed: Step
    gradient_error: measure.GradientError
    layer_errors: dict[str, float]  # of each layer's own parameters together
    report: Report

    @property
    def saving(self) -> float:
        return self.exact.held_bytes / max(self.compressed.held_bytes, 1)

    def __repr__(self) -> str:
        layers, lines = self.report.by_layer(), []
        for name in {**layers, **self.layer_errors}:
            *sizes, forms = layers.get(name, Report(())).cells()
            error = f"{self.layer_errors[name]:.3f}" if name in self.layer_errors else ""
            lines.append([name, *sizes, error, forms])
        header = ["layer", "before MB", "after MB", "saving", "gradient error", "stored as"]
        return f"{table(header, lines)}\n\n{self.summary()}"

    def summary(self) -> str:
        a, b = self.exact, self.compressed
        rows = [
            [name, megabytes(before), megabytes(after), times(before, after)]
            for name, before, after in (
                ("held after forward, MB", a.held_bytes, b.held_bytes),
                ("peak of the step, MB", a.peak_bytes, b.peak_bytes),
            )
        ]
        milliseconds = (f"{step.seconds * 1e3:.1f}" for step in (a, b))
        rows.append(["step time, ms", *milliseconds, f"{b.seconds / a.seconds - 1:+.0%}"])
        median, overall = self.gradient_error
        return (
            f"{table(['', 'exact', 'compressed', 'change'], rows)}\n"
            f"gradient error: {median:.3f} (median over parameter tensors), "
            f"{overall:.3f} (all together)"
        )


@contextlib.contextmanager
def _undone(model: nn.Module, values: dict[Tensor, Tensor]) -> Iterator[None]:
    """Puts back the random state, and each buffer and parameter that a forward pass may change."""
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    gpus = {tensor.device.index for tensor in values if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus), torch.enable_grad(), suspended(model):
            yield
    finally:
        for module, own in buffers:
            module._buffers.update(own)
        for tensor, value in values.items():
            tensor.data.copy_(value)


def check(
    model: nn.Module,
    loss_fn: Callable[[nn.Module], Tensor],
    *,
    threshold: float | None = None,
    ratio: float | None = None,
    exclude: Selector | Iterable[Selector] = (),
) -> CheckResult:
    """Runs a few training steps with and without compression, and compares them.

        print(slimtorch.check(model, lambda model: criterion(model(x), y)))

    `loss_fn` runs the forward pass and returns the loss. The other arguments are those of
    `compress_activations`. Parameters, gradients, buffers and the random state stay as they were.
    """
    check_module("model", model)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the model, got {type(loss_fn).__name__}")
    state = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, state)):
        raise ValueError("model has lazy parameters: run it once before check")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        raise ValueError("model has no parameter that requires grad")
    contexts = (
        compress_activations(enabled=False),
        compress_activations(threshold, ratio=ratio, exclude=exclude),
    )
    values = {tensor: tensor.detach().to("cpu", copy=True) for tensor in state}
    device = next(iter(trained.values())).device

    def forward(context: compress_activations) -> Tensor:
        with context:
            loss = loss_fn(model)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            got = (
                f"shape {tuple(loss.shape)}, requires_grad={loss.requires_grad}"
                if isinstance(loss, Tensor)
                else type(loss).__name__
            )
            raise ValueError(f"loss_fn must return one number that requires grad, got {got}")
        return loss

    def backward(loss: Tensor) -> dict[str, Tensor]:
        grads = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        return {name: g for name, g in zip(trained, grads, strict=True) if g is not None}

    def first_steps(context: compress_activations) -> tuple[dict[str, Tensor], measure.Memory]:
        with _undone(model, values):
            grads = {name: g.cpu() for name, g in backward(forward(context)).items()}
        with _undone(model, values):
            return grads, measure.step_memory(lambda: forward(context), backward, device)

    def timed(context: compress_activations) -> float:
        with _undone(model, values):
            return measure.seconds(lambda: backward(forward(context)), device)

    for _ in range(0 if ratio is None else FIRST_PROBES):
        timed(contexts[1])
    (exact, plain), (approximate, slim) = map(first_steps, contexts)
    rounds = [[timed(context) for context in contexts] for _ in range(_TIMED_STEPS)]
    plain_time, slim_time = map(statistics.median, zip(*rounds, strict=True))
    by_layer: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for name in exact:
        layer = name.rpartition(".")[0] or type(model).__name__
        by_layer.setdefault(layer, []).append((approximate[name], exact[name]))
    return CheckResult(
        Step(*plain, plain_time),
        Step(*slim, slim_time),
        measure.gradient_error(approximate, exact),
        {layer: measure.relative_error(pairs) for layer, pairs in by_layer.items()},
        contexts[1].report(),
    )
