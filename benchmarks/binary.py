"""Times the binary layers against the fastest float form of the same shape, in the same run.

Floats are channels_last with BatchNorm folded: float32 on a CPU, and float16 under CUDA graphs on a
GPU. A shape is CHANNELSxSIDE.
"""

import argparse
import copy
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import slimtorch
import torch
import torch.nn.functional as F
from slimtorch import _C
from slimtorch.activations.measure import step_memory
from slimtorch.nn import BinaryConv2d, BinarySeparableConv2d
from slimtorch.ops import chain, layouts, signs, stages
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.harness import Row, Run, graphed, timed

SHAPES = ["256x28", "256x14", "512x14", "1024x7", "300x19", "64x56"]
BLOCKS = 4


def like(model: nn.Module, x: Tensor) -> nn.Module:
    return model.to(x.device, x.dtype, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def float_runs(model: nn.Module, x: Tensor) -> dict[str, Run]:
    torch.compiler.reset()
    compiled = torch.compile(lambda x: model(x), fullgraph=True, dynamic=False)
    with torch._inductor.config.patch(freezing=True):  # lays the weights out once
        compiled(x)
    return {"eager": lambda: model(x), "compiled": lambda: compiled(x)}


def compared(runs: dict[str, Run], ours: list[str], args: argparse.Namespace) -> Row:
    times = timed({name: graphed(run, args.device) for name, run in runs.items()}, args)
    best = min(times["eager"], times["compiled"])
    ratios = {f"{name}_speedup": best / times[name] for name in ours}
    return {**{f"{name}_us": us for name, us in times.items()}, **ratios}


def onnx_run(model: nn.Module, x: Tensor, quantize: bool) -> Run:
    import onnxruntime
    from onnxruntime import quantization

    feed = {"x": x.contiguous().numpy()}

    class Calibration:
        batches = iter([feed])

        def get_next(self) -> dict[str, Any] | None:
            return next(self.batches, None)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        floats, int8 = Path(folder, "floats.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (x.contiguous(),), floats, input_names=["x"], verbose=False)
        if quantize:
            quantization.quantize_static(
                floats, int8, Calibration(), quantization.QuantFormat.QOperator,
                activation_type=quantization.QuantType.QUInt8,
            )  # fmt: skip
        session = onnxruntime.InferenceSession(int8 if quantize else floats, options)
    return lambda: session.run(None, feed)


def frozen_blocks(x: Tensor, shortcut: bool) -> nn.Module:
    """Checked against `eval()`, after a few batches have set their statistics."""
    channels, sample = x.size(1), x[:4]
    model = nn.Sequential(
        *(
            BinarySeparableConv2d(channels, channels, 3, 1, 1, shortcut=shortcut)
            for _ in range(BLOCKS)
        )
    )
    like(model, x).train()
    for _ in range(10):
        model(sample)
    frozen = slimtorch.freeze(model)
    if not torch.equal(frozen(sample), model.eval()(sample)):
        raise SystemExit("a frozen stack differs from eval()")
    return frozen


def depthwise_conv(channels: int, kind: type[nn.Conv2d] = nn.Conv2d, bias: bool = False) -> Any:
    return kind(channels, channels, 3, padding=1, groups=channels, bias=bias)


@torch.no_grad()
def stack(x: Tensor, args: argparse.Namespace) -> Row:
    """Four frozen blocks, with floats in and out, against four of MobileNet's."""
    channels, contiguous = x.size(1), x.contiguous()
    blocks = (
        (
            depthwise_conv(channels, bias=True),
            nn.ReLU(True),
            nn.Conv2d(channels, channels, 1),
            nn.ReLU(True),
        )
        for _ in range(BLOCKS)
    )
    floats = like(nn.Sequential(*itertools.chain(*blocks)), x)
    default, bits_only = frozen_blocks(x, True), frozen_blocks(x, False)
    ours: dict[str, Run] = {
        "default": lambda: default(x),
        "bits_only": lambda: bits_only(x),
        "default_contiguous": lambda: default(contiguous),
        "default_one_by_one": lambda: nn.Sequential.forward(default, x),  # type: ignore[arg-type]
    }
    peers = {} if x.is_cuda else {"onnx_int8": onnx_run(floats, x, quantize=True)}
    return compared(float_runs(floats, x) | peers | ours, list(ours), args)


@torch.no_grad()
def depthwise(x: Tensor, args: argparse.Namespace) -> Row:
    """One 3 x 3 depthwise convolution."""
    layer = like(depthwise_conv(x.size(1), BinaryConv2d), x)
    frozen: Any = slimtorch.freeze(layer)
    cut = frozen.stages()[0].with_cuts(lambda sums: sums < 0)
    bits = signs.pack_signs(layouts.channels_innermost(x), None, None, False)[0]
    operands = (bits, cut.tensors(), cut.spec.text(), 0, False)
    found = signs.to_bits(chain.binary_chain(*operands)[:2], x.size(1)).permute(0, 3, 1, 2)
    expected = F.conv2d(sign(x[:2]), sign(layer.weight), padding=1, groups=x.size(1))  # type: ignore[arg-type]
    if not (torch.equal(frozen(x[:2]), expected) and torch.equal(found, expected < 0)):
        raise SystemExit("a depthwise convolution is wrong")
    ours: dict[str, Run] = {
        "bits": lambda: chain.binary_chain(*operands),
        "floats": lambda: frozen(x),
        "unfrozen": lambda: layer(x),
    }
    return compared(float_runs(like(depthwise_conv(x.size(1)), x), x) | ours, list(ours), args)


def sign(x: Tensor) -> Tensor:
    """The usual straight-through estimator."""
    if not torch.is_grad_enabled():
        return x.sign()
    clipped = x.clamp(-1, 1)
    return (x.detach().sign() - clipped).detach() + clipped


class PlainBlock(nn.Module):
    """A binary block of one width, with its signs and convolutions in plain PyTorch."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = copy.deepcopy(block)

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self.block
        for threshold, conv, norm in block.halves():
            moved = x
            if threshold is not None:
                centre, width = (stages.per_channel(row).to(x.dtype) for row in threshold(x))
                moved = (x - centre) / width
            out = norm(plain_conv(conv, moved))
            x = out + x if block.shortcut else out
        return x if block.activation is None else block.activation(x)


def plain_conv(conv: Any, x: Tensor) -> Tensor:
    x = sign(x) if conv.binary_input else x
    return F.conv2d(x, sign(conv.weight), None, 1, conv.padding, 1, conv.groups)


def saved_bytes(forward: Callable[[], Tensor], x: Tensor) -> int:
    """What a forward pass holds, its result aside."""
    return step_memory(lambda: forward().sum(), Tensor.backward, x.device).held


def training(x: Tensor, args: argparse.Namespace) -> Row:
    """Forward and backward of one default block. On a GPU they run under bfloat16 autocast."""
    x = x.to(torch.bfloat16 if x.is_cuda else x.dtype).requires_grad_()
    block: Any = like(BinarySeparableConv2d(x.size(1), x.size(1), 3, 1, 1), x.float()).train()
    plain, grad = PlainBlock(block), torch.randn_like(x)

    def forward(layer: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            return layer(x)

    def step(model: nn.Module) -> None:
        x.grad = None
        model.zero_grad()
        forward(model).backward(grad)

    times = timed({"plain": lambda: step(plain), "ours": lambda: step(block)}, args)
    held = [
        saved_bytes(functools.partial(forward, layer), x)
        for layer in (
            lambda x: plain_conv(block.pointwise, plain_conv(block.depthwise, x + 0)),
            lambda x: block.pointwise(block.depthwise(x + 0)),
            plain,
            block,
        )
    ]
    return {
        "plain_us": times["plain"],
        "ours_us": times["ours"],
        "speedup": times["plain"] / times["ours"],
        "convolutions_saving": held[0] / held[1],
        "block_saving": held[2] / held[3],
    }


CASES = {case.__name__: case for case in (depthwise, stack, training)}


def inputs(args: argparse.Namespace) -> Iterator[Tensor]:
    is_gpu = args.device.type == "cuda"
    for shape, batch in itertools.product(args.shapes, args.batches or [1, 256 if is_gpu else 16]):
        channels, side = map(int, shape.split("x"))
        x = torch.randn(batch, side, side, channels, device=args.device).permute(0, 3, 1, 2)
        yield x.half() if is_gpu else x


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--instruction-set", choices=_C.instruction_sets())
    args = parser.parse_args()
    _C.use_instruction_set(args.instruction_set or _C.instruction_set())
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    rows = harness.Rows("binary", args)
    for case in args.cases:
        for x in inputs(args):
            rows.add(case=case, shape="x".join(map(str, x.shape)), **CASES[case](x, args))


if __name__ == "__main__":
    main()
