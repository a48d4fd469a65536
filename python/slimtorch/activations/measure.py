"""Measures a training step: memory as torch's allocator sees it, time, and gradient error."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Memory(NamedTuple):
    """Bytes above what was allocated when the step began."""

    held: int  # after the forward pass
    peak: int  # over both passes, scratch buffers and gradients included


class GradientError(NamedTuple):
    """|g - g_exact| / |g_exact|."""

    median: float  # over the parameter tensors
    overall: float  # of all parameters as one vector


def step_memory(
    forward: Callable[[], Tensor], backward: Callable[[Tensor], object], device: torch.device
) -> Memory:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        loss = forward()
        held = torch.cuda.memory_allocated(device)
        backward(loss)
        return Memory(held - start, torch.cuda.max_memory_allocated(device) - start)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        loss = forward()
        with torch.autograd.profiler.record_function("slimtorch backward"):
            backward(loss)
        del loss
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    names = [event.name() for event in events]
    changes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
    allocated = list(itertools.accumulate(changes))
    return Memory(allocated[names.index("slimtorch backward")], max(allocated))


def seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Of approximate gradients against exact ones, all as one vector."""
    error = size = 0.0
    for approximate, exact in pairs:
        approximate, exact = (g.to_dense().cpu().double() for g in (approximate, exact))
        error += float((approximate - exact).norm()) ** 2
        size += float(exact.norm()) ** 2
    return float((error / size) ** 0.5) if size else float("inf") if error else 0.0


def gradient_error(approximate: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> GradientError:
    """Tensors whose exact gradient is zero have no say in the median."""
    pairs = [(approximate[name], exact[name]) for name in exact]
    each = [relative_error([pair]) for pair in pairs if pair[1].to_dense().any()]
    return GradientError(statistics.median(each or [0.0]), relative_error(pairs))
