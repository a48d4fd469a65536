"""What a case is: one way to do a job with slimtorch, beside the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Run

AXES = {
    "size": ("usual", "small", "large"),
    "dtype": ("float32", "bfloat16", "float16"),
    "layout": ("channels_last", "contiguous"),
    "mode": ("eager", "compiled"),
}
# 6 KB, 6 MB and 64 MB in float32. No side or width is one that a kernel was tuned to.
SHAPES = {"small": (1, 24, 7, 9), "usual": (12, 88, 37, 41), "large": (120, 88, 37, 41)}
GPU_SCALE = 16  # of all batches but the small ones


class Setting(NamedTuple):
    device: torch.device
    size: str
    dtype: str
    layout: str
    mode: str

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.layout == "channels_last" else torch.contiguous_format

    def placed(self, thing: Any) -> Any:
        """A model, or a tensor of four dimensions."""
        return thing.to(self.device, getattr(torch, self.dtype), memory_format=self.memory_format)

    def input(self, shapes: Mapping[str, tuple[int, ...]] = SHAPES) -> Tensor:
        batch, *rest = shapes[self.size]
        scale = GPU_SCALE if self.device.type == "cuda" and self.size != "small" else 1
        return self.placed(torch.randn(batch * scale, *rest))

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.mode == "compiled" else function


@dataclass
class Contest:
    """The limit is the time of `floor`, or else the longer of those for `moved` and `flops`."""

    ours: Run
    peers: dict[str, Run]
    amount: int  # of values or weights, which the time should follow
    floor: Run | None = None
    moved: int = 0  # bytes read and written
    flops: int = 0


@dataclass
class Case:
    build: Callable[[Setting], Contest]
    axes: Iterable[str] = field(default_factory=lambda: tuple(AXES))


CASES: dict[str, Case] = {}


def case(name: str, *axes: str) -> Callable[[Callable[[Setting], Contest]], object]:
    """Registers a case, which varies along `axes`, or along all."""
    return lambda build: CASES.setdefault(name, Case(build, axes or tuple(AXES)))


Function = Callable[[Tensor], Any]


class Functions(NamedTuple):
    """Of one tensor. Backward also finds the gradients of those that are modules."""

    x: Tensor
    ours: Function
    peers: dict[str, Function]
    is_float: bool = False  # whether the first peer's multiplications are ours too


def _pass(function: Function, x: Tensor, setting: Setting, backward: bool) -> Run:
    call = setting.compiled(function)
    if not backward:
        return torch.no_grad()(lambda: call(x))
    x = x.detach().requires_grad_()
    inputs = [x, *(function.parameters() if isinstance(function, nn.Module) else ())]
    grads = [torch.randn_like(out) for out in tree_leaves(call(x))]
    return lambda: torch.autograd.grad(tree_leaves(call(x)), inputs, grads)


def _contest(functions: Functions, setting: Setting, backward: bool) -> Contest:
    x, ours, peers, is_float = functions
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        results = tree_leaves(next(iter(peers.values()))(x))
    return Contest(
        _pass(ours, x, setting, backward),
        {name: _pass(peer, x, setting, backward) for name, peer in peers.items()},
        x.numel(),
        moved=sum(t.nbytes for t in (x, *results)) * (1 + backward),
        flops=counter.get_total_flops() * is_float * (1 + 2 * backward),
    )


def passes(name: str, *which: str) -> Callable[[Callable[[Setting], Functions]], None]:
    """Registers a function's "forward" pass without gradients, its "backward" after one with."""

    def register(build: Callable[[Setting], Functions]) -> None:
        for kind in which or ("forward", "backward"):
            backward = kind == "backward"
            case(f"{name}, {kind}")(lambda s, b=backward: _contest(build(s), s, b))  # type: ignore[misc]

    return register
