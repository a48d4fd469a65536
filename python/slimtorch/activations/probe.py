"""Measures, during a backward pass, how much each packed tensor's noise moves the gradients.

A node that reads packed values first runs on noisier ones. Only samples of that result
are kept, so the peak does not rise, and the gradients that go on are those of the usual run.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from slimtorch.activations.forms import Fixed, probing
from slimtorch.activations.policy import Node
from slimtorch.activations.stash import Stash
from slimtorch.activations.values import has_plain_memory
from slimtorch.ops import fixed
from slimtorch.ops.grouping import dense, memory

_SAMPLES = 8192
Gradients = Sequence[Tensor | None]


def _sample(gradient: Tensor | None) -> Tensor | None:
    if not has_plain_memory(gradient):
        return None
    flat = memory(dense(gradient.detach()))
    step = len(flat) // _SAMPLES + 1
    while math.gcd(step, len(flat)) > 1:  # so as to meet every channel
        step += 1
    return flat[::step].to(torch.float32, copy=True)


class Probe:
    def __init__(self) -> None:
        self._layers = 0
        self._is_over = False  # once a backward pass has begun
        self._found: list[tuple[list[str], Tensor]] = []

    def watch(self, node: Node, stash: Stash) -> None:
        if self._is_over:
            return
        self._layers += 1
        earlier, reference = self._layers, weakref.ref(stash)
        trial: list[Tensor | None] = []

        def roots() -> list[Fixed]:
            stashes = stash.roots() if (stash := reference()) else []
            return [s.codes for s in stashes if isinstance(s.codes, Fixed) and s.tensor is None]

        def before(gradients: Gradients) -> None:
            self._is_over = True
            plain = all(g is None or has_plain_memory(g) for g in gradients)
            if plain and not torch.is_grad_enabled() and roots():
                trial[:] = _run_noisier(gradients)

        def after(results: Gradients, gradients: Gradients) -> None:
            if not trial:
                return
            codes = roots()
            added = sum(noise * (1 + noise) for noise in (fixed.noise(c.rate) for c in codes))
            node: Node = torch._C._current_autograd_node()
            for result, noisier, (next_node, _) in zip(
                results, trial, node.next_functions, strict=True
            ):
                if noisier is not None and (usual := _sample(result)) is not None:
                    # Any other gradient goes on to the earlier layers, but thins out on its way.
                    weight = 1 if _is_parameter(next_node) else math.sqrt(earlier)
                    change = (noisier - usual).square().sum() / usual.square().sum()
                    self._found.append(([c.key for c in codes], change * (weight / added)))
            trial.clear()

        node.register_prehook(before)
        node.register_hook(after)

    def take(self) -> dict[str, float]:
        """The sensitivities found since the last call. On a GPU this waits for them."""
        found, self._found = self._found, []
        totals: defaultdict[str, float] = defaultdict(float)
        for keys, change in found:
            if not math.isnan(value := float(change)):
                for key in keys:
                    totals[key] += value
        return {key: total for key, total in totals.items() if 0 < total < math.inf}


def _run_noisier(gradients: Gradients) -> list[Tensor | None]:
    node: Node = torch._C._current_autograd_node()
    probing.is_on = True
    try:
        results = node(*gradients)
    finally:
        probing.is_on = False
    pairs = zip(
        results if isinstance(results, tuple) else [results], node.next_functions, strict=True
    )
    return [
        _sample(g.sum_to_size(before._input_metadata[place].shape))
        if before and g is not None
        else None
        for g, (before, place) in pairs
    ]


def _is_parameter(node: Node) -> bool:
    """Or its transpose, its cast, or both."""
    while type(node).__name__ in ("TBackward0", "ToCopyBackward0"):
        [(node, _)] = node.next_functions
    return hasattr(node, "variable")
