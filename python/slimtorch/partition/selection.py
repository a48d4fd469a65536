"""`select_split`."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from tqdm.auto import tqdm

from slimtorch.checks import check_function, check_integer, check_number
from slimtorch.graph.tracing import seeded
from slimtorch.layer_selectors import Selector
from slimtorch.nn.freezing import freeze
from slimtorch.partition.conversion import Conversion
from slimtorch.partition.finetuning import batches, fine_tune, heads
from slimtorch.partition.journal import Journal, fingerprint
from slimtorch.partition.planning import frozen_file_bytes, splits_that_fit
from slimtorch.partition.survey import Survey
from slimtorch.partition.zones import Options, all_splits, find_split
from slimtorch.tables import megabytes, table

Loader = DataLoader[Any]


@dataclass(frozen=True)
class Trial:
    split: int
    layer: str  # the first convolution of the binary zone; empty if it has none
    file_bytes: int
    scores: tuple[float, ...]  # of each fold

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)


@dataclass(frozen=True, repr=False)
class SplitResult:
    split: int
    trials: tuple[Trial, ...]
    untried: tuple[int, ...]  # the splits that `max_seconds` left no time for

    def __repr__(self) -> str:
        rows = [
            [
                str(t.split), t.layer, megabytes(t.file_bytes), f"{t.score:.4f}",
                f"{max(t.scores) - min(t.scores):.4f}", "chosen" * (t.split == self.split),
            ]
            for t in self.trials
        ]  # fmt: skip
        rows += [[str(split), "", "-", "-", "-", "out of time"] for split in self.untried]
        return table(["split", "layer", "file MB", "score", "range", "note"], rows)


@torch.no_grad()
def _accuracy(model: nn.Module, loader: Loader) -> float:
    """Of the frozen model's first head."""
    frozen, right, count = freeze(model), 0, 0
    for inputs, target in batches(loader, model):
        guess = heads(frozen(*inputs))[0].argmax(1)
        if not isinstance(target, Tensor) or target.shape != guess.shape:
            got = tuple(target.shape) if isinstance(target, Tensor) else target
            raise ValueError(f"data must hold class indices unless metric is given, got {got}")
        right, count = right + int((guess == target).sum()), count + target.numel()
    return right / count


def _fold(data: Any, folds: int, fold: int, batch_size: int) -> tuple[Loader, Loader]:
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    is_held = torch.arange(len(data)) % folds == fold
    rest, held = (Subset(data, order[part].tolist()) for part in (~is_held, is_held))
    lone = len(rest) % batch_size == 1  # a BatchNorm cannot train on one value
    return DataLoader(rest, batch_size, shuffle=True, drop_last=lone), DataLoader(held, batch_size)


def _candidates(
    survey: Survey, options: Options, splits: int | Iterable[int | str], max_bytes: int | None
) -> list[int]:
    """The latest first, as it is the likeliest to score best."""
    if max_bytes is None:
        allowed = list(all_splits(survey))
    else:
        allowed = list(splits_that_fit(survey, options, check_integer("max_bytes", max_bytes, 1)))
    if isinstance(splits, Iterable) and not isinstance(splits, str):
        given = {find_split(survey, split, "splits") for split in splits}
        if not given:
            raise ValueError(f"splits must hold a split, got {splits!r}")
        chosen = given.intersection(allowed)
    else:
        count = min(check_integer("splits", splits, 1), len(allowed))
        given = {1}
        chosen = {allowed[round(at)] for at in np.linspace(len(allowed) - 1, 0, count)}
    if not chosen:
        least = frozen_file_bytes(Conversion(survey, min(given), options))
        raise ValueError(f"max_bytes must allow a split, such as {least} does, got {max_bytes}")
    return sorted(chosen, reverse=True)


def _check_scoring(data: object, folds: int, **functions: object) -> None:
    for name, function in functions.items():
        check_function(name, function)
    given = [name for name, value in {"data": data, **functions}.items() if value is not None]
    if given != ["score"] and (data is None or "score" in given):
        raise ValueError(f"give either data or score, got {' and '.join(given) or 'neither'}")
    if data is not None:
        if not (isinstance(data, Sized) and hasattr(data, "__getitem__")) or isinstance(
            data, IterableDataset
        ):
            raise TypeError(f"data must be a dataset with indices, got {type(data).__name__}")
        check_integer("len(data)", len(data), 2 * check_integer("folds", folds, 2))


def select_split(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    data: Dataset[Any] | None = None,
    folds: int = 3,
    epochs: int = 1,
    batch_size: int = 128,
    train: Callable[[nn.Module, Loader], object] | None = None,
    metric: Callable[[nn.Module, Loader], float] | None = None,
    score: Callable[[nn.Module], float] | None = None,
    splits: int | Iterable[int | str] = 5,
    max_bytes: int | None = None,
    max_seconds: float | None = None,
    tolerance: float = 0.0,
    journal: str | os.PathLike[str] | None = None,
    progress: bool = True,
    ignore: Selector | Iterable[Selector] = (),
    submodule: str | nn.Module | None = None,
    **options: Any,
) -> SplitResult:
    """Tries splits, and chooses the smallest model that scores within `tolerance` of the best.

    data: A dataset of (x, y), for cross-validation in `folds`. In each, a new conversion is trained
        by `train(light, loader)` and scored by `metric(light, loader)` on the rest. The defaults
        are `fine_tune` for `epochs`, and the share of right classes.
    score: Instead of `data`: a function that trains and scores a new conversion. Higher is better.
    splits: Those to try, or how many, evenly spaced over those that fit.
    max_bytes: A limit on the frozen model's file.
    max_seconds: No further split is begun after this time.
    journal: A file that keeps each score. The same call takes up its work from there.
    options: Those of `convert`.
    """
    start, chosen = time.monotonic(), Options.of(options)
    _check_scoring(data, folds, score=score, train=train, metric=metric)
    check_integer("epochs", epochs, 1)
    check_integer("batch_size", batch_size, 2)
    for name, value in (("tolerance", tolerance), ("max_seconds", max_seconds)):
        if value is not None and not check_number(name, value) >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value!r}")
    survey = Survey.of(model, args, kwargs, ignore, submodule)
    candidates = _candidates(survey, chosen, splits, max_bytes)
    search = {
        "model": None if journal is None else fingerprint(survey.model),
        "ignore": sorted(survey.ignored),
        **asdict(chosen),
    }
    search |= {"submodule": survey.scope.path, "len(data)": data and len(data)}  # type: ignore[arg-type]
    if data is None:
        folds = 1
    else:
        search |= {"folds": int(folds), "epochs": int(epochs), "batch_size": int(batch_size)}
    done = Journal(journal, search)

    def run(conversion: Conversion, fold: int) -> float:
        light = conversion.model()
        if score is not None:
            return score(light)
        rest, held = _fold(data, folds, fold, batch_size)
        if train is None:
            fine_tune(light, model, rest, epochs, progress=False)
        else:
            train(light.train(), rest)
        return (metric or _accuracy)(light.eval(), held)

    trials: list[Trial] = []
    untried = []
    had = sum(key in done.scores for key in itertools.product(candidates, range(folds)))
    total = len(candidates) * folds
    with tqdm(total=total, initial=had, desc="select_split", disable=not progress) as bar:
        for split in candidates:
            left = [fold for fold in range(folds) if (split, fold) not in done.scores]
            is_late = max_seconds is not None and time.monotonic() - start > max_seconds
            if left and trials and is_late:
                untried.append(split)
                continue
            conversion = Conversion(survey, split, chosen)
            for fold in left:
                with seeded(survey.model, fold):  # so that a resumed search scores the same
                    value = run(conversion, fold)
                value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
                done.add(split, fold, check_number("a score", value))
                bar.set_postfix(split=split, score=value)
                bar.update()
            layer = "".join(site.name for site in survey.convolutions[split : split + 1])
            scores = tuple(done.scores[split, fold] for fold in range(folds))
            trials.append(Trial(split, layer, frozen_file_bytes(conversion), scores))
    scored = [trial for trial in trials if not math.isnan(trial.score)]
    if not scored:
        raise ValueError("a score must be a number, got NaN at every split")
    best = max(trial.score for trial in scored)
    good = [trial for trial in scored if trial.score >= best - tolerance]
    winner = min(good, key=lambda trial: trial.file_bytes)
    return SplitResult(winner.split, tuple(reversed(trials)), tuple(reversed(untried)))
