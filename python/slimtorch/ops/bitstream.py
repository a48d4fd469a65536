"""Bit fields in plain PyTorch, for the references. The first field takes the lowest bits."""

import torch
from torch import Tensor


def write_fields(values: Tensor, positions: Tensor, words: int) -> Tensor:
    """`words` int32 words that hold each value, of up to 32 bits, at its bit position."""
    positions = positions.flatten()
    shifted = values.flatten() << (positions & 31)
    data = values.new_zeros(words + 2)
    data.index_add_(0, positions >> 5, shifted & 0xFFFFFFFF)
    data.index_add_(0, (positions >> 5) + 1, shifted >> 32)
    return data[:words].to(torch.int32)


def read_fields(data: Tensor, positions: Tensor, bits: Tensor | int) -> Tensor:
    """The fields of up to 32 bits at `positions` of the int32 words `data`."""
    word = (positions >> 5).clamp(0, data.numel() - 1)
    low, high = data[word].long(), data[(word + 1).clamp(max=data.numel() - 1)].long()
    return ((low & 0xFFFFFFFF | high << 32) >> (positions & 31)) & ((1 << bits) - 1)


def pack_fixed(values: Tensor, width: int) -> Tensor:
    """Bytes that hold `values` at `width` bits each, padded to a multiple of eight values."""
    size = -(-values.numel() // 8) * width
    positions = torch.arange(values.numel(), device=values.device) * width
    return write_fields(values.long(), positions, -(-size // 4)).view(torch.uint8)[:size].clone()


def unpack_fixed(fields: Tensor, width: int, count: int) -> Tensor:
    words = torch.nn.functional.pad(fields, (0, 4 - fields.numel() % 4)).view(torch.int32)
    return read_fields(words, torch.arange(count, device=fields.device) * width, width)
