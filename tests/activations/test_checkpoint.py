"""`slimtorch.checkpoint`."""

import contextlib

import pytest
import slimtorch
import torch
import torch.utils.checkpoint
from slimtorch.activations import measure
from steps import gradients, leaf, project
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


def blocks(device="cpu", count=6):
    return nn.ModuleList(
        nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.1))
        for _ in range(count)
    ).to(device)


def run(model, x, checkpoint, **options):
    h = x + 1
    for block in model:
        h = checkpoint(lambda h, block=block: h + block(h), h, **options)
    return project(h)


def step(model, x, checkpoint, context=None, **options):
    torch.manual_seed(1)
    model.zero_grad()
    with context or contextlib.nullcontext():
        loss = run(model, x, checkpoint, **options)
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters()}


def call(function, *args):
    return function(*args)


@pytest.mark.parametrize("settings", [None, {}, {"ratio": 3}])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_holds_less_than_torchs_for_a_small_error(device, reentrant, settings):
    model, x = blocks(device), leaf(8, 64, 128, device=device)
    context = None if settings is None else slimtorch.compress_activations(**settings)
    loss, exact = step(model, x, call)
    ours, approximate = step(model, x, slimtorch.checkpoint, context, use_reentrant=reentrant)
    assert torch.equal(loss, ours)
    assert 0 < measure.gradient_error(approximate, exact).median < 0.1

    def held(checkpoint, context):
        def forward():
            with context or contextlib.nullcontext():
                return run(model, x, checkpoint, use_reentrant=bool(reentrant))

        memory = measure.step_memory(forward, torch.Tensor.backward, torch.device(device))
        return memory.held - x.nbytes  # the projection's weights

    plain = held(torch.utils.checkpoint.checkpoint, None)
    assert plain / held(slimtorch.checkpoint, context) > (2.7 if device == "cpu" else 2)


@pytest.mark.parametrize("settings", [{"threshold": 0}, {"enabled": False}])
def test_the_context_can_make_it_exact(settings):
    model, x = blocks(), leaf(8, 64, 128)
    exact = step(model, x, call)[1]
    ours = step(model, x, slimtorch.checkpoint, slimtorch.compress_activations(**settings))[1]
    assert measure.gradient_error(ours, exact) == (0, 0)


def test_it_repeats_under_a_seed():
    model, x = blocks(), leaf(8, 64, 128)
    first, second = (step(model, x, slimtorch.checkpoint)[1] for _ in range(2))
    assert measure.gradient_error(first, second) == (0, 0)


def test_other_arguments_arrive_unchanged():
    x, table, seen = leaf(128, 64), torch.randn(128, 64), []

    def function(h, mask, steps, angles, nothing, *, scale):
        seen.append((mask, steps, angles, nothing, scale))
        return (h * angles * scale).masked_fill(mask, 0).sin(), "text"

    with slimtorch.compress_activations():
        given = table > 0, torch.arange(8192), table * 2, None
        y, text = slimtorch.checkpoint(function, x + 1, *given, scale=3, preserve_rng_state=False)
    y.sum().backward()
    assert text == "text"
    assert all(map(torch.equal, seen[1][:3], given))
    assert seen[1][3:] == (None, 3)


@pytest.mark.parametrize("outer", [slimtorch.checkpoint, torch.utils.checkpoint.checkpoint])
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_nests(outer, reentrant):
    model, x = blocks(), leaf(8, 64, 128)

    def nested(function, h):
        return outer(lambda h: slimtorch.checkpoint(function, h * 1), h, use_reentrant=reentrant)

    assert measure.gradient_error(step(model, x, nested)[1], step(model, x, call)[1]).median < 0.15


def test_it_compiles_and_runs_without_gradients():
    model, x = blocks(count=1).eval(), leaf(8, 64, 128)

    def forward(h):
        return slimtorch.checkpoint(model[0], h + 1)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    expected = gradients(lambda: project(model[0](x + 1)), [x])
    torch.testing.assert_close(gradients(lambda: project(compiled(x)), [x]), expected)
    with torch.no_grad():
        assert torch.equal(forward(x), model[0](x + 1))


def test_it_may_replace_torchs(monkeypatch):
    model, x = blocks(), leaf(8, 64, 128)
    expected = step(model, x, slimtorch.checkpoint)[1]
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", slimtorch.checkpoint)
    assert measure.gradient_error(
        step(model, x, torch.utils.checkpoint.checkpoint)[1], expected
    ) == (0, 0)


def test_a_bad_function():
    with pytest.raises(TypeError, match="function must be callable, got Tensor"):
        slimtorch.checkpoint(torch.ones(1))
