"""tffs's own writers, with the members that fsspec's users and transactions expect of a file."""

import contextlib
import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tffs.core import Components, start_upload
from tffs.core.runtime import byte_view, log
from tffs.core.store import Location
from tffs.core.write import Ending, UploadSession, Writer, is_closed_by_failed_block
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec.namespace import made_folders
from tffs.plugin import Condition, Stat


class FsspecWriter(Writer):
    _lands_unclosed = True

    def __init__(self, session: UploadSession, location: Location, mode: str, size: int) -> None:
        super().__init__(session, location.path, mode, size)
        self._location = location

    def close(self) -> None:
        """Publish the file, unless an exception is passing through the code that closes it.

        `fsspec.open`, pandas and pyarrow close a file whether they have finished it or not.
        """
        ending = self._opening.at_close() if self._is_unsettled else Ending.FINISHED
        if ending is Ending.UNKNOWN:
            self._opening.was_written = True  # An empty file is a result too.
            self._end_unclosed(ending)
        elif ending is Ending.FINISHED or self._may_publish(ending):
            self._publish()
        else:
            self._discard(hurry=not isinstance(sys.exception(), Exception))

    def _end_unclosed(self, ending: Ending, wrappers: Sequence[Any] = ()) -> None:
        if ending is Ending.FINISHED and self._lands_unclosed:
            self._opening.was_written = True  # Or a run with no output would leave the last run's.
        super()._end_unclosed(ending, wrappers)

    def _publish(self) -> None:
        super()._publish()
        if self._published is not None:
            made_folders.note_written(self._location)

    @property
    def version_id(self) -> str | None:
        """The name that a versioned bucket has given to the file, once it is published."""
        return version_id_of(self._published) if self._published else None


class PendingWriter(FsspecWriter):
    """A file of a transaction. `close()` ends the writing, and only `commit()` publishes.

    Until then the file keeps its last part in memory.
    """

    _lands_unclosed = False
    _settled = False

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except PermissionError as error:
            raise _transaction_error(error, self.name) from error

    def close(self) -> None:
        if self._is_unsettled and self._opening.at_close() is Ending.INTERRUPTED:
            self.discard()
        io.BufferedIOBase.close(self)

    def commit(self) -> None:
        with self._lock:
            if not self._settled:
                self._settled = True
                io.BufferedIOBase.close(self)
                try:
                    self._published = self._session.commit()
                except PermissionError as error:
                    raise _transaction_error(error, self.name) from error
                made_folders.note_written(self._location)

    def _discard(self, *, hurry: bool) -> None:
        self._settled = True
        super()._discard(hurry=hurry)


def _transaction_error(error: PermissionError, path: str) -> OSError:
    """Lightning ignores a PermissionError from a transaction, and deletes its older checkpoint."""
    cause = f"The transaction was denied this write ({error.strerror or error})"
    return path_error(OSError, path, f"{cause}. Check the credentials and their rights")


def open_writer(
    core: Components,
    location: Location,
    kind: str,
    attributes: Mapping[str, Any] | None,
    pending: bool,
) -> FsspecWriter:
    """Open a file whose `kind` is "w", "x" or "a". A `pending` one waits for its `commit()`."""
    if kind == "a" and pending and location.store.plugin.real_directories:
        cause = "A transaction cannot append to this file, since that happens in place"
        raise path_error(UnsupportedError, location.path, cause)
    try:
        session, size = start_upload(core, location, kind, attributes)
    except PermissionError as error:
        if pending:
            raise _transaction_error(error, location.path) from error
        raise
    return (PendingWriter if pending else FsspecWriter)(session, location, f"{kind}b", size)


def open_in_transaction(
    core: Components, location: Location, condition: Condition, transaction: Any
) -> FsspecWriter:
    kind = "x" if condition.must_be_absent else "w"
    file = open_writer(core, location, kind, condition.attributes, pending=True)
    transaction.files.append(file)
    return file


def write_bytes(
    core: Components, location: Location, data: Any, condition: Condition, transaction: Any
) -> Stat | None:
    """Returns the new file's stat, or None in a `transaction`, which publishes the file later."""
    view = byte_view(data)
    if transaction is not None:
        with open_in_transaction(core, location, condition, transaction) as file:
            file.write(view)
        return None
    stat = core.uploads.write_bytes(location, view, condition)
    made_folders.note_written(location)
    return stat


def drop_if_unfinished(copies: Any, targets: Any) -> bool:
    """`simplecache::` uploads its local copies even if an exception cut their writing short."""
    if not is_closed_by_failed_block("fsspec.implementations.cached"):
        return False
    for copy, target in zip(copies, targets, strict=True) if type(copies) is list else ():
        log.warning("%r is left as it was, because its writing was interrupted", target)
        with contextlib.suppress(FileNotFoundError):
            os.remove(copy)  # Or else later reads through that cache would find it.
    return type(copies) is list


def version_id_of(stat: Stat) -> str | None:
    return (stat.attributes or {}).get("VersionId")
