"""DDP and FSDP2 in two processes on loopback, with the context and with the wrapper."""

import contextlib
import ctypes
import datetime
import gc
import itertools
import os
import warnings
from typing import NamedTuple

import pytest
import slimtorch
import torch
import torch.distributed as dist
from slimtorch.activations import measure
from steps import images, project
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

RANKS, STEPS = 2, 3
# The options of compress_activations, the largest gradient error, and the least saving in float32.
SETTINGS = [({"threshold": 0}, 0, 1), ({}, 0.25, 8), ({"ratio": 10}, 0.25, 8)]
STACKS = ["ddp", "fsdp", "fsdp bf16", "fsdp frozen", "fsdp bf16 frozen"]
WAYS = ["context", "wrap first", "wrap last"]  # before or after DDP or fully_shard
CASES = list(itertools.product(STACKS, WAYS, range(len(SETTINGS))))


class Outcome(NamedTuple):
    gradients: list[torch.Tensor]
    held: int
    gathered: int  # bytes of the inner layers' whole weights that outlive the forward pass
    reports: list[slimtorch.Report]  # of each step: FSDP2 makes its gathered tensors in the first


class Product(nn.Module):
    """Saves a view of its weight, and a tensor computed from that weight alone."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        return nn.functional.linear(x @ self.weight.t(), self.weight * 2)


def build(stack):
    """Every weight but the first is large enough to be packed."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(
            nn.Conv2d(n, 32, 3, 1, 1, bias=False),
            nn.BatchNorm2d(32, track_running_stats=False),  # FSDP2 does not cast buffers
            nn.ReLU(),
        )
        for n in (3, 32, 32, 32)
    ]
    head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(2), nn.Linear(256, 64), Product(64))
    model = nn.Sequential(*blocks, head)
    if "frozen" in stack:
        model[2].requires_grad_(False)
        head[2].requires_grad_(False)
    return model


def distribute(model, stack, mesh):
    if stack == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bf16" in stack else None, torch.float32)
    for part in (*model[1:], model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`. torch's profiler would miss what gloo's threads free."""

    _fields_ = [("fields", ctypes.c_size_t * 10)]

    @classmethod
    def in_use(cls):
        read = ctypes.CFUNCTYPE(cls)(("mallinfo2", ctypes.CDLL(None)))
        fields = read().fields
        return fields[4] + fields[7]  # hblkhd and uordblks


def train(model, x, saved, context):
    """Several steps on one batch, without an optimizer, then a forward pass that is dropped."""
    reports, weights = [], []
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Product):
            layer.register_forward_pre_hook(lambda layer, _: weights.append(layer.weight))

    def forward():
        with context:
            return project(model(x))

    for _ in range(STEPS):
        model.zero_grad()
        forward().backward()
        reports.append(saved.report())
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    whole = [g.full_tensor() if isinstance(g, DTensor) else g for g in grads]
    loss = forward()
    reports.append(saved.report())
    gathered = sum(weight.untyped_storage().nbytes() for weight in weights)
    dist.barrier()
    before = Heap.in_use()
    del loss
    return Outcome(whole, before - Heap.in_use(), gathered, reports)


def run_case(stack, way, settings, x, mesh):
    model, saved = build(stack), slimtorch.compress_activations(**settings)
    if way == "wrap first":
        slimtorch.wrap(model, saved)
    model = distribute(model, stack, mesh)
    if way == "wrap last":
        slimtorch.wrap(model, saved)
    return train(model, x, saved, saved if way == "context" else contextlib.nullcontext())


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.disable()  # or it frees earlier cases during a measurement
    warnings.simplefilter("error", slimtorch.LowSavingWarning)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(rank)
    batch, outcomes = images(count=8), {}
    for stack in STACKS:
        x = batch.bfloat16() if "bf16" in stack else batch
        outcomes[stack, "exact"] = run_case(stack, "context", {"enabled": False}, x, mesh)
        saved = slimtorch.compress_activations()
        outcomes[stack, "alone"] = train(build(stack).to(x.dtype), x, saved, saved)
        for way, (setting, (options, *_)) in itertools.product(WAYS, enumerate(SETTINGS)):
            outcomes[stack, way, setting] = run_case(stack, way, options, x, mesh)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), RANKS)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(RANKS)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ranks_agree_on_a_gradient_close_to_the_exact_one(ranks, case):
    stack, _, setting = case
    first, second = (outcomes[case].gradients for outcomes in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    pairs = zip(first, ranks[0][stack, "exact"].gradients, strict=True)
    assert measure.relative_error(pairs) <= SETTINGS[setting][1]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_heap_shows_the_saving_that_is_reported(ranks, case):
    stack, _, setting = case
    for outcomes in ranks:
        held, report = outcomes[case].held, outcomes[case].reports[-1]
        freed = outcomes[stack, "exact"].held - held
        assert report.ratio >= SETTINGS[setting][2] / (2 if "bf16" in stack else 1)
        assert freed == pytest.approx(report.bytes_before - report.bytes_after, abs=50_000)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gathered_parameters_are_neither_held_nor_counted(ranks, case):
    """Each layer saves the bytes that it saves in one process, where weights are the caller's."""
    distributed, alone = (
        [[own.bytes_before for own in r.by_layer().values()] for r in ranks[0][key].reports]
        for key in (case, (case[0], "alone"))
    )
    assert distributed == alone
    assert case[0] == "ddp" or ranks[0][case].gathered == 0
