"""Times the ops on a model's real activations, against `out.copy_(x)` of the same tensor.

`pack` is timed as users call it: with its scratch buffer, the wait for its size and the last copy.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch import _C
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD
from slimtorch.ops import fields, fixed, gates
from slimtorch.ops.derivation import NOTHING, Derivation
from slimtorch.ops.grouping import memory
from slimtorch.ops.grouping import runs as channel_runs
from torch import Tensor

from benchmarks import harness, images, models

Runs = dict[str, Callable[[], object]]

LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
# A BatchNorm's input and a ReLU's output from the widest maps, and ReLU outputs of smaller ones.
LAYERS = ["layer1.1.conv3", "layer1.1.act3", "layer2.1.act3", "layer3.1.act3", "layer4.0.act2"]


def activations(args: argparse.Namespace) -> dict[str, Tensor]:
    model, found = models.from_arguments(args), {}
    for name in args.layers:
        model.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, output, name=name: found.update({name: output.clone()})
        )
    with torch.no_grad():
        model(images.photo_batch(args.data, 16)[0].to(args.device))
    return found


def codec_runs(x: Tensor, threshold: Tensor, **options: Any) -> tuple[Runs, float]:
    """What to time, once its answers are checked, and the saving."""
    out = torch.empty_like(x)

    def pack() -> slimtorch.PackedTensor:
        return slimtorch.pack(x, threshold, **options)

    packed = pack()
    error = (slimtorch.unpack(packed, out=out).float() - x).abs().amax((0, 2, 3))
    if not (error.cpu() <= threshold).all():
        raise SystemExit("a value came back outside its threshold")
    runs = {
        "copy": lambda: out.copy_(x),
        "pack": pack,
        "pack_non_blocking": lambda: slimtorch.pack(x, threshold, non_blocking=True, **options),
        "unpack": lambda: slimtorch.unpack(packed, out=out),
        "relu_backward": lambda: packed.decode(out, x),
        "unpack_new": lambda: slimtorch.unpack(packed),
    }
    if not x.is_cuda:
        del runs["pack_non_blocking"]
    return runs, x.nbytes / packed.nbytes


def fixed_runs(x: Tensor, rate: int) -> tuple[Runs, float]:
    """The fixed-rate codec, and its unpack with a BatchNorm and a ReLU derived."""
    x = memory(x, channel_runs(x, 1).shape)
    out, gate = torch.empty_like(x), gates.pack_gate(x, 0, math.nan)
    codec, ones = (rate, 0, None, None, None), x.new_ones(2, x.size(1), dtype=torch.float32)
    relu = Derivation(ones[0], ones[1], ones, False, gate, (0.0, math.nan, 0.0))
    data, _ = fixed.encode_fixed(x, *codec, False)
    fixed.decode_fixed(out, *codec, data, *NOTHING)
    if not F.mse_loss(out, x) < 1.2 * fixed.noise(rate) * x.var():
        raise SystemExit("the fixed-rate codec's error is above its stated size")
    return {
        "copy": lambda: out.copy_(x),
        "pack": lambda: fixed.encode_fixed(x, *codec, False),
        "unpack": lambda: fixed.decode_fixed(out, *codec, data, *NOTHING),
        "unpack_derived": lambda: fixed.decode_fixed(out, *codec, data, *relu),
        "pack_gate": lambda: gates.pack_gate(x, 0, math.nan),
        "relu_backward": lambda: gates.apply_gate(out, gate, 0, 0, x),
    }, x.nbytes / data.nbytes


def other_runs(x: Tensor) -> Runs:
    """The remaining kernels, and what plain torch takes for the statistics of 2 x 2 windows."""
    out, levels = torch.empty_like(x), x.new_tensor([0, 1])
    mask = fields.pack_mask(memory(x), 0, math.nan)
    fields.unpack_mask(memory(out), mask, levels, None)
    if not torch.equal(out > 0, x > 0):
        raise SystemExit("a mask came back wrong")

    def pooled() -> list[Tensor]:
        high, low = (s * F.max_pool2d(s * x, 2, ceil_mode=True) for s in (1, -1))
        return [low, high, F.avg_pool2d(x, 2, ceil_mode=True)]

    torch.testing.assert_close(list(slimtorch.group_stats(x, (2, 2))), pooled())
    return {
        "copy": lambda: out.copy_(x),
        "pack_mask": lambda: fields.pack_mask(memory(x), 0, math.nan),
        "unpack_mask": lambda: fields.unpack_mask(memory(out), mask, levels, None),
        "stats_8x8": lambda: slimtorch.group_stats(x, (8, 8)),
        "stats_2x2": lambda: slimtorch.group_stats(x, (2, 2)),
        "torch_2x2": pooled,
    }


def cases(x: Tensor, threshold: Tensor, every: bool) -> Iterator[tuple[str, Runs, float | None]]:
    yield "default", *codec_runs(x, threshold)
    yield "1 bit", *fixed_runs(x, 4)
    if every:
        yield "6 bits", *fixed_runs(x, 24)
        yield "lossless", *codec_runs(x, threshold * 0)
        yield "8x8", *codec_runs(x, threshold, group=(8, 8))
        yield "ungraded 2x2", *codec_runs(x, threshold * 2, group=(2, 2), graded=False)
        yield "other ops", other_runs(x), None


def main() -> None:
    parser = harness.parser(__doc__)
    models.add_arguments(parser)
    parser.add_argument("--layers", nargs="+", default=LAYERS)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[256])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--instruction-set", choices=_C.instruction_sets())
    args = parser.parse_args()
    _C.use_instruction_set(args.instruction_set or _C.instruction_set())
    rows, found = harness.Rows("codec", args), activations(args)
    calls = 10 if args.device.type == "cuda" else 1

    for layer, megabytes, dtype, layout in itertools.product(
        args.layers, args.megabytes, args.dtypes, LAYOUTS
    ):
        sample = found[layer].to(getattr(torch, dtype))
        count = math.ceil(megabytes * 1e6 / sample[0].nbytes)
        x = sample[torch.arange(count) % len(sample)].contiguous(memory_format=LAYOUTS[layout])
        threshold = (sample.float().std((0, 2, 3)) * DEFAULT_THRESHOLD).cpu()
        every = layer == args.layers[0] and dtype == args.dtypes[0]
        for case, runs, saving in cases(x, threshold, every):
            times = harness.time_each(runs, args.device, rounds=9, calls=calls)
            copy = times.pop("copy")
            ratios = {f"{name}/copy": ms / copy for name, ms in times.items()}
            rows.add(
                case=case, layer=layer, dtype=dtype, layout=layout, megabytes=x.nbytes / 1e6,
                saving=saving, copy_ms=copy, **ratios, **models.labels(args),
            )  # fmt: skip


if __name__ == "__main__":
    main()
