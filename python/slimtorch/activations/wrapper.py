"""`wrap`: a model that enters `compress_activations` itself, at every call.

The model gets a subclass of its own class, as under FSDP2. Hooks could not close the context on
KeyboardInterrupt, and a replaced `forward` is bound to one instance, so copies would run that one.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import nn
from torch._compile import _disable_dynamo

from slimtorch.activations.context import LowSavingWarning, compress_activations
from slimtorch.checks import check_module

_Model = TypeVar("_Model", bound=nn.Module)
_CONTEXT = "_slimtorch_context"  # key in the model's __dict__
_holders: dict[compress_activations, int] = {}  # the thread that has each context open
# One for each class, as torch.compile compiles again for every new class.
_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def wrap(model: _Model, *settings: Any, **options: Any) -> _Model:
    """Makes every call of `model` compress what it saves for backward, and returns `model`.

        trainer = Trainer(model=slimtorch.wrap(model, threshold=0.3), ...)

    The other arguments are those of `compress_activations`, or one such object. They replace those
    of an earlier `wrap`.
    """
    check_module("model", model)
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(
            f"model must have a forward, got a {type(model).__name__} with none: "
            "wrap the module that the training step calls"
        )
    if isinstance(model, torch.fx.GraphModule | nn.modules.lazy.LazyModuleMixin):
        raise TypeError(
            f"model must keep its class, got a {type(model).__name__}, which replaces it: "
            "wrap a module that holds it, such as nn.Sequential(model)"
        )
    if settings and isinstance(context := settings[0], compress_activations):
        if extra := [*settings[1:], *options]:
            raise TypeError(f"wrap takes a compress_activations or options, got both: {extra}")
    else:
        context = compress_activations(*settings, **options)
    vars(_subclassed(model))[_CONTEXT] = context
    return model


def unwrap(model: _Model) -> _Model:
    """Undoes `wrap`, and returns `model`."""
    context_of(model)
    del vars(model)[_CONTEXT]
    object.__setattr__(model, "__class__", _plain_class(model))
    return model


def context_of(model: nn.Module) -> compress_activations:
    """The `compress_activations` of a wrapped model, for its report and its state."""
    check_module("model", model)
    if _CONTEXT not in vars(model):
        inside = [name for name, module in model.named_modules() if _CONTEXT in vars(module)]
        hint = f"; these parts of it are: {inside}" if inside else ""
        raise ValueError(f"model must be wrapped, got a {type(model).__name__} that is not{hint}")
    return vars(model)[_CONTEXT]


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Makes the wrapped parts of `model` run as plain modules."""
    contexts = {m: vars(m).pop(_CONTEXT) for m in model.modules() if _CONTEXT in vars(m)}
    try:
        yield
    finally:
        for module, context in contexts.items():
            vars(module)[_CONTEXT] = context


class _Wrapped:
    """Does nothing for an instance with no context, such as a slice of a wrapped Sequential."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, context = super().__call__, self.__dict__.get(_CONTEXT)  # type: ignore[misc]
        # In torch 2.11, is_exporting() is true under torch.compile too.
        exporting = torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if context is None or exporting or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if getattr(self, "_is_replica", False):
            _warn("the replicas of nn.DataParallel. Use DistributedDataParallel")
            return call(*args, **kwargs)
        return _call_within(context, call, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """pickle finds a class by its name, which leads to the plain one."""
        make, args, *state = cast(tuple[Any, ...], super().__reduce_ex__(protocol))
        recipe = (_plain_class(self) if part is type(self) else part for part in (make, *args))
        # A compiled module has no state to carry the context.
        carried = {} if state else {k: v for k, v in vars(self).items() if k == _CONTEXT}
        return _rebuild, (carried, *recipe), *state


@_disable_dynamo(recursive=False)
def _call_within(
    context: compress_activations,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    thread = threading.get_ident()
    if _holders.get(context) == thread:  # the model calls itself
        return _compilable(call, args, kwargs)
    try:
        if _holders.setdefault(context, thread) != thread:
            _warn("a call while another thread runs the model. Give each thread a copy")
            return _compilable(call, args, kwargs)
        with context:
            return _compilable(call, args, kwargs)
    finally:
        if _holders.get(context) == thread:
            del _holders[context]


def _compilable(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A frame for torch.compile to start from: it starts from none of torch.nn's own."""
    return call(*args, **kwargs)


def _warn(what: str) -> None:
    warnings.warn(f"slimtorch.wrap does not compress {what}.", LowSavingWarning, stacklevel=2)


def _subclassed(model: _Model) -> _Model:
    if not isinstance(model, _Wrapped):
        plain = type(model)
        same = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
        subclass = _subclasses.get(plain) or type(plain.__name__, (_Wrapped, plain), same)
        object.__setattr__(model, "__class__", _subclasses.setdefault(plain, subclass))
    return model


def _plain_class(model: object) -> type:
    """A class that FSDP2 or a parametrization has since derived from ours has to stay."""
    first, *others = type(model).__bases__
    return others[0] if first is _Wrapped else type(model)


def _rebuild(carried: dict[str, Any], make: Callable[..., nn.Module], *args: object) -> nn.Module:
    model = _subclassed(make(*args))
    vars(model).update(carried)
    return model
