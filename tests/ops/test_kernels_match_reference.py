"""Every back end writes the reference's bits and reads them as the reference does."""

import contextlib
import itertools
from unittest import mock

import pytest
import samples
import slimtorch
import torch
from slimtorch.ops import codec, codec_reference


@contextlib.contextmanager
def reference_codec():
    with mock.patch.multiple(codec, encode=codec_reference.encode, decode=codec_reference.decode):
        yield


def records(packed):
    """Each tile's forms and record. A GPU stores the records in any order."""
    table, data, _ = (t.cpu() for t in packed.buffers())
    starts = table[:, 0].tolist()
    bounds = sorted([*starts, data.numel() - 1])
    ends = dict(itertools.pairwise(bounds))
    return table[:, 1].tolist(), [data[start : ends[start]].tolist() for start in starts]


@pytest.mark.parametrize("batch", range(8))
def test_same_bits(backend, batch):
    for seed in range(batch * 50, batch * 50 + 50):
        x, threshold, options = samples.case(seed, backend)
        packed = slimtorch.pack(x, threshold, **options)
        with reference_codec():
            on_cpu = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
            expected = slimtorch.pack(on_cpu, threshold, **options)
            restored = slimtorch.unpack(expected)
            gradient = expected.empty().normal_()
            gated = expected.decode(expected.empty(), gradient)
        assert records(packed) == records(expected), f"seed {seed}"
        samples.assert_same_bits(slimtorch.unpack(packed), restored)
        samples.assert_same_bits(packed.decode(packed.empty(), gradient.to(backend)), gated)


def test_the_cases_reach_every_form():
    totals = dict.fromkeys(["full", "partial", "raw", "graded"], 0.0)
    for seed in range(100):
        x, threshold, options = samples.case(seed, "cpu")
        for form, share in slimtorch.pack(x, threshold, **options).shares.items():
            totals[form] += share
    assert min(totals.values()) > 1, totals


def test_bytes_do_not_depend_on_the_number_of_threads():
    x = torch.randn(4, 40, 30, 30).relu()
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(records(slimtorch.pack(x, 0.3, seed=1)))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]
