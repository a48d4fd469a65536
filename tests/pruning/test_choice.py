"""Which filters go, and how many."""

import pytest
import slimtorch
import torch
from prunable import block, chain, conv, kept, net, prune_exactly, reasons, zeroed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.models import cifar_resnet

X = torch.randn(1, 3, 8, 8)


@torch.no_grad()
def test_the_smallest_gamma_in_size_goes_first():
    model = chain(4)
    layer, norm, _ = model[0]
    layer.weight.fill_(1)
    norm.weight.copy_(torch.tensor([-5, 0.01, 1, 1]))
    norm.bias.fill_(1)
    norm.running_mean.fill_(2)
    assert slimtorch.FilterPruner(model, (X,), rate=0.25).step().zeroed == 1
    assert zeroed(layer).tolist() == [False, True, False, False]
    assert norm.bias.tolist() == [1, 0, 1, 1]
    assert norm.running_mean.tolist() == [2, 0, 2, 2]
    assert norm.weight[1] == 0.01
    assert model[-1].weight.all()  # the zero reaches it, so its columns are left alone


@pytest.mark.parametrize("p", [1, 2, "max"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity, "frozen"])
def test_the_lowest_scores_go(p, norm, device):
    if norm == "frozen":
        norm = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d
    model = nn.Sequential(conv(3, 40, 3), norm(40), nn.ReLU(), conv(40, 2)).to(device)
    gamma = getattr(model[1], "weight", None)
    if gamma is not None:
        gamma.data.normal_()
    scores = slimtorch.filter_scores(model[0].weight, gamma, p=p)
    slimtorch.FilterPruner(model, (X.to(device),), rate=0.3, p=p).step()
    assert zeroed(model[0]).equal(scores <= scores.sort()[0][11])


@pytest.mark.parametrize("norm", ["batch", "frozen"])
@pytest.mark.parametrize(
    ("after", "options", "gone"),
    [
        (lambda m, x: x.relu(), {}, 0),
        (lambda m, x: nn.functional.relu6(x + x.flip(-1)), {}, 0),
        (lambda m, x: x.relu(), {"score": slimtorch.filter_scores}, 1),
        (lambda m, x: x, {}, 1),
        (lambda m, x: nn.functional.hardtanh(x), {}, 1),
    ],
)
def test_a_large_gamma_is_no_merit_if_the_relu_stays_shut(norm, after, options, gone, device):
    frozen = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d
    norm = (frozen if norm == "frozen" else nn.BatchNorm2d)(4)
    model = nn.Sequential(conv(3, 4), norm, net(after), conv(4, 2)).to(device)
    model[0].weight.data.fill_(1)
    norm.weight.data.copy_(torch.tensor([-3, 0.5, 1, 1]))
    norm.bias.data.copy_(torch.tensor([-6.0, 0, 0, 0]))
    slimtorch.FilterPruner(model, (X.to(device),), rate=0.25, **options).step()
    assert zeroed(model[0]).nonzero().item() == gone


@torch.no_grad()
def test_tied_layers_count_alike_whatever_their_scale():
    model = net(lambda m, x: m.c(m.a(x) + m.b(x)), a=conv(3, 4), b=conv(3, 4), c=conv(4, 2))
    model.a.weight.copy_(torch.tensor([900.0, 1000, 1000, 1000]).view(4, 1, 1, 1))
    model.b.weight.copy_(torch.tensor([1.0, 1, 0.1, 1]).view(4, 1, 1, 1))
    slimtorch.FilterPruner(model, (X,), rate=0.25).step()
    assert zeroed(model.a).tolist() == zeroed(model.b).tolist() == [False, False, True, False]


def test_a_score_of_ones_own():
    model = chain(8)
    slimtorch.FilterPruner(
        model, (X,), rate=0.5, score=lambda w, g: g * torch.arange(8, 0, -1)
    ).step()
    assert zeroed(model[0][0]).tolist() == [False] * 4 + [True] * 4
    with pytest.raises(ValueError, match=r"score must return a tensor of shape \(8,\), got \(\)"):
        slimtorch.FilterPruner(model, (X,), rate=0.5, score=lambda w, g: w.sum()).step()


@pytest.mark.parametrize("measure", ["macs", "params"])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.9, 1])
def test_a_share_of_the_whole_model(measure, share):
    model = cifar_resnet(nn.ReLU(), depth=8, project=True)
    pruner, slim = prune_exactly(model, (3, 16, 16), round_to=1, **{measure: share})
    report = pruner.report()
    after, before = (getattr(report, f"{measure}_{when}") for when in ("after", "before"))
    assert share - 0.03 < after / before <= share
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        slim(torch.randn(1, 3, 16, 16).double())
    assert report.macs_after == counter.get_total_flops() // 2


@pytest.mark.parametrize("gamma", [1e-8, 0, float("nan")])
def test_a_layer_with_tiny_gamma_is_not_emptied(gamma):
    model = chain(32, 32, 32)
    model[1][1].weight.data.fill_(gamma)
    pruner = slimtorch.FilterPruner(model, (X,), params=0.3)
    pruner.step()
    assert min(list(kept(pruner).values())[:-1]) >= 8


def test_no_layer_falls_below_the_share_unless_it_must():
    model = chain(32, 32, 32)
    model[0][0].weight.data[4:] *= 1e-3
    assert kept(prune_exactly(model, macs=0.5)[0])["0.0"] == 16
    stem_alone = prune_exactly(chain(32, 32, 32), macs=0.7, ignore=["1", "2"])[0]
    assert kept(stem_alone)["0.0"] == 12


def test_a_share_that_cannot_be_met():
    with pytest.raises(ValueError, match=r"macs must be 0\.\d+ or more for this model, got 0.01"):
        slimtorch.FilterPruner(chain(16, 16), (X,), macs=0.01, ignore="0")


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"rate": 0.3}, [4, 14, 49, 90]),
        ({"rate": 0.3, "round_to": 8}, [6, 16, 48, 88]),
        ({"rate": 0.999}, [1, 1, 1, 1]),
        ({"rate": 0}, [6, 20, 70, 128]),
    ],
)
def test_widths(options, widths):
    assert list(kept(prune_exactly(chain(6, 20, 70, 128), **options)[0]).values())[:-1] == widths


def test_a_budget_leaves_round_widths():
    widths = list(kept(prune_exactly(chain(64, 136, 256), macs=0.4)[0]).values())[:-1]
    assert [widths[0] % 8, widths[1] % 16, widths[2] % 16] == [0, 0, 0]


@pytest.mark.parametrize("target", [{"rate": 0.5}, {"macs": 0.3}])
def test_a_ramp_rises_to_the_target_and_stays(target):
    pruner = slimtorch.FilterPruner(chain(64, 64), (X,), ramp=4, round_to=1, **target)
    counts = [pruner.step().zeroed for _ in range(7)]
    assert 0 < counts[0] < counts[1] < counts[2] <= counts[3]
    assert counts[4] == counts[5] == counts[6]
    assert (
        counts[-1] == 64 or 0.28 < pruner.report().macs_after / pruner.report().macs_before <= 0.3
    )


@pytest.mark.parametrize("ignore", ["1", "1.0", "1.1", "1*", ["1.0"], "module", nn.SiLU])
def test_ignored_layers_keep_their_outputs(ignore):
    model = nn.Sequential(block(3, 8), block(8, 8), block(8, 8), conv(8, 2))
    pruner, slim = prune_exactly(model, ignore=model[1] if ignore == "module" else ignore)
    if ignore is nn.SiLU:
        assert list(kept(pruner).values()) == [6, 6, 6, 2]
    else:
        assert slim[1][0].weight.shape[:2] == (8, 6)
        assert "is ignored" in reasons(pruner)["1.0"]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("target", "most"), [({"rate": 0.3}, 10), ({"macs": 0.5}, 40)])
def test_the_selection_takes_few_ops_and_reads_no_value(target, most):
    """Meta tensors have no values, so any wait for a GPU would fail here."""
    pruner = slimtorch.FilterPruner(chain(*[16] * 12), (X,), **target)
    scores, retired = torch.empty(192).double().to("meta"), torch.empty(193).bool().to("meta")
    pruner._selection.choose(scores, retired, 1)
    with Ops() as ops:
        pruner._selection.choose(scores, retired, 1)
    assert 0 < len(ops.seen) <= most


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "give one of rate, macs and params, got none"),
        ({"rate": 0.1, "macs": 0.5}, ValueError, "got rate and macs"),
        ({"rate": 30}, ValueError, "rate must be from 0 to below 1, got 30"),
        ({"rate": float("nan")}, ValueError, "rate must be .* got nan"),
        ({"rate": "0.3"}, TypeError, "rate must be a number, got '0.3'"),
        ({"macs": 0}, ValueError, "macs must be a share above 0, up to 1, got 0"),
        ({"rate": 0.3, "ramp": 0}, ValueError, "ramp must be 1 or more, got 0"),
        ({"rate": 0.3, "round_to": 0.5}, TypeError, "round_to must be an integer, got 0.5"),
        ({"rate": 0.3, "p": 3}, ValueError, "p must be one of .* got 3"),
        ({"rate": 0.3, "patience": -1}, ValueError, "patience must be 0 or more, got -1"),
        ({"rate": 0.3, "restart": 2}, ValueError, "restart must be from 0 to 1, got 2"),
        ({"rate": 0.3, "score": "l2"}, TypeError, "score must be a function .* got 'l2'"),
        ({"rate": 0.3, "ignore": "fc"}, ValueError, "ignore must be part of the model, got 'fc'"),
        ({"rate": 0.3, "ignore": nn.ReLU()}, ValueError, "got a ReLU from elsewhere"),
        ({"rate": 0.3, "ignore": 3}, TypeError, "ignore takes modules.* got 3"),
        ({"rate": 0.3, "submodule": "*"}, ValueError, "submodule must name one module"),
        ({"rate": 0.3, "kwargs": [1]}, TypeError, "kwargs must be a dict .* got list"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        slimtorch.FilterPruner(chain(8), (X,), **options)


@pytest.mark.parametrize(
    ("model", "args", "error", "message"),
    [
        ("resnet18", (X,), TypeError, "model must be an nn.Module, got str"),
        (chain(8), [X], TypeError, "args must be a tuple of example inputs, got list"),
        (chain(8), (X[:, :2],), slimtorch.TraceError, "fails on the example inputs: .*channels"),
        (nn.ReLU(), (X,), ValueError, "must run a convolution or linear layer, got ReLU"),
        (nn.LazyConv2d(4, 1), (X,), ValueError, "must hold its weights"),
    ],
)
def test_bad_models(model, args, error, message):
    with pytest.raises(error, match=message):
        slimtorch.FilterPruner(model, args, rate=0.3)


def test_a_model_with_nothing_to_prune_warns():
    with pytest.warns(UserWarning, match="no filter of this model can be removed"):
        pruner, _ = prune_exactly(conv(3, 8))
    assert pruner.step().zeroed == 0
