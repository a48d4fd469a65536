"""The context among the other parts of a training loop."""

import contextlib
import copy

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch import compress_activations
from slimtorch.activations.measure import relative_error
from steps import compare, gradients, images, leaf, project, small_cnn
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


def test_the_random_stream_and_buffers_are_unchanged(device):
    results = []
    for context in (contextlib.nullcontext(), compress_activations()):
        torch.manual_seed(0)
        model = small_cnn(device)
        with context:
            y = model(images(device))
        project(y).backward()
        results.append([y, torch.get_rng_state(), torch.rand(4, device=device), *model.buffers()])
    assert all(map(torch.equal, *results))


def test_dither_differs_between_steps_and_repeats_under_a_seed(device):
    x, layer = leaf(256, 64, device=device), nn.Linear(64, 8).to(device)

    def run(seed):
        torch.manual_seed(seed)
        steps = []
        for _ in range(3):
            with compress_activations():
                loss = project(layer(x + 1))
            steps += torch.autograd.grad(loss, layer.weight)
        return torch.stack(steps)

    first = run(7)
    assert len(first.unique(dim=0)) == 3
    assert torch.equal(run(7), first)
    assert not torch.equal(run(8), first)


def test_the_error_averages_out():
    x, layer = leaf(16, 8, 16, 16), nn.Conv2d(8, 8, 3)
    [exact] = torch.autograd.grad(project(layer(x.relu())), layer.weight)
    draws = []
    for _ in range(64):
        with compress_activations():
            loss = project(layer(x.relu()))
        draws += torch.autograd.grad(loss, layer.weight)
    single = relative_error([(draws[0], exact)])
    assert relative_error([(torch.stack(draws).mean(0), exact)]) < single / 6


@pytest.mark.parametrize("inside", [False, True])
def test_backward_twice_gives_the_same_gradients(device, inside):
    model = small_cnn(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(compress_activations())
        loss = project(model(images(device)))
        if not inside:
            stack.close()
        first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        assert all(map(torch.equal, first, torch.autograd.grad(loss, list(model.parameters()))))


@pytest.mark.parametrize(("threshold", "tolerance"), [(0, 1e-6), (0.6, 0.15)])
def test_a_gradient_penalty(device, threshold, tolerance):
    model, x = small_cnn(device), images(device).requires_grad_()
    model[6] = nn.LeakyReLU(0.2)

    def penalty():
        [grad] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (grad.flatten(1).norm(dim=1) - 1).square().mean()

    weights = [model[i].weight for i in (0, 1, 4, 5, 8)]
    exact = gradients(penalty, weights)[1]
    approximate = gradients(penalty, weights, compress_activations(threshold))[1]
    assert relative_error(zip(approximate, exact, strict=True)) <= tolerance


def _on_cpu(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


@pytest.mark.parametrize("threshold", [0, 0.6])
@pytest.mark.parametrize("compress_inside", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: checkpoint(f, x, use_reentrant=True),
        _on_cpu,
    ],
)
def test_nested_with_other_hooks(device, wrap, compress_inside, backward_inside, threshold):
    model, x = small_cnn(device), images(device)
    exact = gradients(lambda: project(model(x)), model.parameters())[1]

    def middle(h):
        h = model[4](h)
        with compress_activations(threshold) if compress_inside else contextlib.nullcontext():
            return model[5:8](h)

    torch.manual_seed(1)
    with contextlib.nullcontext() if compress_inside else compress_activations(threshold):
        loss = project(model[8:](wrap(middle, model[:4](x))))
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    pairs = zip((p.grad for p in model.parameters()), exact, strict=True)
    assert relative_error(pairs) <= threshold / 2


def test_a_gan_trains(device):
    """The generator learns the brightness of the real images."""
    generator = nn.Sequential(
        nn.ConvTranspose2d(8, 16, 4), nn.BatchNorm2d(16), nn.ReLU(True),
        nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU(True),
        nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh(),
    ).to(device)  # fmt: skip
    critic = nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(16, 1, 8), nn.Flatten(0)
    ).to(device)
    optimizers = [torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.99)) for m in (critic, generator)]
    brightness = []
    for _ in range(200):
        real = 0.6 + 0.1 * torch.randn(32, 1, 16, 16, device=device)
        with compress_activations() as saved:
            fake = generator(torch.randn(32, 8, 1, 1, device=device))
            loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with compress_activations():
                loss = F.softplus(-critic(fake)).mean()
        brightness.append(fake.mean().item())
    assert abs(brightness[0] - 0.6) > 0.3
    assert sum(brightness[-50:]) / 50 == pytest.approx(0.6, abs=0.15)
    assert saved.report().ratio > 3


@pytest.mark.parametrize("overflow", [False, True])
def test_grad_scaler_sees_an_overflow_in_a_saved_tensor(device, overflow):
    x, layer = leaf(256, 64, device=device), nn.Linear(64, 8).to(device)
    x.data[3, 5] = 1e6 if overflow else 1
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer.weight.clone()
    scaler = torch.amp.GradScaler(device, init_scale=4)
    with compress_activations() as saved, torch.autocast(device, torch.float16):
        loss = project(layer(x))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert saved.report().ratio > 3
    assert scaler.get_scale() == (2 if overflow else 4)
    assert torch.equal(layer.weight, before) == overflow


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("depth", [1, 2])
def test_a_frozen_transformer_keeps_its_fast_path(device, depth):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).to(device).eval().requires_grad_(False)
    x, head = torch.randn(16, 20, 32, device=device), nn.Linear(32, 2).to(device)
    padding = torch.arange(20, device=device) >= torch.arange(5, 21, device=device)[:, None]
    expected = encoder(x, src_key_padding_mask=padding)
    with contextlib.ExitStack() as stack:
        *_, saved = (stack.enter_context(compress_activations()) for _ in range(depth))
        y = encoder(x, src_key_padding_mask=padding)
        head(y + 1)
    assert torch.equal(y, expected)
    assert saved.report().ratio > 8


def test_a_transformer_that_trains_has_right_gradients(device):
    model = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True).to(device)
    x = leaf(16, 20, 32, device=device)
    assert (
        compare(lambda: project(model(x + 1)), [x], exclude=[nn.LayerNorm, nn.MultiheadAttention])[
            0
        ][0]
        < 1e-6
    )
    errors, report = compare(lambda: project(model(x + 1)), [x, *model.parameters()])
    assert errors[0] < 0.05
    assert max(errors) < 0.5
    assert report.ratio > 6


def test_torch_func_names_the_cause():
    with compress_activations(), pytest.raises(RuntimeError, match="saved tensor hooks"):
        torch.func.grad(lambda x: x.relu().sum())(torch.randn(8))


def test_vmap_sparse_and_meta_tensors_pass_through():
    x = leaf(4, 64, 64)

    def loss():
        nn.Linear(64, 64, device="meta")(torch.empty(128, 64, device="meta") + 1).relu()
        sparse = torch.eye(64).to_sparse()
        return project(torch.vmap(lambda row: row.relu().sin())(x)) + project(
            torch.sparse.mm(sparse, x[0] + 1)
        )

    assert compare(loss, [x])[0] == [0]


def test_data_parallel_names_the_cause():
    model = nn.DataParallel(nn.Linear(4, 4))
    model.device_ids, model.forward = [0, 1], model.module.forward
    with pytest.warns(slimtorch.LowSavingWarning, match="nn.DataParallel"), compress_activations():
        model(torch.ones(4, device=model.module.weight.device))


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_code_has_right_gradients_and_is_compiled_once(whole_step):
    torch.compiler.reset()
    model, x, backend = small_cnn().eval(), images(), CompileCounterWithBackend("aot_eager")
    exact = gradients(lambda: model(x).sum(), model.parameters())[1]
    forward = model if whole_step else torch.compile(model, backend=backend, fullgraph=True)

    def step():
        with compress_activations(0) as saved:
            loss = forward(x).sum()
        loss.backward()
        return saved

    counts = []
    for _ in range(4):
        model.zero_grad()
        saved = torch.compile(step, backend=backend)() if whole_step else step()
        counts.append(backend.frame_count)
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), exact)
    assert counts[1] == counts[-1]
    assert saved.report().bytes_before > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: copy.deepcopy(model),
    ],
)
def test_torch_converts_a_module_in_a_context_and_after_it(convert):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    with compress_activations():
        inside = convert(model, x)
        assert torch.equal(inside(x), model(x))
    assert torch.equal(inside(x), model(x))
    assert torch.equal(convert(model, x)(x), model(x))
    assert model._compiled_call_impl is None
