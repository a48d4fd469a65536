"""Attention, computed again in backward from its packed queries, keys and values.

Its own backward exponentiates scores against a saved sum, so that a small error in either grows
without bound. Scores and sums that are computed again agree with each other.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from slimtorch.activations.needs import ATTENTION, SCORE_LIMIT, Approximate, Exact, Need
from slimtorch.activations.values import MIN_VALUES, has_plain_memory
from slimtorch.ops import streams
from slimtorch.ops.library import FLOAT_DTYPES

_STEPS = 16  # of each sequence, that estimate its spread
_MASK = Exact("an attention mask")


def opened(func: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of torch.nn.functional, except that a mode sees the calls inside it."""
    names = {**vars(F), "has_torch_function": lambda _: False}
    return types.FunctionType(func.__code__, names, argdefs=func.__defaults__)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


class Attention:
    """One call of `scaled_dot_product_attention`."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> None:
        self.operands, self._mask = [query, key, value], attn_mask
        self._dropout, self._rest, self._options = dropout_p, rest, options

    def suits(self) -> bool:
        """A CUDA graph cannot replay the random state that dropout would need."""
        return (
            all(has_plain_memory(x) and x.dtype in FLOAT_DTYPES for x in self.operands)
            and all(x.numel() for x in self.operands)
            and any(x.requires_grad for x in self.operands)
            and any(x.numel() >= MIN_VALUES for x in self.operands)
            and not (self._dropout and streams.is_capturing(self.operands[0].device))
        )

    def needs(self) -> list[tuple[Tensor, Need]]:
        by_steps, by_index = Approximate(ATTENTION, -2, "steps"), Approximate(ATTENTION, -1)
        mask = [(self._mask, _MASK)] if has_plain_memory(self._mask) else []
        return [*((x, by_steps if x.stride(-1) == 1 else by_index) for x in self.operands), *mask]

    def caps(self) -> list[tuple[Tensor, float, Tensor]]:
        """The query and the key, each with a limit on its error times a gain.

        The gain is the usual length of what it multiplies. What all keys share shifts no softmax.
        """
        query, key, _ = self.operands
        scale = abs(self._options.get("scale") or query.size(-1) ** -0.5)
        queries, keys = (x.detach()[..., :: x.size(-2) // _STEPS + 1, :] for x in (query, key))
        return [
            (x, SCORE_LIMIT / scale * (other.numel() / other.size(-1)) ** 0.5, _length(other))
            for x, other in ((query, keys.std(-2, correction=0)), (key, queries))
        ]

    def run(self) -> Tensor:
        backends = _cur_sdpa_kernel_backends(with_priority=True)
        dropout, rest, options = self._dropout, self._rest, self._options

        def attend(*tensors: Any) -> Tensor:
            arguments: Any = *tensors, dropout, *rest
            same = _cur_sdpa_kernel_backends(with_priority=True) == backends
            with contextlib.nullcontext() if same else sdpa_kernel(backends, set_priority=True):
                return F.scaled_dot_product_attention(*arguments, **options)

        tensors = *self.operands, self._mask
        return checkpoint(attend, *tensors, use_reentrant=False, preserve_rng_state=dropout > 0)
