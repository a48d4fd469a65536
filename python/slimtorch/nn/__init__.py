"""Layers, and their functional forms."""

from slimtorch.nn.compressed_tensor import CompressedTensor
from slimtorch.nn.compression import (
    CompressGradient,
    CompressOutput,
    compress_gradient,
    compress_output,
)

__all__ = [
    "CompressGradient",
    "CompressOutput",
    "CompressedTensor",
    "compress_gradient",
    "compress_output",
]
