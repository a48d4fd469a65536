"""`graded=False` against the method written out one group at a time."""

import itertools
import math

import pytest
import torch
from slimtorch import pack, unpack

DIFFERENCES = {
    "max-min": lambda g: max(g) - min(g),
    "max-mean": lambda g: max(g) - sum(g) / len(g),
    "mean-min": lambda g: sum(g) / len(g) - min(g),
}
REPRESENTATIVES = {"mean": lambda g: sum(g) / len(g), "max": max, "min": min}


def by_the_letter(group, low, high, difference, representative, keep):
    """The group's form and its restored values."""
    share = REPRESENTATIVES[representative]
    if DIFFERENCES[difference](group) < low:
        return "full", [share(group)] * len(group)
    extremes = {"both": (max, min), "max": (max,), "min": (min,)}[keep]
    if DIFFERENCES[difference](group) >= high or len(group) <= len(extremes):
        return "raw", group
    others = list(range(len(group)))
    for extreme in extremes:
        others.remove(extreme(others, key=group.__getitem__))
    shared = share([group[i] for i in others])
    return "partial", [shared if i in others else value for i, value in enumerate(group)]


@pytest.mark.parametrize("difference", DIFFERENCES)
@pytest.mark.parametrize("representative", REPRESENTATIVES)
@pytest.mark.parametrize(
    ("window", "keep"), [((2, 2), "max"), ((4, 1), "min"), ((2, 2, 3), "both")]
)
def test_the_method_to_the_letter(backend, difference, representative, window, keep):
    x = torch.randn(4, 7, 9) * torch.tensor([0.1, 0.1, 0.4, 1.0]).view(4, 1, 1)
    options = {"difference": difference, "representative": representative, "keep": keep}
    packed = pack(x.to(backend), 0.4, partial_threshold=1.2, group=window, graded=False, **options)

    expected, forms = torch.empty_like(x), []
    extents = (1,) * (3 - len(window)) + window
    cuts = [
        [slice(i, i + k) for i in range(0, n, k)] for n, k in zip(x.shape, extents, strict=True)
    ]
    for box in itertools.product(*cuts):
        form, restored = by_the_letter(x[box].flatten().tolist(), 0.4, 1.2, **options)
        expected[box] = torch.tensor(restored).view(x[box].shape)
        forms.append(form)
    torch.testing.assert_close(unpack(packed).cpu(), expected, rtol=0, atol=1e-6)
    assert packed.shares == {form: forms.count(form) / len(forms) for form in packed.shares}

    factor = 1 if difference == "max-min" else math.prod(window)
    assert (expected - x).abs().max() < 1.2 * factor


def test_indices_and_positions_are_bit_packed():
    x = torch.tensor([1.0, 1, 1, 2]).repeat(32).half()
    packed = pack(x, 0.5, partial_threshold=2, keep="max", group=4, graded=False)
    table, data, _ = packed.buffers()
    assert packed.shares["partial"] == 1
    assert table.nbytes == 8 + 32 * 2 // 8
    assert data.nbytes == 32 * (16 + 16 + 2) // 8 + 4
