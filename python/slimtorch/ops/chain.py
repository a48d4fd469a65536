"""A chain of binary stages as one op. Values pass between its stages as bits."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from slimtorch.ops import gpu_stages, layouts, signs, stages
from slimtorch.ops.library import FLOAT_DTYPES, define
from slimtorch.ops.stages import Results, Spec, Stage, Wanted, read_specs

Tensors = Sequence[Tensor]


def read_stages(tensors: Tensors, specs: str) -> Iterator[Stage]:
    rest = iter(tensors)
    for spec in read_specs(specs):
        threshold = next(rest) if spec.has_threshold else None
        yield Stage(spec, threshold, next(rest), next(rest) if spec.terms else None)


def check_input(x: Tensor, spec: Spec, **operands: Tensor | None) -> None:
    for name, operand in operands.items():
        if operand is not None and operand.device != x.device:
            raise RuntimeError(f"{name} must be on {x.device}, as input is, got {operand.device}")
    if x.size(1) != spec.in_channels:
        raise RuntimeError(f"input must have {spec.in_channels} channels, got {x.size(1)}")
    spec.output_size(x.shape[2:])


def _run(
    pack: Callable[..., tuple[Tensor, Tensor]],
    run_stage: Callable[[Stage, Tensor, Tensor | None, Wanted], Results],
) -> Callable[[Tensor, Tensors, str, int, bool], Tensor]:
    def run(x: Tensor, tensors: Tensors, specs: str, dtype: int, planar: bool) -> Tensor:
        """x: (images, channels, height, width) floats, or (images, height, width, words) bits.

        `tensors` and `specs` are those of each stage in turn, and `dtype` a place in FLOAT_DTYPES.
        Returns floats, contiguous if `planar` and else channels_last, or bits after a last cut.
        """
        chain = list(read_stages(tensors, specs))
        floats: Tensor | None = None
        bits: Tensor | None = x
        if x.is_floating_point():
            check_input(x, chain[0].spec, weight=chain[0].weight)
            floats = layouts.channels_innermost(x)
            bits = pack(floats, stages.as_floats(chain[0].threshold), None, False)[0]
        for stage, following in zip(chain, [*chain[1:], None], strict=True):
            assert bits is not None
            spec, has_cuts = stage.spec, stage.spec.has_cuts
            if following is None:
                wanted = Wanted(FLOAT_DTYPES[dtype], not has_cuts, has_cuts, None)
            else:
                wanted = Wanted(
                    FLOAT_DTYPES[dtype], following.spec.has_shortcut, True, following.threshold
                )
            floats, bits = run_stage(stage, bits, floats if spec.has_shortcut else None, wanted)
        if floats is None:
            assert bits is not None
            return bits
        floats = floats.permute(0, 3, 1, 2).detach()  # autograd would guard a view from changes
        return floats.clone(memory_format=torch.contiguous_format) if planar else floats

    return run


reference = _run(signs.pack_signs, stages.reference)
on_gpu = _run(signs.with_triton, gpu_stages.run)

binary_chain = define(
    "binary_chain(Tensor x, Tensor[] tensors, str specs, int dtype, bool planar) -> Tensor",
    reference,
    _run(signs.pack_signs, stages.new_results),
    on_gpu,
)
