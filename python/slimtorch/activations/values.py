"""Tells which tensors show the same values, and remembers how cheap ones were computed."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch._C import _has_storage
from torch.nn import Parameter

from slimtorch.activations.needs import Lossless
from slimtorch.activations.slot import Recast
from slimtorch.ops.derivation import Derivation
from slimtorch.ops.grouping import Grouping, is_dense

if TYPE_CHECKING:
    from slimtorch.activations.stash import Stash

MIN_VALUES = 4096  # in a tensor that is worth any work
_PLAIN = (Tensor, Parameter)


def has_plain_memory(x: object) -> TypeGuard[Tensor]:
    """False for subclasses, and for sparse, nested, meta, functorch and inference tensors."""
    if type(x) not in _PLAIN or not _has_storage(x):  # type: ignore[arg-type]
        return False
    return not (x.is_nested or x.is_meta or x.is_inference())  # type: ignore[attr-defined]


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape, x.stride(), x.dtype)

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@functools.lru_cache(maxsize=1024)
def dense_like(layout: Layout) -> Tensor:
    """A meta tensor with the strides that a clone would have."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty_like(layout.empty("meta"))


class Operand(NamedTuple):
    value: "Value"
    layout: Layout
    mask: Lossless | None = None  # if given, all that is read of it


class Fused(NamedTuple):
    """A step that runs in the kernel that unpacks its one operand."""

    derivation: Derivation
    grouping: Grouping | None  # that it needs of the operand


class Call(NamedTuple):
    """A step in torch ops."""

    function: Callable[..., Tensor]  # of the operands
    gain: float = 1  # by which it magnifies an error; infinite if that is not known


class Recipe(NamedTuple):
    step: Fused | Call
    operands: tuple[Operand, ...]
    layout: Layout  # of the result, which is dense


class Value:
    """One stretch of memory, or one slice of it, at one version. It keeps no tensor alive."""

    __slots__ = ("_stash", "copies", "depth", "recipe")

    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.depth = 0  # steps from the farthest value that has no recipe
        self.copies: dict[Hashable, weakref.ref[Stash]] = {}  # that layers made and saved
        self._stash: weakref.ref[Stash] | None = None

    @property
    def stash(self) -> "Stash | None":
        return None if self._stash is None else self._stash()

    @stash.setter
    def stash(self, stash: "Stash") -> None:
        self._stash = weakref.ref(stash)

    def follow(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.depth = 1 + max(operand.value.depth for operand in recipe.operands)


class Memory:
    """What is known of a storage that was made inside the context."""

    __slots__ = ("counted", "from_weights", "pinned", "recast", "values", "version")

    def __init__(self, from_weights: bool) -> None:
        self.from_weights = from_weights
        self.counted = False
        self.pinned = False  # all of it is held for an exact reader
        self.recast: Recast | None = None
        self.values: dict[Hashable, Value] = {}
        self.version = 0

    def value(self, x: Tensor) -> Value:
        if (version := x._version) != self.version:
            self.values, self.version = {}, version
        region = x.storage_offset(), x.numel() if is_dense(x) else (x.shape, x.stride()), x.dtype
        return self.values.get(region) or self.values.setdefault(region, Value())


class Memories:
    def __init__(self) -> None:
        # Keyed by the storage object, which unlike its address is never used again.
        self._made: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()

    def note_made(self, storage: UntypedStorage, from_weights: bool = False) -> None:
        self._made.setdefault(storage, Memory(from_weights))

    def of(self, x: Tensor) -> Memory | None:
        """None for a storage from before the context, which is the caller's."""
        return self._made.get(x.untyped_storage())

    def operand(self, x: Any) -> Operand | None:
        known = self.of(x) if has_plain_memory(x) and x.numel() >= MIN_VALUES else None
        if known is None or known.from_weights or is_parameter(x):
            return None
        return Operand(known.value(x), Layout.of(x))

    def is_weight(self, x: Any) -> bool:
        """Whether `x` is a parameter, a view of one, or computed from nothing else."""
        if not has_plain_memory(x):
            return False
        if is_parameter(x):
            return True
        known = self.of(x)
        return known is not None and known.from_weights

    def note_cast(self, weight: Tensor, copy: Tensor) -> None:
        """`copy` may be all of `weight` in another dtype, in memory of its own."""
        if copy.dtype == weight.dtype or copy.numel() < MIN_VALUES or not is_parameter(weight):
            return
        same = (copy.shape, copy.stride(), copy.device) == (
            weight.shape,
            weight.stride(),
            weight.device,
        )
        if same and copy._version == 0 and (known := self.of(copy)):
            known.recast = Recast(weight, copy)

    def forget(self, x: Tensor) -> None:
        """For memory that may now be written with no change of version."""
        if known := self.of(x):
            known.values, known.recast = {}, None


def is_parameter(x: Tensor) -> bool:
    """Or a view of one. `isinstance` takes a slow path for this class."""
    return issubclass(type(x), Parameter) or issubclass(type(x._base), Parameter)
