"""Confirms provisional needs, by following a layer's input back through harmless ops.

A product's gradient is its other operand times what comes back. Under a logarithm or a division
that is large just where the operand is small, and an error would swamp it. What comes back from a
layer has no such tie to single values. Scores on their way into a softmax stay exact too, since a
mask's fill value would swamp its neighbours.
"""

import weakref
from collections.abc import Iterator

from torch import Tensor

from slimtorch.activations.needs import Provisional
from slimtorch.activations.policy import Node
from slimtorch.activations.stash import Stash

_PATIENCE = 4  # layers that may run before a need is taken to be exact
_MOST_WAITING = 64


def _nodes(names: str) -> set[str]:
    return {f"{name}Backward{overload}" for name in names.split() for overload in ("", *"0123")}


_REDUCING = _nodes("Mean Sum LinalgVectorNorm")
_STEEP = _nodes("Rsqrt Sqrt Div")  # harmless only for a reduction's result, or a numerator
_HARMLESS = _REDUCING | _STEEP | _nodes(
    "Add Sub Rsub Neg Mul Addcmul Pow Bmm Softmax Tanh Sigmoid Gelu Silu Mish Hardswish Relu "
    "MaskedRelu NativeDropout MaskedFill Where NativeLayerNorm FusedRmsNorm NativeGroupNorm "
    "NativeBatchNorm CudnnBatchNorm ToCopy Clone Cat Stack Roll Expand View UnsafeView Alias "
    "ReshapeAlias Permute Transpose T Squeeze Unsqueeze Slice Select Split SplitWithSizes Unbind"
)  # fmt: skip


class Flow:
    def __init__(self) -> None:
        self._layers = 0
        # By the reader's sequence number: the count of layers at the time, and what it saved.
        self._waiting: dict[int, tuple[int, list[tuple[weakref.ref[Stash], Provisional]]]] = {}

    def wait(self, node: Node, stash: Stash, need: Provisional) -> None:
        _, saved = self._waiting.setdefault(node._sequence_nr(), (self._layers, []))
        saved.append((weakref.ref(stash), need))
        if len(self._waiting) > _MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def into_layer(self, inputs: list[Tensor]) -> Iterator[tuple[Stash, Provisional]]:
        """The needs that a layer with these inputs confirms."""
        self._layers += 1
        self._waiting = {n: w for n, w in self._waiting.items() if self._layers - w[0] <= _PATIENCE}
        if not self._waiting:
            return
        oldest, seen = min(self._waiting), set()
        paths: list[tuple[Node, bool, bool]] = [(x.grad_fn, False, False) for x in inputs]
        while paths:
            node, steep, scores = paths.pop()
            name = type(node).__name__
            if name not in _HARMLESS or node in seen or node._sequence_nr() < oldest:
                continue
            if name.startswith("Pow") and getattr(node, "_saved_exponent", 0) not in (2, 3):
                steep = True
            seen.add(node)
            scores = scores and not name.startswith("Bmm")
            if not (steep or scores):
                for reference, need in self._waiting.pop(node._sequence_nr(), (0, ()))[1]:
                    if stash := reference():
                        yield stash, need
            for place, (before, _) in enumerate(node.next_functions):
                sharp = name in _STEEP and (place == 1 or not name.startswith("Div"))
                sharp = sharp or (steep and name not in _REDUCING)
                paths.append((before, sharp, scores or name.startswith("Softmax")))
