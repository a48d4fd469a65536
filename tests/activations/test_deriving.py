"""Values that backward rebuilds from others, and those that it must not."""

import math
import random
import weakref

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.activations.planner import Planner
from steps import compare, forms, leaf, project
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")

FINE = [{"threshold": 0.002}, {"ratio": 1}]
ERROR = 0.03  # under those settings; a wrong derivation gives 0.2 or more


def scrambled(module, least=0):
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.ndim == 1:
            tensor.data.uniform_(0.5, 2)
    if getattr(module, "weight", None) is not None and module.weight.ndim == 1:
        module.weight.data[::3] *= -1
        module.weight.data[1] = least
    return module


class WrittenRmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        h = x.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)


def written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


MAP_NORMS = {
    "batch": lambda: nn.BatchNorm2d(16),
    "batch, eval": lambda: nn.BatchNorm2d(16).eval(),
    "batch, no affine": lambda: nn.BatchNorm2d(16, affine=False),
    "group": lambda: nn.GroupNorm(4, 16),
}
TOKEN_NORMS = {
    "layer": lambda: nn.LayerNorm(96),
    "layer, no bias": lambda: nn.LayerNorm(96, bias=False),
    "rms": lambda: nn.RMSNorm(96),
    "written rms": lambda: WrittenRmsNorm(96),
}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu in place": torch.relu_,
    "relu6": F.relu6,
    "relu6 in place": nn.ReLU6(inplace=True),
    "leaky relu": nn.LeakyReLU(0.2),
    "leaky relu in place": nn.LeakyReLU(0.2, inplace=True),
    "gelu": F.gelu,
    "tanh gelu": nn.GELU("tanh"),
    "silu": F.silu,
    "silu in place": nn.SiLU(inplace=True),
    "hardswish in place": nn.Hardswish(inplace=True),
    "mish": F.mish,
}


def packed_layers(report):
    return [name for name, own in report.by_layer().items() if "packed" in forms(own)]


@pytest.mark.parametrize("settings", FINE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", MAP_NORMS)
def test_a_norm_and_its_activation_store_one_tensor(device, norm, activation, settings):
    layout = torch.contiguous_format if norm == "group" else torch.channels_last
    x = (torch.randn(4, 16, 11, 11, device=device) * 2 + 1).contiguous(memory_format=layout)
    norm, layer = scrambled(MAP_NORMS[norm]().to(device)), nn.Conv2d(16, 8, 3).to(device)
    errors, report = compare(
        lambda: project(layer(ACTIVATIONS[activation](norm(x + 1)))),
        [x.requires_grad_(), layer.weight, *norm.parameters()],
        **settings,
    )
    assert max(errors) < ERROR * (4 if "hardswish" in activation else 1)  # its slope jumps
    assert packed_layers(report) == [type(norm).__name__]


@pytest.mark.parametrize("settings", FINE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
@pytest.mark.parametrize("norm", TOKEN_NORMS)
def test_projections_derive_their_input_from_a_norm(device, norm, dtype, settings):
    autocast, dtype = dtype == "autocast", torch.float32 if dtype == "autocast" else dtype
    norm = scrambled(TOKEN_NORMS[norm]().to(device, dtype))
    layers = nn.ModuleList(nn.Linear(96, 8) for _ in range(3)).to(device, dtype)
    x = (torch.randn(3, 50, 96) * torch.rand(3, 50, 1) * 9).to(device, dtype).requires_grad_()

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            h = norm(x + 1)
            return sum(project(layer(h)) for layer in layers)

    errors, report = compare(loss, [x, *layers.parameters(), *norm.parameters()], **settings)
    assert max(errors) < ERROR
    assert packed_layers(report) == [type(norm).__name__]
    assert sum(report.exact_bytes().values()) < x.nbytes / 8


@pytest.mark.parametrize("norm", TOKEN_NORMS)
@pytest.mark.parametrize("given", [nn.Parameter, lambda x: x, lambda x: x.requires_grad_()])
def test_a_norm_of_the_callers_tensor(norm, given):
    x, norm, layer = given(torch.randn(150, 96) * 5), TOKEN_NORMS[norm](), nn.Linear(96, 8)
    errors, _ = compare(lambda: project(layer(norm(x))), [norm.weight, layer.weight], **FINE[0])
    assert max(errors) < ERROR


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("function", "saving"),
    [
        (F.gelu, 12),
        (nn.SiLU(inplace=True), 12),
        (written_gelu, 25),
        (lambda x: x * torch.sigmoid(1.702 * x), 14),
        (lambda x: F.dropout(F.gelu(x), 0.2), 10),
        (swiglu, 9),
    ],
)
def test_an_activation_function_stores_its_input_alone(device, function, saving):
    x = leaf(256, 128, device=device)
    layer = nn.Linear(function(x + 0).size(1), 8).to(device)
    errors, report = compare(lambda: project(layer(function(x + 0))), [x, layer.weight])
    assert 0 < max(errors) < 0.15
    assert report.ratio > (saving if device == "cpu" else saving * 0.7)


@pytest.mark.parametrize("gain", [1, 40])
def test_a_steep_function_gets_a_finer_input(gain):
    x, layer = leaf(256, 64), nn.Linear(64, 8)
    scale = torch.full((64,), float(gain))
    for function in (lambda h: torch.tanh(h * gain), lambda h: F.gelu(h * scale)):

        def loss(function=function):
            h = x + 0
            return project(layer(h)) + project(layer(function(h) * h))

        assert compare(loss, [x])[0][0] < 0.1


def test_a_large_scale_behind_a_norm_gets_a_finer_input():
    x, norm, layer = leaf(8, 16, 12, 12), nn.BatchNorm2d(16), nn.Conv2d(16, 8, 1)
    nn.init.constant_(norm.weight, 10)
    assert compare(lambda: project(layer(F.silu(norm(x + 1)))), [x])[0][0] < 0.05


def add_in_place(out, identity):
    out += identity
    return out.relu_()


def write_unseen(out, identity):
    out.data.add_(identity.data)
    return out.relu_()


def write_through_numpy(out, identity):
    out.detach().numpy()[:] = identity.detach().numpy()
    return out


def write_to_a_slice(out, identity):
    out[:, :8] = identity[:, :8]
    return out


@pytest.mark.parametrize("settings", FINE)
@pytest.mark.parametrize(
    "change", [add_in_place, write_unseen, write_through_numpy, write_to_a_slice]
)
def test_a_changed_output_is_not_rebuilt_from_its_norm(change, settings):
    x, identity = leaf(4, 16, 12, 12), leaf(4, 16, 12, 12)
    norm, layer = nn.BatchNorm2d(16), nn.Conv2d(16, 8, 3)
    errors, report = compare(
        lambda: project(layer(change(norm(x + 1), identity))), [x, layer.weight], **settings
    )
    assert max(errors) < ERROR
    assert "derived" not in forms(report)


@pytest.mark.parametrize("size", [4, 24])
@pytest.mark.parametrize("exclude", [(), nn.ReLU6])
def test_the_output_of_relu6_may_change_in_place(size, exclude):
    x, activation = leaf(4, 4, size, size), nn.ReLU6()
    errors, _ = compare(lambda: project(activation(x * 5).mul_(-2)), [x], exclude=exclude)
    assert errors == [0]


@pytest.mark.parametrize("activation", [torch.relu_, F.silu])
def test_a_norms_input_is_freed_before_the_next_layer_allocates(activation):
    x, norm, layer = leaf(8, 16, 32, 32), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
    alive = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.conv2d:
                alive.append(storage() is not None)
            return func(*args, **kwargs or {})

    with Spy(), slimtorch.compress_activations() as saved:
        h = x + 1
        with torch._C.DisableTorchFunction():
            storage = weakref.ref(h.untyped_storage())
        h = layer(h := activation(h := norm(h)))
    assert alive == [False]
    assert packed_layers(saved.report()) == ["BatchNorm2d"]


def test_a_frozen_norm_in_eval_keeps_no_values(device):
    x = leaf(4, 16, 12, 12, device=device)
    norm = scrambled(nn.BatchNorm2d(16)).to(device).eval().requires_grad_(False)
    [error], report = compare(lambda: project(norm(x + 1).relu()), [x])
    assert error == 0
    assert report.ratio > 60


def test_a_value_is_still_derived_when_its_source_turns_exact():
    x, norm, layer = leaf(4, 16, 12, 12), scrambled(nn.BatchNorm2d(16)), nn.Conv2d(16, 8, 3)

    def loss():
        h = x + 1
        return project(layer(norm(h).relu())) + project(h.sin())

    errors, report = compare(loss, [x, layer.weight])
    assert max(errors) < 1e-5
    assert "derived" in forms(report)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_weight_is_cast_again_and_not_held(device, trains, by_hand):
    x = leaf(8, 512, device=device)
    layer = nn.Linear(512, 256).to(device).requires_grad_(trains)

    def loss():
        if by_hand:
            return project(F.linear(x.bfloat16(), layer.weight.to(torch.bfloat16)).float())
        with torch.autocast(device, torch.bfloat16):
            return project(layer(layer(x).repeat(1, 2)).float())

    [error], report = compare(loss, [x])
    assert error == 0
    assert report.bytes_before >= layer.weight.nbytes / 2 > 10 * report.bytes_after


@pytest.mark.parametrize("product", [lambda x, w: torch.einsum("btf,gfb->btg", x, w), None])
def test_a_weight_in_a_product_is_never_lossy(product):
    x, weight, layer = leaf(4, 64, 64), nn.Parameter(torch.randn(64, 64, 4)), nn.Linear(64, 8)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            h = product(x + 1, weight) if product else (x + 1) @ weight.permute(2, 0, 1)
            return project(layer(h).float())

    assert compare(loss, [x])[0] == [0]


@pytest.mark.parametrize(
    "steep", [torch.log, torch.rsqrt, lambda p: 1 / p, lambda p: p.pow(-1), lambda p: p.exp() / p]
)
def test_a_product_under_a_steep_function_stays_exact(steep):
    a, b, layer = leaf(128, 64), leaf(128, 64), nn.Linear(64, 8)
    assert compare(lambda: project(layer(steep(a.abs() * b.abs()))), [a, b])[0] == [0, 0]


def test_tensors_from_inference_mode_pass_through():
    x, layer = leaf(128, 64), nn.Linear(64, 64)

    def loss():
        with torch.inference_mode():
            teacher = F.gelu(F.linear(x.bfloat16(), layer.weight.bfloat16())).float()
            bias = teacher.mean(0)
        return project(layer(x + 1 + teacher + bias))

    assert compare(loss, [x])[0] == [0]


class Net(nn.Module):
    """A seeded graph of the ops that have recipes, in any order and with branches."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.norms = nn.ModuleList(
            scrambled(norm, least=0.3)  # a norm behind a constant channel would magnify any error
            for norm in (
                nn.BatchNorm1d(16), nn.BatchNorm1d(16).eval(), nn.GroupNorm(2, 16),
                nn.LayerNorm(80), nn.RMSNorm(80), WrittenRmsNorm(80),
            )
        )  # fmt: skip
        self.layers = nn.ModuleList([nn.Conv1d(16, 16, 1, bias=False), nn.Linear(80, 80, False)])
        self.scale = nn.Parameter(torch.rand(16, 1) + 0.5)

    def forward(self, x):
        rng = random.Random(self.seed)
        unary = [
            *self.norms, *self.norms, *self.layers, *self.layers, *self.layers,
            F.relu, F.relu6, F.leaky_relu, F.gelu, F.silu, F.mish, torch.tanh, torch.sigmoid,
            written_gelu, torch.sin, torch.clone, lambda h: h * self.scale, lambda h: 2 * h + 1,
            lambda h: F.dropout(h, 0.1), lambda h: h.half().float(), lambda h: h.softmax(-1) * 40,
            lambda h: h.mT.contiguous().mT, lambda h: torch.cat([h, h * 2], 1)[:, 8:24],
            lambda h: rng.choice(self.norms)(h).relu_(), lambda h: F.silu(h * 1, inplace=True),
            lambda h: F.relu6(rng.choice(self.norms)(h) * 1, True).add_(1),
            lambda h: h * h.mean(-1, keepdim=True).sigmoid(),
        ]  # fmt: skip
        values = [x + 1]
        for _ in range(14):
            h = rng.choice(values[-3:])
            if rng.random() < 0.2:
                values.append(rng.choice([torch.add, torch.mul])(h, rng.choice(values)))
            else:
                values.append(rng.choice(unary)(h))
        return sum(project(rng.choice(self.layers)(h)) for h in values[-5:])


@pytest.mark.parametrize("settings", FINE)
def test_any_graph_of_cheap_ops_has_the_right_gradients(device, settings, monkeypatch):
    monkeypatch.setattr(Planner, "allows", lambda *_: math.inf)  # the finest rate for all
    derived = 0
    for seed in range(120):
        torch.manual_seed(seed)
        net, x = Net(seed).to(device), leaf(4, 16, 80, device=device)
        saved, leaves, results = slimtorch.compress_activations(**settings), [x], []
        leaves += net.parameters()
        for context in (slimtorch.compress_activations(enabled=False), saved):
            torch.manual_seed(seed)
            with context:
                loss = net(x)
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)
            results.append((loss, gradients))
        again = torch.autograd.grad(loss, leaves, materialize_grads=True)
        assert all(map(torch.equal, gradients, again)), f"seed {seed}"
        assert torch.equal(results[0][0], loss), f"seed {seed}"
        for part in (slice(1), slice(1, None)):
            exact, ours = (torch.cat([g.flatten() for g in r[1][part]]) for r in results)
            assert (ours - exact).norm() < ERROR * 2 * exact.norm(), f"seed {seed}"
        derived += "derived" in forms(saved.report())
    assert derived > 80
