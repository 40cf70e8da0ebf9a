"""The mark of a value that differs between ranks."""

from typing import Any, Self


class PerRank:
    """In a state, a value that is kept for each rank, such as that of a random generator.

    Once restored, `value` is this rank's. `values` has every saving rank's, with None for a rank
    that lacked the key.
    """

    values: list[Any]

    def __init__(self, value: Any) -> None:
        self.values = [value]
        self._rank, self._world_size = 0, 1

    @property
    def value(self) -> Any:
        """This rank's value. Raises ValueError if another number of ranks saved it."""
        if len(self.values) != self._world_size:
            raise ValueError(
                f"This PerRank was saved at world size {len(self.values)}, and restored at "
                f"{self._world_size}. Choose from its .values"
            )
        return self.values[self._rank]

    @classmethod
    def _restored(cls, values: list[Any], rank: int = 0, world_size: int = 1) -> Self:
        restored = cls(None)
        restored.values, restored._rank, restored._world_size = values, rank, world_size
        return restored

    def __repr__(self) -> str:
        return f"PerRank({', '.join(map(repr, self.values))})"
