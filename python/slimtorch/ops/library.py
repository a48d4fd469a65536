"""Loads the compiled kernels and defines ops in the `slimtorch` namespace."""

import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from slimtorch import _C  # noqa: F401  (registers the CPU kernels)

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_cuda = importlib.util.find_spec("slimtorch._cuda")
CUDA_BUILT = _cuda is not None
if _cuda is not None and torch.version.cuda:
    torch.ops.load_library(_cuda.origin)

_library = torch.library.Library("slimtorch", "DEF")


def _refuse_cuda(*_: object) -> NoReturn:
    raise RuntimeError(
        "slimtorch got a CUDA tensor, but it was built without its CUDA kernels. Install the CUDA "
        "toolkit, set CUDA_HOME to its folder, and rebuild in a fresh clone of slimtorch: "
        "pip install --no-cache-dir --no-deps --force-reinstall ."
    )


def define(
    schema: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    on_cuda: Callable[..., Any] | None = None,
    on_cpu: Callable[..., Any] | None = None,
) -> Any:
    """Defines an op. `reference` specifies it, and runs on devices that have no kernel.

    `on_cuda` and `on_cpu` are kernels in Python. The compiled ones register themselves.
    """
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"slimtorch::{name}", fake, lib=_library)
    if on_cpu is not None:
        _library.impl(name, on_cpu, "CPU")
    if on_cuda is not None:
        _library.impl(name, on_cuda, "CUDA")
    elif not CUDA_BUILT and not torch.version.hip:
        _library.impl(name, _refuse_cuda, "CUDA")
    return getattr(torch.ops.slimtorch, name).default


def is_traced() -> bool:
    """Where it is not, a call can spare an op's wrapper for autograd, which takes tens of µs."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def writes_in_place(*_: object) -> None:
    """The fake kernel of an op that only fills its first argument."""


def check_float_tensor(name: str, x: object, allow_float64: bool = False) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES and not (allow_float64 and x.dtype == torch.float64):
        wider = "float64, " if allow_float64 else ""
        raise TypeError(f"{name} must be {wider}float32, bfloat16 or float16, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        kind = "a nested tensor" if x.is_nested else f"layout {x.layout}"
        raise TypeError(f"{name} must be a strided tensor, got {kind}")
