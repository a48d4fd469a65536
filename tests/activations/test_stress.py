"""Long runs, and steps that fail halfway."""

import gc
import sys

import pytest
import torch
from slimtorch import compress_activations
from steps import gradients, images, project, resident_bytes, same, small_cnn
from torch import nn


def census():
    """Python's objects and memory blocks, and the process's bytes."""
    objects = len(gc.get_objects())
    gc.collect()  # empties Python's free lists, which torch 2.11 takes thousands of steps to fill
    return objects, sys.getallocatedblocks(), resident_bytes()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("settings", [{"threshold": 0.6}, {"ratio": 8}])
def test_memory_is_flat_over_2000_steps(settings):
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
    x, saved = torch.randn(128, 4), compress_activations(**settings)
    y, optimizer = x.prod(1, keepdim=True).sign(), torch.optim.SGD(model.parameters(), 0.1)

    def train(steps):
        for _ in range(steps):
            with saved:
                loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item(), census()

    (first, early), (last, late) = train(600), train(1400)
    objects, blocks, nbytes = (b - a for a, b in zip(early, late, strict=True))
    assert last < first
    assert saved.report().ratio > 4
    assert objects < 100
    assert blocks < 700  # half a block for each step
    assert nbytes < 2 << 20  # a step saves 32 KB


class Failing(torch.utils._python_dispatch.TorchDispatchMode):
    """Raises at the op of this number, be it the model's, autograd's or slimtorch's."""

    def __init__(self, number, kind):
        super().__init__()
        self.left, self.kind = number, kind

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise self.kind("planted")
        return func(*args, **kwargs or {})


def assert_closed(model):
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert model._compiled_call_impl is None
    assert torch._inductor.config.custom_partitioner_fn is None
    assert torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")
@pytest.mark.parametrize(
    ("settings", "kind"), [({}, KeyboardInterrupt), ({"ratio": 8}, torch.OutOfMemoryError)]
)
def test_a_failure_at_any_op_leaves_nothing_behind(settings, kind):
    model, x = small_cnn()[:5], images(size=16)

    def step(context):
        return gradients(lambda: project(model(x)), model.parameters(), context)[1]

    wanted = step(compress_activations(**settings))
    with Failing(-1, kind) as counter:
        step(compress_activations(**settings))
    for number in range(0, -1 - counter.left, 2):
        saved = compress_activations(**settings)
        fresh = saved.state_dict()
        with pytest.raises(kind, match="planted"), Failing(number, kind):
            step(saved)
        assert_closed(model)
        saved.load_state_dict(fresh)
        assert same(step(saved), wanted), number


def test_a_context_goes_on_after_an_error_in_an_excluded_layer():
    model, x = small_cnn(), images()
    saved = compress_activations(exclude="0")
    wanted = gradients(lambda: project(model(x)), model.parameters(), saved)[1]
    report = saved.report()

    def loss():
        with pytest.raises(RuntimeError, match="channels"):
            model(torch.ones(2, 5, 8, 8))
        return project(model(x))

    assert same(gradients(loss, model.parameters(), saved)[1], wanted)
    assert saved.report() == report
    assert_closed(model)
