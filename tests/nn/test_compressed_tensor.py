"""A CompressedTensor behaves as the tensor that `unpack` would give."""

import contextlib
import copy
import pickle

import pytest
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.nn import CompressedTensor

MODES = [contextlib.nullcontext, torch.inference_mode]
READS = {
    "cat": lambda x: torch.cat([x, x + 1], 1),
    "convolution": lambda x: F.conv2d(x, torch.ones(2, 4, 3, 3, device=x.device)),
    "pooling": lambda x: F.max_pool2d(x, 2),
    "reshape that copies": lambda x: x.transpose(0, 3).reshape(-1),
    "contiguous": lambda x: x[:, 1:].contiguous(),
    "cast": lambda x: x.double(),
    "index": lambda x: x[x > 1],
    "item": lambda x: torch.tensor(x[1, 2, 3, 4].item()),
    "tolist": lambda x: torch.tensor(x[1].tolist()),
    "format": lambda x: torch.tensor(float(f"{x[1, 2, 3, 4]:.2f}")),
    "pickle": lambda x: pickle.loads(pickle.dumps(x[1])),
    "deepcopy": copy.deepcopy,
    "source of a write": lambda x: torch.zeros_like(x).add_(x),
}
VIEWS = {
    "crop": lambda x: x[1:, :, 2:-2, 2:-2],
    "permute": lambda x: x.permute(0, 2, 3, 1).flatten(1, 2),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "bits": lambda x: x.view(torch.int32),
    "detach": lambda x: x.detach(),
    "dropout": lambda x: F.dropout(x, training=False),
    "unsqueeze_": lambda x: x[0].unsqueeze_(1),
}
WRITES = {
    "relu_": lambda x: x.relu_(),
    "through a view": lambda x: x[:, 1].mul_(2),
    "setitem": lambda x: x.__setitem__(0, 7),
    "out": lambda x: torch.add(x, 1, out=x),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "dlpack": lambda x: torch.from_dlpack(x).zero_(),
}


def pair(device, layout=torch.contiguous_format):
    x = torch.randn(2, 4, 16, 16, device=device).contiguous(memory_format=layout)
    packed = slimtorch.pack(x, 0.2)
    return CompressedTensor.of(packed), slimtorch.unpack(packed)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", [*READS, *VIEWS])
def test_reads_and_views_leave_it_packed(device, mode, layout, name):
    x, plain = pair(device, layout)
    with mode():
        got, wanted = map((READS | VIEWS)[name], (x, plain))
    assert type(got) is (CompressedTensor if name in VIEWS else torch.Tensor)
    assert torch.equal(got, wanted)
    assert got.stride() == wanted.stride()
    assert x.held_bytes < x.nbytes / 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_view(device, mode, name):
    with mode():
        x, plain = pair(device)
        view = x.transpose(0, 1)
        WRITES[name](x)
        WRITES[name](plain)
    assert torch.equal(view, plain.transpose(0, 1))
    assert x.held_bytes == x.nbytes


def test_its_memory_can_be_handed_out():
    x, plain = pair("cpu")
    assert "held_bytes" in repr(x)
    assert (x[1].numpy() == plain[1].numpy()).all()
    assert x[1].data_ptr() == x.numpy()[1].ctypes.data


def test_what_it_cannot_do_is_an_error():
    x, _ = pair("cpu")
    with pytest.raises(TypeError, match=r"resize_.*clone"):
        x.resize_(3)
    with pytest.raises(TypeError, match="copy_"):
        x.data = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.Tensor.data_ptr(x)  # as an extension would
