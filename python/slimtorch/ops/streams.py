"""CUDA streams. A stream of None stands for a device whose work is done when a call returns."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

Stream = torch.cuda.Stream

_HERE = contextlib.nullcontext()


def current(device: torch.device) -> Stream | None:
    return torch.cuda.current_stream(device.index) if device.type == "cuda" else None


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether work on the device, or on any, is being recorded in a CUDA graph."""
    on_gpu = torch.cuda.is_initialized() if device is None else device.type == "cuda"
    return on_gpu and torch.cuda.is_current_stream_capturing()


def on(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    """Makes `stream` the current one."""
    return (
        _HERE if stream is None or stream == current(stream.device) else torch.cuda.stream(stream)
    )


def protect(x: Tensor, stream: Stream | None) -> None:
    """Keeps the memory of `x` from reuse until `stream` has passed the point where it is freed."""
    if stream is not None:
        x.record_stream(stream)


def follow(writer: Stream | None, tensors: Sequence[Tensor]) -> None:
    """Makes tensors that were written on `writer` safe to read on the current stream."""
    reader = None if writer is None else current(writer.device)
    if writer is not None and reader is not None and reader != writer:
        reader.wait_stream(writer)
        for tensor in tensors:
            protect(tensor, reader)
