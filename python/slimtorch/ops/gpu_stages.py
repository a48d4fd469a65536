"""Runs a stage on a GPU: a depthwise one in Triton, and most others on tensor cores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slimtorch.ops import signs, stages
from slimtorch.ops.library import FLOAT_DTYPES, define, writes_in_place
from slimtorch.ops.stages import Results, Spec, Stage, Wanted


def _pointwise_reference(
    out: Tensor | None,
    out_bits: Tensor | None,
    bits: Tensor,
    floats: Tensor | None,
    weight: Tensor,
    terms: Tensor | None,
    threshold: Tensor | None,
    spec: str,
    dtype: int,
) -> None:
    wanted = Wanted(FLOAT_DTYPES[dtype], out is not None, out_bits is not None, threshold)
    stage = Stage(stages.read_specs(spec)[0], None, weight, terms)
    for target, result in zip(
        (out, out_bits), stages.reference(stage, bits, floats, wanted), strict=True
    ):
        if target is not None and result is not None:
            target.copy_(result)


binary_pointwise = define(
    "binary_pointwise(Tensor(a!)? out, Tensor(b!)? out_bits, Tensor bits, Tensor? floats, "
    "Tensor weight, Tensor? terms, Tensor? threshold, str spec, int dtype) -> ()",
    _pointwise_reference,
    writes_in_place,
)


def _pointwise(stage: Stage, bits: Tensor, floats: Tensor | None, wanted: Wanted) -> Results:
    spec, results = stage.spec, stages.new_results(stage, bits, floats, wanted)
    bits = bits[:, :: spec.stride[0], :: spec.stride[1]].contiguous()
    tensors = (*results, bits, floats, stage.weight, stage.terms, wanted.threshold)
    binary_pointwise(
        *tensors, spec._replace(stride=(1, 1)).text(), FLOAT_DTYPES.index(wanted.dtype)
    )
    return results


def _depthwise(stage: Stage, bits: Tensor, floats: Tensor | None, wanted: Wanted) -> Results:
    from slimtorch.kernels.depthwise import MAX_TAPS, depthwise_kernel
    from slimtorch.kernels.signs import repeat_kernel
    from slimtorch.kernels.tiles import launch

    spec, (images, height, width, _) = stage.spec, bits.shape
    if spec.fan_in > MAX_TAPS:
        return stages.reference(stage, bits, floats, wanted)
    results, size = (
        stages.new_results(stage, bits, floats, wanted),
        spec.output_size((height, width)),
    )
    channels = spec.out_channels
    if channels > spec.in_channels:
        narrow, bits = bits, bits.new_empty(images, height, width, signs.words_of(channels))
        pixels = images * height * width
        launch(repeat_kernel, pixels, channels, narrow, bits, IN_CHANNELS=spec.in_channels)
    cuts, rows = (stage.terms, []) if spec.has_cuts else (None, stage.rows())
    terms = (cuts, *rows, *[None] * (3 - len(rows)), wanted.threshold)
    is_identity = floats is not None and floats.shape[1:] == (*size, channels)
    launch(
        depthwise_kernel, images * size[0] * size[1], channels, bits, stage.weight, *terms, floats,
        *results, has_floats=not spec.has_cuts, height=height, width=width, out_height=size[0],
        out_width=size[1], IN_CHANNELS=spec.in_channels, KERNEL=spec.kernel, STRIDE=spec.stride,
        BEFORE=spec.before, DILATION=spec.dilation, PLANES=spec.planes,
        IDENTITY=is_identity and spec.stride == (1, 1) and spec.centre(0) == spec.centre(1) == 0,
        ROUNDED=str(torch.float32 if spec.is_inner else wanted.dtype), enable_fp_fusion=False,
    )  # fmt: skip
    return results


def _window_sums(stage: Stage, bits: Tensor) -> Tensor:
    """A dense convolution of whole words is a pointwise one of each window's words."""
    spec = stage.spec
    if spec.groups > 1 or spec.in_channels % 32:
        return stages.float_sums(stage, bits)
    pointwise = Stage(Spec(spec.fan_in, spec.out_channels), None, stage.weight, None)
    sums = []
    for fill in (0, -1) if any(spec.padding) else (0,):  # paddings of +1 and -1 average to none
        windows = stages.unfolded(F.pad(bits, (0, 0, *spec.padding), value=fill), spec, 1)
        words = windows.movedim(3, 5).flatten(3)
        found, _ = _pointwise(pointwise, words, None, Wanted(torch.float32, True, False, None))
        assert found is not None
        sums.append(found.permute(0, 3, 1, 2))
    return sums[0].lerp_(sums[1], 0.5) if len(sums) > 1 else sums[0]


def run(stage: Stage, bits: Tensor, floats: Tensor | None, wanted: Wanted) -> Results:
    """As `stages.reference`."""
    if stage.spec.is_depthwise:
        return _depthwise(stage, bits, floats, wanted)
    if stage.spec.is_pointwise:
        return _pointwise(stage, bits, floats, wanted)
    return stages.reference(stage, bits, floats, wanted, _window_sums)
