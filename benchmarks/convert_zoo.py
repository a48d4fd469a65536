"""Converts stock CNNs, takes a training step, freezes, saves and loads.

The weights and the names are those of prune_zoo.py.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import slimtorch
import torch
from slimtorch.graph.copying import stored_tensors
from slimtorch.partition.finetuning import heads
from torch import Tensor, nn

from benchmarks import harness, prune_zoo


def outcome(model: nn.Module, x: Tensor, file: Path, **options: Any) -> dict[str, Any]:
    plan, start = slimtorch.plan(model, (x[:1],), **options), time.perf_counter()
    light = slimtorch.convert(model, (x[:1],), **options)
    seconds, labels = time.perf_counter() - start, torch.arange(len(x))
    [loss] = slimtorch.fine_tune(light, model, [(x, labels)], 1, lr=1e-4, progress=False)
    frozen = slimtorch.freeze(light)
    slimtorch.save(frozen, file)
    loaded = slimtorch.load(model.to("meta"), file).to(x.device)
    resident = sum(tensor.nbytes for tensor in stored_tensors(loaded).values())
    return {
        "seconds": seconds,
        "smaller": plan.original_file_bytes / file.stat().st_size,
        "file_error": plan.file_bytes / file.stat().st_size - 1,
        "resident_error": plan.weight_bytes / resident - 1,
        "loss": loss,
        "loads_same": torch.equal(heads(loaded(x))[0], heads(frozen(x))[0]),
        "binary_layers": sum(row.form.startswith("binary") for row in plan.rows),
        "kept": sorted({row.reason for row in plan.rows if row.zone == "binary" and row.reason}),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=prune_zoo.MODELS)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--depth-to-width", type=float, default=0.0)
    args = parser.parse_args()
    rows = harness.Rows("convert-zoo", args)
    for name in args.models:
        size = 299 if "inception_v3" in name else args.size
        model, x = prune_zoo.build(name).float().to(args.device), torch.randn(2, 3, size, size)
        with tempfile.TemporaryDirectory() as folder:
            found = outcome(
                model, x.to(args.device), Path(folder, "model"), depth_to_width=args.depth_to_width
            )
        rows.add(model=name, size=size, depth_to_width=args.depth_to_width, **found)


if __name__ == "__main__":
    main()
