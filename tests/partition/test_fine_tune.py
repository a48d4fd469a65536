"""`fine_tune` and `select_split`."""

import copy
import json
import math

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from convertible import X
from prunable import chain, conv, net, task, train
from toolkit import ROOT
from torch import nn
from torch.utils.data import TensorDataset


@pytest.fixture(scope="module")
def teacher():
    torch.manual_seed(0)
    model = chain(16, 16, 16, 16)
    train(model, torch.optim.Adam(model.parameters(), 0.01), 40)
    return model


def loader(steps=20):
    return list(zip(*(part.split(32) for part in task(32 * steps, 1)), strict=True))


def accuracy(model):
    x, y = task(256, 2)
    return float((slimtorch.freeze(model)(x).argmax(1) == y).float().mean())


def tune(*args, **options):
    return slimtorch.fine_tune(*args, progress=False, **options)


@pytest.mark.parametrize("labels", [True, False])
def test_fine_tuning_restores_the_accuracy_and_leaves_the_teacher(teacher, labels):
    before, light = copy.deepcopy(teacher.state_dict()), slimtorch.convert(teacher, X, split=2)
    losses = tune(light.eval(), teacher, [b if labels else b[0] for b in loader()], 3)
    assert losses[2] < losses[0]
    assert accuracy(light) > accuracy(teacher) - 0.05 > 0.8
    assert teacher.training
    assert not light.training
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)


def test_a_plain_loop_works_too(teacher):
    light = slimtorch.convert(teacher, X, split=2)
    train(light, torch.optim.SGD(light.parameters(), 0.05, 0.9), 60)
    assert accuracy(light) > 0.8


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_binary_weights_are_clipped_and_do_not_decay(teacher, autocast, device):
    original = copy.deepcopy(teacher).to(device)
    light = slimtorch.convert(original, X.to(device), split=2)
    weight = light[2][0].pointwise.weight
    decays = {p: g["weight_decay"] for g in slimtorch.parameter_groups(light) for p in g["params"]}
    assert len(decays) == len(list(light.parameters()))
    assert decays[weight] == decays[light[0][1].weight] == 0 < decays[light[0][0].weight]
    tune(light, original, loader(2), 3, lr=2.0, autocast=autocast)
    assert weight.abs().max() == 1


def test_several_heads_and_a_loss_of_ones_own():
    def forward(self, x):
        x = self.body(x)
        return ({"aux": self.aux(x)} if self.training else {}) | {"out": self.out(x)}

    model = net(forward, body=chain(8, 8, 8)[:3], aux=conv(8, 3), out=conv(8, 1))
    light, target = slimtorch.convert(model, X, split=1), X[:, :1]
    expected = copy.deepcopy(light)(X)["out"]
    expected = F.l1_loss(expected, target) * 0.75 + F.mse_loss(expected, model.eval()(X)["out"]) / 4
    [loss] = tune(
        light,
        model,
        [(X, target)],
        1,
        loss=lambda out, y: F.l1_loss(out["out"], y),
        distillation=0.25,
    )
    assert loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs must be 1 or more, got 0"),
        ({"lr": math.nan}, ValueError, "lr must be above 0, got nan"),
        ({"distillation": 2}, ValueError, "distillation must be from 0 to 1, got 2"),
        ({"autocast": True}, ValueError, "autocast must be one of .*got True"),
        ({"loss": "mse"}, TypeError, "loss must be a function, got 'mse'"),
        ({"loader": iter(loader())}, TypeError, "loader must have a length, got list_iterator"),
        ({"loader": []}, ValueError, r"len\(loader\) must be 1 or more, got 0"),
        (
            {"loader": [*loader(1), {"x": X}]},
            TypeError,
            r"loader must give x or \(x, y\), got dict",
        ),
        ({"loader": [X], "original": None}, ValueError, "loader must give targets"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(teacher, options, error, message):
    light = slimtorch.convert(teacher, X)
    before = copy.deepcopy(light.state_dict())
    with pytest.raises(error, match=message):
        tune(light, **{"original": teacher, "loader": loader(1), "epochs": 1} | options)
    torch.testing.assert_close(light.state_dict(), before, rtol=0, atol=0)


def select(model, **options):
    return slimtorch.select_split(model, (X,), progress=False, **options)


def float_blocks(light):
    return sum(isinstance(module, slimtorch.nn.SeparableBlock) for module in light.modules())


def test_cross_validation_holds_each_example_out_once(teacher):
    rests, helds = [], []

    def indices(batches):
        return [index for _, y in batches for index in y.tolist()]

    def metric(light, held):
        helds.append(indices(held))
        return len(helds)

    data = TensorDataset(torch.zeros(11, 3, 8, 8), torch.arange(11))
    result = select(
        teacher, data=data, splits=[2], metric=metric, train=lambda _, b: rests.append(indices(b))
    )
    assert sorted(index for held in helds for index in held) == list(range(11))
    assert all(sorted(a + b) == list(range(11)) for a, b in zip(rests, helds, strict=True))
    assert (result.split, result.trials[0].score) == (2, 2)


def test_cross_validation_with_the_defaults(teacher, capsys):
    data = TensorDataset(*task(512))
    result = slimtorch.select_split(
        teacher, X, data=data, folds=2, splits=2, epochs=2, batch_size=16
    )
    assert [trial.split for trial in result.trials] == [1, 4]
    assert max(trial.score for trial in result.trials) > 0.8
    assert "4/4" in capsys.readouterr().err
    assert "chosen" in repr(result)


def test_budgets_and_tolerance():
    model = chain(8, 64, 64, 64, 64)
    assert select(model, score=float_blocks).split == 5
    assert select(model, score=float_blocks, tolerance=2).split == 3
    budget = slimtorch.plan(model, X, split=3).file_bytes
    assert select(model, score=float_blocks, max_bytes=budget).split == 3
    assert select(model, score=float_blocks, max_seconds=0).untried == (1, 2, 3, 4)
    assert (
        select(model, score=lambda m: math.nan if float_blocks(m) > 2 else 1, splits=[3, 5]).split
        == 3
    )


def test_an_interrupted_search_resumes(teacher, tmp_path):
    calls = []

    def score(light):
        calls.append(float_blocks(light))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return torch.rand(()) + calls[-1]

    with pytest.raises(KeyboardInterrupt):
        select(teacher, score=score, journal=tmp_path / "journal.json")
    resumed = select(teacher, score=score, journal=tmp_path / "journal.json")
    assert calls == [3, 2, 1, 1, 0]
    assert resumed == select(teacher, score=score)
    with pytest.raises(ValueError, match="is of a search with rank 1, got 2"):
        select(teacher, score=score, journal=tmp_path / "journal.json", rank=2)
    with pytest.raises(ValueError, match="is of a search with model"):
        select(chain(16, 16, 16, 16), score=score, journal=tmp_path / "journal.json")


def test_a_journal_of_version_1_is_taken_up(tmp_path):
    model = chain(4, 4, 4)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    (file := tmp_path / "journal.json").write_bytes(
        (ROOT / "tests/data/journal-1.json").read_bytes()
    )
    result = select(model, score=lambda _: 0.25, journal=file)
    assert [trial.score for trial in result.trials] == [0.25, 1, 0.25]


@pytest.mark.parametrize("content", ["notes", "[1]", json.dumps({"version": 2})])
def test_another_file_is_not_overwritten(teacher, tmp_path, content):
    (file := tmp_path / "notes.json").write_text(content)
    with pytest.raises(ValueError, match=r"journal .*notes.json"):
        select(teacher, score=float_blocks, journal=file)
    assert file.read_text() == content


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "give either data or score, got neither"),
        ({"score": len, "metric": len}, ValueError, "got score and metric"),
        ({"data": iter([])}, TypeError, "data must be a dataset with indices, got list_iterator"),
        ({"data": [X] * 9, "folds": 1}, ValueError, "folds must be 2 or more, got 1"),
        ({"score": len, "max_bytes": 9}, ValueError, r"max_bytes must allow a split, .*got 9"),
        ({"score": len, "splits": [9]}, ValueError, "splits must be a convolution .*got 9"),
        ({"score": lambda _: None}, TypeError, "a score must be a number, got None"),
        ({"score": len, "journal": "no/where"}, FileNotFoundError, "journal must be in a folder"),
    ],
)
def test_bad_searches(teacher, options, error, message):
    with pytest.raises(error, match=message):
        select(teacher, **options)
