"""Ways of wiring channels: each is pruned exactly, or left whole with the reason."""

import random
from unittest import mock

import pytest
import slimtorch
import timm
import torch
import torch.nn.functional as F
import torchvision
from prunable import assert_same, block, conv, kept, net, perturbed, prune_exactly, reasons
from slimtorch.pruning import pruner as pruner_module
from torch import nn
from torch.nn.utils import parametrizations

from benchmarks.models import cifar_resnet

pytestmark = pytest.mark.filterwarnings("ignore:no filter of this model")


def between(middle, after=16, **members):
    """a, then `middle(model, x)`, then the output layer."""
    model = net(middle, **members)
    return nn.Sequential(conv(3, 16), model, conv(after, 2))


def behind(layer):
    return nn.Sequential(conv(3, 16), layer, conv(16, 2))


def c2f(m, x):
    parts = list(x.chunk(2, 1))
    parts.append(m.b(parts[-1]))
    return torch.cat(parts, 1)


def shuffle(m, x):
    x = torch.cat([x, m.b(x)], 1)
    return x.view(len(x), 2, -1, 8, 8).transpose(1, 2).flatten(1, 2)


def write_to_a_view(m, x):
    x = x.relu()
    x[:, :, :4] += 1
    return x


def without_gradient(m, x):
    with torch.no_grad():
        return m.b(x)


def gate(m, x):
    return x * m.up(m.down(x.mean((2, 3))).relu()).sigmoid()[:, :, None, None]


def last(m, x):
    return m.b(x.permute(0, 2, 3, 1)).movedim(-1, 1)


def unpool(m, x):
    x, where = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(m.b(x), where, 2)


def twice(layer):
    return nn.Sequential(conv(3, 16), layer, nn.Sigmoid(), layer, conv(16, 2))


def tied():
    first, second = conv(16, 16), conv(16, 16)
    second.weight = first.weight
    return nn.Sequential(conv(3, 16), first, nn.ReLU(), second, conv(16, 2))


def vector(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


# The model, and the filters that a rate of 0.25 leaves in each layer but the last.
PRUNED = {
    "residual": (lambda: between(lambda m, x: x + m.b(x), b=block(16, 16)), [12, 12]),
    "chunk": (lambda: between(c2f, 24, b=conv(8, 8)), [12, 6]),
    "glu by chunk": (lambda: between(lambda m, x: torch.mul(*x.chunk(2, 1)), 8), [12]),
    "split by a list": (
        lambda: between(lambda m, x: m.b(x.split(m.sizes, 1)[1]), sizes=(4, 12), b=conv(12, 16)),
        [12, 12],
    ),
    "slice by an attribute": (lambda: between(lambda m, x: x[:, -m.c :], 4, c=4), [12]),
    "slice by the shape": (lambda: between(lambda m, x: x[:, : x.size(1) // 2], 8), [12]),
    "narrow": (lambda: between(lambda m, x: x.narrow(1, m.a, m.n), 8, a=4, n=8), [12]),
    "concat with the input": (
        lambda: net(lambda m, x: m.b(torch.cat([x, m.a(x)], 1)), a=conv(3, 16), b=conv(19, 2)),
        [12],
    ),
    "nested concats": (
        lambda: between(
            lambda m, x: torch.cat([m.b(x), torch.cat([x, m.c(x).sigmoid(), x], 1)], -3),
            44, b=conv(16, 4), c=conv(16, 8),
        ),
        [12, 3, 6],
    ),
    "concat into groups": (
        lambda: between(
            lambda m, x: m.c(torch.cat([x, m.b(x)], 1).sigmoid()),
            b=conv(16, 32), c=conv(48, 16, groups=4),
        ),
        [12, 24, 12],
    ),
    "concat along the batch": (
        lambda: between(lambda m, x: torch.cat([x, m.b(x)]), b=conv(16, 16)), [12, 12]
    ),
    "stack": (
        lambda: between(lambda m, x: torch.stack([x, m.b(x)], 1).amax(1), b=conv(16, 16)), [12, 12]
    ),
    "shuffle": (lambda: between(shuffle, 32, b=conv(16, 16)), [12, 12]),
    "one output": (lambda: between(lambda m, x: x * m.b(x).sigmoid(), b=conv(16, 1)), [12, 1]),
    "depthwise": (lambda: behind(block(16, 16, groups=16)), [12, 12]),
    "multiplier": (lambda: between(lambda m, x: m.b(x), 48, b=conv(16, 48, groups=16)), [12, 36]),
    "groups": (lambda: behind(block(16, 16, groups=4)), [12, 12]),
    "transposed": (lambda: behind(nn.ConvTranspose2d(16, 16, 2, 2)), [12, 12]),
    "transposed groups": (
        lambda: between(
            lambda m, x: m.n(m.b(x.sigmoid())), 32,
            b=nn.ConvTranspose2d(16, 32, 2, groups=2), n=nn.BatchNorm2d(32),
        ),
        [12, 24],
    ),
    "transposed multiplier": (
        lambda: between(lambda m, x: m.b(x), 32, b=nn.ConvTranspose2d(16, 32, 2, groups=16)),
        [12, 24],
    ),
    "gate": (lambda: between(gate, down=nn.Linear(16, 8), up=nn.Linear(8, 16)), [12, 6, 12]),
    "flatten": (
        lambda: nn.Sequential(
            conv(3, 16), nn.Flatten(), nn.Linear(1024, 20), nn.BatchNorm1d(20), nn.Linear(20, 2)
        ),
        [12, 15],
    ),
    "flatten by an attribute": (
        lambda: net(
            lambda m, x: m.b(m.a(x).view(-1, m.n)), a=conv(3, 16), b=nn.Linear(1024, 2), n=1024
        ),
        [12],
    ),
    "channels last": (lambda: between(last, b=nn.Linear(16, 16)), [12, 12]),
    "pixel shuffle": (lambda: between(lambda m, x: F.pixel_shuffle(x, 2), 4), [12]),
    "pixel unshuffle": (lambda: between(lambda m, x: F.pixel_unshuffle(x, 2), 64), [12]),
    "unpooling": (lambda: between(unpool, b=conv(16, 16)), [12, 12]),
    "upsampling": (lambda: behind(nn.Upsample(scale_factor=2, mode="bilinear")), [12]),
    "sigmoid": (lambda: behind(nn.Sigmoid()), [12]),
    "softplus": (lambda: behind(nn.Softplus()), [12]),
    "padding with ones": (lambda: behind(nn.ConstantPad2d(1, 1.0)), [12]),
    "write to a view": (lambda: between(write_to_a_view), [12]),
    "softmax over positions": (lambda: behind(nn.Softmax(-1)), [12]),
    "sigmoid, then norm": (lambda: behind(nn.Sequential(nn.Sigmoid(), nn.BatchNorm2d(16))), [12]),
    "GroupNorm": (lambda: behind(nn.GroupNorm(4, 16)), [12]),
    "InstanceNorm": (lambda: behind(nn.InstanceNorm2d(16, affine=True)), [12]),
    "LayerNorm over positions": (lambda: behind(nn.LayerNorm((8, 8))), [12]),
    "frozen BatchNorm": (lambda: behind(torchvision.ops.FrozenBatchNorm2d(16)), [12]),
    "PReLU": (lambda: behind(nn.PReLU(16)), [12]),
    "dropout": (lambda: behind(nn.Dropout2d()), [12]),
    "affine": (
        lambda: between(lambda m, x: x * m.s + m.t, s=vector(16, 1, 1), t=vector(1, 16, 8, 8)), [12]
    ),
    "L2 over channels": (lambda: between(lambda m, x: F.normalize(x)), [12]),
    "shared layer": (lambda: twice(conv(16, 16)), [12, 12]),
    "tied weights": (tied, [12, 12]),
    "no_grad inside": (lambda: between(without_gradient, b=conv(16, 16)), [12, 12]),
}  # fmt: skip


@pytest.mark.parametrize("name", PRUNED)
def test_is_pruned_with_no_help_from_the_trial(name, monkeypatch):
    monkeypatch.setattr(pruner_module, "proven", lambda model, example, structure: structure)
    make, widths = PRUNED[name]
    pruner, _ = prune_exactly(make())
    assert list(kept(pruner).values())[:-1] == widths


def standardised():
    return behind(timm.layers.StdConv2d(16, 16, 3))


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return behind(nn.utils.weight_norm(conv(16, 16)))


def fixed_view():
    return net(lambda m, x: m.b(m.a(x).view(-1, 1024)), a=conv(3, 16), b=nn.Linear(1024, 2))


def reads_its_weight(m, x):
    return m.b(x) * m.b.weight.mean()


# The model, and why its first layer stays whole.
WHOLE = {
    "literal split": (lambda: between(lambda m, x: x.split([4, 12], 1)[1], 12), "fails without"),
    "literal slice": (lambda: between(lambda m, x: x[:, :8], 8), "fails without"),
    "uneven chunk": (lambda: between(lambda m, x: x.chunk(3, 1)[0][:, :5], 5), "shrink evenly"),
    "fixed view": (fixed_view, "fails without"),
    "width in a formula": (lambda: between(lambda m, x: x / x.size(1)), "changes without"),
    "LayerNorm": (lambda: behind(timm.layers.LayerNorm2d(16)), "layer_norm in 1 needs them all"),
    "one norm group": (lambda: behind(nn.GroupNorm(1, 16)), "group_norm in 1 needs them all"),
    "softmax": (lambda: behind(nn.Softmax(1)), "softmax in 1"),
    "mean over channels": (lambda: between(lambda m, x: x - x.mean(1, True)), "mean in 1"),
    "sum behind a sigmoid": (lambda: between(lambda m, x: x.sigmoid().sum(1, True), 1), "sum in 1"),
    "strided slice": (lambda: between(lambda m, x: x[:, ::2], 8), "slice in 1"),
    "plain tensor": (
        lambda: between(lambda m, x: x * m.t, t=torch.rand(16, 1, 1).double()), "fixed width"
    ),
    "zero over zero": (lambda: between(lambda m, x: x / x.std((2, 3), keepdim=True)), "changes"),
    "weight norm": (lambda: behind(parametrizations.weight_norm(conv(16, 16))), "is computed"),
    "spectral norm": (lambda: behind(parametrizations.spectral_norm(conv(16, 16))), "is computed"),
    "old weight norm": (old_weight_norm, "is computed"),
    "standardised": (standardised, "batch_norm|is computed"),
    "weight read twice": (lambda: between(reads_its_weight, b=conv(16, 16)), "mean in 1"),
    "size from data": (
        lambda: between(lambda m, x: x * x[x > 0].sum().sign()), "index in 1 needs them all"
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", WHOLE)
def test_stays_whole_with_the_reason(name):
    make, reason = WHOLE[name]
    pruner, _ = prune_exactly(make())
    first = pruner.report().rows[0]
    assert (first.kept, first.removable) == (16, 0)
    assert any(option in first.reason for option in reason.split("|")), first.reason
    assert first.reason in repr(pruner.report())


def test_one_fixed_size_spares_only_its_own_layer():
    model = net(
        lambda m, x: m.d(m.c(m.b(m.a(x).relu()).view(-1, 1024)).relu()),
        a=conv(3, 8), b=conv(8, 16), c=nn.Linear(1024, 20), d=nn.Linear(20, 2),
    )  # fmt: skip
    assert kept(prune_exactly(model)[0]) == {"a": 6, "b": 16, "c": 15, "d": 2}


def test_a_fault_that_later_layers_damp_is_still_found():
    model = between(lambda m, x: m.b(x / x.size(1)) * 1e-20, b=conv(16, 16))
    assert kept(prune_exactly(model)[0]) == {"0": 16, "1.b": 12, "2": 2}


@pytest.mark.parametrize("dims", [1, 3])
def test_other_dimensions(dims):
    layer, norm, up = (getattr(nn, f"{k}{dims}d") for k in ("Conv", "BatchNorm", "ConvTranspose"))
    pool = getattr(nn, f"MaxPool{dims}d")(2)
    model = nn.Sequential(layer(3, 8, 3), norm(8), pool, up(8, 8, 2), nn.Tanh(), layer(8, 2, 1))
    assert list(kept(prune_exactly(model, (3, *[6] * dims))[0]).values()) == [6, 6, 2]


def test_the_zero_padded_shortcut():
    pruner, _ = prune_exactly(cifar_resnet(nn.ReLU(), depth=8), (3, 16, 16))
    assert list(kept(pruner).values()) == [12, 12, 12, 24, 28, 48, 60, 10]
    assert "padding" in reasons(pruner)["5.body.3"]


def test_keyword_inputs_and_several_outputs():
    def forward(m, x, *, side, scale=1.0):
        hidden = m.b(m.a(x) + m.s(side)) * scale
        return {"hidden": hidden, "more": [m.d(m.c(hidden)), None]}

    model = net(forward, a=conv(3, 8), s=conv(1, 8), b=conv(8, 8), c=conv(8, 8), d=conv(8, 2))
    x, inputs = torch.randn(2, 3, 4, 4), {"side": torch.randn(2, 1, 4, 4), "scale": 2.0}
    pruner = slimtorch.FilterPruner(model, (x,), inputs, rate=0.5)
    pruner.step()
    assert kept(pruner) == {"a": 4, "s": 4, "b": 8, "c": 4, "d": 2}
    assert_same(model, pruner.finalize(), x, **inputs)


def test_a_head_that_only_training_runs():
    def forward(m, x):
        x = m.a(x)
        return (m.b(x), m.aux(x.sigmoid())) if m.training else m.b(x)

    aux = nn.Sequential(nn.AdaptiveAvgPool2d(1), block(16, 8), conv(8, 2))
    pruner, slim = prune_exactly(net(forward, a=block(3, 16), b=conv(16, 2), aux=aux))
    assert kept(pruner) == {"a.0": 12, "b": 2, "aux.1.0": 6, "aux.2": 2}
    assert [out.size(1) for out in slim.train()(torch.randn(2, 3, 8, 8).double())] == [2, 2]


class Switched(nn.Sequential):
    """It keeps its mode under another name."""

    def train(self, mode=True):
        self.is_on = mode
        return super().train(mode)


def _in_eval(m, x):
    m.part.eval()
    return m.part(x)


@pytest.mark.parametrize(
    ("part", "asks", "exports"),
    [
        (lambda: nn.Sequential(block(8, 8), nn.Dropout(), nn.Dropout2d()), None, 1),
        (lambda: nn.Sequential(), lambda m: m.training, 2),
        (lambda: nn.Sequential(nn.ReLU()), lambda m: m.part[0].training is True, 2),
        (Switched, lambda m: m.part.is_on, 2),
        (lambda: net(_in_eval, part=nn.ReLU()), lambda m: m.training, 3),
    ],
)
def test_training_is_traced_only_if_the_mode_matters(part, asks, exports, monkeypatch):
    def forward(m, x):
        x = m.part(m.a(x))
        return m.aux(x) if asks and asks(m) else m.b(x)

    model = net(forward, a=conv(3, 8), part=part(), b=conv(8, 2), aux=asks and conv(8, 2))
    monkeypatch.setattr(torch.export, "export", export := mock.Mock(wraps=torch.export.export))
    pruner = slimtorch.FilterPruner(model, torch.randn(2, 3, 8, 8), rate=0.5)
    pruner.step()
    assert (export.call_count, kept(pruner)["a"], "aux" in kept(pruner)) == (exports, 4, bool(asks))


def test_training_that_cannot_be_traced_is_still_tried():
    def forward(m, x):
        x = m.a(x)
        out = m.c(m.b(x))
        return out + m.aux(x) if m.training and torch.rand(()) < 2 else out

    model = net(forward, a=conv(3, 16), b=conv(16, 8), c=conv(8, 2), aux=conv(16, 2))
    with pytest.warns(UserWarning, match="do not reach aux.weight"):
        pruner, _ = prune_exactly(model)
    assert kept(pruner) == {"a": 16, "b": 6, "c": 2}
    assert "training fails" in reasons(pruner)["a"]


def test_a_model_that_casts_to_float32():
    model = perturbed(net(lambda m, x: m.b(m.a(x.float() / 255)), a=block(3, 8), b=conv(8, 2)))
    x = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8)
    pruner = slimtorch.FilterPruner(model, x, rate=0.5)
    assert pruner.step().zeroed == 4
    assert_same(model, pruner.finalize(), x)


def test_a_submodule_keeps_its_outputs_and_what_others_use():
    def forward(m, x):
        out = m.body(x * 2)
        return out + m.body[0](x).mean() if out.sum().isfinite() else out

    body = nn.Sequential(conv(3, 8), conv(8, 8), conv(8, 8))
    with pytest.raises(slimtorch.TraceError, match=r"cannot trace Net.*\n.*submodule="):
        prune_exactly(net(forward, body=body))
    pruner, _ = prune_exactly(net(forward, body=body), submodule="body")
    assert kept(pruner) == {"body.0": 8, "body.1": 6, "body.2": 8}
    assert "outside" in reasons(pruner)["body.0"]


def random_model(seed):
    """A graph of layers, sums, gates, concats and chunks over whatever came before."""
    rng, widths, steps, layers = random.Random(seed), [3], [], nn.ModuleList()
    for _ in range(12):
        a = rng.randrange(max(len(widths) - 3, 0), len(widths))
        b, width = rng.randrange(len(widths)), widths[a]
        kind = rng.choice(
            ["conv", "conv", "norm", "groups", "add", "mul", "cat", "chunk", "squash"]
        )
        layer, after = nn.Identity(), width
        if kind in ("add", "mul"):
            layer = conv(widths[b], width)
        elif kind == "cat":
            after = width + widths[b]
        elif kind == "norm":
            layer = nn.Sequential(nn.BatchNorm2d(width), nn.SiLU())
        elif kind == "squash":
            layer = nn.Sigmoid()
        elif kind == "groups" and width % 4 == 0:
            layer = conv(width, width, 3, groups=rng.choice([2, 4, width]))
        elif kind == "chunk" and width % 2 == 0:
            after = width // 2
        else:
            kind, layer = "conv", conv(width, after := rng.choice([8, 16, 24]), 3)
        steps.append((kind, a, b))
        layers.append(layer)
        widths.append(after)

    def forward(m, x):
        values = [x]
        for (kind, a, b), layer in zip(steps, m.layers, strict=True):
            x, other = values[a], values[b]
            if kind in ("add", "mul"):
                values.append(getattr(x, kind)(layer(other)))
            elif kind == "cat":
                values.append(torch.cat([x, other], 1))
            else:
                values.append(x.chunk(2, 1)[b % 2] if kind == "chunk" else layer(x))
        return m.head(torch.cat(values, 1))

    return net(forward, layers=layers, head=conv(sum(widths), 2))


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_need_no_help_from_the_trial(seed, monkeypatch):
    monkeypatch.setattr(pruner_module, "proven", lambda model, example, structure: structure)
    target = {"rate": 0.4} if seed % 2 else {"params": 0.8, "round_to": 1}
    report = prune_exactly(random_model(seed), (3, 4, 4), **target)[0].report()
    assert report.params_after < 0.9 * report.params_before
