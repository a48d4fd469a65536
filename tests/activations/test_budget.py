"""`compress_activations(ratio=...)`."""

import copy
import io
import json
import math
import pickle
import random
import re
import warnings

import pytest
import slimtorch
import torch
import torchvision
from slimtorch import compress_activations
from slimtorch.activations import measure
from slimtorch.activations.allocation import Claim, allocate
from slimtorch.ops import fixed, streams
from steps import compare, gradients, images, leaf, project, small_cnn
from torch import nn


def step(context, model, x):
    return gradients(lambda: project(model(x)), model.parameters(), context)[1]


def error(approximate, exact):
    return measure.gradient_error(dict(enumerate(approximate)), dict(enumerate(exact)))


def trained(ratio=16, steps=3):
    model, x, saved = small_cnn(), images(), compress_activations(ratio=ratio)
    model[7].p = 0
    for _ in range(steps):
        step(saved, model, x)
    return model, x, saved


@pytest.mark.parametrize("ratio", [6, 16, 22])
def test_the_allocator_sees_the_ratio_from_the_first_step_on(device, ratio):
    model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last)
    x = images(device, 8, 128).contiguous(memory_format=torch.channels_last)
    saved = compress_activations(ratio=ratio)

    def memory(context):
        def forward():
            with context:
                return project(model(x))

        return measure.step_memory(forward, torch.Tensor.backward, torch.device(device))

    memory(compress_activations(enabled=False))  # makes the gradients and any workspace
    plain = memory(compress_activations(enabled=False))
    first, _, third = (memory(saved) for _ in range(3))
    assert ratio * 0.95 < plain.held / first.held
    assert ratio < plain.held / third.held < ratio * 1.05
    assert first.peak < third.peak * 1.05  # though the first is probed


def test_learning_moves_bits_to_where_the_gradient_needs_them():
    """One branch's input is all but constant over its runs, so its noise hardly matters."""

    class Branches(nn.ModuleList):
        def forward(self):
            return ((self[0](x * 0.1 + offset) + self[1](x + 0)) * weights).sum()

    x, offset = leaf(1024, 64), torch.randn(16, 64).repeat_interleave(64, 0)
    weights = torch.randn(1024, 64)
    model = Branches(nn.Linear(64, 64, bias=False) for _ in range(2))
    saved = compress_activations(ratio=12)
    exact = gradients(model, model.parameters())[1]
    errors = [error(gradients(model, model.parameters(), saved)[1], exact) for _ in range(3)]
    quiet, loud = (saved.report().by_layer()[name].bytes_after for name in "01")
    assert loud > 1.5 * quiet
    assert errors[2].overall < errors[0].overall * 0.7


def test_a_probed_step_gives_the_gradients_of_a_plain_one(monkeypatch):
    model, x = small_cnn(), images()
    probed = step(compress_activations(ratio=16), model, x)
    monkeypatch.setattr("slimtorch.activations.planner.Planner.probe", lambda self: None)
    assert all(map(torch.equal, probed, step(compress_activations(ratio=16), model, x)))


def test_noise_is_new_for_each_micro_batch_and_averages_out():
    model, x, saved = trained(20)
    exact, draws = step(None, model, x), []
    for _ in range(40):
        with saved:
            loss = project(model(x))
        draws.append(torch.autograd.grad(loss, list(model.parameters())))
    mean = [torch.stack(each).mean(0) for each in zip(*draws, strict=True)]
    assert error(mean, exact).overall < error(draws[0], exact).overall / 3.5


@pytest.mark.parametrize("settings", [{}, {"ratio": 16}])
def test_ranks_with_one_seed_get_noise_of_their_own(monkeypatch, settings):
    model, x, draws = small_cnn(), images(), []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        draws.append(step(compress_activations(**settings), model, x)[0])
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_the_budget_holds_when_batches_and_models_change():
    saved, models = (
        compress_activations(ratio=14),
        [small_cnn(), nn.Sequential(small_cnn(width=32)[:7])],
    )
    for _ in range(30):
        x = images(count=int(torch.randint(4, 20, ())), size=4 * int(torch.randint(6, 12, ())))
        step(saved, models[int(torch.rand(()) < 0.3)], x)
        assert 14 * 0.95 < saved.report().ratio < 14 * 1.2


def test_a_ratio_out_of_reach_says_what_can_be_met():
    model, x = small_cnn(), images()
    with pytest.warns(slimtorch.LowSavingWarning, match="ratio=200 cannot be met") as caught:
        errors, report = compare(lambda: project(model(x)), model.parameters(), ratio=200)
    assert max(errors) < 2
    reach = float(re.search(r"ratio=([\d.]+) can be", str(caught[0].message))[1])
    assert report.ratio * 0.95 < reach < report.ratio
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved = compress_activations(ratio=reach)
        for _ in range(2):
            step(saved, model, x)
    assert saved.report().ratio >= reach


def test_the_warning_names_what_stays_exact():
    x = leaf(256, 256)
    with pytest.warns(match="ratio=1 can be.*read by exp"), compress_activations(ratio=8):
        x.exp()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(state):
    fresh = compress_activations(ratio=16)
    fresh.load_state_dict(state)
    return fresh


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda saved: resumed(through_a_file(saved.state_dict())),
        lambda saved: resumed(json.loads(json.dumps(saved.state_dict()))),
        lambda saved: pickle.loads(pickle.dumps(saved)),
        copy.deepcopy,
    ],
)
def test_a_resumed_run_goes_on_bit_for_bit(duplicate):
    model, x, saved = trained()
    other = duplicate(saved)
    assert all(map(torch.equal, step(saved, model, x), step(other, model, x)))


def test_version_1_of_the_state_opens():
    budget = {"passes": 7, "sensitivities": {"1#1": 0.5}, "items": [["1#1", 64, 2]]}
    state = {"version": 1, "budget": {**budget, "bytes_before": 524288, "other_bytes": 128}}
    assert resumed(state).state_dict() == state
    assert resumed(compress_activations().state_dict()).state_dict()["budget"]["passes"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: [state], "must come from .* got list"),
        (lambda state: {"weight": 1}, r"got keys \['weight'\]"),
        (lambda state: state | {"version": 2}, "version 2.*upgrade"),
        (lambda state: state | {"budget": {"passes": 1}}, "damaged.*sensitivities"),
        (lambda state: state | {"budget": state["budget"] | {"items": [["a", 1, 99]]}}, "99"),
        (lambda state: state | {"budget": state["budget"] | {"sensitivities": {"a": -1}}}, "-1"),
    ],
)
def test_a_bad_state_is_refused_whole(change, message):
    saved = trained()[2]
    state = saved.state_dict()
    with pytest.raises(ValueError, match=message):
        saved.load_state_dict(change(state))
    assert saved.state_dict() == state


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"ratio": 0.25}, ValueError, "ratio must be .* 0.25"),
        ({"ratio": math.inf}, ValueError, "ratio must be finite"),
        ({"ratio": math.nan}, ValueError, "nan"),
        ({"ratio": "24"}, TypeError, "ratio must be a number, got '24'"),
        ({"ratio": 8, "threshold": 0.5}, ValueError, "not both; got 0.5 and 8"),
    ],
)
def test_bad_settings(options, kind, message):
    with pytest.raises(kind, match=message):
        compress_activations(**options)


def test_an_overflow_reaches_the_gradients_and_not_the_plan():
    model, x, saved = trained(steps=1)
    state = saved.state_dict()["budget"]["sensitivities"]
    bad = x.clone()
    bad[0, 0, 0, 0] = math.inf
    assert not step(saved, model, bad)[0].isfinite().all()
    assert saved.state_dict()["budget"]["sensitivities"] == state


def test_check_takes_a_ratio_and_a_wrapped_model():
    model, x = slimtorch.wrap(small_cnn()), images()
    result = slimtorch.check(model, lambda model: model(x).sum(), ratio=16)
    assert 16 < result.saving < 17.5
    assert slimtorch.context_of(model)


def test_an_allocation_fits_and_wastes_little():
    for seed in range(50):
        rng = random.Random(seed)
        claims = [
            Claim(rng.randint(1, 500), rng.choice([2, 8, 20]), 10 ** rng.uniform(-2, 2))
            for _ in range(30)
        ]
        least = sum(fixed.nbytes(claim.tiles, claim.floor) for claim in claims)
        budget = least * rng.uniform(1, 2)
        pairs = list(zip(claims, allocate(claims, budget), strict=True))
        assert all(claim.floor <= rate <= 32 for claim, rate in pairs)
        assert budget * 0.99 < sum(fixed.nbytes(c.tiles, rate) for c, rate in pairs) <= budget
        assert allocate(claims, 0) == [claim.floor for claim in claims]


class NoReads(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the ops as a CUDA graph would, and refuses those that read a value on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not dynamic & set(func.tags), func
        assert func is not torch.ops.slimtorch.encode.default
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            pairs = zip(
                *map(torch.utils._pytree.tree_leaves, (result, func(*args, **kwargs))), strict=True
            )
            for old, new in pairs:
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def test_a_recorded_step_replays_with_new_inputs_and_new_noise(monkeypatch):
    model, x, saved = trained()
    with monkeypatch.context() as patch, NoReads() as graph:
        patch.setattr(streams, "is_capturing", lambda device=None: True)
        recorded = step(saved, model, x)
    assert saved.report().ratio > 15
    x.copy_(images())
    exact, draws = step(None, model, x), []
    for _ in range(2):
        with torch.no_grad():
            graph.replay()
        draws.append([g.clone() for g in recorded])
        assert error(recorded, exact).median < 0.5
    assert not torch.equal(draws[0][0], draws[1][0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_step_is_captured_in_a_cuda_graph():
    model, x, saved = small_cnn("cuda"), images("cuda"), compress_activations(ratio=16)
    model[7].p = 0

    def run():
        with saved:
            loss = model(x).square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        recorded = run()
    assert saved.report().ratio > 15
    x.copy_(images("cuda"))
    exact, draws = torch.autograd.grad(model(x).square().sum(), list(model.parameters())), []
    for _ in range(2):
        graph.replay()
        draws.append(recorded[0].clone())
        assert error(recorded, exact).median < 0.5
    assert not torch.equal(*draws)
