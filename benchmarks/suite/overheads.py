"""Fixed costs: the import, first calls, and Python's time for each saved tensor."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator

import slimtorch
import torch
from torch import Tensor, nn

from benchmarks import harness

# Each statement is timed twice in a new process, which has run the same in plain torch.
_PROGRAM = """
import json, sys, time
import torch
from torch import nn

def seconds(statement):
    start = time.perf_counter()
    exec(statement, globals())
    torch.get_device_module(sys.argv[1]).synchronize()
    return time.perf_counter() - start

x = torch.randn(4, 24, 16, 16, device=sys.argv[1])
model = nn.Sequential(*(nn.Conv2d(24, 24, 3) for _ in range(3))).to(x)
model(x).sum().backward()
for statement in sys.argv[2:]:
    times = [seconds(statement), seconds(statement)]
print(json.dumps(times))
"""
_FIRST_CALLS = {
    "import slimtorch": "import slimtorch",
    "pack and unpack": "slimtorch.unpack(slimtorch.pack(x, 0.3))",
    "compress_activations": "with slimtorch.compress_activations(): model(x).sum().backward()",
    "binary_conv2d": "slimtorch.binary_conv2d(x, model[0].weight).sum().backward()",
    "freeze": "slimtorch.freeze(slimtorch.nn.BinarySeparableConv2d(24, 24, 3).to(x))(x)",
    "FilterPruner": "slimtorch.FilterPruner(model, (x,), rate=0.3)",
    "convert": "slimtorch.convert(model, (x,))",
}


def first_calls(args: argparse.Namespace) -> Iterator[harness.Row]:
    for name, statement in _FIRST_CALLS.items():
        command = [sys.executable, "-c", _PROGRAM, args.device.type]
        command += dict.fromkeys(["import slimtorch", statement])
        runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
        first, second = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
        yield {"case": f"first call, {name}", "first_ms": first, "second_ms": second}


def saved_tensors(args: argparse.Namespace) -> Iterator[harness.Row]:
    """On tensors just large enough to be compressed, against hooks that do nothing."""
    blocks = [(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(10)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(args.device)
    x, seen = torch.randn(4, 16, 8, 8, device=args.device), []

    def step(context: object) -> None:
        with context:  # type: ignore[attr-defined]
            loss = model(x).sum()
        loss.backward()

    hooks = torch.autograd.graph.saved_tensors_hooks
    step(hooks(lambda saved: seen.append(saved.shape) or saved.detach(), Tensor.detach))  # type: ignore[func-returns-value]
    contexts = {
        "plain": torch.enable_grad(),
        "empty hooks": hooks(Tensor.detach, lambda saved: saved),
        "compress_activations": slimtorch.compress_activations(),
        "compress_activations, ratio": slimtorch.compress_activations(ratio=4),
    }
    times = harness.timed({n: functools.partial(step, c) for n, c in contexts.items()}, args)
    plain = times.pop("plain")
    for name, us in times.items():
        yield {
            "case": f"saved tensor, {name}",
            "us_each": (us - plain) / len(seen),
            "us_a_block": (us - plain) / len(blocks),
            "plain_us_a_block": plain / len(blocks),
        }
