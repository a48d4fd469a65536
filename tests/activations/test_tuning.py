"""The tuner's search, its result and its plot."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import slimtorch
import torch


def tune(evaluate, target=0.5, initial=1.0, **options):
    return slimtorch.tune_threshold(evaluate, target, initial, progress=False, **options)


def tried(result):
    return [trial.threshold for trial in result.trials]


@pytest.mark.parametrize("edge", [0.03, 0.7, 1.0, 1.3, 20.0])
def test_it_finds_the_edge_from_either_side(edge):
    result = tune(lambda threshold: threshold <= edge, max_evaluations=12)
    assert edge / 1.1 <= result.threshold <= edge
    assert len(set(tried(result))) == len(result.trials) < 12


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_a_score_on_the_target_meets_it(kind):
    assert tune(lambda threshold: kind(threshold), 2, higher_is_better=False).threshold == 2
    assert tune(lambda threshold: kind(-threshold), -2).threshold == 2


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_a_score_that_is_not_finite_misses(score):
    assert 2.7 < tune(lambda threshold: 1 if threshold < 3 else score).threshold < 3


@pytest.mark.parametrize("budget", [1, 2, 5, 30])
def test_with_noisy_scores_the_result_is_a_hit_below_every_miss(budget):
    noise = random.Random(0)
    for _ in range(50):
        result = tune(lambda _: noise.random(), max_evaluations=budget, tolerance=0)
        hits = [trial.threshold for trial in result.trials if trial.score >= 0.5]
        assert len(result.trials) <= budget
        assert result.met == bool(hits)
        if hits:
            assert max(hits) == result.threshold < min({*tried(result), math.inf} - {*hits})


def test_a_target_that_is_never_met_ends_at_threshold_0():
    result = tune(lambda _: 0.25)
    assert (result.met, tried(result)) == (False, [1, 0.5, 0.25, 0])
    with pytest.raises(ValueError, match=r"no threshold met the target of 0.5(?s:.*)0.25"):
        _ = result.threshold
    assert result.plot().axes[0].get_xlabel() == "threshold"


def test_a_target_that_is_always_met_and_one_that_only_0_meets():
    assert tune(lambda _: 1, max_evaluations=4).threshold == 8
    assert tune(lambda threshold: threshold == 0).threshold == 0
    assert tune(lambda threshold: threshold == 0, max_evaluations=2).threshold == 0


def test_progress_and_the_plot_with_the_codec(tmp_path, capsys):
    x = torch.randn(64, 64)

    def evaluate(threshold):
        packed = slimtorch.pack(x, threshold)
        return (slimtorch.unpack(packed) - x).std(), packed.nbytes

    result = slimtorch.tune_threshold(evaluate, 0.1, 1, higher_is_better=False)
    assert f"{len(result.trials)}/{len(result.trials)}" in capsys.readouterr().err
    assert 0.08 < result.best.score <= 0.1
    [axes] = result.plot(tmp_path / "plot.png").axes
    met, missed = (points.get_offsets().tolist() for points in axes.collections)
    assert [result.best.nbytes / 1e6, result.best.score] in met
    assert len(met + missed) == len(result.trials)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_importing_slimtorch_does_not_import_matplotlib():
    code = "import slimtorch, sys; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"evaluate": 0.9}, TypeError, "evaluate.*0.9"),
        ({"evaluate": lambda _: None}, TypeError, "evaluate's result.*None"),
        ({"evaluate": lambda _: torch.ones(2)}, TypeError, "evaluate's result.*tensor"),
        ({"evaluate": lambda _: (1, "2 MB")}, TypeError, "evaluate's bytes.*2 MB"),
        ({"target": math.nan}, ValueError, "target.*nan"),
        ({"initial": 0}, ValueError, "initial.*0"),
        ({"initial": math.inf}, ValueError, "initial.*inf"),
        ({"tolerance": -1}, ValueError, "tolerance.*-1"),
        ({"max_evaluations": 0}, ValueError, "max_evaluations.*0"),
        ({"higher_is_better": "no"}, TypeError, "higher_is_better.*no"),
    ],
)
def test_bad_input(arguments, kind, message):
    with pytest.raises(kind, match=message):
        tune(**{"evaluate": lambda _: 1} | arguments)
