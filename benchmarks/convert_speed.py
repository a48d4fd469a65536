"""Times a converted, frozen torchvision model against its original, at 224 x 224.

The weights are random. On a GPU all run in float16, as CUDA graphs.
"""

import copy
import functools
import itertools

import slimtorch
import torch
import torchvision

from benchmarks import binary, harness
from benchmarks.convert_accuracy import options_of


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet18"])
    parser.add_argument("--methods", nargs="+", default=["default"], help="options of convert")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", action="store_true", help="Inductor, and ONNX Runtime in int8")
    args = parser.parse_args()
    rows, is_gpu = harness.Rows("convert-speed", args), args.device.type == "cuda"
    torch.set_grad_enabled(False)
    for name, batch in itertools.product(args.models, args.batches):
        x = torch.randn(batch, 3, 224, 224).to(args.device, torch.half if is_gpu else torch.float)
        planar = torchvision.models.get_model(name).to(x).eval()
        model = binary.like(copy.deepcopy(planar), x)
        inputs = {"": x.contiguous(memory_format=torch.channels_last), "_contiguous": x}
        runs: dict[str, harness.Run] = {}
        for original, (layout, own) in zip((model, planar), inputs.items(), strict=True):
            runs[f"original{layout}"] = functools.partial(original, own)
            for method in args.methods:
                light = slimtorch.convert(original, (own[:1],), **options_of(method))
                runs[method + layout] = functools.partial(slimtorch.freeze(light), own)
        if args.peers:
            runs["original_compiled"] = binary.float_runs(model, inputs[""])["compiled"]
        runs = {key: harness.graphed(run, args.device) for key, run in runs.items()}
        if args.peers and not is_gpu:
            runs["original_onnx_int8"] = binary.onnx_run(planar, x, quantize=True)
        times = harness.timed(runs, args)
        for method, us in times.items():
            rows.add(
                model=name, batch=batch, method=method, ms=us / 1e3, speedup=times["original"] / us
            )


if __name__ == "__main__":
    main()
