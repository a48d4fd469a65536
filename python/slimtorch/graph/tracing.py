"""Example inputs, and the graphs that torch.export makes of a model with them."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from slimtorch.graph.copying import clone, stored_tensors

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)  # one graph in either mode
_MODE_METHODS = ("train", "__getattr__", "__getattribute__")


class TraceError(RuntimeError):
    """The model does not run on the example inputs, or torch.export cannot trace it."""


@contextlib.contextmanager
def seeded(model: nn.Module, seed: int) -> Iterator[None]:
    """Seeds the CPU and the model's GPUs, and puts their random state back after."""
    gpus = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: object, kwargs: object) -> "Example":
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, tuple):
            raise TypeError(f"args must be a tuple of example inputs, got {type(args).__name__}")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict of example inputs, got {type(kwargs).__name__}")
        return cls(args, dict(kwargs or {}))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Example":
        return Example(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def run(self, model: nn.Module) -> Any:
        """Repeats exactly, and changes neither the inputs nor the random state."""
        inputs = self.map(torch.clone)
        with seeded(model, 0), torch.no_grad():
            return model(*inputs.args, **inputs.kwargs)


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    stored: dict[str, str]  # the parameter or buffer behind each placeholder


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def in_mode(model: nn.Module, training: bool) -> nn.Module:
    """BatchNorm stays in eval mode: it ties the same channels there, and takes a batch of one."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.eval()
    return model


def scratch(model: nn.Module) -> nn.Module:
    """A copy that shares nothing, so that running it cannot change the model."""
    try:
        return clone(model, lambda name, tensor: tensor.clone())
    except Exception as error:
        raise TraceError(f"model cannot be copied: {first_line(error)}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export logs pages and prints the partial graph."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(None):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class _Children(dict[str, Any]):
    """A module's table of children, where torch also looks for a `training` that is missing."""

    was_asked = False

    def __contains__(self, name: object) -> bool:
        return name == "training" or super().__contains__(name)

    def __missing__(self, name: str) -> bool:
        if name != "training":
            raise KeyError(name)
        self.was_asked = True
        return False


def _watch_mode(model: nn.Module) -> Callable[[], bool]:
    """For a copy in eval mode. Returns a test of whether its mode may have mattered since."""
    modules = [
        m for m in model.modules() if not (isinstance(m, _BatchNorm) or type(m) in _DROPOUTS)
    ]
    for kind in set(map(type, model.modules())):
        if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _MODE_METHODS):
            return lambda: True
    tables = [_Children(module._modules) for module in modules]
    for module, table in zip(modules, tables, strict=True):
        del vars(module)["training"]
        vars(module)["_modules"] = table
    return lambda: any(table.was_asked for table in tables)


def traces(model: nn.Module, example: Example) -> list[Trace]:
    """In eval mode, and then in training mode if that may differ and can be traced."""
    copy = in_mode(clone(model), training=False)  # export runs it on fake tensors
    mode_matters, found = _watch_mode(copy), []
    with contextlib.suppress(TraceError):  # a watched model cannot set its own mode
        found.append(_trace(copy, example))
        if not mode_matters():
            return found
    found = found or [_trace(in_mode(clone(model), training=False), example)]
    with contextlib.suppress(TraceError):  # training may need labels, or draw its path at random
        found.append(_trace(in_mode(clone(model), training=True), example))
    return found


def _trace(copy: nn.Module, example: Example) -> Trace:
    inputs = example.map(lambda tensor: tensor.detach().clone())  # export merges repeated inputs
    try:
        with _quiet():
            program = torch.export.export(copy, inputs.args, inputs.kwargs, strict=False)
    except Exception as error:
        raise TraceError(
            f"torch.export cannot trace {type(copy).__name__}: {first_line(error)}\n"
            "Name a part that it can trace, such as submodule='backbone'."
        ) from error
    first = {id(tensor): name for name, tensor in stored_tensors(copy).items()}
    every = [
        *copy.named_parameters(remove_duplicate=False),
        *copy.named_buffers(remove_duplicate=False),
    ]
    names = {name: first[id(tensor)] for name, tensor in every}
    signature = program.graph_signature
    targets = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    return Trace(program.graph_module, {node: names[name] for node, name in targets.items()})
