"""Layers, and their functional forms."""

from slimtorch.nn.binary import BinaryConv2d, BinarySeparableConv2d
from slimtorch.nn.blocks import BinaryBlock, BinaryLinear
from slimtorch.nn.compressed_tensor import CompressedTensor
from slimtorch.nn.compression import (
    CompressGradient,
    CompressOutput,
    compress_gradient,
    compress_output,
)
from slimtorch.nn.frozen import FrozenLayer, FrozenSequential
from slimtorch.nn.separable import SeparableBlock, SeparableConv2d

__all__ = [
    "BinaryBlock",
    "BinaryConv2d",
    "BinaryLinear",
    "BinarySeparableConv2d",
    "CompressGradient",
    "CompressOutput",
    "CompressedTensor",
    "FrozenLayer",
    "FrozenSequential",
    "SeparableBlock",
    "SeparableConv2d",
    "compress_gradient",
    "compress_output",
]
