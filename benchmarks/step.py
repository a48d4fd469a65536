"""A training step with slimtorch, beside plain training and its peers.

A method is one or more of these, joined by "+": slimtorch, threshold=T, ratio=R, checkpoint,
slimtorch.checkpoint, save_on_cpu, compile, and with that, budget=B for activation_memory_budget.

Memory is read from outside: from the allocator on a GPU, and on the CPU as the resident size of a
new process whose malloc returns freed blocks at once. Gradient errors are over several dithers.
"""

import argparse
import contextlib
import ctypes
import functools
import multiprocessing
import os
import re
import statistics
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import slimtorch
import torch
import torch._functorch.config
import torch.utils.checkpoint
from slimtorch.activations import measure
from slimtorch.activations.planner import FIRST_PROBES
from torch import Tensor

from benchmarks import harness, models, workloads

CHECKPOINTS: dict[str, Callable[..., Any]] = {
    "checkpoint": torch.utils.checkpoint.checkpoint,
    "slimtorch.checkpoint": slimtorch.checkpoint,
}
PARTS = {
    *CHECKPOINTS,
    "plain",
    "slimtorch",
    "threshold",
    "ratio",
    "save_on_cpu",
    "compile",
    "budget",
}
DITHERS = 5


class Method:
    def __init__(self, name: str, workload: workloads.Workload, args: argparse.Namespace) -> None:
        self._parts = dict(part.partition("=")[::2] for part in name.split("+"))
        if not self._parts.keys() <= PARTS:
            raise SystemExit(f"--methods takes parts from {sorted(PARTS)}, got {name!r}")
        self._model, self._loss = workload
        self._device, self._bf16 = args.device, args.bf16
        settings: Any = {k: float(v) for k, v in self._parts.items() if k in ("threshold", "ratio")}
        self._context: Any = contextlib.nullcontext()
        if settings or "slimtorch" in self._parts:
            self._context = slimtorch.compress_activations(**settings)
        elif "save_on_cpu" in self._parts:
            self._context = torch.autograd.graph.save_on_cpu(self._device.type == "cuda")
        self.is_lossy = bool(settings) or "slimtorch" in name
        if "compile" in self._parts:  # Dynamo keeps its graphs with the code, so each has a copy
            loss = self._loss
            own = types.FunctionType(
                loss.__code__.replace(), loss.__globals__, closure=loss.__closure__
            )
            self._loss = torch.compile(own)
        for _ in range(FIRST_PROBES if "ratio" in settings else 1):
            self.step()

    @contextlib.contextmanager
    def _checkpointing(self) -> Iterator[None]:
        chosen = next((CHECKPOINTS[part] for part in self._parts if part in CHECKPOINTS), None)
        if hasattr(self._model, "set_grad_checkpointing"):
            self._model.set_grad_checkpointing(chosen is not None)
        else:
            function = chosen and functools.partial(chosen, use_reentrant=False)
            self._model._set_gradient_checkpointing(chosen is not None, function)
        with mock.patch("torch.utils.checkpoint.checkpoint", chosen or CHECKPOINTS["checkpoint"]):
            yield

    def forward(self) -> Tensor:
        budget = float(self._parts.get("budget", 1))
        with (
            self._checkpointing(),
            torch._functorch.config.patch(activation_memory_budget=budget),
            torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16),
            self._context,
        ):
            return self._loss()

    def step(self) -> None:
        """Gradients are added to those of earlier steps, so that they do not count in the peak."""
        self.forward().backward()

    def gradients(self) -> dict[str, Tensor]:
        """Always under the same dropout."""
        self._model.zero_grad()
        with torch.random.fork_rng(devices=[self._device] if self._device.type == "cuda" else []):
            torch.set_rng_state(torch.Generator().manual_seed(0).get_state())
            self.step()
        named = self._model.named_parameters()
        return {name: p.grad.clone() for name, p in named if p.grad is not None}


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _resident_memory(args: argparse.Namespace, name: str) -> measure.Memory:
    method, trim = Method(name, workloads.from_arguments(args), args), ctypes.CDLL(None).malloc_trim
    trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = _process_bytes("VmRSS")
    loss = method.forward()
    trim(0)
    held = _process_bytes("VmRSS")
    loss.backward()
    return measure.Memory(held - start, _process_bytes("VmHWM") - start)


def memory(args: argparse.Namespace, name: str, method: Method) -> measure.Memory:
    if args.device.type == "cuda":
        return measure.step_memory(method.forward, Tensor.backward, args.device)
    with (
        mock.patch.dict(os.environ, GLIBC_TUNABLES="glibc.malloc.mmap_threshold=65536"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_resident_memory, args, name).result()


def main() -> None:
    parser = harness.parser(__doc__)
    models.add_arguments(parser)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    parser.add_argument("--contiguous", action="store_true", help="in place of channels_last")
    parser.add_argument("--methods", nargs="+", default=["slimtorch", "checkpoint"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    workload, rows = workloads.from_arguments(args), harness.Rows("step", args)
    methods = {name: Method(name, workload, args) for name in ("plain", *args.methods)}

    exact = methods["plain"].gradients()
    errors = {
        name: [
            measure.gradient_error(method.gradients(), exact)
            for _ in range(DITHERS if method.is_lossy else 1)
        ]
        for name, method in methods.items()
    }
    if not all(error.median < 1 for draws in errors.values() for error in draws):
        raise SystemExit(f"wrong gradients: {errors}")
    runs = {name: method.step for name, method in methods.items()}
    times = harness.time_each(runs, args.device, args.rounds)
    memories = {name: memory(args, name, method) for name, method in methods.items()}
    for name in methods:
        (held, peak), plain = memories[name], memories["plain"]
        rows.add(
            method=name, held_mb=held / 1e6, held_saving=plain.held / max(held, 1),
            peak_mb=peak / 1e6, peak_saving=plain.peak / peak,
            step_ms=times[name], time_ratio=times[name] / times["plain"],
            gradient_error=statistics.mean(error.median for error in errors[name]),
            overall_error=statistics.mean(error.overall for error in errors[name]),
            worst_overall_error=max(error.overall for error in errors[name]),
            batch=args.batch, autocast=args.bf16,
            layout="contiguous" if args.contiguous else "channels_last", **models.labels(args),
        )  # fmt: skip


if __name__ == "__main__":
    main()
