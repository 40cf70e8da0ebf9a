"""What a stored tree holds in place of tensors, and of objects whose class is never imported.

None of these is a dataclass, because a walk would go into a dataclass's fields.
"""

from collections.abc import Hashable, Iterable
from typing import Any, Self

from tffs.errors import escaped


class TensorRef:
    """Stands for the tensor that a checkpoint keeps under `key`.

    `kind` is what it was saved as: "numpy", "torch", "jax" or "bytes". `requires_grad` is None
    unless it was a torch Parameter.
    """

    __slots__ = ("key", "kind", "requires_grad")

    def __init__(self, key: Hashable, kind: str, requires_grad: bool | None = None) -> None:
        self.key: Any = key
        self.kind = kind
        self.requires_grad = requires_grad


class Differing:
    """Stands for a value that differed between the ranks that saved it.

    `values` has each distinct one, the lowest rank's first. `positions` has each rank's place in
    that list, or None if the rank had no such key.
    """

    __slots__ = ("positions", "values")

    def __init__(self, values: list[Any], positions: list[int | None]) -> None:
        self.values = values
        self.positions = positions


class StoredNamedTuple(tuple[Any, ...]):
    """A namedtuple's items with the names of its fields. It loads as a plain tuple."""

    _fields: tuple[str, ...]

    def __new__(cls, items: Iterable[Any], fields: Iterable[str]) -> Self:
        result = super().__new__(cls, items)
        result._fields = tuple(fields)
        return result

    def _make(self, items: Iterable[Any]) -> Self:
        return type(self)(items, self._fields)


class Placeholder:
    """An object that was not rebuilt, with all that its pickle would have rebuilt it from."""

    __slots__ = ("args", "elements", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.name = name
        self.args = args
        self.state = state
        self.items: dict[Any, Any] = {}
        self.elements: list[Any] = []

    def __repr__(self) -> str:
        return f"<placeholder for {escaped(self.name)}>"


class TensorWithAttributes(Placeholder):
    """A pickled tensor whose attributes hold other tensors. `args` is the tensor itself."""

    __slots__ = ()

    def __init__(self, tensor: Any, attributes: dict[Any, Any]) -> None:
        super().__init__("torch.Tensor", tensor, attributes)

    def joined(self) -> Any:
        """The loaded tensor with its attributes. A NumPy array can have none, and stays inside."""
        if not hasattr(tensor := self.args, "__dict__"):
            return self
        vars(tensor).update(self.state)
        return tensor
