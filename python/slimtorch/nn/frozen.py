"""The layers that `freeze` makes. They hold only int32 buffers, and do not train."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slimtorch.nn.binary import Padding, padded
from slimtorch.ops import binary_conv, chain, layouts, stages
from slimtorch.ops.library import FLOAT_DTYPES, is_traced
from slimtorch.ops.stages import Stage


class Chain:
    """Calls stages whose tensors are buffers, wherever those have been moved."""

    def __init__(self, parts: Sequence[Stage], owners: Sequence[nn.Module]) -> None:
        places = {
            id(buffer): (owner._buffers, name)
            for owner in owners
            for name, buffer in owner._buffers.items()
        }
        self.places = [places[id(tensor)] for stage in parts for tensor in stage.tensors()]
        self.specs = "".join(stage.spec.text() for stage in parts)
        self.casts = parts[0].spec.has_threshold

    def tensors(self) -> list[Tensor | None]:
        return [buffers[name] for buffers, name in self.places]

    def __call__(self, x: Tensor) -> Tensor:
        return _call(chain.binary_chain, x, self.tensors(), self.specs, self.casts)


def _call(
    run: Callable[..., Tensor],
    input: Tensor,
    tensors: Sequence[Tensor | None],
    specs: str,
    casts: bool,
    padding: Padding = None,
) -> Tensor:
    """Under autocast a block `casts` its input. A lone convolution takes its signs as it is."""
    x = binary_conv.batched(input)
    dtype, planar = binary_conv.output_dtype(x), layouts.is_planar(x)
    if casts and dtype != x.dtype:
        x = x.to(dtype)
    out = run(padded(x, padding), tensors, specs, FLOAT_DTYPES.index(dtype), planar)
    return out if input.ndim == 4 else out[0]


def _weights_only(
    x: Tensor, tensors: Sequence[Tensor], specs: str, dtype: int, planar: bool
) -> Tensor:
    x = layouts.laid_out(x.to(FLOAT_DTYPES[dtype]), False)
    for stage in chain.read_stages(tensors, specs):
        spec, rows = stage.spec, [row.to(x.dtype) for row in stage.rows()]
        chain.check_input(x, spec, weight=stage.weight)
        weight = stages.unpack_weight(stage.weight, spec, x.dtype)
        weight = weight.mul_(rows[1].view(-1, 1, 1, 1)) if len(rows) > 1 else weight
        out = stages.convolve(x, weight, rows[0] if rows else None, spec)
        x = out.add_(stages.shortcut(x, spec)) if spec.has_shortcut else out
        x = F.prelu(x, rows[2]) if len(rows) > 2 else x
    return layouts.laid_out(x, planar)


class FrozenLayer(nn.Module):
    """A frozen `BinaryConv2d` or binary block. docs/binary.md gives its buffers."""

    def __init__(
        self, parts: Mapping[str, Stage], padding: Padding, binary_input: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        specs = [stage.spec for stage in parts.values()]
        self.in_channels, self.out_channels = specs[0].in_channels, specs[-1].out_channels
        self.binary_input, self._padding = binary_input, padding
        self.trained_dtype = dtype
        self._specs = "".join(spec.text() for spec in specs)
        self._casts = specs[0].has_threshold
        for prefix, stage in parts.items():
            for name in ("threshold", "weight", "terms"):
                if (tensor := getattr(stage, name)) is not None:
                    self.register_buffer(prefix + name, tensor)

    @property
    def can_join(self) -> bool:
        """Which layers join decides a FrozenSequential's buffers, so it is part of the format."""
        is_simple = all(s.is_depthwise or s.is_pointwise for s in stages.read_specs(self._specs))
        return is_simple and self.binary_input and self._padding is None

    def stages(self) -> list[Stage]:
        return list(chain.read_stages(list(self.buffers()), self._specs))

    def forward(self, input: Tensor) -> Tensor:
        run = chain.binary_chain if self.binary_input else _weights_only
        tensors = list(self._buffers.values())
        return _call(run, input, tensors, self._specs, self._casts, self._padding)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


class MaxPool2d(nn.MaxPool2d):
    """Pools in channels_last on a CPU, where torch is many times faster. Its name is stored."""

    def forward(self, input: Tensor) -> Any:
        is_plain = not (is_traced() or self.return_indices) and input.is_cpu and input.ndim == 4
        if not (is_plain and input.is_contiguous() and input.size(1) >= 8):
            return super().forward(input)
        return layouts.laid_out(super().forward(layouts.laid_out(input, False)), True)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def only_calls_in_turn(module: nn.Module | None) -> bool:
    return (
        isinstance(module, nn.Sequential)
        and type(module).forward is nn.Sequential.forward
        and not ("forward" in module.__dict__ or is_hooked(module))
    )


def leaves(sequence: nn.Module) -> list[Any]:
    """What a Sequential calls, through the Sequentials in it."""
    found: list[Any] = []
    for module in sequence._modules.values():
        found += leaves(module) if only_calls_in_turn(module) else [module]  # type: ignore[arg-type]
    return found


class Plan(NamedTuple):
    leaves: list[nn.Module]
    steps: list[Callable[[Any], Any]]  # do the same
    fused: list[nn.Module]  # the leaves that no step calls


class FrozenSequential(nn.Sequential):
    """An `nn.Sequential` that runs neighbouring frozen layers, and what lies between, as one op.

    Its members are all still there. Once one is replaced or hooked, it calls them in turn again.
    """

    plan: Plan | None = None

    def forward(self, input: Any) -> Any:
        plan = self.plan
        if plan is None or self.training or not _holds(plan, leaves(self)):
            return super().forward(input)
        for step in plan.steps:
            input = step(input)
        return input


def _holds(plan: Plan, found: list[nn.Module]) -> bool:
    if len(found) != len(plan.leaves) or any(map(is_hooked, plan.fused)):
        return False
    return all(now is then for now, then in zip(found, plan.leaves, strict=True))
