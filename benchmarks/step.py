"""A training step with slimtorch, beside plain training, checkpointing and `save_on_cpu`.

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
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.activations import measure
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD
from torch import Tensor

from benchmarks import harness, images, models

METHODS = ("plain", "slimtorch", "checkpoint", "save_on_cpu")
DITHERS = 5


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.model = args, models.from_arguments(args)
        self.x, self.y = (t.to(args.device) for t in images.photo_batch(args.data, args.batch))
        if args.contiguous:
            self.x = self.x.contiguous()
            self.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, method: str) -> Tensor:
        device = self.args.device.type
        self.model.set_grad_checkpointing(method == "checkpoint")  # type: ignore[operator]
        context: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if method == "slimtorch":
            context = slimtorch.compress_activations(self.args.threshold)
        elif method == "save_on_cpu":
            context = torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda")
        with torch.autocast(device, torch.bfloat16, enabled=self.args.bf16), context:
            return F.cross_entropy(self.model(self.x), self.y)

    def step(self, method: str) -> None:
        """Gradients are added to those of earlier steps, so that they do not count in the peak."""
        self.forward(method).backward()

    def gradients(self, method: str) -> dict[str, Tensor]:
        self.model.zero_grad()
        self.step(method)
        return {n: p.grad.clone() for n, p in self.model.named_parameters() if p.grad is not None}


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _resident_memory(args: argparse.Namespace, method: str) -> measure.Memory:
    trainer, trim = Trainer(args), ctypes.CDLL(None).malloc_trim
    trainer.step(method)
    trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = _process_bytes("VmRSS")
    loss = trainer.forward(method)
    trim(0)
    held = _process_bytes("VmRSS")
    loss.backward()
    return measure.Memory(held - start, _process_bytes("VmHWM") - start)


def memory(trainer: Trainer, method: str) -> measure.Memory:
    args = trainer.args
    if args.device.type == "cuda":
        return measure.step_memory(lambda: trainer.forward(method), Tensor.backward, args.device)
    with (
        mock.patch.dict(os.environ, GLIBC_TUNABLES="glibc.malloc.mmap_threshold=65536"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_resident_memory, args, method).result()


def main() -> None:
    parser = harness.parser(__doc__)
    models.add_arguments(parser)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD)
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    parser.add_argument("--contiguous", action="store_true", help="in place of channels_last")
    parser.add_argument("--methods", nargs="+", choices=METHODS[1:], default=METHODS[1:])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    trainer, rows, methods = Trainer(args), harness.Rows("step", args), ["plain", *args.methods]

    exact = trainer.gradients("plain")
    errors = {
        method: [
            measure.gradient_error(trainer.gradients(method), exact)
            for _ in range(DITHERS if method == "slimtorch" else 1)
        ]
        for method in methods
    }
    if not all(error.median < 1 for draws in errors.values() for error in draws):
        raise SystemExit(f"wrong gradients: {errors}")
    runs = {method: functools.partial(trainer.step, method) for method in methods}
    times = harness.time_each(runs, args.device, args.rounds)
    memories = {method: memory(trainer, method) for method in methods}
    for method in methods:
        (held, peak), plain = memories[method], memories["plain"]
        rows.add(
            method=method, held_mb=held / 1e6, held_saving=plain.held / max(held, 1),
            peak_mb=peak / 1e6, peak_saving=plain.peak / peak,
            step_ms=times[method], time_ratio=times[method] / times["plain"],
            gradient_error=statistics.mean(error.median for error in errors[method]),
            overall_error=statistics.mean(error.overall for error in errors[method]),
            worst_overall_error=max(error.overall for error in errors[method]),
            batch=args.batch, dtype="bfloat16" if args.bf16 else "float32",
            layout="contiguous" if args.contiguous else "channels_last",
            threshold=args.threshold, **models.labels(args),
        )  # fmt: skip


if __name__ == "__main__":
    main()
