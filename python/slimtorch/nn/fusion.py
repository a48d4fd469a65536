"""Joins the frozen layers of each `nn.Sequential`, and the modules between them, into chains.

Where neither side has a shortcut, all that lies between two convolutions only decides a sign. It
becomes a cut, which is found by running those modules. Elsewhere a BatchNorm and an activation
become terms of the stage before them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimtorch.nn import frozen
from slimtorch.nn.binary import folded
from slimtorch.nn.blocks import Copy
from slimtorch.nn.frozen import Chain, FrozenLayer, FrozenSequential, Plan
from slimtorch.ops import binary_conv, stages
from slimtorch.ops.stages import Stage

_IDLE = (nn.Identity, Copy, nn.Dropout, nn.Dropout2d)
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)
_SLOPED = (nn.PReLU, nn.LeakyReLU)
_RISING = (nn.ReLU, nn.ReLU6, nn.Hardtanh)


def _can_join(module: nn.Module) -> bool:
    return isinstance(module, FrozenLayer) and module.can_join


def _is_simple(module: Any) -> bool:
    """Whether it has a form in a chain."""
    if frozen.is_hooked(module):
        return False
    if type(module) in _NORMS:
        return module.running_mean is not None
    if type(module) is nn.MaxPool2d:
        return module.padding in (0, (0, 0)) and not (module.ceil_mode or module.return_indices)
    return type(module) in (*_IDLE, *_SLOPED, *_RISING)


def _decides_a_sign(last: Stage, between: Sequence[nn.Module], following: Stage) -> bool:
    """A negative slope is not monotonic, but the sign of its result is."""
    acting = [type(module) for module in between if type(module) not in _IDLE]
    before_the_sign = acting if following.spec.has_threshold else acting[:-1]
    return (
        not (last.spec.has_shortcut or following.spec.has_shortcut)
        and len(last.rows()) < 3
        and not any(kind in _SLOPED for kind in before_the_sign)
        and acting.count(nn.MaxPool2d) <= 1
    )


def _cut(last: Stage, between: Sequence[Any], following: Stage, dtype: torch.dtype) -> list[Stage]:
    """`last` with its cuts, and a stage that pools bits if one of the modules is a max pool."""
    threshold = stages.as_floats(following.threshold)
    pool = next((at for at, m in enumerate(between) if type(m) is nn.MaxPool2d), None)

    def is_negative(values: Tensor, start: int = 0) -> Tensor:
        for at in range(start, len(between)):
            values = values if at == pool else between[at](values)
        return values < (0 if threshold is None else stages.per_channel(threshold))

    cut = last.with_cuts(lambda sums: is_negative(stages.finish(sums, last.rows()).to(dtype)))
    if pool is None:
        return [cut]
    window, channels = between[pool], last.spec.out_channels
    kernel = binary_conv.pair("kernel_size", window.kernel_size, 1)
    ones = last.weight.new_ones(channels, 1, *kernel, dtype=dtype)
    spec = binary_conv.spec_of(ones.shape, window.stride, 0, window.dilation, channels)
    # Where the largest value gives -1, any bit decides. Elsewhere it takes all of them.
    any_decides = is_negative(ones.new_full((1, channels, 1, 1), torch.finfo(dtype).max), pool)
    least = torch.where(any_decides, spec.fan_in, 1 - spec.fan_in)
    pooling = Stage(spec, None, stages.pack_weight(ones, spec), None)
    return [cut, pooling.with_cuts(lambda sums: sums < least)]


def _absorb(stage: Stage, module: Any) -> Stage | None:
    """The stage with the module in its terms, if they can hold it."""
    if type(module) in _IDLE:
        return stage
    rows = stage.rows()
    if len(rows) > 2:
        return None
    zeros = stage.weight.new_zeros(stage.spec.out_channels, dtype=torch.float32)
    shift, scale = *rows, *[zeros, zeros + 1][len(rows) :]
    if type(module) in _NORMS and not stage.spec.has_shortcut:
        added, factor = folded(module)
        return stage.with_rows([shift * factor + added, scale * factor])
    if type(module) in (nn.ReLU, *_SLOPED):
        slope = module.weight if type(module) is nn.PReLU else getattr(module, "negative_slope", 0)
        return stage.with_rows([shift, scale, zeros + slope])
    return None


def _chain_from(layers: Sequence[Any], start: int) -> tuple[list[Stage], int]:
    """The stages of the longest chain from `start`, and the place after it."""
    parts, end = layers[start].stages(), start + 1
    while True:
        between = list(itertools.takewhile(_is_simple, layers[end:]))
        after = end + len(between)
        following = (
            layers[after].stages() if after < len(layers) and _can_join(layers[after]) else []
        )
        if following and _decides_a_sign(parts[-1], between, following[0]):
            parts[-1:] = _cut(parts[-1], between, following[0], layers[end - 1].trained_dtype)
            following[0] = following[0].with_threshold(None)
        else:
            while end < after and (absorbed := _absorb(parts[-1], layers[end])):
                parts[-1], end = absorbed, end + 1
            if end < after or not following:
                return parts, end
        parts, end = parts + following, after + 1


def _plan(sequence: nn.Module) -> Plan:
    """Registers on `sequence` the tensors that its chains have besides those of its layers."""
    layers = frozen.leaves(sequence)
    plan, start = Plan(layers, [], []), 0
    while start < len(layers):
        layer = layers[start]
        parts, end = _chain_from(layers, start) if _can_join(layer) else ([], start + 1)
        members = layers[start:end]
        if len(members) > 1:
            held = {id(buffer) for member in members for buffer in member.buffers()}
            for tensor in (t for stage in parts for t in stage.tensors() if id(t) not in held):
                sequence.register_buffer(f"link_{len(sequence._buffers)}", tensor)
            plan.fused.extend(members)
        plan.steps.append(Chain(parts, [sequence, *members]) if len(members) > 1 else layer)
        start = end
    return plan


def fuse(module: nn.Module) -> None:
    inside = list(module.children())
    if type(module) is nn.Sequential:
        plan = _plan(module)
        inside = plan.leaves
        if plan.fused:
            module.__class__, module.plan = FrozenSequential, plan  # type: ignore[assignment]
    for child in inside:
        fuse(child)
