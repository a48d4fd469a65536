"""Each set of separable kernels agrees with the block, and the op refuses what does not fit."""

import pytest
import torch
from binary_samples import seeds
from separable_samples import arguments, assert_agrees, case
from slimtorch.nn import SeparableBlock
from slimtorch.ops import separable
from slimtorch.ops.stages import Spec


@pytest.fixture
def _six_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(threads)


def test_random_blocks_match_the_reference(backend):
    for seed in seeds(48, backend):
        block, x = case(seed)
        *operands, _ = arguments(block.to(backend), x.to(backend))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = separable.separable_conv(*operands, seed % 2 == 0)
            expected = separable.reference(*operands, seed % 2 == 0)
        torch.testing.assert_close(
            found, expected, check_stride=True, msg=lambda text, seed=seed: f"seed {seed}: {text}"
        )


@pytest.mark.usefixtures("_six_threads")
@pytest.mark.parametrize(
    ("shape", "out_channels", "stride"),
    [
        ((1, 330, 7, 7), 200, 1),
        ((1, 520, 3, 4), 520, 1),
        ((2, 130, 41, 45), 9, 2),
        ((90, 70, 2, 2), 130, 1),
        ((1, 3, 40, 31), 260, 1),
    ],
)
def test_threads_and_bands_change_no_bit(shape, out_channels, stride):
    block, x = SeparableBlock(shape[1], out_channels, 3, stride, 1), torch.randn(shape)
    _, *operands, _ = arguments(block, x)
    results = [
        separable.separable_conv(input, *operands, planar)
        for input in (x, x.contiguous(memory_format=torch.channels_last))
        for planar in (False, True)
    ]
    torch.set_num_threads(1)
    alone = separable.separable_conv(x, *operands, True)
    assert all(torch.equal(result, alone) for result in results)
    assert_agrees(alone, block, x)


def test_a_nan_reaches_only_its_windows(backend):
    block, x = SeparableBlock(17, 5, 3, 1, 1, device=backend), torch.randn(2, 17, 5, 20)
    x[1, 0, 0, 9] = torch.nan
    expected = torch.zeros(2, 5, 5, 20, dtype=torch.bool)
    expected[1, :, :2, 8:11] = True
    found = separable.separable_conv(*arguments(block, x.to(backend)))
    assert torch.equal(found.isnan().cpu(), expected)


def test_a_window_may_be_far_larger_than_the_image():
    far = 2**31 - 1
    spec = Spec(1, 1, 1, (3, 3), (far, far), (far, far), (far, far), (far, far))
    x, taps = torch.full((2, 1, 3, 2), 2.0), torch.arange(9.0)[:, None]
    found = separable.separable_conv(x, taps, torch.ones(1), None, spec.text(), True)
    assert found.flatten().tolist() == [8, 8]


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[0], "input must have 4 dimensions, got 3"),
        (0, lambda x: x[:, :3], "input must have 4 channels, got 3"),
        (0, lambda x: x[..., :2], "input has a side of 2"),
        (0, torch.Tensor.half, "must be .*float.*, got"),
        (1, lambda t: t[:8], "depthwise must"),
        (1, lambda t: t[:, :3], "depthwise must"),
        (1, torch.flatten, "depthwise must"),
        (2, lambda t: t[1:], "pointwise must"),
        (2, torch.Tensor.half, "pointwise must"),
        (3, lambda t: t[1:], "bias must"),
    ],
)
def test_operands_that_do_not_fit_are_refused(device, place, change, message):
    block = SeparableBlock(4, 6, 3, device=device)
    operands = list(arguments(block, torch.randn(1, 4, 5, 5, device=device)))
    operands[place] = change(operands[place])
    for run in (separable.separable_conv, separable.with_triton, separable.reference):
        with pytest.raises(RuntimeError, match=message):
            run(*operands)
