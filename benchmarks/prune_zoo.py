"""Prunes stock CNNs at rate 0.3 in float64, beside Torch-Pruning, and compares the outputs.

The weights are random, with every norm's parameters and statistics perturbed. Names that start with
tv: are torchvision's, and the others timm's.
"""

import copy
import signal
import time
from typing import Any, NoReturn

import slimtorch
import timm
import torch
import torchvision
from torch import Tensor, nn

from benchmarks import harness, torch_pruning_peer

RATE, LIMIT_SECONDS = 0.3, 15
MODELS = [
    "tv:alexnet", "tv:convnext_tiny", "tv:densenet121", "tv:efficientnet_b0", "tv:googlenet",
    "tv:inception_v3", "tv:mnasnet1_0", "tv:mobilenet_v2", "tv:mobilenet_v3_large",
    "tv:regnet_y_400mf", "tv:resnet18", "tv:resnet50", "tv:resnext50_32x4d",
    "tv:shufflenet_v2_x1_0", "tv:squeezenet1_1", "tv:vgg16_bn",
    "convnext_tiny", "cspdarknet53", "dla34", "dpn68",
    "ecaresnet26t", "ese_vovnet19b_dw", "fasternet_t0", "ghostnet_100", "hrnet_w18_small",
    "mixnet_s", "repvgg_a0", "res2net50_26w_4s", "resnest14d", "resnet50_gn", "resnetblur18",
    "resnetv2_50", "rexnet_100", "selecsls42", "skresnet18", "tresnet_m", "xception41",
]  # fmt: skip


@torch.no_grad()
def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    own = name.removeprefix("tv:")
    model: nn.Module = timm.create_model(name) if own == name else torchvision.models.get_model(own)
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.squeeze().ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.0)
    return model.double().eval()


@torch.no_grad()
def outcome(zeroed: nn.Module, slim: nn.Module, x: Tensor) -> dict[str, Any]:
    wanted, actual = zeroed.eval()(x), slim.eval()(x)
    before, after = (sum(p.numel() for p in model.parameters()) for model in (zeroed, slim))
    error = float((actual - wanted).abs().max() / wanted.abs().max())
    return {"error": error, "params_left": after / before}


def ours(model: nn.Module, x: Tensor) -> dict[str, Any]:
    start = time.perf_counter()
    pruner = slimtorch.FilterPruner(model, (x,), rate=RATE)
    seconds = time.perf_counter() - start
    pruner.step()
    return {"seconds": seconds, **outcome(model, pruner.finalize(), torch.randn_like(x))}


def _time_is_up(*_: object) -> NoReturn:
    raise TimeoutError(f"over {LIMIT_SECONDS} s")


def peer(model: nn.Module, x: Tensor) -> dict[str, Any]:
    signal.signal(signal.SIGALRM, _time_is_up)
    signal.alarm(LIMIT_SECONDS)
    try:
        zeroed, start = copy.deepcopy(model), time.perf_counter()
        torch_pruning_peer.prune_and_zero(model, zeroed, x, RATE)
        seconds = time.perf_counter() - start
        signal.alarm(0)
        return {"seconds": seconds, **outcome(zeroed, model, torch.randn_like(x))}
    except Exception as error:
        signal.alarm(0)
        return {"failure": f"{type(error).__name__}: {error}"[:80]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    methods = {"slimtorch": ours, "peer": peer}
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    args = parser.parse_args()
    rows = harness.Rows("prune-zoo", args)
    for name in args.models:
        size = 299 if "inception_v3" in name else 224
        x = torch.randn(1, 3, size, size, dtype=torch.float64, device=args.device)
        for method in args.methods:
            rows.add(model=name, method=method, **methods[method](build(name).to(args.device), x))


if __name__ == "__main__":
    main()
