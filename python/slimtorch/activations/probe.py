"""Measures, during a backward pass, how much each packed tensor's noise moves the gradients.

A node that reads packed values first runs twice on scrambled ones. Only samples of those results
are kept, so the peak does not rise, and the gradients that go on are those of the usual run.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from slimtorch.activations.forms import Fixed, scrambling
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

    def watch(self, node: Node, stash: Stash, count: int) -> None:
        """`node` reads the `count` values of `stash`."""
        if self._is_over:
            return
        self._layers += 1
        earlier, reference = self._layers, weakref.ref(stash)
        trials: list[list[Tensor | None]] = []

        def roots() -> list[Fixed]:
            stashes = stash.roots() if (stash := reference()) else []
            return [s.codes for s in stashes if isinstance(s.codes, Fixed) and s.tensor is None]

        def before(gradients: Gradients) -> None:
            self._is_over = True
            plain = all(g is None or has_plain_memory(g) for g in gradients)
            if plain and not torch.is_grad_enabled() and roots():
                trials[:] = (_scrambled(gradients, seed) for seed in (1, 2))

        def after(results: Gradients, _: Gradients) -> None:
            if not trials:
                return
            codes = roots()
            scale = sum(2 * (1 + fixed.noise(c.rate)) for c in codes)
            for result, a, b in zip(results, *trials, strict=False):
                usual = _sample(result)
                if result is not None and usual is not None and a is not None and b is not None:
                    # The gradient of the input goes on to every earlier layer.
                    weight = earlier if result.numel() == count else 1
                    change = (a - b).square().sum() / usual.square().sum()
                    self._found.append(([c.key for c in codes], change * (weight / scale)))
            trials.clear()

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


def _scrambled(gradients: Gradients, seed: int) -> list[Tensor | None]:
    scrambling.seed = seed << 40
    try:
        node: Node = torch._C._current_autograd_node()
        results = node(*gradients)
    finally:
        scrambling.seed = 0
    return [_sample(g) for g in (results if isinstance(results, tuple) else (results,))]
