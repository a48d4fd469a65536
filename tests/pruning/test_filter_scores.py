import pytest
import slimtorch
import torch

POWERS = [1, 2, "max"]


def formula(weight, gamma, p):
    sizes = weight.double().abs()
    maps = sizes.amax(1) if p == "max" else (sizes**p).sum(1)
    return maps.reshape(len(weight), -1).norm(dim=1) * gamma.double().abs()


def test_a_known_filter():
    weight = torch.tensor([[[[1.0, -2]], [[-1, 0]]]])  # two channels of 1 x 2
    scores = [slimtorch.filter_scores(weight, torch.tensor([-3.0]), p=p).item() for p in POWERS]
    assert scores == pytest.approx([3 * 8**0.5, 3 * 20**0.5, 3 * 5**0.5])


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(5, 7), (3, 1, 9), (4, 600, 3, 3), (2, 3, 2, 3, 4)])
def test_matches_the_formula(p, dtype, shape, device):
    weight = (torch.randn(shape) * 300).to(device, dtype)  # its squares overflow float16
    gamma = torch.randn(shape[0], device=device)
    for layout in weight, weight.movedim(1, -1).contiguous().movedim(-1, 1):
        scores = slimtorch.filter_scores(layout, gamma, p=p)
        assert scores.dtype == torch.promote_types(dtype, torch.float32)
        torch.testing.assert_close(scores.double(), formula(weight, gamma, p), rtol=1e-5, atol=0)


@pytest.mark.parametrize("p", POWERS)
def test_gradients(p, device):
    weight = torch.randn(3, 4, 2, 2, device=device).double().requires_grad_()
    gamma = torch.randn(3, device=device).double().requires_grad_()
    for inputs in (weight, gamma), (weight,):
        assert torch.autograd.gradcheck(lambda *a: slimtorch.filter_scores(*a, p=p), inputs)
        assert torch.autograd.gradgradcheck(lambda *a: slimtorch.filter_scores(*a, p=p), inputs)


@pytest.mark.parametrize("p", POWERS)
def test_a_zeroed_filter_has_no_gradient(p, device):
    weight = torch.zeros(2, 3, 3, 3, device=device, dtype=torch.float16, requires_grad=True)
    gamma = torch.tensor([0.0, 2], device=device, requires_grad=True)
    slimtorch.filter_scores(weight, gamma, p=p).sum().backward()
    assert not weight.grad.any()
    assert not gamma.grad.any()


def test_as_a_penalty_under_compile_autocast_and_compression(device):
    weight = torch.randn(64, 64, 3, 3, device=device, requires_grad=True)
    [wanted] = torch.autograd.grad(slimtorch.filter_scores(weight).sum(), weight)
    compiled = torch.compile(slimtorch.filter_scores, fullgraph=True, backend="aot_eager")
    for scores in slimtorch.filter_scores, compiled:
        with torch.autocast(device), slimtorch.compress_activations():
            loss = scores(weight).sum()
        torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], wanted)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0],), TypeError, "weight must be a float tensor .* got list"),
        ((torch.ones(2, 2).long(),), TypeError, "got torch.int64"),
        ((torch.ones(3),), ValueError, r"weight must be \(filters, channels, ...\), got \(3,\)"),
        ((torch.ones(3, 2), torch.ones(2)), ValueError, r"gamma must have shape \(3,\) .* \(2,\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        slimtorch.filter_scores(*arguments)
