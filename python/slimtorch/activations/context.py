"""`compress_activations`."""

import contextlib
import math
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

import torch
from torch._compile import _disable_dynamo

from slimtorch.activations import compiled
from slimtorch.activations.budget import Budget
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.module_calls import observing
from slimtorch.activations.needs import EXCLUDED, SMALL
from slimtorch.activations.planner import Planner
from slimtorch.activations.report import Report
from slimtorch.activations.slot import Slot
from slimtorch.activations.store import Store
from slimtorch.activations.thresholds import DEFAULT_THRESHOLD, Thresholds
from slimtorch.activations.watcher import Watcher
from slimtorch.checks import check_flag, check_number, check_state
from slimtorch.layer_selectors import Selector, as_selectors
from slimtorch.ops.packing import check_threshold

STATE_VERSION = 1


class _Innermost(threading.local):
    is_open = False
    watcher: Watcher | None = None  # of the innermost context that is enabled


innermost = _Innermost()
_warned: set[tuple[str, int, str]] = set()


class LowSavingWarning(UserWarning):
    """Most of what a forward pass saved could not be compressed, or a ratio is out of reach."""


def _check_ratio(ratio: object) -> float:
    if not 1 <= (number := check_number("ratio", ratio)) < math.inf:
        raise ValueError(f"ratio must be finite and 1 or more, as in 24 for a 24th; got {ratio!r}")
    return number


class compress_activations:
    """A context in which the tensors that autograd saves for backward are stored compressed.

        with slimtorch.compress_activations() as saved:
            loss = criterion(model(x), y)
        loss.backward()
        print(saved.report())

    The forward result and torch's random stream do not change.

    Args:
        threshold: The largest error of a stored value, in standard deviations of its channel; 0.6
            by default. With 0 the gradients are exact.
        ratio: In place of a threshold, how many times less memory to hold. Enter the same object
            at every step: it learns where the gradient needs the bits.
        enabled: With False nothing is compressed, even inside another such context.
        exclude: Layers whose saved tensors stay exact, with all that they contain: modules, module
            classes, or names as in `report()`, which may have shell wildcards.
    """

    def __init__(
        self,
        threshold: float | None = None,
        *,
        ratio: float | None = None,
        enabled: bool = True,
        exclude: Selector | Iterable[Selector] = (),
    ) -> None:
        if threshold is not None and ratio is not None:
            raise ValueError(f"give threshold or ratio, not both; got {threshold!r} and {ratio!r}")
        given = DEFAULT_THRESHOLD if threshold is None else threshold
        self._threshold = check_threshold("threshold", given)
        if math.isinf(self._threshold):
            raise ValueError(f"threshold must be finite, got {threshold!r}")
        check_flag("enabled", enabled)
        self._planner = None if ratio is None else Planner(_check_ratio(ratio))
        self._enabled, self._exclude = enabled, as_selectors("exclude", exclude)
        self._ledger = Ledger()
        self._open: tuple[contextlib.ExitStack, Watcher | None, compiled.Session] | None = None

    def report(self) -> Report:
        """Bytes before and after for each layer since the context was last entered."""
        return self._ledger.report()

    def state_dict(self) -> dict[str, Any]:
        """What it has learned under a ratio, as numbers, strings, lists and dicts."""
        return {"version": STATE_VERSION, "budget": self._planner and self._planner.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The settings are not part of the state, so the ratio may differ."""
        check_state(state, "compress_activations", {"budget"}, STATE_VERSION)
        if self._planner is not None and state["budget"] is not None:
            self._planner.load_state_dict(state["budget"])

    def __getstate__(self) -> dict[str, Any]:
        ratio = self._planner and self._planner.ratio
        threshold = None if ratio else self._threshold
        settings = {"ratio": ratio, "enabled": self._enabled, "exclude": self._exclude}
        return {"settings": {"threshold": threshold, **settings}, "state": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        compress_activations.__init__(self, **state["settings"])
        self.load_state_dict(state["state"])

    @_disable_dynamo
    def __enter__(self) -> "compress_activations":
        if self._open is not None:
            raise RuntimeError("this compress_activations is already open; make another to nest")
        self._ledger = Ledger()
        watcher = None
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, innermost, "is_open", innermost.is_open)
            innermost.is_open = True
            if outer := innermost.watcher:
                stack.callback(setattr, outer, "paused", outer.paused)
                outer.paused = True
            if self._enabled:
                watcher = self._new_watcher()
                stack.callback(watcher.store.settle, closing=True)
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(watcher.pack, Slot.restore)
                )
                stack.enter_context(watcher)
                stack.enter_context(observing(watcher.layers))
                stack.callback(setattr, innermost, "watcher", outer)
                innermost.watcher = watcher
            # Compiled code has no layers to exclude, so all of it is.
            planner = self._planner if self._enabled and not self._exclude else None
            session = stack.enter_context(compiled.compressing(planner, self._ledger))
            self._open = stack.pop_all(), watcher, session
        return self

    def _new_watcher(self) -> Watcher:
        planner, ledger = self._planner, self._ledger
        coder = Thresholds(self._threshold) if planner is None else Budget(planner, ledger)
        probe = None if planner is None else planner.probe()
        return Watcher(Store(coder, ledger), self._exclude, probe)

    @_disable_dynamo
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._open is not None
        (stack, watcher, session), self._open = self._open, None
        stack.close()
        if watcher is None or kind is not None:
            return
        if unmatched := sorted(watcher.layers.unmatched):
            _warn_once(f"exclude names no layer that ran: {unmatched}", UserWarning)
        if watcher.layers.data_parallel:
            _warn_once(
                "slimtorch saves little here: nn.DataParallel runs the model in threads that "
                "compress_activations does not reach. Use DistributedDataParallel.",
                LowSavingWarning,
            )
        elif isinstance(budget := watcher.store.coder, Budget):
            self._check_reach(budget.finish(session.slack))
        elif reason := self._chief_exact_reason(share=0.5):
            _warn_once(
                "slimtorch saves little here: most saved bytes stay exact, chiefly for this "
                f"reason: {reason}. See report().",
                LowSavingWarning,
            )

    def _check_reach(self, reach: float) -> None:
        assert self._planner is not None
        ratio = self._planner.ratio
        if reach >= ratio or self._ledger.totals[0] < 2**16:
            return
        reason = self._chief_exact_reason(share=0.25 / reach)
        cause = f" Much stays exact, chiefly for this reason: {reason}." if reason else ""
        _warn_once(
            f"ratio={ratio:g} cannot be met safely here, so the lowest safe precision is used",
            LowSavingWarning,
            f": ratio={max(math.floor(reach * 10) / 10, 1):g} can be.{cause} See report().",
        )

    def _chief_exact_reason(self, share: float) -> str | None:
        """If more than `share` of the saved bytes stay exact, and not by the user's wish."""
        before, after = self._ledger.totals
        if after <= before * share:
            return None
        exact = self._ledger.report(wait=False).exact_bytes()
        del exact[EXCLUDED.reason], exact[SMALL.reason]
        if exact.total() <= before * share or exact.total() < 2**16:
            return None
        return exact.most_common(1)[0][0]


def _warn_once(message: str, category: type[Warning], detail: str = "") -> None:
    """Once for each `with` line. Python's own record is lost whenever a library sets a filter."""
    depth = 1
    while sys._getframe(depth).f_globals.get("__name__", "").startswith(("torch._", __name__)):
        depth += 1
    caller = sys._getframe(depth)
    key = (caller.f_code.co_filename, caller.f_lineno, message)
    if key not in _warned:
        _warned.add(key)
        warnings.warn(message + detail, category, stacklevel=depth + 1)
