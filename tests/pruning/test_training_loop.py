"""The pruner in a training loop."""

import copy
import datetime
import functools
import gc
import io
import weakref
from pathlib import Path

import pytest
import slimtorch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from prunable import assert_same, block, chain, conv, net, task, train, zeroed
from slimtorch.ops import streams
from torch import nn, optim

X = torch.randn(1, 3, 8, 8)
OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4),
    "plain sgd": lambda model: optim.SGD(model.parameters(), 0.3),
    "adam": lambda model: optim.Adam(model.parameters(), 5e-3),
}


def accuracy(model):
    x, y = task(1000, seed=99)
    with torch.no_grad():
        return float((model.eval()(x).argmax(1) == y).float().mean())


def setup(kind="sgd", device="cpu", activation=nn.ReLU, **options):
    model = chain(16, 16, activation=activation).to(device)
    pruner = slimtorch.FilterPruner(model, (X.to(device),), **({"rate": 0.5} | options))
    return model, OPTIMIZERS[kind](model), pruner


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_default_loop_ends_accurate_at_a_constant_rate(kind, activation):
    model, optimizer, pruner = setup(kind, activation=activation)
    for epoch in range(6):
        train(model, optimizer, 25, epoch)
        result = pruner.step()
        assert result.zeroed == 16
    slim = pruner.finalize()
    assert_same(model, slim, X)
    assert accuracy(slim) > 0.9


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_filters_come_back_behind_a_relu(kind):
    model, optimizer, pruner = setup(kind)
    assert pruner.step().came_back == 0
    before = torch.cat([zeroed(model[i][0]) for i in (0, 1)])
    train(model, optimizer, 40)
    result = pruner.step()
    after = torch.cat([zeroed(model[i][0]) for i in (0, 1)])
    assert result.came_back == (before & ~after).sum() > 0
    assert result.retired == after.sum()
    assert f"{result.came_back} came back" in repr(result)


@pytest.mark.parametrize("target", [{"rate": 0.5}, {"rate": None, "macs": 0.5}])
@pytest.mark.parametrize(("ramp", "patience"), [(1, 0), (1, 1), (3, 1), (2, 3)])
def test_the_choice_settles_however_the_scores_move(target, ramp, patience):
    model, optimizer, pruner = setup(
        ramp=ramp, patience=patience, score=lambda w, g: torch.rand_like(g), **target
    )
    choices = []
    for _ in range(ramp + patience + 2):
        train(model, optimizer)
        pruner.step()
        choices.append(torch.cat([zeroed(model[i][0]) for i in (0, 1)]).tolist())
    assert choices[-3] == choices[-2] == choices[-1]
    assert not patience or choices[-4] != choices[-3]


@pytest.mark.parametrize("closure", [False, True])
def test_a_resting_filter_restarts_with_no_outsized_gradient(closure, device):
    model, optimizer, pruner = setup(device=device, activation=nn.SiLU, restart=0.5)
    layer, (x, y) = model[0][0], (t.to(device) for t in task(32))
    old = layer.weight.detach().clone()
    pruner.step()
    gone = zeroed(layer)

    def backward():
        F.cross_entropy(model(x), y).backward()

    optimizer.step(backward if closure else backward())
    torch.testing.assert_close(layer.weight[gone], old[gone] / 2, atol=0.01, rtol=0)
    assert optimizer.state[layer.weight]["momentum_buffer"].abs().max() < 0.2


def test_the_method_to_the_letter():
    model, optimizer, pruner = setup(patience=None, restart=0)
    train(model, optimizer, 5)
    for epoch in range(4):
        assert pruner.step().retired == 0
        old = zeroed(model[0][0])
        train(model, optimizer, 1, epoch)
        momentum = optimizer.state[model[0][0].weight]["momentum_buffer"][old]
        assert momentum.any()
        torch.testing.assert_close(model[0][0].weight[old], -0.05 * momentum)
        train(model, optimizer, 4, epoch)


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Sigmoid])
@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_hold_keeps_the_choice_through_training(kind, activation, device):
    model, optimizer, pruner = setup(kind, device, activation)
    train(model, optimizer, 3)
    pruner.step()
    chosen = zeroed(model[1][0])
    train(model, optimizer, 3)
    pruner.hold()
    for _ in range(2):
        train(model, optimizer, 3)
        assert zeroed(model[1][0]).equal(chosen)
        assert not model[1][0].weight.grad[chosen].any()  # which would distort clipping
        assert_same(model, pruner.finalize(), X.to(device))
        assert pruner.step().came_back == 0


def test_with_no_restart_a_dead_filter_gets_nothing_back():
    model, _, pruner = setup(patience=None, restart=0)
    pruner.step()
    model[0][0].weight.data /= 1000
    assert pruner.step().came_back == 0


def test_finalize_refuses_to_cut_what_has_grown_back():
    model, optimizer, pruner = setup()
    with pytest.raises(RuntimeError, match=r"call step\(\) before finalize"):
        pruner.finalize()
    pruner.step()
    train(model, optimizer)
    with pytest.raises(RuntimeError, match=r"grown back in 0.0.weight.*step\(\).*hold\(\)"):
        pruner.finalize(optimizer)
    assert optimizer.param_groups[0]["params"][0] is model[0][0].weight


def test_finalize_refuses_a_model_that_has_changed():
    model, _, pruner = setup()
    pruner.step()
    model[0][2] = nn.Sigmoid()
    with pytest.raises(RuntimeError, match=r"cannot be removed: the result of 1\.0 changes"):
        pruner.finalize()
    model[0][0] = conv(3, 4)
    with pytest.raises(ValueError, match=r"0.0.weight was \(16, 3, 3, 3\), got \(4, 3, 1, 1\)"):
        pruner.step()


@pytest.mark.parametrize(
    "make", [*OPTIMIZERS.values(), lambda m: optim.AdamW(m.parameters(), amsgrad=True)]
)
def test_training_goes_on_after_finalize_as_if_held(make, device):
    model = chain(16, 16, 16).to(device, torch.float64, memory_format=torch.channels_last)
    model[0].requires_grad_(False)
    optimizer, x = make(model), X.to(device).double()
    pruner = slimtorch.FilterPruner(model, (x,), rate=0.5)
    train(model, optimizer, 2)
    pruner.hold()
    held = make(model)
    held.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    slim = pruner.finalize(optimizer)
    stem = slim[0][0].weight.clone()
    train(slim, optimizer, 3)
    train(model, held, 3)
    assert_same(model, slim, x)
    assert slim[0][0].weight.equal(stem)
    assert not slim[0][0].weight.requires_grad
    assert slim[1][0].weight.is_contiguous(memory_format=torch.channels_last)


def test_factored_state_follows_and_flat_state_is_refused():
    model, _, pruner = setup()
    factored, flat = (
        optim.Adafactor(model.parameters()),
        optim.LBFGS(model.parameters(), max_iter=1),
    )
    train(model, factored)
    flat.step(lambda: (loss := model(X).sum()).backward() or loss)
    pruner.step()
    with pytest.raises(ValueError, match=r"got 'd' of shape .* in LBFGS"):
        pruner.finalize(factored, flat)
    with pytest.raises(ValueError, match="none of its parameters"):
        pruner.finalize(optim.SGD(chain(4).parameters()))
    slim = pruner.finalize(factored)
    train(slim, factored)
    assert factored.state[slim[-1].weight]["col_var"].shape == (1, 8)


def test_the_slim_model_shares_nothing_and_can_be_pruned_again():
    model, _, pruner = setup()
    pruner.step()
    slim = pruner.finalize()
    assert not {t.data_ptr() for t in model.state_dict().values()} & {
        t.data_ptr() for t in slim.state_dict().values()
    }
    again = slimtorch.FilterPruner(slim, (X,), rate=0.5)
    again.step()
    assert again.finalize()[1][0].weight.shape[:2] == (4, 4)


def test_a_moving_average_takes_the_same_choice():
    model, optimizer, pruner = setup(activation=nn.Sigmoid)
    average = optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(2):
        train(model, optimizer, 2)
        average.update_parameters(model)
        pruner.step()
    with pytest.raises(RuntimeError, match=r"call apply\(model\) first"):
        pruner.finalize(model=average.module)
    with pytest.raises(ValueError, match=r"model must have the layers .* 0.0.weight is missing"):
        pruner.apply(average)
    pruner.apply(average.module)
    assert zeroed(average.module[1][0]).equal(zeroed(model[1][0]))
    assert_same(average.module, pruner.finalize(model=average.module), X)


def test_recalibration():
    model, optimizer, pruner = setup()
    train(model, optimizer, 5)
    pruner.step()
    before, (x, y) = copy.deepcopy(model.state_dict()), task(64)
    for batches, error in ([], ValueError), ([x, x[:, :2]], RuntimeError), (x, TypeError):
        with pytest.raises(error):
            pruner.recalibrate(batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    pruner.recalibrate([(x[:32], y[:32]), x[32:]])
    torch.testing.assert_close(model[0][1].running_mean, model[0][0](x).mean((0, 2, 3)))
    assert model.training
    assert model[0][1].momentum == 0.1
    assert_same(model, pruner.finalize(), x)


def run_epochs(model, optimizer, pruner, epochs):
    for epoch in epochs:
        train(model, optimizer, 4, epoch)
        pruner.step()


@pytest.mark.parametrize("stop", [0, 1, 2, 4])
def test_a_checkpoint_resumes_exactly(stop, device):
    options = {"device": device, "activation": nn.Sigmoid, "ramp": 3}
    parts, stream = setup(**options), io.BytesIO()
    run_epochs(*parts, range(stop))
    torch.save([part.state_dict() for part in parts], stream)
    run_epochs(*parts, range(stop, 5))
    resumed = setup(**options)
    stream.seek(0)
    for part, state in zip(resumed, torch.load(stream, "cpu", weights_only=True), strict=True):
        part.load_state_dict(state)
    run_epochs(*resumed, range(stop, 5))
    torch.testing.assert_close(resumed[0].state_dict(), parts[0].state_dict())


def test_a_state_of_version_1_loads():
    stored = torch.load(Path(__file__).parents[1] / "data/pruner-1.pt", weights_only=True)
    model = chain(4, 4)
    pruner = slimtorch.FilterPruner(model, (X,), rate=0.5, restart=1)
    model.load_state_dict(stored["zeroed"])
    pruner.load_state_dict(stored["pruner"])
    assert [row.kept for row in pruner.report().rows] == [2, 2, 4]
    optim.SGD(model.parameters()).step()
    torch.testing.assert_close(model.state_dict(), stored["before"])


def test_a_wrong_state_is_refused():
    _, _, pruner = setup()
    pruner.step()
    state = pruner.state_dict()
    for other, given, message in [
        (pruner, {"epoch": 1}, r"must come from FilterPruner.state_dict\(\), got keys \['epoch'\]"),
        (pruner, state | {"version": 2}, "version 2.*upgrade"),
        (slimtorch.FilterPruner(chain(16, 8), X, rate=0.5), state, "1.0 has 8 filters, got 16"),
        (setup(ignore="0")[2], state, "zeroed filters of 0.0 which stay here"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(given)


def test_weights_loaded_after_a_step_are_not_added_to():
    model, optimizer, pruner = setup()
    pruner.step()
    other = chain(16, 16)
    model.load_state_dict(other.state_dict())
    optimizer.step()
    assert model[0][0].weight.equal(other[0][0].weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_pruner_follows_the_model(dtype, device):
    model, _, pruner = setup()
    pruner.step()
    model.to(device, dtype, memory_format=torch.channels_last)
    assert pruner.step().retired == 16
    assert zeroed(model[1][0]).sum() == 8
    assert pruner.finalize()[1][0].weight.dtype == dtype


def test_the_constructor_changes_nothing():
    def forward(m, x):
        with torch.no_grad():
            (m.a[0].weight if m.branches else m.a[1].running_var).mul_(2)
        m.calls += 1
        out = F.dropout(m.b(m.a(x.mul_(2))), training=True)
        return out if not m.branches or out.sum() > 0 else -out

    for branches in False, True:
        model, x = net(forward, a=block(3, 8), b=conv(8, 2), calls=0, branches=branches), X.clone()
        before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        try:
            slimtorch.FilterPruner(model, (x,), rate=0.3)
        except slimtorch.TraceError:
            assert branches
        torch.testing.assert_close((model.state_dict(), x), (before, X), rtol=0, atol=0)
        assert torch.get_rng_state().equal(random)
        assert (model.calls, model.training, model.a[1].training) == (0, True, True)


def test_other_models_and_dropped_pruners_are_left_alone():
    model, optimizer, pruner = setup()
    pruner.step()
    other = chain(4)
    train(other, OPTIMIZERS["sgd"](other))
    assert zeroed(model[0][0]).sum() == 8
    alive = weakref.ref(model)
    del model, optimizer, pruner
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "way", [slimtorch.wrap, functools.partial(torch.compile, backend="aot_eager")]
)
def test_a_wrapped_or_compiled_model(way, tmp_path):
    outer = way(model := chain(16, 16))
    optimizer, pruner = OPTIMIZERS["sgd"](model), slimtorch.FilterPruner(outer, (X,), rate=0.5)
    run_epochs(outer, optimizer, pruner, range(2))
    slim = pruner.finalize(optimizer)
    assert_same(model, slim, X)
    train(slim, optimizer)
    slimtorch.save(slim, tmp_path / "slim")
    assert_same(slim, slimtorch.load(chain(16, 16), tmp_path / "slim"), X)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("target", [{"rate": 0.5}, {"rate": None, "macs": 0.5}])
def test_nothing_waits_for_the_gpu(target):
    model, optimizer, pruner = setup(device="cuda", **target)
    model(X.cuda()).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            result = pruner.step()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.zeroed > 0


def rank_main(rank, folder):
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120)
    )
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    parallel = nn.parallel.DistributedDataParallel(model := chain(16, 16))
    optimizer = OPTIMIZERS["sgd"](model)
    # A score that differs between the ranks.
    pruner = slimtorch.FilterPruner(parallel, X, rate=0.5, score=lambda w, g: torch.rand_like(g))
    run_epochs(parallel, optimizer, pruner, range(10 * rank, 10 * rank + 3))
    torch.save(dict(pruner.finalize().named_parameters()), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_all_ranks_choose_the_same_filters(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["1.0.weight"].shape[:2] == (8, 8)


def test_a_cuda_graph_may_capture_a_step_only_once_the_choice_is_held(monkeypatch):
    model, optimizer, pruner = setup()
    pruner.step()
    monkeypatch.setattr(streams, "is_capturing", lambda device=None: True)
    optim.SGD(nn.Linear(2, 2).parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match=r"CUDA graph.*hold\(\)"):
        train(model, optimizer)
    pruner.hold()
    ages = pruner._masks.ages
    train(model, optimizer)
    pruner.hold()
    assert pruner._masks.ages is ages
    assert_same(model, pruner.finalize(), X)
