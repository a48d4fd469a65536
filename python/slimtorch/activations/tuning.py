"""`tune_threshold`: the largest threshold that keeps a target accuracy."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from torch import Tensor
from tqdm.auto import tqdm

from slimtorch.checks import check_flag, check_integer, check_number
from slimtorch.ops.packing import check_threshold
from slimtorch.tables import megabytes, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MISSES_BEFORE_ZERO = 3  # then threshold 0 shows whether the target can be met at all


class Trial(NamedTuple):
    threshold: float
    score: float
    nbytes: float | None  # if `evaluate` gave them
    met: bool


@dataclass(frozen=True, repr=False)
class TuneResult:
    target: float
    trials: tuple[Trial, ...]  # in the order that they ran

    @property
    def met(self) -> bool:
        return any(trial.met for trial in self.trials)

    @property
    def best(self) -> Trial:
        """The trial with the largest threshold that met the target. Raises if there is none."""
        if not self.met:
            raise ValueError(repr(self))
        return max(trial for trial in self.trials if trial.met)

    @property
    def threshold(self) -> float:
        return self.best.threshold

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Score against memory, or against the threshold if `evaluate` gave no bytes.

        Saves the figure if given a `path`. Needs matplotlib.
        """
        from matplotlib.figure import Figure

        sizes = [trial.nbytes / 1e6 for trial in self.trials if trial.nbytes is not None]
        sized = len(sizes) == len(self.trials)
        xs = sizes if sized else [trial.threshold for trial in self.trials]
        points = list(zip(xs, self.trials, strict=True))
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        for met, marker, label in ((True, "o", "met"), (False, "x", "missed")):
            own = [(x, trial.score) for x, trial in points if trial.met == met]
            axes.scatter([x for x, _ in own], [y for _, y in own], marker=marker, label=label)
        axes.axhline(self.target, color="grey", linestyle="--", label="target")
        if self.met:
            chosen = xs[self.trials.index(self.best)]
            axes.axvline(chosen, linestyle=":", label=f"threshold {self.threshold:.4g}")
        axes.set(xlabel="memory, MB" if sized else "threshold", ylabel="score")
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        rows = [
            [
                f"{trial.threshold:.4g}",
                f"{trial.score:.4g}",
                "-" if trial.nbytes is None else megabytes(trial.nbytes),
                "met" if trial.met else "missed",
            ]
            for trial in sorted(self.trials)
        ]
        verdict = (
            f"threshold {self.threshold:.4g} is the largest seen to meet"
            if self.met
            else "no threshold met"
        )
        lines = table(["threshold", "score", "MB", "target"], rows)
        return f"{verdict} the target of {self.target:g}\n{lines}"


def tune_threshold(
    evaluate: Callable[[float], SupportsFloat | tuple[SupportsFloat, SupportsFloat]],
    target: float,
    initial: float,
    *,
    higher_is_better: bool = True,
    max_evaluations: int = 10,
    tolerance: float = 0.1,
    progress: bool = True,
) -> TuneResult:
    """Doubles or halves the threshold until the target is bracketed, then bisects.

    Args:
        evaluate: Takes a threshold and returns a score, or a score and the bytes used.
        target: The worst acceptable score. A score that is not finite misses it.
        initial: The first threshold to try.
        higher_is_better: False for a loss or an error.
        max_evaluations: The most calls of `evaluate`.
        tolerance: The search ends once a miss is at most this share above the best threshold.
        progress: Whether to show a progress bar.
    """
    if not callable(evaluate):
        raise TypeError(f"evaluate must be a function of the threshold, got {evaluate!r}")
    if not math.isfinite(target := _number("target", target)):
        raise ValueError(f"target must be finite, got {target!r}")
    if not 0 < check_threshold("initial", initial) < math.inf:
        raise ValueError(f"initial must be finite and above 0, got {initial!r}")
    check_threshold("tolerance", tolerance)
    check_integer("max_evaluations", max_evaluations, 1)
    check_flag("higher_is_better", higher_is_better)

    result = TuneResult(target, ())
    threshold: float | None = float(initial)
    with tqdm(total=max_evaluations, desc="tuning", unit="trial", disable=not progress) as bar:
        while threshold is not None:
            score, nbytes = _outcome(evaluate(threshold))
            reached = score >= target if higher_is_better else score <= target
            trial = Trial(threshold, score, nbytes, reached and math.isfinite(score))
            result = replace(result, trials=(*result.trials, trial))
            bar.set_postfix(threshold=threshold, score=score, refresh=False)
            bar.update()
            threshold = _next(result.trials, max_evaluations - len(result.trials), tolerance)
        bar.total = bar.n
    return result


def _next(trials: Sequence[Trial], left: int, tolerance: float) -> float | None:
    """It is never above a miss, so every hit stays below every miss, however noisy the scores."""
    low = max((trial.threshold for trial in trials if trial.met), default=None)
    high = min((trial.threshold for trial in trials if not trial.met), default=None)
    if not left or high == 0:
        return None
    if high is None:
        return 2 * trials[-1].threshold
    if low is None and (left == 1 or len(trials) == _MISSES_BEFORE_ZERO):
        return 0.0
    if not low:
        return high / 2
    middle = math.sqrt(low * high)
    return middle if low < middle < high and high > low * (1 + tolerance) else None


def _outcome(returned: object) -> tuple[float, float | None]:
    if isinstance(returned, tuple) and len(returned) == 2:
        return _number("evaluate's score", returned[0]), _number("evaluate's bytes", returned[1])
    return _number("evaluate's result, unless a pair (score, bytes),", returned), None


def _number(name: str, value: Any) -> float:
    """Also from a tensor of one value, or from a bool, such as a score of passed or failed."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return check_number(name, int(value) if isinstance(value, bool) else value)
