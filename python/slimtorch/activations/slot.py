"""What an autograd node holds in place of a saved tensor."""

from typing import Protocol

from torch import Tensor
from torch._compile import _disable_dynamo

from slimtorch.activations.needs import Need


class Source(Protocol):
    def restore(self, slot: "Slot") -> Tensor: ...


class Slot:
    """Holds the tensor itself, until `release` names where it will come from."""

    __slots__ = ("has_history", "need", "shape", "source", "strides", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.version = tensor._version
        self.has_history = tensor.grad_fn is not None
        self.source: Source | None = None

    def release(self, source: Source, need: Need) -> None:
        self.source, self.need = source, need
        self.shape, self.strides = self.tensor.shape, self.tensor.stride()
        del self.tensor

    @_disable_dynamo
    def restore(self) -> Tensor:
        if self.source is None:
            return unchanged(self.tensor, self.version)
        return self.source.restore(self)


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch's own check, which saved-tensor hooks switch off."""
    if tensor._version != version:
        shape = "" if tensor.is_nested else f" of shape {list(tensor.shape)}"
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor{shape} is at version {tensor._version}; "
            f"expected version {version} instead."
        )
    return tensor


class Recast:
    """A weight's copy in another dtype, which backward makes again."""

    def __init__(self, weight: Tensor, copy: Tensor) -> None:
        self._weight, self._version = weight.detach(), weight._version
        self._dtype = copy.dtype

    def is_current(self) -> bool:
        return self._weight._version == self._version

    def restore(self, slot: Slot) -> Tensor:
        copy = unchanged(self._weight, self._version).to(self._dtype)
        return copy.as_strided(slot.shape, slot.strides)
