"""A conditional write to either cloud, which can be repeated after a lost reply."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tffs.errors import FileChangedError
from tffs.plugin import Condition, Stat, Upload, path_error
from tffs_fsspec.cloud.client import CloudClient, ObjectAddress
from tffs_fsspec.cloud.pool import ClientPool
from tffs_fsspec.common.waiter import Waiter

Result = TypeVar("Result")


class CloudUpload(Upload):
    """Parts are copied, because a request that was cancelled may still be sending them."""

    def __init__(self, clients: ClientPool, address: ObjectAddress, condition: Condition) -> None:
        self._clients = clients
        self._address = address
        self._condition = condition
        self._mark = os.urandom(16).hex()
        self._uploader = clients.client_class.uploader_class(address, condition, self._mark)
        self.parallel = self._uploader.parallel

    def inherit(self, source: ObjectAddress) -> None:
        with contextlib.suppress(FileNotFoundError):  # The read of its bytes says so.
            self._clients.run(Waiter(source.url), lambda it: self._uploader.inherit(it, source))

    def part_size(self, index: int) -> int:
        return self._uploader.size(index)

    def write(self, index: int, data: memoryview) -> None:
        if index == 0 and self._condition.version is not None:
            self._check_target()
        part = bytes(data)
        try:
            self._run(lambda client: self._uploader.send(client, index, part), len(part))
        except FileChangedError as error:  # GCS judges a condition at the start as well.
            self._after_conflict(error)

    def commit(self) -> Stat:
        return self._publish(None)

    def put(self, data: memoryview) -> Stat:
        return self._publish(bytes(data))

    def abort(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run(self._uploader.discard)

    def _publish(self, whole: bytes | None) -> Stat:
        # A version that the store never gave must not be sent as a condition: it might hold.
        if self._condition.version is not None and (landed := self._check_target()):
            return landed
        size = self._uploader.held_back if whole is None else len(whole)
        try:
            return self._run(lambda client: self._uploader.publish(client, whole), size)
        except (FileChangedError, FileNotFoundError) as error:
            return self._after_conflict(error)

    def _after_conflict(self, error: OSError) -> Stat:
        """An earlier try may have landed and lost its reply, so look before reporting failure."""
        with contextlib.suppress(PermissionError):  # A writer need not be allowed to read.
            if landed := self._check_target():
                return landed
        if self._condition.must_be_absent and error.errno == errno.ESTALE:
            raise path_error(FileExistsError, self._address.url) from error
        raise error

    def _check_target(self) -> Stat | None:
        """Raise unless the condition holds, or return the stat of what this upload wrote."""
        try:
            stat, mark = self._run(lambda client: client.head(self._address))
        except FileNotFoundError:
            stat, mark = None, None
        if mark == self._mark:
            return stat
        self._condition.check(self._address.url, stat)
        return None

    def _run(self, work: Callable[[CloudClient], Awaitable[Result]], size: int = 0) -> Result:
        return self._clients.run(Waiter(self._address.url), work, size)
