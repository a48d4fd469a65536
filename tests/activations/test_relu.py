"""The ReLU that stands in for torch's behaves as torch's does."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from slimtorch import compress_activations
from steps import compare, leaf, project
from torch import nn


@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("reduce", [project, torch.sum, lambda y: project(y.mT)])
def test_gradients_are_exact_at_zeros_and_in_any_layout(device, followed, inplace, reduce):
    x, layer = leaf(4, 8, 20, 20, device=device), nn.Conv2d(8, 8, 1).to(device)
    x.data[:, 0], x.data[:, 1], x.data[0, 2, :2] = -0.0, 0.0, 1e-40
    x.data[1, 1, 3, 3], x.data[1, 0, 3, 3] = 1, -math.inf

    def loss():
        h = nn.ReLU(inplace)(x.clone())
        return reduce(h) + (project(layer(h)) if followed else 0)

    assert compare(loss, [x])[0] == [0]


def test_a_nan_passes_its_gradient():
    x = torch.full((128, 64), math.nan, requires_grad=True)
    with compress_activations():
        y = x.clone().relu()
    y.sum().backward()
    assert (x.grad == 1).all()


def test_a_second_backward_raises_the_usual_error():
    with compress_activations():
        loss = (leaf(128, 64) + 1).relu().sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_leaf_is_refused_in_place_and_left_as_it_was():
    x = leaf(128, 64)
    with compress_activations(), pytest.raises(RuntimeError, match="leaf Variable"):
        x.relu_()
    assert x.min() < 0


def test_batched_gradients_and_forward_mode():
    x = leaf(128, 64)
    with compress_activations(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x)).clone().relu()
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, (x > 0).float())
    with compress_activations():
        y = x.clone().relu()
    [grads] = torch.autograd.grad(y, x, torch.ones(3, 128, 64), is_grads_batched=True)
    assert torch.equal(grads, (x > 0).float().expand(3, -1, -1))
