"""Tells `torch.compile` the ratio of the innermost context. docs/compile.md has the design."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

from slimtorch.activations.ledger import Ledger
from slimtorch.activations.planner import Planner

Function = TypeVar("Function", bound=Callable[..., Any])

_local = threading.local()


def _taker() -> tuple[object, int]:
    """Who would take a tensor saved now: the innermost hooks, and the running backward pass."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks, torch._C._current_graph_task_id()


@dataclass
class Session:
    """One pass of one context. With no planner, compiled code stays exact."""

    planner: Planner | None
    ledger: Ledger
    taker: tuple[object, int]
    slack: int = 0  # the bytes that compiled graphs hold above their floors
    counted: int = -1  # autograd's sequence number when a graph last reported its bytes


def session() -> Session | None:
    return getattr(_local, "session", None)


def ratio() -> float | None:
    """The ratio for code that runs now. Dynamo guards on this.

    Under a checkpoint it is 0: the recomputation, which runs outside the context, has to save
    the same tensors.
    """
    current = session()
    if current is not None and current.taker != _taker():
        return 0
    return None if current is None or current.planner is None else current.planner.ratio


def has_counted(saved: Tensor) -> bool:
    """Whether a tensor is the work of a graph that has just reported its own bytes."""
    current, number = session(), torch._C._autograd._get_sequence_nr()
    if current is None or current.counted != number:
        return False
    return saved.grad_fn is None or saved.grad_fn._sequence_nr() == number - 1  # type: ignore[attr-defined]


def is_tracing() -> bool:
    """Whether this thread compiles or exports. torch's own flag is one for all threads."""
    return torch.compiler.is_compiling() and (
        torch.compiler.is_dynamo_compiling() or TracingContext.try_get() is not None
    )


def _skipped(function: Function, below: eval_frame._FrameAction) -> Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, below)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def inlined_or_eager(function: Function) -> Function:
    """Dynamo may trace `function` as a part of its caller, but starts no graph in it or below."""
    return _skipped(function, eval_frame._FrameAction.SKIP)


def passed_over(function: Function) -> Function:
    """Dynamo starts no graph in `function`, but may in what it calls."""
    return _skipped(function, eval_frame._FrameAction.DEFAULT)


@contextlib.contextmanager
def compressing(planner: Planner | None, ledger: Ledger) -> Iterator[Session]:
    """Enter it inside the context's saved-tensor hooks."""
    # It loads Dynamo, which `import slimtorch` should not wait for.
    from slimtorch.activations.compiled.partitioner import installed

    outer, _local.session = session(), Session(planner, ledger, _taker())
    try:
        with installed():
            yield _local.session
    finally:
        _local.session = outer
