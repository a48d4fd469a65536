"""Attention, computed again in backward from its packed queries, keys and values.

Its own backward exponentiates scores against a saved sum, so that a small error in either grows
without bound. Scores and sums that are computed again agree with each other.
"""

import contextlib
import types
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from slimtorch.activations.needs import ATTENTION, Approximate, Need
from slimtorch.activations.values import MIN_VALUES, has_plain_memory
from slimtorch.ops import streams
from slimtorch.ops.library import FLOAT_DTYPES

# The same function, except that a mode sees the calls inside it.
open_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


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
            and any(x.requires_grad for x in self.operands)
            and any(x.numel() >= MIN_VALUES for x in self.operands)
            and not (self._dropout and streams.is_capturing(self.operands[0].device))
        )

    def needs(self) -> list[tuple[Tensor, Need]]:
        by_steps, by_index = Approximate(ATTENTION, -2, "steps"), Approximate(ATTENTION, -1)
        return [(x, by_steps if x.stride(-1) == 1 else by_index) for x in self.operands]

    def run(self) -> Tensor:
        backends = _cur_sdpa_kernel_backends(with_priority=True)
        dropout, rest, options = self._dropout, self._rest, self._options

        def attend(*tensors: Any) -> Tensor:
            arguments = *tensors, dropout, *rest
            same = _cur_sdpa_kernel_backends(with_priority=True) == backends
            with contextlib.nullcontext() if same else sdpa_kernel(backends, set_priority=True):
                return F.scaled_dot_product_attention(*arguments, **options)

        tensors = *self.operands, self._mask
        return checkpoint(attend, *tensors, use_reentrant=False, preserve_rng_state=dropout > 0)
