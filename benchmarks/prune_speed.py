"""Times scoring, `step()`, the optimizer hooks and the pruned model, beside eager torch and
Torch-Pruning."""

import argparse
import copy
import functools
import itertools
from collections.abc import Callable

import slimtorch
import torch
from slimtorch.activations.measure import seconds
from slimtorch.ops.scores import ModelScores, Scored
from torch import Tensor, nn

from benchmarks import harness, models, torch_pruning_peer

RATE, SHARE = 0.3, 0.5
Runs = dict[str, Callable[[], object]]


def eager_scores(weight: Tensor, gamma: Tensor) -> Tensor:
    return weight.square().sum(1).flatten(1).norm(dim=1) * gamma.abs()


def normed_convolutions(model: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    pairs = itertools.pairwise(model.modules())
    return [(a, b) for a, b in pairs if isinstance(a, nn.Conv2d) and isinstance(b, nn.BatchNorm2d)]


@torch.no_grad()
def eager_step(layers: list[tuple[nn.Conv2d, nn.BatchNorm2d]]) -> None:
    """Layer by layer, with no ties between them."""
    for layer, norm in layers:
        scores = eager_scores(layer.weight, norm.weight)
        weakest = scores.topk(int(RATE * len(scores)), largest=False).indices
        for tensor in layer.weight, norm.bias, norm.running_mean:
            tensor.index_fill_(0, weakest, 0)  # type: ignore[union-attr]


def step_times(model: nn.Module, x: Tensor, rounds: int, **target: float) -> dict[str, float]:
    """With no end to its patience, every step also saves what it zeroes, as a first step does."""
    own = copy.deepcopy(model)
    pruner = slimtorch.FilterPruner(own, (x,), patience=None, restart=1, **target)  # type: ignore[arg-type]
    idle = torch.optim.SGD(own.parameters())  # it has no gradients, so only the hooks take time
    times = [[seconds(run, x.device) for run in (pruner.step, idle.step)] for _ in range(rounds)]
    step, wake = (1e3 * torch.tensor(times[1:]).median(0).values).tolist()
    pruner.hold()
    return {"step": step, "restart": wake} | harness.time_each(
        {"hold": idle.step}, x.device, rounds
    )


def steps(args: argparse.Namespace, model: nn.Module, x: Tensor, rows: harness.Rows) -> None:
    for layout in torch.contiguous_format, torch.channels_last:
        model.to(memory_format=layout)  # type: ignore[call-overload]
        layers, peer = (
            normed_convolutions(copy.deepcopy(model)),
            torch_pruning_peer.scorer(model, x),
        )
        flat = torch.cat([layer.weight.detach().flatten() for layer, _ in layers])
        runs: Runs = {
            "eager_step": functools.partial(eager_step, layers),
            "peer_scoring": peer,
            "scoring": ModelScores(
                [Scored(a.weight.data, b.weight.data, b.bias.data) for a, b in layers], 2
            ),
            "read": flat.sum,
        }
        others = harness.time_each(runs, args.device, args.rounds)
        for target in {"rate": RATE}, {"macs": SHARE}:
            times = step_times(model, x, args.rounds, **target) | others
            rows.add(
                job="step", **models.labels(args), layout=str(layout)[6:], **target,
                **{f"{name}_ms": time for name, time in times.items()},
                over_eager=times["eager_step"] / times["step"],
                over_peer=times["peer_scoring"] / times["step"],
            )  # fmt: skip


def scores(args: argparse.Namespace, model: nn.Module, x: Tensor, rows: harness.Rows) -> None:
    def penalty(score: Callable[[Tensor, Tensor], Tensor], *inputs: Tensor) -> None:
        torch.autograd.grad(score(*inputs).sum(), inputs)

    for shape in (16, 16, 3, 3), (960, 1, 5, 5), (2048, 512, 1, 1), (1000, 700, 3, 3):
        for layout in torch.contiguous_format, torch.channels_last:
            weight = torch.randn(shape, device=args.device).contiguous(memory_format=layout)
            inputs = (
                weight.requires_grad_(),
                torch.randn_like(weight[:, 0, 0, 0], requires_grad=True),
            )
            runs: Runs = {}
            for name, score in ("ours", slimtorch.filter_scores), ("eager", eager_scores):
                runs[f"{name}_ms"] = functools.partial(score, *inputs)
                runs[f"{name}_with_backward_ms"] = functools.partial(penalty, score, *inputs)
            times = harness.time_each(runs, args.device, args.rounds, calls=5)
            rows.add(job="scores", shape=str(shape), layout=str(layout)[6:], **times)


def inference(args: argparse.Namespace, model: nn.Module, x: Tensor, rows: harness.Rows) -> None:
    pruner = slimtorch.FilterPruner(copy.deepcopy(model), (x,), macs=SHARE)
    pruner.step()
    pruned = {"dense": model, "slimtorch": pruner.finalize()}
    for name, options in ("peer", {}), ("peer, round_to=16", {"round_to": 16}):
        pruned[name] = copy.deepcopy(model)
        torch_pruning_peer.prune_to(pruned[name], x, SHARE, **options)
    batch = x.repeat(args.batch, 1, 1, 1).normal_().contiguous(memory_format=torch.channels_last)
    runs: Runs = {
        name: functools.partial(own.to(memory_format=torch.channels_last).eval(), batch)  # type: ignore[call-overload]
        for name, own in pruned.items()
    }
    with torch.no_grad(), torch.autocast(args.device.type, torch.bfloat16, args.bf16):
        times = harness.time_each(runs, args.device, args.rounds)
    for name, own in pruned.items():
        rows.add(
            job="inference", **models.labels(args), method=name, batch=args.batch, bf16=args.bf16,
            macs=torch_pruning_peer.macs(own, x) / torch_pruning_peer.macs(model, x),
            parameters=sum(p.numel() for p in own.parameters()),
            ms=times[name], speedup=times["dense"] / times[name],
        )  # fmt: skip


def main() -> None:
    jobs = {"step": steps, "scores": scores, "inference": inference}
    parser = harness.parser(__doc__)
    models.add_arguments(parser)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--bf16", action="store_true", help="autocast the inference")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model, rows = models.from_arguments(args), harness.Rows("prune-speed", args)
    for job in args.jobs:
        jobs[job](args, model, torch.randn(1, 3, 224, 224, device=args.device), rows)


if __name__ == "__main__":
    main()
