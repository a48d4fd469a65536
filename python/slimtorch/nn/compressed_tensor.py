"""A tensor that stays packed while it is held, and is unpacked for each op that reads it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._mode_utils import no_dispatch

from slimtorch.ops.packed import PackedTensor
from slimtorch.ops.packing import unpack

_REPLACE_MEMORY = (torch.ops.aten.resize_, torch.ops.aten.resize_as_, torch.ops.aten.set_)


class _Memory:
    """What a tensor and its views share: packed values, or plain ones after a write."""

    def __init__(self, values: PackedTensor) -> None:
        self.values: PackedTensor | Tensor = values

    def open(self, read: bool = True) -> Tensor:
        if isinstance(self.values, Tensor):
            return self.values
        return unpack(self.values) if read else self.values.empty()

    def unpack_for_good(self) -> None:
        self.values = self.open()


class CompressedTensor(Tensor):
    """Stands in for the tensor that was packed. Views of it stay packed; other results are plain.

    A write, to it or to a view, unpacks it for good.
    """

    _memory: _Memory
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(packed: PackedTensor) -> "CompressedTensor":
        like = torch.empty_strided(packed.shape, packed.stride(), dtype=packed.dtype, device="meta")
        return _view(_Memory(packed), like)

    @property
    def held_bytes(self) -> int:
        """The memory that it shares with its views. `nbytes` is the size unpacked."""
        return self._memory.values.nbytes

    def _within(self, whole: Tensor) -> Tensor:
        place = self.storage_offset(), self.shape, self.stride()
        return whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage(), *place)

    def _plain(self) -> Tensor:
        return self._within(self._memory.open()).requires_grad_(self.requires_grad)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _REPLACE_MEMORY:
            raise TypeError(f"a CompressedTensor does not support {func}: clone() it first")
        if torch.Tag.inplace_view in func.tags:
            with no_dispatch():
                return func(*args, **kwargs)
        for x in _written(func, args, kwargs):
            x._memory.unpack_for_good()
        # A composite "view", such as reshape, may copy.
        read = not func.is_view or func.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        inputs = _compressed((*args, *kwargs.values()))
        opened = {memory: memory.open(read) for memory in {x._memory for x in inputs}}
        plain = {id(x): x._within(opened[x._memory]) for x in inputs}

        def restore(result: Tensor) -> Tensor:
            for x in inputs:
                if result is plain[id(x)] and not func.is_view:
                    return x
                if torch._C._is_alias_of(result, plain[id(x)]):  # type: ignore[attr-defined]
                    with torch.inference_mode(x.is_inference()):  # a view is of its base's kind
                        return _view(x._memory, result)
            return result

        def opened_up(value: object) -> Any:
            return _mapped(lambda x: plain.get(id(x), x), value)

        result = func(*opened_up(args), **{name: opened_up(v) for name, v in kwargs.items()})
        return _mapped(restore, result)

    # These reach a tensor's memory without an op.

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            raise TypeError("a CompressedTensor's data cannot be replaced: use copy_()")
        super().__setattr__(name, value)

    def data_ptr(self) -> int:
        self._memory.unpack_for_good()
        return self._plain().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        self._memory.unpack_for_good()
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        self._memory.unpack_for_good()
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"CompressedTensor({self._plain()!r}, held_bytes={self.held_bytes})"


def _view(memory: _Memory, like: Tensor) -> CompressedTensor:
    x: Any = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        CompressedTensor,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=memory.values.device,
    )
    torch._C._set_throw_on_mutable_data_ptr(x)  # or an extension would read a null pointer
    x._memory = memory
    return x


def _mapped(function: Callable[[Tensor], Tensor], value: object) -> Any:
    """An op's tensors lie only in lists and tuples, which spares the cost of a pytree."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _compressed(values: Iterable[object]) -> list[CompressedTensor]:
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for items in lists for x in items if isinstance(x, CompressedTensor)]


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[CompressedTensor]:
    if not func._schema.is_mutable:
        return []
    schema = func._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    return _compressed([given.get(argument.name) for argument in schema if argument.is_write])
