"""`ratio=` under torch.compile."""

import contextlib
import threading

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.activations import measure
from steps import Projection, gradients, images, same, small_cnn
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.compile_fx import partition_fn
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.utils.checkpoint import checkpoint

out_of_reach = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    counters.clear()


def interpret(module, inputs):
    view_to_reshape(module)
    module.recompile()
    return make_boxed_func(module.forward)


def partition(module, inputs, **options):
    with V.set_fake_mode(detect_fake_mode(inputs)):
        return partition_fn(module, inputs, **options)


def cheaply(model, fullgraph=True, **options):
    """Compiles with Inductor's decompositions and partitioner, but generates no code."""
    backend = aot_autograd(
        fw_compiler=interpret,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    return torch.compile(model, backend=backend, fullgraph=fullgraph, **options)


def mlp(depth=3, width=64, activation=nn.ReLU):
    layers = [m for _ in range(depth - 1) for m in (nn.Linear(width, width), activation())]
    return nn.Sequential(*layers, nn.Linear(width, width))


class Between(nn.Module):
    """A function between two projections."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(64, 64), function, nn.Linear(64, 64)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.dropout = nn.LayerNorm(64), nn.Linear(64, 192), dropout

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(4, -1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q * 8, k, v, is_causal=True, dropout_p=self.dropout)
        return mixed.transpose(1, 2).reshape(x.shape)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.up = nn.Parameter(torch.ones(64)), nn.Linear(64, 128)

    def forward(self, x):
        wide = x.float()
        normed = (wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)
        gate, up = self.up(self.weight * normed).chunk(2, -1)
        return F.silu(gate) * up


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


def project(y):
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    return Projection.apply(y, weights.to(y.device))


def step(model, x, context=None, amp=False):
    def loss():
        with torch.autocast(x.device.type, torch.bfloat16, amp):
            y = model(x)
        return project(y)

    return gradients(loss, [p for p in model.parameters() if p.requires_grad], context)


def compare(model, x, ratio, amp=False, **settings):
    """Each parameter's gradient error, and the report. The loss and random stream must agree."""
    saved = slimtorch.compress_activations(ratio=ratio, **settings)
    loss, exact = step(model, x, amp=amp)
    state = torch.get_rng_state()
    compressed_loss, approximate = step(model, x, saved, amp)
    assert torch.equal(loss, compressed_loss)
    assert torch.equal(state, torch.get_rng_state())
    errors = [measure.relative_error([pair]) for pair in zip(approximate, exact, strict=True)]
    return errors, saved.report()


def test_a_deep_mlp_holds_less_and_peaks_lower_under_inductor(device):
    model = torch.compile(mlp(12).to(device), fullgraph=True)
    x = torch.randn(4096, 64, device=device)
    errors, report = compare(model, x, 8)
    assert 0 < max(errors) < 0.2
    assert 8 <= report.ratio < 8.5

    def memory(context):
        def forward():
            with context:
                return model(x).sum()

        def backward(loss):
            torch.autograd.grad(loss, list(model.parameters()))

        return measure.step_memory(forward, backward, x.device)

    plain = memory(contextlib.nullcontext())
    compressed = memory(slimtorch.compress_activations(ratio=8))
    assert compressed.held == pytest.approx(report.bytes_after, rel=0.02)
    assert compressed.held * 7.9 < plain.held
    assert compressed.peak * 2.5 < plain.peak


def test_disk_caches_keep_settings_apart(tmp_path, monkeypatch):
    """The second round loads what the first compiled, so the partitioner does not run."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = Between(nn.Identity()), torch.randn(256, 64)
    model.compile()
    rounds = []
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        for ratios in ((8, 4, None), (4, None, 8)):
            torch.compiler.reset()
            contexts = {r: r and slimtorch.compress_activations(ratio=r) for r in ratios}
            rounds.append({r: step(model, x, contexts[r])[1] for r in ratios})
            assert contexts[8].report().ratio > 8 > contexts[4].report().ratio > 4
    assert counters["aot_autograd"]["autograd_cache_hit"] == 3
    assert all(same(rounds[0][r], rounds[1][r]) for r in rounds[0])
    assert not same(rounds[0][8], rounds[0][None])


@pytest.mark.parametrize(
    ("mode", "amp"), [("default", False), ("default", True), ("reduce-overhead", False)]
)
def test_a_cnn_of_changing_batch_size_under_inductor(device, mode, amp):
    if device == "cpu" and (amp or mode != "default"):
        pytest.skip("cheaper tests cover this on the CPU")
    layers = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)
    model = torch.compile(nn.Sequential(*layers).to(device), mode=mode, fullgraph=True)
    saved = slimtorch.compress_activations(ratio=10)
    for count in (8, 12, 5, 5, 5):
        x = images(device, count)
        torch._dynamo.mark_dynamic(x, 0)
        approximate = [g.clone() for g in step(model, x, saved, amp)[1]]
        exact = step(model._orig_mod, x, amp=amp)[1]
        assert 1e-3 < measure.relative_error(zip(approximate, exact, strict=True)) < 0.2
        held = count * 16 * 30 * 30 * 2 * (2 if amp else 4)
        assert saved.report().bytes_before == pytest.approx(held, rel=0.02)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    ("function", "amp"),
    [
        (nn.ReLU6, False),
        (nn.LeakyReLU, False),
        (nn.Hardswish, False),
        (nn.GELU, True),
        (lambda: nn.Sequential(nn.GroupNorm(4, 64), nn.SiLU(inplace=True), nn.Dropout()), False),
        (lambda: nn.RMSNorm(64), False),
        (Block, False),
        (Block, True),
        (Llama, True),
    ],
)
def test_layers_meet_a_ratio(function, amp):
    ratio, dtype = (3, torch.bfloat16) if amp else (5, torch.float32)
    x = torch.randn(1024, 64, dtype=dtype)
    errors, report = compare(cheaply(Between(function())), x, ratio, amp)
    assert 0 < max(errors) < 0.25
    assert report.ratio >= ratio


@out_of_reach
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Dropout])
def test_masks_are_exact_at_the_lowest_rate(activation):
    errors, report = compare(cheaply(Between(activation())), torch.randn(512, 64) * 8, 1000)
    assert errors[:2] == [0, 0]
    assert errors[2] > 0.2
    assert report.ratio > 16


def test_a_cnn_derives_its_activations_and_averages_out():
    model, x = cheaply(small_cnn()), images()
    model._orig_mod[7].eval()
    with pytest.warns(slimtorch.LowSavingWarning, match=r"ratio=100 cannot.*ratio=\d+(\.\d)? can"):
        errors, report = compare(model, x, 100)
    assert report.ratio > 14
    saved, exact = slimtorch.compress_activations(ratio=12), step(model, x)[1]
    draws = []
    for _ in range(36):
        with saved:
            loss = project(model(x))
        draws.append(torch.autograd.grad(loss, list(model.parameters())))
    mean = [torch.stack(each).mean(0) for each in zip(*draws, strict=True)]
    one = measure.relative_error(zip(draws[0], exact, strict=True))
    assert one < max(errors)
    assert measure.relative_error(zip(mean, exact, strict=True)) < one / 4


def masked_scores(x):
    scores = x.masked_fill(torch.arange(64) % 2 == 0, -1e9)
    return (scores * x.mean().exp()).softmax(-1)


@out_of_reach
@pytest.mark.parametrize(
    "function",
    [
        torch.tanh,
        torch.exp,
        masked_scores,
        lambda x: x.log_softmax(-1),
        lambda x: x * (torch.rand_like(x) > 0.5).div(0.5),
        lambda x: Product.apply(x, x + 1),
        lambda x: (x @ x.T)[:, :64] + 1,
        lambda x: checkpoint(lambda x: F.gelu(x) + 1, x, use_reentrant=False) + x,
    ],
)
def test_what_no_rule_covers_is_exact(function):
    errors, _ = compare(cheaply(Between(function)), torch.randn(256, 64), 1000)
    assert errors[:2] == [0, 0]


@out_of_reach
def test_attention_with_dropout_is_exact():
    errors, _ = compare(cheaply(Between(Block(0.1))), torch.randn(256, 64), 1000)
    assert errors[5] == 0  # the bias of q, k and v


@out_of_reach
def test_a_loss_is_exact():
    class Loss(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.pow(2) * (y + 1) + F.cross_entropy(y, x.argmax(1))

    errors, _ = compare(cheaply(Loss(64, 64)), torch.randn(256, 64), 1000)
    assert errors == [0, 0]


@out_of_reach
def test_computed_weights_are_exact():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))
    model = nn.Sequential(nn.Linear(64, 128), layer)
    errors, _ = compare(cheaply(model), torch.randn(256, 64), 1000)
    assert errors[:2] == [0, 0]
    assert max(errors) > 0.2


def test_frozen_layers_hold_neither_inputs_nor_cast_weights():
    layers = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AvgPool2d(2)
    model = nn.Sequential(*layers)
    model[1].requires_grad_(False)
    errors, report = compare(cheaply(model), images(), 8, amp=True)
    assert max(errors) < 2e-3  # the layout can change the rounding
    mask, image = 8 * 32 * 30 * 30 // 8, 8 * 3 * 32 * 32 * 2
    assert report.bytes_after == pytest.approx(mask + image, rel=0.01)


@pytest.mark.slow
def test_inductor_lowers_a_pooling_whose_input_is_not_held():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.AvgPool2d(2), nn.Conv2d(16, 4, 1))
    errors, report = compare(torch.compile(model), images(), 2)
    assert max(errors) < 0.05
    assert report.ratio >= 2


@out_of_reach
def test_each_setting_has_its_own_code_and_compiles_once():
    model, x = cheaply(mlp()), torch.randn(512, 64)
    exact = step(model, x)[1]
    for _ in range(2):
        for ratio in (8, 4):
            saved = slimtorch.compress_activations(ratio=ratio)
            assert not same(step(model, x, saved)[1], exact)
            assert ratio <= saved.report().ratio < ratio * 1.1
        for settings in ({}, {"ratio": 8, "enabled": False}, {"ratio": 8, "exclude": nn.Linear}):
            assert same(step(model, x, slimtorch.compress_activations(**settings))[1], exact)
        with slimtorch.compress_activations(ratio=8):
            assert same(step(model, x, slimtorch.compress_activations(enabled=False))[1], exact)
        assert same(step(model, x)[1], exact)
    assert counters["stats"]["unique_graphs"] == 4
    assert config.custom_partitioner_fn is None


def test_noise_is_new_for_each_call_and_follows_the_seed():
    model, x = cheaply(mlp()), torch.randn(512, 64)
    weight = model._orig_mod[2].weight

    def run():
        torch.manual_seed(3)
        saved, found = slimtorch.compress_activations(ratio=8), []
        for _ in range(2):
            with saved:
                losses = [model(x).sum() for _ in range(2)]
            for loss in losses:
                found += torch.autograd.grad(loss, weight, retain_graph=True)
                assert torch.equal(found[-1], *torch.autograd.grad(loss, weight))
        return found

    first = run()
    assert len({float(g.sum()) for g in first}) == 4
    assert same(first, run())


def test_noise_differs_between_ranks(monkeypatch):
    model, x, found = cheaply(mlp()), torch.randn(512, 64), []
    step(model, x, slimtorch.compress_activations(ratio=8))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        found.append(step(model, x, slimtorch.compress_activations(ratio=8))[1])
    assert not same(*found)


def test_another_thread_compiles_as_usual():
    model, x, found = cheaply(mlp()), torch.randn(512, 64), []
    with slimtorch.compress_activations(ratio=8) as saved:
        thread = threading.Thread(target=lambda: found.extend(step(model, x)[1]))
        thread.start()
        thread.join()
        assert not saved.report().rows
        model(x)
    assert saved.report().ratio >= 8
    torch.testing.assert_close(tuple(found), step(model._orig_mod, x)[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_code_is_exact(reentrant):
    x, weight = torch.randn(512, 64, requires_grad=True), nn.Parameter(torch.randn(64, 64))
    run = cheaply(lambda x: (x @ weight).relu() @ weight)
    _, exact = gradients(lambda: project(run(x)), [weight])
    with slimtorch.compress_activations(ratio=8) as saved:
        run(x)
        loss = project(checkpoint(run, x, use_reentrant=reentrant))
    loss.backward()
    assert saved.report().ratio >= 8
    assert same([weight.grad], exact)


@out_of_reach
@pytest.mark.parametrize("settings", [{}, {"ratio": 8}])
def test_a_checkpoint_does_not_take_an_input_for_a_weight(settings):
    model, x = cheaply(Between(nn.Tanh())), torch.randn(64, 64, requires_grad=True)
    exact = step(model, x)[1]
    for _ in range(3):
        with slimtorch.compress_activations(**settings):
            model(x)
            loss = project(checkpoint(model, x, use_reentrant=False))
        assert same(torch.autograd.grad(loss, list(model.parameters())), exact)
    assert counters["stats"]["unique_graphs"] == 3


@pytest.mark.parametrize(("build", "graphs"), [(lambda: Between(nn.ReLU()), 1), (mlp, 0)])
def test_entered_inside_compiled_code(build, graphs):
    """Dynamo starts no graph in torch.nn's own modules, so the Sequential runs eagerly."""
    model, x, saved = build(), torch.randn(512, 64), slimtorch.compress_activations(ratio=8)

    def forward(x):
        with saved:
            return model(x)

    run, exact = cheaply(forward, fullgraph=False), step(model, x)[1]
    for _ in range(3):
        approximate = gradients(lambda: project(run(x)), model.parameters())[1]
        assert 0 < measure.relative_error(zip(approximate, exact, strict=True)) < 0.2
        assert saved.report().ratio >= 8
    assert counters["stats"]["unique_graphs"] == graphs


@out_of_reach
def test_the_input_of_a_later_graph_is_counted_as_exact():
    model = nn.Sequential(cheaply(mlp()), cheaply(mlp()))
    _, report = compare(model, torch.randn(512, 64), 8)
    assert report.bytes_before == 5 * 512 * 64 * 4
    assert report.exact_bytes().total() == 512 * 64 * 4


def test_a_compiled_model_can_be_wrapped():
    model = slimtorch.wrap(cheaply(Between(nn.ReLU())), ratio=8)
    step(model, torch.randn(512, 64))
    [row] = slimtorch.context_of(model).report().rows
    assert (row.layer, row.form) == ("(compiled code)", "packed")


def test_a_partitioner_of_the_user_still_runs():
    class Own(CustomPartitionerFn):
        calls = 0

        def __call__(self, *args, **kwargs):
            self.calls += 1
            return min_cut_rematerialization_partition(*args, **kwargs)

        def uuid(self):
            return None

    saved = slimtorch.compress_activations(ratio=8)
    with config.patch(custom_partitioner_fn=(own := Own())):
        step(cheaply(mlp()), torch.randn(512, 64), saved)
        assert config.custom_partitioner_fn is own
    assert own.calls
    assert saved.report().ratio >= 8


@out_of_reach
@pytest.mark.parametrize("steep", [torch.log, torch.rsqrt, lambda p: 1 / p, lambda p: p.pow(-2)])
def test_a_product_under_a_steep_function_stays_exact(steep):
    model = cheaply(Between(lambda h: steep((h + 9) * (h * 3).exp())))
    x = torch.randn(256, 64)
    exact = step(model, x)[1]
    with slimtorch.compress_activations(ratio=8):
        loss = project(model(x))
    torch.testing.assert_close(torch.autograd.grad(loss, model.first.weight)[0], exact[0])
