"""The saving is real, and nothing accumulates."""

import gc

import pytest
import slimtorch
import torch
import torchvision
from slimtorch.activations import measure
from steps import images, leaf, project, resident_bytes, small_cnn
from torch import nn


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_allocator_agrees_with_the_report_on_resnet18(device, layout):
    model = torchvision.models.resnet18().to(device, memory_format=layout)
    x, y = images(device, 8, 128).contiguous(memory_format=layout), torch.arange(8, device=device)
    saved = slimtorch.compress_activations()

    def held(context):
        def forward():
            with context:
                return nn.functional.cross_entropy(model(x), y)

        def backward(loss):
            torch.autograd.grad(loss, list(model.parameters()))

        backward(forward())  # allocates a GPU library's workspaces
        return measure.step_memory(forward, backward, torch.device(device)).held

    plain, slim = held(slimtorch.compress_activations(enabled=False)), held(saved)
    tolerance = 0.01 if device == "cpu" else 0.15  # the GPU's allocator hands out larger blocks
    assert plain / slim > 10
    assert plain == pytest.approx(saved.report().bytes_before, rel=tolerance)
    assert slim == pytest.approx(saved.report().bytes_after, rel=tolerance)


def live_tensor_bytes():
    return sum(o.numel() * o.element_size() for o in gc.get_objects() if type(o) is torch.Tensor)


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("one_context", [False, True])
def test_forwards_without_a_backward_leave_nothing_behind(device, one_context):
    model, x = small_cnn(device), images(device)
    outer, inner = (
        slimtorch.compress_activations(enabled=e) for e in (one_context, not one_context)
    )

    def forwards(count):
        for _ in range(count):
            if one_context:
                model(x)
            else:
                with inner:
                    model(x)
        return live_tensor_bytes(), len(gc.get_objects())

    with outer:
        (tensors, objects), (tensors_later, objects_later) = forwards(20), forwards(100)
    assert tensors_later == tensors
    assert objects_later - objects < 10


@pytest.mark.usefixtures("_no_collector")
def test_a_branch_that_never_reaches_the_loss_is_freed(device):
    model, x = small_cnn(device), images(device)
    sizes = []
    for _ in range(4):
        with slimtorch.compress_activations():
            h = model[:4](x)
            model[4:7](h).exp()
            loss = project(h)
        loss.backward()
        sizes.append(live_tensor_bytes())
    assert len(set(sizes)) == 1


def test_batches_of_changing_size_keep_memory_bounded(device):
    model, reserved = small_cnn(device, 32), []
    for step in range(200):
        x = images(device, 24 if step == 0 else int(torch.randint(2, 24, ())), 32)
        with slimtorch.compress_activations():
            loss = project(model(x))
        loss.backward()
        reserved.append(torch.cuda.memory_reserved() if device == "cuda" else resident_bytes())
    assert reserved[-1] - reserved[50] < 32 << 20


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_side_stream_under_allocation_churn():
    layer, x, side = (
        nn.Conv2d(32, 32, 3, padding=1).cuda(),
        leaf(16, 32, 64, 64, device="cuda"),
        torch.cuda.Stream(),
    )

    def gradient(context):
        with context:
            h = x.relu()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)
                y = layer(layer(h).relu())
            del h
            for _ in range(8):
                torch.full_like(x, torch.nan)
            torch.cuda.current_stream().wait_stream(side)
            loss = project(y)
        return torch.autograd.grad(loss, [x, layer.weight])

    expected = gradient(slimtorch.compress_activations(enabled=False))
    for _ in range(5):
        torch.testing.assert_close(
            gradient(slimtorch.compress_activations(0)), expected, rtol=1e-3, atol=1e-2
        )
