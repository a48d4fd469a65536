"""Compression of layers' outputs in inference, and of error maps in backward."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from slimtorch.checks import check_flag
from slimtorch.nn.compressed_tensor import CompressedTensor
from slimtorch.ops.grouping import dense, memory, runs
from slimtorch.ops.library import check_float_tensor
from slimtorch.ops.packing import check_threshold, pack
from slimtorch.ops.spread import channel_deviations

_THRESHOLDS = ("threshold", "partial_threshold")
_TRIAL_SHAPE = (1,) * 8  # has every dimension that `group` and `channel_dim` may name


def _deviations(x: Tensor, channel_dim: int | None) -> Tensor:
    """One for each of `pack`'s channels. 0, which is lossless, for one that is not finite."""
    if channel_dim is None and x.ndim >= 3:
        channel_dim = 1
    if not x.numel() or (channel_dim is not None and not -x.ndim <= channel_dim < x.ndim):
        return torch.zeros(())
    return channel_deviations(memory(x, runs(x, channel_dim).shape))


class _Compress(torch.autograd.Function):
    """The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, relative: bool, options: dict[str, Any]) -> Tensor:
        if isinstance(x, CompressedTensor):
            x = x.clone()
        if relative:
            x = dense(x)
            unit = _deviations(x, options.get("channel_dim")).cpu()
            given = (name for name in _THRESHOLDS if options.get(name) is not None)
            options = options | {name: (options[name] * unit).nan_to_num(0) for name in given}
        return CompressedTensor.of(pack(x, **options))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class _Compression(nn.Module):
    def __init__(self, threshold: float, *, relative: bool = True, **options: Any) -> None:
        """
        Args:
            threshold: The largest error of a value, in standard deviations of its channel.
            relative: With False, `threshold` and `partial_threshold` are absolute, as in `pack`.
            options: Those of `pack`.
        """
        super().__init__()
        self.relative = check_flag("relative", relative)
        self.options = {"threshold": check_threshold("threshold", threshold), **options}
        if options:
            pack(torch.zeros(_TRIAL_SHAPE, dtype=torch.float32, device="cpu"), **self.options)

    def attach(self, layers: nn.Module | Iterable[nn.Module]) -> contextlib.ExitStack:
        """Applies it to a layer, or to each of several, until the result is closed.

        The result is also a context manager.
        """
        chosen = _as_layers(layers)
        hooks = contextlib.ExitStack()
        for layer in chosen:
            hooks.enter_context(self._hook_onto(layer))
        return hooks

    def extra_repr(self) -> str:
        settings = self.options | {"relative": self.relative}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    def _hook_onto(self, layer: nn.Module) -> RemovableHandle:
        raise NotImplementedError


def _as_layers(layers: object) -> list[nn.Module]:
    """Lists and dicts of modules are never called, so they stand for their members."""
    if isinstance(layers, nn.ModuleDict):
        layers = layers.values()
    if isinstance(layers, nn.Module) and not isinstance(layers, nn.ModuleList):
        return [layers]
    if isinstance(layers, str | Tensor) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a module or several, got {layers!r}")
    found = dict.fromkeys(layer for item in layers for layer in _as_layers(item))
    if not found:
        raise ValueError(f"layers must hold a module, got {layers!r}")
    return list(found)


class CompressOutput(_Compression):
    """In eval mode, returns its input as a `CompressedTensor`. In training it does nothing.

    Attached to a layer, it compresses the float tensors that the layer returns in eval mode.
    The dither is fixed unless `seed` is given, so that inference repeats.
    """

    def forward(self, x: Tensor) -> Tensor:
        return x if self.training else self._compress(x)

    @_disable_dynamo
    def _compress(self, x: Tensor) -> Tensor:
        check_float_tensor("x", x)
        return _Compress.apply(x, self.relative, {"seed": 0} | self.options)

    def _hook_onto(self, layer: nn.Module) -> RemovableHandle:
        return layer.register_forward_hook(self._after)

    def _after(self, layer: nn.Module, args: object, output: object) -> object:
        if layer.training:
            return output
        return tree_map_only(_is_float, self._compress, output)


class CompressGradient(_Compression):
    """Returns a view of its input, whose gradient goes back as a `CompressedTensor`.

    Attached to a layer, it compresses the error maps that the layer sends back to its inputs.
    """

    @_disable_dynamo
    def forward(self, x: Tensor) -> Tensor:
        check_float_tensor("x", x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        # The view that a Function would return may not be changed in place. This one may.
        view = torch.ops.aten.alias(x)
        view.register_hook(self._compress)
        return view

    def _compress(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return gradient
        return _Compress.apply(gradient, self.relative, self.options)

    def _hook_onto(self, layer: nn.Module) -> RemovableHandle:
        return layer.register_forward_pre_hook(self._before, with_kwargs=True)

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        views: dict[Tensor, Tensor] = {}  # attention tests whether query is key

        def view(x: Tensor) -> Tensor:
            return views.setdefault(x, self.forward(x)) if x.requires_grad else x

        return tree_map_only(Tensor, view, (args, kwargs))


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def compress_output(x: Tensor, threshold: float, **options: Any) -> Tensor:
    """`CompressOutput` as a function, which always compresses. The gradient passes unchanged."""
    return CompressOutput(threshold, **options).eval().forward(x)


def compress_gradient(x: Tensor, threshold: float, **options: Any) -> Tensor:
    """`CompressGradient` as a function."""
    return CompressGradient(threshold, **options).forward(x)
