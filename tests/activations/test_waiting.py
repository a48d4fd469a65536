"""When the host waits for the GPU, shown on a stream that runs only as far as it is made to."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import slimtorch
import torch
from slimtorch.ops import codec, streams
from steps import compare, forms, images, leaf, project, same, small_cnn
from torch import nn


class LaggingStream:
    device = torch.device("cpu")

    def __init__(self):
        self.queued = self.done = 0
        self.backlogs = []  # packs queued behind each one that was waited for

    def record_event(self):
        self.queued += 1
        return Event(self, self.queued)


class Event:
    def __init__(self, stream, place):
        self.stream, self.place = stream, place

    def query(self):
        assert not streams.is_capturing(), "CUDA would end the capture with an error"
        return self.stream.done >= self.place

    def synchronize(self):
        if not self.query():
            self.stream.backlogs.append(self.stream.queued - self.place)
            self.stream.done = self.place


@pytest.fixture
def stream(monkeypatch):
    """Makes the CPU look like a GPU: sizes are late, and records stay in their scratch buffer."""
    lagging, encode = LaggingStream(), codec.encode

    def encode_in_scratch(x, *settings):
        table, data, words = encode(x, *settings)
        return table, nn.functional.pad(data, (0, x.numel())), words

    monkeypatch.setattr(codec, "encode", encode_in_scratch)
    monkeypatch.setattr(streams, "current", lambda device: lagging)
    monkeypatch.setattr(streams, "protect", lambda x, stream: None)
    return lagging


def test_the_queue_is_never_drained_and_scratch_is_bounded(stream):
    x, layers = leaf(256, 64), [nn.Linear(64, 64) for _ in range(10)]
    with slimtorch.compress_activations() as saved:
        h = x
        for layer in layers:
            h = layer(h.relu())
            assert stream.queued - stream.done <= 2
        loss = project(h)
    assert stream.done == 9
    loss.backward()
    assert min(stream.backlogs) >= 1
    del loss, h
    assert saved.report().ratio > 8  # the last size is still known after its tensor has gone


def test_small_tensors_do_not_hold_the_host_back(stream):
    x, wide, narrow = leaf(256, 1024), nn.Linear(1024, 64), nn.Linear(64, 64)
    with slimtorch.compress_activations():
        h = wide(x + 1)
        for _ in range(10):
            h = narrow(h)
        assert not stream.backlogs


def test_a_non_blocking_pack_waits_only_for_its_size(stream):
    x = torch.randn(64, 64)
    packed = slimtorch.pack(x, 0.5, non_blocking=True)
    restored = slimtorch.unpack(packed)
    assert not packed.trim(wait=False)
    assert not stream.backlogs
    assert packed.nbytes < x.nbytes / 8
    assert torch.equal(slimtorch.unpack(packed), restored)


def test_a_capture_leaves_the_sizes_of_earlier_steps_alone(stream, monkeypatch):
    x, layer = leaf(256, 64), nn.Linear(64, 64)

    def steps():
        return [slimtorch.checkpoint(layer, x + 1).sum() for _ in range(3)]

    def warm_up_and_capture():
        warm = steps()
        assert stream.done < stream.queued
        monkeypatch.setattr(streams, "is_capturing", lambda device=None: True)
        return warm, steps()

    with ThreadPoolExecutor(1) as pool:  # a thread's checkpoints share a store that lasts
        _, captured = pool.submit(warm_up_and_capture).result()
    assert stream.queued == 3
    exact = torch.autograd.grad(layer(x + 1).sum(), layer.weight)
    assert same(torch.autograd.grad(captured[-1], layer.weight), exact)
    with pytest.raises(RuntimeError, match="pack cannot be captured"):
        slimtorch.pack(x, 0.5, non_blocking=True)


def test_deriving_from_an_exact_source_sends_nothing_to_the_host(stream):
    x, norm, layer = leaf(256, 64), nn.LayerNorm(64), nn.Linear(64, 64)

    def loss():
        h = x + 1
        return project(layer(norm(h))) + project(h.sin())

    errors, report = compare(loss, [layer.weight], ratio=1)
    assert "derived" in forms(report)
    assert errors[0] < 1e-5
    assert stream.queued == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_no_call_synchronises_a_real_gpu():
    model, x = small_cnn("cuda"), images("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with slimtorch.compress_activations() as saved:
            loss = model(x).sum()
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert saved.report().ratio > 8
