"""Where the bytes that were handed to callers came from."""

from typing import Literal, get_args

Source = Literal["memory", "disk", "shared", "store", "local"]


class Served:
    """Bytes by source, which also count in `parent`. Like `Metrics`, it needs no lock."""

    def __init__(self, parent: "Served | None" = None) -> None:
        self._counts: dict[Source, int] = dict.fromkeys(get_args(Source), 0)
        self.tallies: list[dict[Source, int]] = [self._counts, *(parent.tallies if parent else ())]

    def credit(self, source: Source, count: int) -> None:
        for tally in self.tallies:
            tally[source] += count

    def clear(self) -> None:
        self._counts.update(dict.fromkeys(self._counts, 0))

    def as_dict(self) -> dict[str, int]:
        parts = {f"bytes_served_{source}": count for source, count in self._counts.items()}
        return {"bytes_served": sum(parts.values()), **parts}
