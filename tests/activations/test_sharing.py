"""Tensors that are saved twice, sliced, expanded or changed in place."""

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from steps import compare, forms, leaf, project
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


def bytes_after(loss_fn):
    with slimtorch.compress_activations() as saved:
        loss = loss_fn()
    assert loss.requires_grad
    return sum(row.bytes_after for row in saved.report().rows if row.form != "exact")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_three_projections_store_their_input_once(device, autocast, transposed):
    x, layers = leaf(4, 96, 64, device=device), [nn.Linear(64, 8).to(device) for _ in range(3)]

    def loss(count):
        h = (x + 1).transpose(0, 1) if transposed else x + 1
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return sum(project(layer(h)) for layer in layers[:count])

    assert bytes_after(lambda: loss(3)) == bytes_after(lambda: loss(1)) > 0
    assert max(compare(lambda: loss(3), [layer.weight for layer in layers])[0]) < 0.5


@pytest.mark.parametrize("delayed", [False, True])
def test_a_relu_and_a_convolution_share_one_copy_with_an_exact_mask(device, delayed):
    x, layer = leaf(4, 8, 20, 20, device=device), nn.Conv2d(8, 8, 3).to(device)

    def loss():
        h = x.relu()
        other = x[0, 0].exp().sum() if delayed else 0  # by now the mask has been stored alone
        return project(layer(h)) + other

    errors, report = compare(loss, [x, layer.weight])
    assert errors[0] == 0
    assert 0 < errors[1] < 0.5
    assert [row.bytes_before for row in report.rows if row.form != "exact"] == [x.nbytes]
    assert "mask" not in forms(report)


@pytest.mark.parametrize("exact_first", [False, True])
def test_an_exact_reader_makes_a_packed_copy_needless(exact_first):
    x, layer = leaf(256, 64), nn.Linear(64, 8)
    readers = [torch.sin, layer][:: 1 if exact_first else -1]

    def loss():
        h = x.relu()
        return sum(project(reader(h)) for reader in readers)

    errors, report = compare(loss, [x, layer.weight])
    assert errors == [0, 0]
    assert (report.bytes_before, report.bytes_after) == (x.nbytes, x.nbytes)


def test_readers_with_different_channels_get_exact_values():
    x, layer, norm = leaf(8, 32, 64), nn.Linear(64, 8), nn.BatchNorm1d(32)

    def loss():
        h = x + 1
        return project(layer(h)) + project(norm(h))

    errors, report = compare(loss, [x, layer.weight, norm.weight])
    assert errors == [0, 0, 0]
    assert "two different dimensions" in str(report)


def test_slices_and_reused_addresses_are_told_apart(device):
    x, layer = leaf(4, 16, 20, 20, device=device), nn.Conv2d(8, 8, 3).to(device)

    def loss():
        h = x + 1
        slices = [h[:, :8], h[:, 8:], h[:2, ::2], h[2:, ::2], h[:, :8].mT, h.view(8, 8, 20, 20)[:4]]
        fresh = sum(project(layer(x[:, :8] + i)) for i in range(6))
        return fresh + sum((i + 1) * project(layer(part)) for i, part in enumerate(slices))

    errors, report = compare(loss, [x, layer.weight], threshold=0)
    assert errors == [0, 0]
    assert forms(report) <= {"packed", "shape"}


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h.contiguous(memory_format=torch.channels_last),
        lambda h: h[:1].expand(4, -1, -1, -1),
        lambda h: h[:, :, 1::2],
        lambda h: h.contiguous(memory_format=torch.channels_last)[:, :, 2:],
        lambda h: h.mT,
    ],
)
def test_backward_gets_the_strides_that_were_saved(device, view):
    x, layer = leaf(4, 8, 32, 32, device=device), nn.Conv2d(8, 8, 3).to(device)
    with slimtorch.compress_activations(0):
        h = view(x + 1)
        y = layer(h)
    assert y.grad_fn._saved_input.stride() == h.stride()
    assert torch.equal(y.grad_fn._saved_input, h)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_attention_with_a_broadcast_mask(device, dtype):
    x = leaf(2, 8, 361, 16, device=device)

    def loss():
        mask = (torch.randn(1, 8, 1, 361, device=device) + 1).relu().to(dtype)
        return project(F.scaled_dot_product_attention(x + 1, x + 2, x + 3, mask))

    assert compare(loss, [x], threshold=0)[0][0] < 1e-6
    assert compare(loss, [x])[0][0] < 0.1


@pytest.mark.parametrize("op", [lambda b: b * b, torch.relu_, lambda b: b.relu_() + 0 * b.sum()])
def test_a_change_in_place_raises_the_usual_error(op):
    with slimtorch.compress_activations():
        b = leaf(128, 64) + 1
        y = op(b)
        b.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_packed_tensor_keeps_the_values_from_before_a_change():
    x, layer = leaf(128, 64), nn.Linear(64, 8)

    def loss(change):
        h = x + 1
        first = project(layer(h))
        return first + project(layer(change(h)))

    [expected] = torch.autograd.grad(loss(lambda h: h * 3), layer.weight)
    with slimtorch.compress_activations(0):
        total = loss(lambda h: h.mul_(3))
    assert torch.equal(torch.autograd.grad(total, layer.weight)[0], expected)


def test_a_weight_that_an_optimizer_changed_raises_the_usual_error():
    layer = nn.Linear(64, 8)
    with slimtorch.compress_activations():
        y = layer(leaf(128, 64) + 1)
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
