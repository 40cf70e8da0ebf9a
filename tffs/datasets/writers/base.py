"""What both writers share: a file that is published whole, or else discarded."""

from abc import ABC, abstractmethod
from typing import Any, Self

from tffs.core.write import Writer


class SampleWriter(ABC):
    def __init__(self, name: str, file: Writer | None = None) -> None:
        self._name = name
        self._file = file
        self._closed = False

    @abstractmethod
    def _finish(self) -> None:
        """Publish what is left. Called once, by `close`."""

    def close(self) -> None:
        """Publish the file in progress."""
        if not self._closed:
            self._closed = True
            self._finish()

    def discard(self) -> None:
        """Close the writer, and drop the file in progress. Its target stays as it was."""
        self._closed = True
        if self._file:
            self._file.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            self.close()
        self._closed = True
        if self._file:
            self._file.__exit__(kind, *details)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"The writer is closed: {self._name!r}")
