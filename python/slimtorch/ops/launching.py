"""What the ops over many tensors share: one launch walks a table of their addresses."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from slimtorch.ops.grouping import is_dense


def has_kernels(tensors: Sequence[Tensor]) -> bool:
    """Whether all are dense and on one GPU."""
    return all(
        tensor.is_cuda and tensor.device == tensors[0].device and is_dense(tensor)
        for tensor in tensors
    )


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """The host does not wait for a GPU, which only a copy from pinned memory promises."""
    tensor = torch.from_numpy(np.asarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def work_list(counts: Sequence[int], device: torch.device) -> Tensor:
    """(programs, 2): each program's row of the table, and its place among that row's programs."""
    rows = np.arange(len(counts)).repeat(counts)
    places = np.concatenate([np.arange(count) for count in counts])
    return upload(np.stack([rows, places], 1), device)
