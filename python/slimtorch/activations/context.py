"""`compress_activations`."""

import contextlib
import math
import sys
import threading
import warnings
from collections.abc import Iterable
from types import TracebackType

import torch
from torch._compile import _disable_dynamo

from slimtorch.activations.layers import Selector, as_selectors
from slimtorch.activations.ledger import Ledger
from slimtorch.activations.needs import EXCLUDED, SMALL
from slimtorch.activations.report import Report
from slimtorch.activations.stash import Slot
from slimtorch.activations.store import Store
from slimtorch.activations.watcher import Watcher
from slimtorch.ops.packing import check_threshold

DEFAULT_THRESHOLD = 0.6

_local = threading.local()  # .watcher: that of the innermost context
_warned: set[tuple[str, int, str]] = set()


class LowSavingWarning(UserWarning):
    """Most of what a forward pass saved could not be compressed."""


class compress_activations:
    """A context in which the tensors that autograd saves for backward are stored compressed.

        with slimtorch.compress_activations() as saved:
            loss = criterion(model(x), y)
        loss.backward()
        print(saved.report())

    The forward result and torch's random stream do not change.

    Args:
        threshold: The largest error of a stored value, in standard deviations of its channel.
            With 0 the gradients are exact.
        enabled: With False nothing is compressed, even inside another such context.
        exclude: Layers whose saved tensors stay exact, with all that they contain: modules, module
            classes, or names as in `report()`, which may have shell wildcards.
    """

    def __init__(
        self,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        enabled: bool = True,
        exclude: Selector | Iterable[Selector] = (),
    ) -> None:
        self._threshold = check_threshold("threshold", threshold)
        if math.isinf(self._threshold):
            raise ValueError(f"threshold must be finite, got {threshold!r}")
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be True or False, got {enabled!r}")
        self._enabled, self._exclude = enabled, as_selectors(exclude)
        self._ledger = Ledger()
        self._open: tuple[contextlib.ExitStack, Watcher | None] | None = None

    def report(self) -> Report:
        """Bytes before and after for each layer since the context was last entered."""
        return self._ledger.report()

    @_disable_dynamo
    def __enter__(self) -> "compress_activations":
        if self._open is not None:
            raise RuntimeError("this compress_activations is already open; make another to nest")
        self._ledger = Ledger()
        watcher = None
        with contextlib.ExitStack() as stack:
            if outer := getattr(_local, "watcher", None):
                stack.callback(setattr, outer, "paused", outer.paused)
                outer.paused = True
            if self._enabled:
                store = Store(self._threshold, self._ledger)
                watcher = Watcher(store, self._exclude)
                stack.callback(store.catch_up, closing=True)
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(watcher.pack, Slot.restore)
                )
                stack.enter_context(watcher)
                stack.enter_context(watcher.layers.following())
                stack.callback(setattr, _local, "watcher", outer)
                _local.watcher = watcher
            self._open = stack.pop_all(), watcher
        return self

    @_disable_dynamo
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._open is not None
        (stack, watcher), self._open = self._open, None
        stack.close()
        if watcher is None or kind is not None:
            return
        if unmatched := sorted(watcher.layers.unmatched):
            _warn_once(f"exclude names no layer that ran: {unmatched}", UserWarning)
        if cause := self._cause_of_low_saving(watcher):
            _warn_once(f"slimtorch saves little here: {cause}", LowSavingWarning)

    def _cause_of_low_saving(self, watcher: Watcher) -> str | None:
        if watcher.layers.data_parallel:
            return (
                "nn.DataParallel runs the model in threads that compress_activations does not "
                "reach. Use DistributedDataParallel."
            )
        report = self._ledger.report(wait=False)
        exact = report.exact_bytes()
        del exact[EXCLUDED.reason], exact[SMALL.reason]
        if exact.total() * 2 <= report.bytes_before or exact.total() < 2**16:
            return None
        [(reason, _)] = exact.most_common(1)
        return f"most saved bytes stay exact, chiefly for this reason: {reason}. See report()."


def _warn_once(message: str, category: type[Warning]) -> None:
    """Once for each `with` line. Python's own record is lost whenever a library sets a filter."""
    depth = 2
    while sys._getframe(depth).f_globals.get("__name__", "").startswith("torch._"):
        depth += 1
    caller = sys._getframe(depth)
    key = (caller.f_code.co_filename, caller.f_lineno, message)
    if key not in _warned:
        _warned.add(key)
        warnings.warn(message, category, stacklevel=depth + 1)
