"""The arguments, the timer and the result rows that all benchmarks share."""

import argparse
import functools
import json
import os
import platform
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import slimtorch
import torch
from slimtorch import _C
from slimtorch.activations.measure import seconds
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD

Run = Callable[[], object]
Row = dict[str, object]
TURN_SECONDS = 0.02


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    arguments.add_argument("--device", type=torch.device, default=default)
    arguments.add_argument("--data", type=Path, help="a folder of images")
    arguments.add_argument("--out", type=Path, help="a folder for the rows, as JSON lines")
    return arguments


def add_compression(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD)
    either.add_argument("--ratio", type=float)


def setting(args: argparse.Namespace) -> dict[str, Any]:
    return {"threshold": args.threshold} if args.ratio is None else {"ratio": args.ratio}


def compression(args: argparse.Namespace, enabled: bool = True) -> slimtorch.compress_activations:
    return slimtorch.compress_activations(**setting(args), enabled=enabled)


def time_each(
    runs: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int = 1
) -> dict[str, float]:
    """Median milliseconds a call.

    The runs take turns, so that drift hits all. Each turn starts with an untimed call, so that no
    run inherits the caches and the heap of another.
    """

    def repeat(run: Callable[[], object]) -> None:
        for _ in range(calls):
            run()

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run()
            samples[name].append(seconds(functools.partial(repeat, run), device) / calls * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def graphed(run: Run, device: torch.device) -> Run:
    if device.type != "cuda":
        return run
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def timed(runs: dict[str, Run], args: argparse.Namespace) -> dict[str, float]:
    """Microseconds a call. Each turn lasts about TURN_SECONDS, or one call."""

    def repeat(run: Run, calls: int) -> None:
        for _ in range(calls):
            run()

    calls = {
        name: max(1, int(TURN_SECONDS / min(seconds(run, args.device) for _ in range(3))))
        for name, run in runs.items()
    }
    turns = {name: functools.partial(repeat, run, calls[name]) for name, run in runs.items()}
    times = time_each(turns, args.device, args.rounds)
    return {name: 1e3 * ms / calls[name] for name, ms in times.items()}


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {_C.instruction_set()}, {torch.get_num_threads()} threads"


class Rows:
    """Prints each row, and appends it to OUT/NAME-DEVICE.jsonl with the device and the versions."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self._device = args.device
        self._path = args.out and args.out / f"{name}-{args.device.type}.jsonl"
        if self._path:
            args.out.mkdir(parents=True, exist_ok=True)

    def add(self, **row: object) -> None:
        row = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        print("  ".join(f"{key}={value}" for key, value in row.items()), flush=True)
        row |= {
            "device": _device_name(self._device),
            "torch": str(torch.__version__),
            "slimtorch": slimtorch.__version__,
        }
        if tunables := os.environ.get("GLIBC_TUNABLES"):
            row["GLIBC_TUNABLES"] = tunables
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(row) + "\n")
