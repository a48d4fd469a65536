"""Times a frozen `SeparableBlock` against the convolution that it replaces, and against torch.

Peers have BatchNorm folded. All are channels_last unless named contiguous: float32 on a CPU, and
float16 under CUDA graphs on a GPU. A shape is BATCHxINxOUTxSIDExKERNELxSTRIDE.
"""

import argparse
import functools

import slimtorch
import torch
from slimtorch import _C
from slimtorch.nn import SeparableBlock
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks import harness
from benchmarks.binary import like, onnx_run
from benchmarks.harness import Row, Run, graphed, timed

LAYERS = ["64x64x56x3x1", "64x128x56x3x2", "128x128x28x3x1", "256x256x14x3x1", "512x512x7x3x1"]
LAYERS += ["300x300x19x3x1", "24x40x33x5x1", "45x91x30x3x2", "160x960x4x7x1", "16x16x8x3x1"]


@torch.no_grad()
def measure(shape: str, args: argparse.Namespace) -> Row:
    batch, channels, out_channels, side, kernel, stride = map(int, shape.split("x"))
    is_gpu = args.device.type == "cuda"
    x = torch.randn(batch, side, side, channels, device=args.device).permute(0, 3, 1, 2)
    x = x.half() if is_gpu else x
    window = (channels, out_channels, kernel, stride, kernel // 2)
    block, contiguous = SeparableBlock(*window), x.contiguous()
    like(block, x)
    assert block.norm is not None
    folded = nn.Sequential(block.depthwise, fuse_conv_bn_eval(block.pointwise, block.norm)).eval()
    frozen, expected = slimtorch.freeze(block), block(x)
    for input in (x, contiguous):
        tolerance = 16 * torch.finfo(x.dtype).eps
        torch.testing.assert_close(frozen(input), expected, rtol=tolerance, atol=tolerance)

    runs: dict[str, Run] = {
        "dense": functools.partial(like(nn.Conv2d(*window), x), x),
        "eager": functools.partial(folded, x),
        "frozen": functools.partial(frozen, x),
        "frozen_contiguous": functools.partial(frozen, contiguous),
    }
    if not is_gpu:
        runs["onnx"] = onnx_run(folded, x, quantize=False)
    times = timed({name: graphed(run, args.device) for name, run in runs.items()}, args)
    operations = 2 * expected[:, 0].numel() * channels * (kernel**2 + out_channels)
    gflops = operations / times["frozen"] / 1e3
    return {
        **{f"{name}_us": us for name, us in times.items()},
        **{f"over_{n}": us / times["frozen"] for n, us in times.items() if "frozen" not in n},
        "gflops": gflops,
        **({"share_of_peak": gflops / args.peak} if args.peak else {}),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peak", type=float, help="the GFLOP/s of the threads' FMA units")
    parser.add_argument("--instruction-set", choices=_C.instruction_sets())
    args = parser.parse_args()
    _C.use_instruction_set(args.instruction_set or _C.instruction_set())
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    rows, batches = harness.Rows("separable", args), (1, 256 if args.device.type == "cuda" else 16)
    for shape in args.shapes or [f"{batch}x{layer}" for batch in batches for layer in LAYERS]:
        rows.add(shape=shape, **measure(shape, args))


if __name__ == "__main__":
    main()
