"""Times everything that a user can call, beside its fastest peer and the hardware's limit.

A case runs at the usual size in float32, channels_last and eager, and then with one of those
changed. --cross takes all their combinations. Weights and inputs are random.
"""

import argparse
import fnmatch
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import slimtorch
import torch
from slimtorch.tables import table

from benchmarks import harness
from benchmarks.suite import layers, ops, overheads, workflows  # noqa: F401  (register the cases)
from benchmarks.suite.contest import AXES, CASES, Case, Contest, Setting


def settings(case: Case, args: argparse.Namespace) -> Iterator[Setting]:
    usual = [values[0] for values in AXES.values()]
    choices = [values if axis in case.axes else values[:1] for axis, values in AXES.items()]
    for values in itertools.product(*choices):
        changed = set(values) - set(usual)
        if (args.cross or len(changed) < 2) and not changed & set(args.without):
            yield Setting(args.device, *values)


@functools.cache
def _flops_per_us(device: torch.device, dtype: str) -> float:
    """Of a wide convolution. float16 has float32's rate on a CPU."""
    is_emulated = dtype == "float16" and device.type == "cpu"
    setting = Setting(
        device, "usual", "float32" if is_emulated else dtype, "channels_last", "eager"
    )
    x, weight = setting.input({"usual": (8, 256, 32, 32)}), torch.randn(256, 256, 3, 3)
    run = functools.partial(torch.conv2d, x, setting.placed(weight))
    flops = 2 * run().numel() * weight[0].numel()
    return flops / 1e3 / harness.time_each({"": run}, device, 5)[""]


def measure(contest: Contest, setting: Setting, args: argparse.Namespace) -> dict[str, Any]:
    source, target = torch.zeros(2, contest.moved // 8, device=args.device)
    floor = contest.floor or functools.partial(target.copy_, source)
    times = harness.timed({"ours": contest.ours, "floor": floor, **contest.peers}, args)
    ours, limit = times.pop("ours"), times.pop("floor")
    row: dict[str, Any] = {"us": ours, "ns_each": 1e3 * ours / contest.amount}
    if times:
        peer = min(times, key=times.__getitem__)
        row |= {"peer": peer, "speedup": times[peer] / ours}
    if contest.flops:
        limit = max(limit, contest.flops / _flops_per_us(args.device, setting.dtype))
    return row | ({"over_limit": ours / limit} if contest.floor or contest.moved else {})


def gaps(rows: list[dict[str, Any]]) -> str:
    """The rows that lose to a peer, or take twice as long a value as the usual setting."""
    found = [(max(1 / r.get("speedup", 1), r.get("over_usual", 0) / 2), r) for r in rows]
    numbers = ("speedup", "over_usual", "over_limit")
    lines = [
        [row["case"], *(f"{row[key]:.2f}" if key in row else "" for key in numbers),
         " ".join(row[axis] for axis in AXES)]
        for gap, row in sorted(found, key=lambda pair: -pair[0]) if gap > 1
    ]  # fmt: skip
    return table(["case", *numbers, "setting"], lines)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], help="names, with wildcards")
    changes = [value for values in AXES.values() for value in values[1:]]
    parser.add_argument("--without", nargs="+", default=[], choices=changes)
    parser.add_argument("--cross", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows, found = harness.Rows("suite", args), []

    def is_chosen(name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in args.cases)

    for name in filter(is_chosen, CASES):
        usual = None
        for setting in settings(CASES[name], args):
            torch.manual_seed(0)
            if setting.mode == "compiled":
                torch.compiler.reset()
            row = measure(CASES[name].build(setting), setting, args)
            usual = usual or row["ns_each"]
            row |= {} if setting.size == "small" else {"over_usual": row["ns_each"] / usual}
            found.append({"case": name, **{axis: getattr(setting, axis) for axis in AXES}, **row})
            rows.add(**found[-1])
    for name, job in (
        ("first call", overheads.first_calls),
        ("saved tensor", overheads.saved_tensors),
    ):
        for overhead in job(args) if is_chosen(name) else ():
            rows.add(**overhead)
    print(gaps(found))


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    warnings.simplefilter("ignore", slimtorch.LowSavingWarning)
    main()
